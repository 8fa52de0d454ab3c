#include "edits.h"

#include <math.h>

#include "isa.h"
#include "resize.h"

/* No sum of two such values, nor one times a level, overflows. */
enum { MAX_VALUE = 1 << 22 };

bool pillow_rounds;

static bool within(double value, double low, double high) { return value >= low && value <= high; }

static bool take_size(const double *size, int *width, int *height) {
    *width = (int)size[0];
    *height = (int)size[1];
    return within(*width, 1, MAX_SIDE) && within(*height, 1, MAX_SIDE) &&
           size[0] * size[1] <= MAX_PIXELS;
}

static bool is_colour(const double *levels) {
    return within(levels[0], 0, 255) && within(levels[1], 0, 255) && within(levels[2], 0, 255);
}

static bool check_edit(const Edit *edit, int *width, int *height) {
    const double *v = edit->values;
    if (!within(edit->kind, 0, EDIT_KIND_COUNT - 1)) {
        return false;
    }
    const EditKind kind = (EditKind)edit->kind;
    for (int i = 0; i < 12; i++) {
        bool is_matrix = (kind == AFFINE || kind == TENSOR_AFFINE) && i < 6;
        bool fits = is_matrix                 ? isfinite(v[i] * 4)
                    : kind == NOISE && i == 4 ? within(v[i], 0, UINT32_MAX)
                                              : within(v[i], -MAX_VALUE, MAX_VALUE);
        if (!fits) {
            return false;
        }
    }
    switch (kind) {
    case POSTERIZE:
        return v[0] >= 0;
    case GAUSSIAN_BLUR:
        return within(MIN(v[0], v[1]), 1, MAX_VALUE) && MAX(v[0], v[1]) < 2 * MAX_BLUR_RADIUS &&
               MIN(v[2], v[3]) > 0;
    case PILLOW_BLUR:
        return within(v[0], 0, MAX_BLUR_RADIUS - 1);
    case AFFINE:
    case TENSOR_AFFINE:
        return (v[6] == NEAREST || v[6] == BILINEAR || (v[6] == BICUBIC && kind == AFFINE)) &&
               (is_colour(v + 7) || (v[7] == -1 && kind == TENSOR_AFFINE)) &&
               (v[10] == 0 || take_size(v + 10, width, height));
    case WINDOW:
        return take_size(v + 2, width, height) && within(v[4], 0, PADDING_COUNT - 1) &&
               is_colour(v + 5);
    case RESIZE:
        return take_size(v, width, height) && within(v[2], 0, FILTER_COUNT - 1);
    default:
        return true;
    }
}

bool check_edits(Edits edits, int *width, int *height) {
    bool has_room = *width > 0 && *height > 0 && (int64_t)*width * *height <= MAX_PIXELS;
    for (size_t i = 0; i < edits.count; i++) {
        if (edits.list[i].kind != NO_EDIT &&
            !(has_room && check_edit(&edits.list[i], width, height))) {
            return false;
        }
    }
    return true;
}

static bool is_look_up(EditKind kind) {
    return (kind >= BRIGHTNESS && kind <= EQUALIZE) || kind == TENSOR_CONTRAST ||
           kind == TENSOR_BRIGHTNESS;
}

static bool changes_levels(EditKind kind) {
    return kind != NO_EDIT && kind != ERASE && kind != NOISE;
}

bool needs_canvas(Edits edits) {
    for (size_t i = 0; i < edits.count; i++) {
        if (changes_levels((EditKind)edits.list[i].kind)) {
            return true;
        }
    }
    return false;
}

static Box box_at(const double *v) { return (Box){(int)v[0], (int)v[1], (int)v[2], (int)v[3]}; }

static Cause make_grey(Canvas *canvas, bool as_tensor) {
    const Canvas old = *canvas;
    TRY(renew_canvas(canvas, old.width, old.height, 1));
    (as_tensor ? isa->to_tensor_grey : isa->to_grey)(PLANES_OF(&old), (int)area_of(&old),
                                                     canvas->levels);
    return NULL;
}

static Cause saturate(Canvas *canvas, float factor, bool as_tensor) {
    Canvas grey = *canvas;
    TRY(make_grey(&grey, as_tensor));
    const bool rounds = pillow_rounds && !as_tensor;
    for (int c = 0; c < canvas->planes; c++) {
        isa->blend(grey.levels, factor, rounds, area_of(canvas), plane_of(canvas, c));
    }
    return NULL;
}

static Cause change_colour(Canvas *canvas, EditKind kind, double value) {
    uint8_t *red = plane_of(canvas, 0), *green = plane_of(canvas, 1), *blue = plane_of(canvas, 2);
    if (kind == HUE) {
        isa->turn_hue(red, green, blue, area_of(canvas), (uint8_t)(int)(value * 255));
    } else if (kind == TENSOR_HUE) {
        isa->turn_fine_hue(red, green, blue, area_of(canvas), (uint16_t)llrint(value * 65536));
    } else {
        return kind == TO_GREY ? make_grey(canvas, false) : saturate(canvas, (float)value, false);
    }
    return NULL;
}

static Cause resize_canvas(Canvas *canvas, int width, int height, Filter filter) {
    const Canvas old = *canvas;
    TRY(renew_canvas(canvas, width, height, old.planes));
    View view = {.crop_w = old.width, .crop_h = old.height};
    view.resized_w = view.out_w = width;
    view.resized_h = view.out_h = height;
    Plan plan;
    TRY(plan_resize(old.scratch, &view, filter, FULL_SIZE, &plan));
    Pixels pixels = {old.levels, 1, old.width, area_of(&old), old.planes};
    Rows rows = rows_of_pixels(&pixels, plan.needed);
    Options options = {.channels = old.planes, .planar = true};
    return resize(old.scratch, &plan, &rows, &(Output){canvas->levels, width, height, &options});
}

static Cause warp(Canvas *canvas, const double *v, bool as_tensor) {
    Warp warp = {.matrix = v,
                 .filter = (Filter)v[6],
                 .width = v[10] ? (int)v[10] : canvas->width,
                 .height = v[10] ? (int)v[11] : canvas->height,
                 .as_tensor = as_tensor,
                 .has_fill = v[7] >= 0};
    for (int c = 0; warp.has_fill && c < 3; c++) {
        warp.fill[c] = (uint8_t)v[7 + c];
    }
    return warp_canvas(canvas, &warp);
}

static Cause apply(Canvas *canvas, EditKind kind, const double *v) {
    switch (kind) {
    case TENSOR_SATURATION: /* It changes even a grey image. */
        return saturate(canvas, (float)v[0], true);
    case SHARPNESS:
    case TENSOR_SHARPNESS:
        return sharpen(canvas, (float)v[0], pillow_rounds && kind == SHARPNESS);
    case GAUSSIAN_BLUR:
        return gaussian_blur(canvas, v, v + 2);
    case PILLOW_BLUR:
        return pillow_blur(canvas, v[0]);
    case AFFINE:
    case TENSOR_AFFINE:
        return warp(canvas, v, kind == TENSOR_AFFINE);
    case WINDOW:
        return cut_window(canvas, box_at(v), (Padding)v[4], (uint8_t[]){v[5], v[6], v[7]});
    case FLIP:
        return flip_canvas(canvas, v[0], v[1]);
    case RESIZE:
        return resize_canvas(canvas, (int)v[0], (int)v[1], (Filter)v[2]);
    default:
        return canvas->planes == 1 ? NULL : change_colour(canvas, kind, v[0]);
    }
}

Cause edit_canvas(Canvas *canvas, Edits edits) {
    LookUps look_ups;
    look_ups.pending = false;
    for (const Edit *edit = edits.list; edit < edits.list + edits.count; edit++) {
        EditKind kind = (EditKind)edit->kind;
        if (is_look_up(kind)) {
            add_look_up(&look_ups, canvas, edit);
        } else if (changes_levels(kind)) {
            finish_look_ups(&look_ups, canvas);
            TRY(apply(canvas, kind, edit->values));
        }
    }
    finish_look_ups(&look_ups, canvas);
    return NULL;
}

void edit_output(const Output *output, Edits edits) {
    for (size_t i = 0; i < edits.count; i++) {
        const double *v = edits.list[i].values;
        if (edits.list[i].kind == ERASE) {
            erase_box(output, box_at(v), v + 4);
        } else if (edits.list[i].kind == NOISE) {
            fill_with_noise(output, box_at(v), (uint32_t)v[4]);
        }
    }
}

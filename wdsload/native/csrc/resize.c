#include "resize.h"

#include "isa.h"

/* Rows decoded at a time: few enough to be resized while they are still in the cache. */
enum { STRIP_ROWS = 16 };

/* libjpeg-turbo writes aligned rows past the cache, and these are read again at once. */
enum { MISALIGNMENT = 8 };

/* The image after the horizontal pass: in each row, one line per channel. */
typedef struct {
    uint8_t *levels;
    size_t line;
    int channels;
} Narrowed;

static bool lies_within(int start, int size, int limit) {
    return start >= 0 && size > 0 && size <= limit - start;
}

Cause check_view(Scratch *scratch, const View *view, int width, int height) {
    if (view->image_w != width || view->image_h != height) {
        return format_cause(scratch, "the image is %dx%d, but %dx%d was expected", width, height,
                            view->image_w, view->image_h);
    }
    if (!lies_within(view->crop_x, view->crop_w, width) || view->resized_w < 1 ||
        !lies_within(view->crop_y, view->crop_h, height) || view->resized_h < 1) {
        return "the crop is empty or lies outside the image";
    }
    return NULL;
}

Cause plan_resize(Scratch *scratch, const View *view, Filter filter, Reduction reduction,
                  Plan *plan) {
    if (MAX(view->out_w, view->out_h) > MAX_SIDE) {
        return "the result would be over 1,000,000 pixels a side";
    }
    Axis x = {view->crop_x + reduction.left,
              view->crop_w,
              reduction.factor,
              view->resized_w,
              view->window_x,
              view->out_w,
              view->flip_x & FLIPPED,
              view->flip_x & MIRRORED};
    Axis y = {view->crop_y + reduction.top,
              view->crop_h,
              reduction.factor,
              view->resized_h,
              view->window_y,
              view->out_h,
              view->flip_y & FLIPPED,
              view->flip_y & MIRRORED};
    TRY(compute_taps(scratch, SLOT_TAPS_X, &x, filter, &plan->x));
    TRY(compute_taps(scratch, SLOT_TAPS_Y, &y, filter, &plan->y));
    plan->out_w = view->out_w;
    plan->out_h = view->out_h;
    plan->needed = (Box){plan->x.first, plan->y.first, plan->x.size, plan->y.size};
    return NULL;
}

static Cause resize_across(Scratch *scratch, const Plan *plan, Rows *rows, Narrowed *narrowed) {
    const int height = plan->y.size;
    size_t row_size = narrowed->channels * narrowed->line;
    size_t size = (height + MAX(2 * plan->y.pairs, ROW_STEP)) * row_size;
    if (!(narrowed->levels = scratch_take(scratch, SLOT_NARROWED, size))) {
        return OUT_OF_MEMORY;
    }
    if (plan->x.identity && rows->bands == GREY && rows->span == plan->x.count) {
        return rows->read(rows, narrowed->levels, row_size, height);
    }

    size_t stride = ROUND_UP((size_t)rows->span * rows->bands, 64);
    size_t slack = 2 * (size_t)plan->x.pairs * rows->bands + READ_SLACK;
    uint8_t *strip = scratch_take(scratch, SLOT_STRIP, STRIP_ROWS * stride + slack + MISALIGNMENT);
    size_t line = ROUND_UP((size_t)plan->x.size, LINE_STEP);
    uint8_t *planes = scratch_take(scratch, SLOT_PLANES, STRIP_ROWS * 3 * line + slack);
    if (!strip || !planes) {
        return OUT_OF_MEMORY;
    }
    strip += MISALIGNMENT;
    const uint8_t *from = strip + rows->lead * rows->bands;
    for (int y = 0; y < height; y += STRIP_ROWS) {
        int count = MIN(STRIP_ROWS, height - y);
        uint8_t *to = narrowed->levels + y * row_size;
        TRY(rows->read(rows, strip, stride, count));
        if (rows->bands == GREY) {
            isa->across_grey(from, stride, count, &plan->x, to, narrowed->line);
        } else if (isa->split && plan->x.spread <= CLOSE_SPREAD) {
            for (int i = 0; i < count; i++) {
                isa->split(from + i * stride, plan->x.size, planes + 3 * i * line, line);
            }
            isa->across_grey(planes, line, 3 * count, &plan->x, to, narrowed->line);
        } else {
            isa->across_rgbx(from, stride, count, &plan->x, to, narrowed->line);
        }
    }
    return NULL;
}

/* The lines of covered row `y`, with their margins. `buffers` holds three times `room` bytes, and
 * starts out as fill. */
static void resize_down(const Plan *plan, const Narrowed *narrowed, int y, int fill,
                        uint8_t *buffers, size_t room, const uint8_t *lines[3]) {
    const Taps *taps = &plan->y;
    size_t line = narrowed->line, row_size = narrowed->channels * line;
    const uint8_t *row = narrowed->levels + taps->starts[y] * row_size;
    const int16_t *weights = weights_of(taps, y);
    if (plan->x.count == plan->out_w) {
        if (!taps->identity) {
            isa->down(row, row_size, weights, taps->pairs, taps->shift, (int)row_size, buffers);
            row = buffers;
        }
        for (int c = 0; c < narrowed->channels; c++) {
            lines[c] = row + c * line;
        }
        return;
    }
    for (int c = 0; c < narrowed->channels; c++) {
        uint8_t *to = buffers + c * room + plan->x.margin;
        isa->down(row + c * line, row_size, weights, taps->pairs, taps->shift, plan->x.count, to);
        memset(to + plan->x.count, fill, LINE_STEP);
        lines[c] = buffers + c * room;
    }
}

static void write_row(const Plan *plan, const Options *options, const uint8_t *const lines[3],
                      int y, void *out) {
    size_t width = plan->out_w, plane = width * plan->out_h;
    if (options->channels == 3 && !options->planar) {
        if (options->floats) {
            isa->interleave_floats(lines, plan->out_w, options->scale, options->bias,
                                   (float *)out + 3 * y * width);
        } else {
            isa->interleave(lines, plan->out_w, (uint8_t *)out + 3 * y * width);
        }
        return;
    }
    for (int channel = 0; channel < options->channels; channel++) {
        size_t at = channel * plane + y * width;
        if (options->floats) {
            (options->past_cache ? isa->stream_floats : isa->to_floats)(
                lines[channel], plan->out_w, options->scale[channel], options->bias[channel],
                (float *)out + at);
        } else {
            memcpy((uint8_t *)out + at, lines[channel], width);
        }
    }
}

/* A small grey image that is only converted is one long row, which saves a call for each. */
static Cause convert_whole(Scratch *scratch, const Plan *plan, Rows *rows, const Options *options,
                           void *out) {
    Plan flat = {.out_w = plan->out_w * plan->out_h, .out_h = 1};
    uint8_t *levels = scratch_take(scratch, SLOT_NARROWED, flat.out_w);
    TRY(levels ? rows->read(rows, levels, plan->out_w, plan->out_h) : OUT_OF_MEMORY);
    Options cached = *options;
    cached.past_cache = false;
    write_row(&flat, &cached, (const uint8_t *[]){levels, levels, levels}, 0, out);
    return NULL;
}

Cause resize(Scratch *scratch, const Plan *plan, Rows *rows, const Options *options, void *out) {
    if (plan->x.identity && plan->y.identity && rows->bands == GREY && rows->span == plan->out_w &&
        plan->x.count == plan->out_w && plan->y.count == plan->out_h && plan->out_w < 64) {
        return convert_whole(scratch, plan, rows, options, out);
    }
    Narrowed narrowed = {.line = ROUND_UP((size_t)plan->x.count, LINE_STEP),
                         .channels = MIN(rows->bands, 3)};
    int covered = plan->x.count ? plan->y.count : 0;
    if (covered) {
        TRY(resize_across(scratch, plan, rows, &narrowed));
    }

    size_t room = ROUND_UP((size_t)plan->out_w, LINE_STEP) + 2 * LINE_STEP;
    uint8_t *buffers = scratch_take(scratch, SLOT_LINES, 5 * room);
    if (!buffers) {
        return OUT_OF_MEMORY;
    }
    memset(buffers, options->fill, 5 * room);
    uint8_t *grey = buffers + 3 * room, *blank = buffers + 4 * room;
    for (int y = 0; y < plan->out_h; y++) {
        const uint8_t *lines[3] = {blank, blank, blank};
        int row = y - plan->y.margin;
        if (row >= 0 && row < covered) {
            resize_down(plan, &narrowed, row, options->fill, buffers, room, lines);
            if (narrowed.channels == 1) {
                lines[1] = lines[2] = lines[0];
            } else if (options->channels == 1) {
                isa->to_grey(lines, plan->out_w, grey);
                lines[0] = grey;
            }
        }
        write_row(plan, options, lines, y, out);
    }
    if (options->past_cache) {
        isa->end_stream();
    }
    return NULL;
}

Cause render_pixels(Scratch *scratch, Pixels pixels, const View *view, const Options *options,
                    void *out) {
    Plan plan;
    TRY(plan_resize(scratch, view, options->filter, FULL_SIZE, &plan));
    Rows rows = rows_of_pixels(&pixels, plan.needed);
    return resize(scratch, &plan, &rows, options, out);
}

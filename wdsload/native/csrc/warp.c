/* Affine maps, with the sampling of Pillow's Image.transform or of torch's grid_sample. */
#include <math.h>
#include <pthread.h>

#include "canvas.h"
#include "isa.h"
#include "rows.h"

/* Pixels around the source, which is as far as any filter reaches. */
enum { BORDER = 2 };

static const int64_t ONE = 1 << PLACE_BITS;

static Phases linear, cubic;

static void weigh_phases(void) {
    for (int phase = 0; phase < PHASE_COUNT; phase++) {
        double d = (double)phase / PHASE_COUNT, e = 1 - d;
        /* The running sums of the weights. Pillow's cubic is sharper here than in its resize. */
        double sums[2][5] = {{0, e, 1, 1, 1}, {0, -d * e * e, e, 1 + d * d * e, 1}};
        for (int i = 0; i < 4 * RGBX; i++) {
            for (int kind = 0; kind < 2; kind++) {
                const double *sum = sums[kind] + i / RGBX;
                (kind ? cubic : linear)[phase][i] =
                    (int16_t)(lrint(sum[1] * (1 << 14)) - lrint(sum[0] * (1 << 14)));
            }
        }
    }
}

/* Bounded so that no place overflows. */
static int64_t to_fixed(double value, double most, int bits) {
    return llrint(MIN(MAX(value, -most), most) * (1 << bits)) * (ONE >> bits);
}

/* Where the first output's centre lies in the source, and how that moves with each next one. */
typedef struct {
    Walk first;
    int64_t down_x, down_y;
} Grid;

static Grid grid_of(const double *m, int bits) {
    const double step = 1 << 17, start = step * MAX_SIDE;
    return (Grid){{to_fixed(m[2] + (m[0] + m[1]) / 2, start, bits),
                   to_fixed(m[5] + (m[3] + m[4]) / 2, start, bits), to_fixed(m[0], step, bits),
                   to_fixed(m[3], step, bits)},
                  to_fixed(m[1], step, bits),
                  to_fixed(m[4], step, bits)};
}

/* Narrow [start, stop) to the outputs i with 0 <= place + i * step < limit. */
static void keep_inside(int64_t place, int64_t step, int64_t limit, int *start, int *stop) {
    if (step < 0) {
        place = limit - 1 - place;
        step = -step;
    }
    int64_t low = place >= 0 ? 0 : step ? (step - 1 - place) / step : *stop;
    int64_t high = place >= limit ? 0 : step ? (limit - place + step - 1) / step : *stop;
    *start = (int)MIN(MAX(low, *start), *stop);
    *stop = (int)MAX(MIN(high, *stop), *start);
}

/* The outputs of row `y` that lie in the source or within `reach` of it, and their walk. */
static Walk walk_row(const Grid *grid, const Canvas *source, int y, int64_t reach, int *start,
                     int *stop) {
    Walk walk = grid->first;
    walk.x += y * grid->down_x;
    walk.y += y * grid->down_y;
    keep_inside(walk.x + reach, walk.step_x, source->width * ONE + 2 * reach, start, stop);
    keep_inside(walk.y + reach, walk.step_y, source->height * ONE + 2 * reach, start, stop);
    walk.x += *start * walk.step_x;
    walk.y += *start * walk.step_y;
    return walk;
}

INLINE size_t offset_of(Walk walk, size_t stride) {
    return (walk.y >> PLACE_BITS) * stride + (walk.x >> PLACE_BITS);
}

static void pick_nearest(const Canvas *source, const Warp *warp, Canvas *canvas) {
    /* Pillow has 16 bits after the point, and that decides ties. */
    Grid grid = grid_of(warp->matrix, warp->as_tensor ? PLACE_BITS : 16);
    const uint8_t *const *from = PLANES_OF(source);
    const uint8_t *red = from[0], *green = from[1], *blue = from[2];
    const size_t stride = source->width, plane = canvas->planes == 1 ? 0 : area_of(canvas);
    for (int y = 0; y < canvas->height; y++) {
        int start = 0, stop = canvas->width;
        Walk walk = walk_row(&grid, source, y, 0, &start, &stop);
        uint8_t *to = canvas->levels + (size_t)y * canvas->width + start;
        if (walk.step_x == ONE && walk.step_y == 0) { /* A shear across only shifts each row. */
            for (int c = 0; start < stop && c < canvas->planes; c++) {
                memcpy(to + c * plane, from[c] + offset_of(walk, stride), stop - start);
            }
            continue;
        }
        for (uint8_t *end = to + stop - start; to < end; to++) {
            size_t at = offset_of(walk, stride);
            to[0] = red[at];
            to[plane] = green[at];
            to[2 * plane] = blue[at];
            walk.x += walk.step_x;
            walk.y += walk.step_y;
        }
    }
}

/* Without turning or shearing, Pillow adds up its steps in double precision. */
static Cause pick_nearest_upright(const Canvas *source, const double *matrix, Canvas *canvas) {
    int *columns = scratch_take(canvas->scratch, SLOT_WIDENED, canvas->width * sizeof *columns);
    if (!columns) {
        return OUT_OF_MEMORY;
    }
    int start = 0, count = 0;
    double place = matrix[2] + matrix[0] / 2;
    bool is_shift = true;
    for (int x = 0; x < canvas->width; x++, place += matrix[0]) {
        if (place >= 0 && place < source->width) {
            start = count ? start : x;
            columns[count] = (int)place;
            is_shift &= columns[count] == columns[0] + count;
            count++;
        }
    }
    place = matrix[5] + matrix[4] / 2;
    for (size_t y = 0; count && y < (size_t)canvas->height; y++, place += matrix[4]) {
        for (int c = 0; c < canvas->planes && place >= 0 && place < source->height; c++) {
            const uint8_t *row = plane_of(source, c) + (size_t)place * source->width;
            uint8_t *to = plane_of(canvas, c) + y * canvas->width + start;
            if (is_shift) {
                memcpy(to, row + columns[0], count);
                continue;
            }
            for (int i = 0; i < count; i++) {
                to[i] = row[columns[i]];
            }
        }
    }
    return NULL;
}

/* Pillow repeats the edge. torch has zeros there, and the fourth channel tells their share. */
static void make_texels(const Canvas *source, bool repeat_edge, int16_t *texels, size_t stride) {
    const size_t pixel = RGBX * sizeof *texels;
    const int width = source->width;
    for (int y = -BORDER; y < source->height + BORDER; y++, texels += stride) {
        int row = padded_place(y, source->height, EDGE);
        if (row != y && !repeat_edge) {
            memset(texels, 0, stride * sizeof *texels);
            continue;
        }
        size_t at = (size_t)row * width;
        const uint8_t *const *planes = PLANES_OF(source);
        int16_t *first = texels + BORDER * RGBX, *last = first + (width - 1) * RGBX;
        isa->to_texels((const uint8_t *[]){planes[0] + at, planes[1] + at, planes[2] + at}, width,
                       first);
        for (int i = 1; i <= BORDER; i++) {
            memcpy(first - i * RGBX, repeat_edge ? first : (int16_t[RGBX]){0}, pixel);
            memcpy(last + i * RGBX, repeat_edge ? last : (int16_t[RGBX]){0}, pixel);
        }
    }
}

static void fade(uint8_t *pixel, const uint8_t fill[3]) {
    for (int c = 0; c < 3; c++) {
        pixel[c] = divide_by_255(pixel[c] * pixel[3] + fill[c] * (255 - pixel[3]));
    }
}

/* The source is convex, so what it covers in part lies at the ends of a row. */
static void fade_to_fill(uint8_t *pixels, int count, const uint8_t fill[3]) {
    int first = 0;
    for (; first < count && pixels[first * RGBX + 3] < 255; first++) {
        fade(pixels + first * RGBX, fill);
    }
    for (int last = count - 1; last > first && pixels[last * RGBX + 3] < 255; last--) {
        fade(pixels + last * RGBX, fill);
    }
}

static Cause interpolate(const Canvas *source, const Warp *warp, Canvas *canvas) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, weigh_phases);
    size_t stride = (source->width + 2 * BORDER) * RGBX,
           line = ROUND_UP(canvas->width + 3, LINE_STEP);
    size_t size = stride * (source->height + 2 * BORDER) * sizeof(int16_t);
    int16_t *texels = scratch_take(canvas->scratch, SLOT_WIDENED, size);
    uint8_t *pixels = scratch_take(canvas->scratch, SLOT_LINES, (RGBX + 3) * line);
    if (!texels || !pixels) {
        return OUT_OF_MEMORY;
    }
    uint8_t *lines = pixels + RGBX * line;
    make_texels(source, !warp->as_tensor, texels, stride);

    bool is_cubic = warp->filter == BICUBIC;
    /* Pillow rounds down, so it gets only enough to make up for errors in flat areas. */
    Texture texture = {texels, stride, is_cubic ? &cubic : &linear, is_cubic ? 4 : 2,
                       warp->as_tensor ? 1 << (SAMPLE_BITS - 1) : 3};
    /* From a place in the source to its first tap among the texels, at the nearest phase. */
    int64_t offset = (BORDER - is_cubic) * ONE - ONE / 2 + ONE / PHASE_COUNT / 2;
    Grid grid = grid_of(warp->matrix, PLACE_BITS);
    for (int y = 0; y < canvas->height; y++) {
        int start = 0, stop = canvas->width;
        Walk walk = walk_row(&grid, source, y, warp->as_tensor ? ONE / 2 : 0, &start, &stop);
        walk.x += offset;
        walk.y += offset;
        isa->sample(&texture, walk, stop - start, pixels);
        if (warp->as_tensor && warp->has_fill) {
            fade_to_fill(pixels, stop - start, warp->fill);
        }
        isa->split(pixels, stop - start, lines, line);
        for (int c = 0; c < canvas->planes; c++) {
            memcpy(plane_of(canvas, c) + (size_t)y * canvas->width + start, lines + c * line,
                   stop - start);
        }
    }
    return NULL;
}

Cause warp_canvas(Canvas *canvas, const Warp *warp) {
    const Canvas source = *canvas;
    TRY(renew_canvas(canvas, warp->width, warp->height, planes_with(&source, warp->fill)));
    for (int c = 0; c < canvas->planes; c++) {
        memset(plane_of(canvas, c), warp->fill[c], area_of(canvas));
    }
    if (warp->filter != NEAREST) {
        return interpolate(&source, warp, canvas);
    }
    if (warp->matrix[1] == 0 && warp->matrix[3] == 0) {
        return pick_nearest_upright(&source, warp->matrix, canvas);
    }
    pick_nearest(&source, warp, canvas);
    return NULL;
}

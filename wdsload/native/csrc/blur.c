/* Edits that mix each pixel with its neighbours. */
#include <math.h>

#include "canvas.h"
#include "isa.h"

/* Half of a symmetric filter, as isa->convolve takes it. */
typedef struct {
    int radius;
    int16_t weights[MAX_BLUR_RADIUS + 1];
} Kernel;

/* Outer taps are left out while together they cannot move a level by a quarter. */
static const double NEGLIGIBLE = 0.25 / 255;

/* `weights` start at the centre, and have any sum. */
static void make_kernel(const double *weights, int radius, Kernel *kernel) {
    double half = -weights[0] / 2, dropped = 0, sum = 0;
    for (int i = 0; i <= radius; i++) {
        half += weights[i];
    }
    while (radius > 0 && dropped + weights[radius] < NEGLIGIBLE * half) {
        dropped += weights[radius--];
    }
    /* Rounding the running sum keeps the total exact. */
    int given = 0;
    for (int i = radius; i > 0; i--) {
        sum += weights[i];
        int due = (int)(sum / (half - dropped) * (1 << 14) + 0.5);
        kernel->weights[i] = (int16_t)(due - given);
        given = due;
    }
    kernel->weights[0] = (int16_t)((1 << 14) - given);
    kernel->radius = radius;
}

/* One plane with FINE_BITS, and room for its padding. */
typedef struct {
    int16_t *levels;
    ptrdiff_t width, height, stride;
} Fine;

static void pad_sides(Fine plane, int radius, Padding padding) {
    for (int i = 1; i <= radius; i++) {
        ptrdiff_t right = plane.width - 1 + i;
        int from_left = padded_place(-i, plane.width, padding);
        int from_right = padded_place(right, plane.width, padding);
        for (ptrdiff_t y = 0; y < plane.height; y++) {
            int16_t *row = plane.levels + y * plane.stride;
            row[-i] = row[from_left];
            row[right] = row[from_right];
        }
    }
}

static void pad_ends(Fine plane, int radius, Padding padding) {
    for (int i = 1; i <= radius; i++) {
        for (int y = -i; y < plane.height + i; y += plane.height - 1 + 2 * i) {
            memcpy(plane.levels + y * plane.stride,
                   plane.levels + padded_place(y, plane.height, padding) * plane.stride,
                   plane.width * sizeof *plane.levels);
        }
    }
}

/* Across and then down, `passes` times each. */
static Cause convolve(Canvas *canvas, const Kernel kernels[2], Padding padding, int passes,
                      int rounding) {
    const ptrdiff_t width = canvas->width, height = canvas->height;
    const ptrdiff_t stride = ROUND_UP(width + 2 * kernels[0].radius, LINE_STEP / 2);
    size_t margin = (kernels[1].radius + 1) * stride + LINE_STEP;
    size_t size = height * stride + 2 * margin;
    int16_t *room = scratch_take(canvas->scratch, SLOT_WIDENED, 2 * size * sizeof *room);
    if (!room) {
        return OUT_OF_MEMORY;
    }
    Fine from = {room + margin, width, height, stride};
    for (int c = 0; c < canvas->planes; c++) {
        isa->widen(plane_of(canvas, c), width, height, from.levels, stride);
        for (int pass = 0; pass < 2 * passes; pass++) {
            bool is_down = pass >= passes;
            const Kernel *kernel = &kernels[is_down];
            int16_t *to = room + margin + (pass % 2 ? 0 : size);
            (is_down ? pad_ends : pad_sides)(from, kernel->radius, padding);
            isa->convolve(from.levels, is_down ? stride : 1, kernel->weights, kernel->radius,
                          rounding, height * stride, to);
            from.levels = to;
        }
        isa->narrow(from.levels, stride, width, height, plane_of(canvas, c));
    }
    return NULL;
}

Cause gaussian_blur(Canvas *canvas, const double sizes[2], const double sigmas[2]) {
    Kernel kernels[2];
    for (int axis = 0; axis < 2; axis++) {
        double weights[MAX_BLUR_RADIUS + 1];
        int radius = (int)sizes[axis] / 2;
        for (int i = 0; i <= radius; i++) {
            weights[i] = exp(-0.5 * (i / sigmas[axis]) * (i / sigmas[axis]));
        }
        make_kernel(weights, radius, &kernels[axis]);
    }
    return convolve(canvas, kernels, REFLECT, 1, 0);
}

/* Pillow blurs three times with a box whose outermost pixels count in part. */
Cause pillow_blur(Canvas *canvas, double radius) {
    enum { PASSES = 3 };
    double variance = radius * radius / PASSES, box[MAX_BLUR_RADIUS + 1];
    int whole = (int)((sqrt(12 * variance + 1) - 1) / 2), reach = whole + 1;
    for (int i = 0; i <= whole; i++) {
        box[i] = 1;
    }
    box[reach] =
        (2 * whole + 1) * (whole * reach - 3 * variance) / (6 * (variance - reach * reach));
    Kernel kernels[2];
    make_kernel(box, reach, &kernels[0]);
    kernels[1] = kernels[0];
    /* It rounds each pass, and ties go down where its 24-bit weights fall short of 1. */
    int falls_short = (int)((1 << 24) / (2 * (float)(whole + box[reach]) + 1)) % 2;
    return convolve(canvas, kernels, EDGE, PASSES, (1 << (FINE_BITS - 1)) - falls_short);
}

Cause sharpen(Canvas *canvas, float factor, bool rounds) {
    const size_t width = canvas->width, area = area_of(canvas);
    Canvas smooth = *canvas;
    if (MIN(canvas->width, canvas->height) < 3) {
        return NULL;
    }
    TRY(renew_canvas(&smooth, canvas->width, canvas->height, 1));
    /* The inner rows are one long line, and then the outer columns get their own levels back. */
    size_t first = width + 1, count = area - 2 * first;
    for (int c = 0; c < canvas->planes; c++) {
        uint8_t *plane = plane_of(canvas, c);
        isa->smooth(plane + first, width, count, smooth.levels + first);
        for (size_t at = 2 * width; at < area - width; at += width) {
            memcpy(smooth.levels + at - 1, plane + at - 1, 2);
        }
        isa->blend(smooth.levels + first, factor, rounds, count, plane + first);
    }
    return NULL;
}

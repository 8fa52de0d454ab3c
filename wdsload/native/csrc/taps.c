#include "taps.h"

#include <math.h>
#include <stdlib.h>

/* Pillow's precision, which leaves room in 32 bits for a sum of levels that overshoots. */
enum { MAX_SHIFT = 22 };

static const double SUPPORT[FILTER_COUNT] = {
    [BOX] = 0.5, [BILINEAR] = 1, [BICUBIC] = 2, [LANCZOS] = 3, [AREA] = 0.5};

/* The weights of one output, before rounding. */
typedef struct {
    int start, count;
    double scale; /* Makes them add up to 1. */
} Reach;

/* `x` and `pixel`, the width of an input pixel, are in units of an output's width. */
INLINE double filter_at(Filter filter, double x, double pixel) {
    double distance = fabs(x);
    switch (filter) {
    case BOX:
        return x > -0.5 && x <= 0.5;
    case AREA: /* The share of the input pixel that lies under the output. */
        return MAX(MIN((0.5 - distance) / pixel + 0.5, 1), 0);
    case BILINEAR:
        return MAX(1 - distance, 0);
    case BICUBIC:
        if (distance < 1) {
            return (1.5 * distance - 2.5) * distance * distance + 1;
        }
        return distance < 2 ? ((2.5 - 0.5 * distance) * distance - 4) * distance + 2 : 0;
    default:
        if (distance >= 3 || distance < 1e-9) {
            return distance < 3;
        }
        /* sin(3a) follows from sin(a), which saves a call. */
        double angle = distance * (M_PI / 3), sine = sin(angle);
        return sine * sine * (3 - 4 * sine * sine) / (3 * angle * angle);
    }
}

static Cause allocate(Scratch *scratch, Slot slot, Taps *taps) {
    size_t padded = ROUND_UP((size_t)taps->count, TAP_BLOCK);
    size_t size = padded * (sizeof(int32_t) + taps->pairs * 2 * sizeof(int16_t));
    if (!(taps->starts = scratch_take(scratch, slot, size))) {
        return OUT_OF_MEMORY;
    }
    memset(taps->starts, 0, size);
    taps->weights = (int16_t *)(taps->starts + padded);
    return NULL;
}

static Cause pick_nearest(Scratch *scratch, Slot slot, const Axis *axis, Filter filter, int skipped,
                          Taps *taps) {
    taps->pairs = 1;
    taps->shift = 14;
    TRY(allocate(scratch, slot, taps));
    skipped = axis->mirrored ? axis->resized - skipped - taps->count : skipped;
    /* Rounding decides ties: Pillow adds up its steps, and torch multiplies in single precision. */
    double step = (double)axis->crop_size / axis->resized, position = step / 2;
    float single = (float)axis->crop_size / axis->resized;
    for (int i = 0; i < skipped; i++) {
        position += step;
    }
    int first = axis->crop_size, last = 0;
    for (int i = 0; i < taps->count; i++, position += step) {
        float place = (skipped + i + (filter == TENSOR_NEAREST_EXACT ? 0.5f : 0)) * single;
        int input = MIN(filter >= TENSOR_NEAREST ? (int)place : (int)position, axis->crop_size - 1);
        int output = axis->flip != axis->mirrored ? taps->count - 1 - i : i;
        input = taps->starts[output] = axis->mirrored ? axis->crop_size - 1 - input : input;
        weights_of(taps, output)[0] = 1 << taps->shift;
        first = MIN(first, input);
        last = MAX(last, input);
    }
    for (int i = 0; i < taps->count; i++) {
        taps->starts[i] -= first;
    }
    taps->first = axis->crop_start + first;
    taps->size = last - first + 1;
    taps->identity = axis->crop_size == axis->resized && !axis->flip;
    return NULL;
}

/* Rounding the running sum keeps the total exact, so that flat areas keep their level. */
static void quantise(const double *weights, Reach reach, int shift, int16_t *to) {
    double sum = 0, scale = reach.scale * (1 << shift);
    int given = 0;
    for (int t = 0; t < reach.count; t++) {
        sum += weights[t];
        /* The offset makes the cast round down for negative sums too. */
        int due = (int)(sum * scale + (0.5 + (1 << MAX_SHIFT))) - (1 << MAX_SHIFT);
        to[t / 2 * PAIR_STEP + t % 2] = (int16_t)(due - given);
        given = due;
    }
}

INLINE Cause weigh(Scratch *scratch, Slot slot, const Axis *axis, Filter filter, int skipped,
                   Taps *taps) {
    int low = axis->crop_start / axis->reduction;
    int size = (axis->crop_start + axis->crop_size - 1) / axis->reduction + 1 - low;
    double origin = (double)(axis->crop_start % axis->reduction) / axis->reduction;
    double step = (double)axis->crop_size / axis->reduction / axis->resized;
    double stretch = MAX(step, 1), support = SUPPORT[filter] * stretch, squeeze = 1 / stretch;
    support += filter == AREA ? 0.5 : 0; /* It also takes the pixels that it covers in part. */
    size_t room = (size_t)(2 * support) + 2;
    /* The other filters are symmetric. */
    bool mirrored = filter == BOX && axis->mirrored && axis->reduction == 1;

    size_t each = sizeof(Reach) + room * sizeof(double);
    Reach *reaches = scratch_take(scratch, SLOT_WEIGHTS, taps->count * each);
    if (!reaches) {
        return OUT_OF_MEMORY;
    }
    double *all_weights = (double *)(reaches + taps->count), heaviest = 0;
    int first = size, stop = 0, widest = 1;
    for (int i = 0; i < taps->count; i++) {
        int output = mirrored ? axis->resized - 1 - skipped - i : skipped + i;
        double centre = origin + (output + 0.5) * step, *weights = all_weights + i * room;
        int start = MIN(MAX((int)(centre - support + 0.5), 0), size - 1);
        int count = MAX(MIN((int)(centre + support + 0.5), size) - start, 1);
        double sum = 0, peak = 0;
        for (int t = 0; t < count; t++) {
            int input = mirrored ? start + count - 1 - t : start + t;
            weights[t] = filter_at(filter, (input - centre + 0.5) * squeeze, squeeze);
            sum += weights[t];
            peak = MAX(peak, weights[t]);
        }
        start = mirrored ? size - start - count : start;
        reaches[i] = (Reach){start, count, sum > 0 ? 1 / sum : 0};
        heaviest = MAX(heaviest, peak * reaches[i].scale);
        widest = MAX(widest, count);
        first = MIN(first, start);
        stop = MAX(stop, start + count);
    }

    taps->first = low + first;
    taps->size = stop - first;
    taps->pairs = (widest + 1) / 2;
    taps->shift = MAX_SHIFT;
    while (taps->shift > 1 && heaviest * (1 << taps->shift) > INT16_MAX - 1) {
        taps->shift--;
    }
    TRY(allocate(scratch, slot, taps));
    for (int i = 0; i < taps->count; i++) {
        int output = axis->flip ? taps->count - 1 - i : i;
        taps->starts[output] = reaches[i].start - first;
        quantise(all_weights + i * room, reaches[i], taps->shift, weights_of(taps, output));
    }
    return NULL;
}

Cause compute_taps(Scratch *scratch, Slot slot, const Axis *axis, Filter filter, Taps *taps) {
    int64_t window_stop = (int64_t)axis->window_start + axis->window_size;
    int64_t start = MAX(axis->window_start, 0), stop = MIN(window_stop, axis->resized);
    *taps = (Taps){.first = axis->crop_start / axis->reduction, .size = 1};
    if (stop <= start) {
        return NULL;
    }
    taps->count = (int)(stop - start);
    taps->margin = (int)(axis->flip ? window_stop - stop : start - axis->window_start);
    if (is_nearest(filter) || axis->crop_size == axis->resized) {
        TRY(pick_nearest(scratch, slot, axis, filter, (int)start, taps));
    } else if (filter == BILINEAR) { /* The usual filter gets a loop of its own. */
        TRY(weigh(scratch, slot, axis, BILINEAR, (int)start, taps));
    } else {
        TRY(weigh(scratch, slot, axis, filter, (int)start, taps));
    }
    /* Outputs that only pad a block read where their neighbour does. */
    for (int i = taps->count; i % TAP_BLOCK; i++) {
        taps->starts[i] = taps->starts[i - 1];
    }
    for (int i = 0; i < taps->count; i += TAP_BLOCK / 2) {
        taps->spread =
            MAX(taps->spread, abs(taps->starts[i + TAP_BLOCK / 2 - 1] - taps->starts[i]));
    }
    return NULL;
}

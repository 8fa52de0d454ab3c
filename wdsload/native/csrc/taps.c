#include "taps.h"

#include <math.h>
#include <stdlib.h>

#include "isa.h"

/* GCC would unroll a short loop before it looks for vectors. */
#define AS_VECTORS _Pragma("GCC unroll 1")

/* Pillow's precision, which leaves room in 32 bits for a sum of levels that overshoots. */
enum { MAX_SHIFT = 22 };

/* Bounds the time for a small window on a huge size. */
enum { MOST_LEFT_OUT = 1 << 14 };

static const double SUPPORT[FILTER_COUNT] = {
    [BOX] = 0.5, [BILINEAR] = 1, [BICUBIC] = 2, [LANCZOS] = 3, [AREA] = 0.5};

/* A block of outputs, side by side so that their weights are computed in vectors. */
typedef struct {
    int start[TAP_BLOCK];
    double scale[TAP_BLOCK]; /* Makes an output's weights add up to 1. */
    int widest;
    double (*weights)[TAP_BLOCK];
} Block;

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
    case BICUBIC: {
        double inner = (1.5 * distance - 2.5) * distance * distance + 1;
        double outer = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2;
        outer = distance < 2 ? outer : 0;
        return distance < 1 ? inner : outer;
    }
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
INLINE void quantise(const Block *block, int shift, int16_t *restrict to) {
    double sums[TAP_BLOCK] = {0}, scales[TAP_BLOCK];
    int given[TAP_BLOCK] = {0};
    for (int i = 0; i < TAP_BLOCK; i++) {
        scales[i] = block->scale[i] * (1 << shift);
    }
    for (int t = 0; t < block->widest; t += 2, to += PAIR_STEP) {
        uint32_t pairs[TAP_BLOCK];
        AS_VECTORS for (int i = 0; i < TAP_BLOCK; i++) {
            /* The offset makes the cast round down for negative sums too. */
            const double offset = 0.5 + (1 << MAX_SHIFT);
            double first = sums[i] + block->weights[t][i];
            sums[i] = first + block->weights[t + 1][i];
            int half = (int)(first * scales[i] + offset) - (1 << MAX_SHIFT);
            int due = (int)(sums[i] * scales[i] + offset) - (1 << MAX_SHIFT);
            pairs[i] = ((half - given[i]) & 0xFFFF) | (uint32_t)(due - half) << 16;
            given[i] = due;
        }
        memcpy(to, pairs, sizeof pairs);
    }
}

/* torch rounds each weight by itself. A level's difference after one pass can be two after both. */
INLINE void quantise_as_torch(const Block *block, int shift, int16_t *restrict to) {
    for (int t = 0; t < ROUND_UP(block->widest, 2); t++) {
        AS_VECTORS for (int i = 0; i < TAP_BLOCK; i++) {
            double weight = block->weights[t][i] * block->scale[i] * (1 << shift);
            to[t / 2 * PAIR_STEP + 2 * i + t % 2] = (int16_t)(weight + copysign(0.5, weight));
        }
    }
}

/* The largest share that one of `size` inputs has in the output at `centre`. */
INLINE double peak_at(Filter filter, double centre, double support, double squeeze, int size) {
    double sum = 0, peak = 0;
    int stop = MIN((int)(centre + support + 0.5), size);
    for (int input = MAX((int)(centre - support + 0.5), 0); input < stop; input++) {
        double weight = filter_at(filter, (input - centre + 0.5) * squeeze, squeeze);
        sum += weight;
        peak = MAX(peak, weight);
    }
    return sum > 0 ? peak / sum : 0;
}

INLINE Cause weigh(Scratch *scratch, Slot slot, const Axis *axis, Filter filter, bool is_torchs,
                   int skipped, Taps *taps) {
    int low = axis->crop_start / axis->reduction;
    int size = (axis->crop_start + axis->crop_size - 1) / axis->reduction + 1 - low;
    double origin = (double)(axis->crop_start % axis->reduction) / axis->reduction;
    double step = (double)axis->crop_size / axis->reduction / axis->resized;
    double stretch = MAX(step, 1), support = SUPPORT[filter] * stretch, squeeze = 1 / stretch;
    support += filter == AREA ? 0.5 : 0; /* It also takes the pixels that it covers in part. */
    size_t room = MIN((size_t)(2 * support) + 2, (size_t)size) + 1;
    /* The other filters are symmetric. */
    bool mirrored = filter == BOX && axis->mirrored && axis->reduction == 1;

    const int count = taps->count, block_count = (count + TAP_BLOCK - 1) / TAP_BLOCK;
    size_t each = sizeof(Block) + room * TAP_BLOCK * sizeof(double);
    Block *blocks = scratch_take(scratch, SLOT_WEIGHTS, block_count * each);
    if (!blocks) {
        return OUT_OF_MEMORY;
    }
    double(*restrict weights)[TAP_BLOCK] = (void *)(blocks + block_count), heaviest = 0;
    int first = size, stop = 0, widest = 1;
    const int origin_output = axis->flip ? skipped + count - 1 : skipped, way = axis->flip ? -1 : 1;
    for (int b = 0; b < block_count; b++, weights += room) {
        Block block = {.weights = weights};
        double centres[TAP_BLOCK], sums[TAP_BLOCK] = {0}, peaks[TAP_BLOCK] = {0};
        int counts[TAP_BLOCK];
        /* Outputs that only pad the block repeat the last. */
        AS_VECTORS for (int i = 0; i < TAP_BLOCK; i++) {
            int output = origin_output + way * MIN(b * TAP_BLOCK + i, count - 1);
            centres[i] = origin + ((mirrored ? axis->resized - 1 - output : output) + 0.5) * step;
            block.start[i] = MIN(MAX((int)(centres[i] - support + 0.5), 0), size - 1);
            counts[i] = MAX(MIN((int)(centres[i] + support + 0.5), size) - block.start[i], 1);
            block.widest = MAX(block.widest, counts[i]);
        }
        for (int t = 0; t < ROUND_UP(block.widest, 2); t++) {
            AS_VECTORS for (int i = 0; i < TAP_BLOCK; i++) {
                int input = block.start[i] + (mirrored ? counts[i] - 1 - t : t);
                double weight = filter_at(filter, (input - centres[i] + 0.5) * squeeze, squeeze);
                weights[t][i] = weight = t < counts[i] ? weight : 0;
                sums[i] += weight;
                peaks[i] = MAX(peaks[i], weight);
            }
        }
        AS_VECTORS for (int i = 0; i < TAP_BLOCK; i++) {
            block.scale[i] = sums[i] > 0 ? 1 / sums[i] : 0;
            block.start[i] = mirrored ? size - block.start[i] - counts[i] : block.start[i];
            first = MIN(first, block.start[i]);
            stop = MAX(stop, block.start[i] + counts[i]);
        }
        for (int i = 0; i < TAP_BLOCK; i++) {
            heaviest = MAX(heaviest, peaks[i] * block.scale[i]);
        }
        widest = MAX(widest, block.widest);
        blocks[b] = block;
    }

    /* torch's precision also depends on the outputs that a window leaves out. */
    const int outputs = is_torchs ? MIN(axis->resized, MOST_LEFT_OUT + count) : 0;
    for (int output = 0; output < outputs; output++) {
        if (output < skipped || output >= skipped + count) {
            double centre = origin + (output + 0.5) * step;
            heaviest = MAX(heaviest, peak_at(filter, centre, support, squeeze, size));
        }
    }
    taps->first = low + first;
    taps->size = stop - first;
    taps->pairs = (widest + 1) / 2;
    taps->shift = MAX_SHIFT;
    const double most = is_torchs ? INT16_MAX + 0.499 : INT16_MAX - 1;
    while (taps->shift > 1 && heaviest * (1 << taps->shift) > most) {
        taps->shift--;
    }
    TRY(allocate(scratch, slot, taps));
    for (int b = 0; b < block_count; b++) {
        for (int i = 0; i < TAP_BLOCK; i++) {
            taps->starts[b * TAP_BLOCK + i] = blocks[b].start[i] - first;
        }
        if (is_torchs) {
            quantise_as_torch(&blocks[b], taps->shift, weights_of(taps, b * TAP_BLOCK));
        } else {
            quantise(&blocks[b], taps->shift, weights_of(taps, b * TAP_BLOCK));
        }
    }
    return NULL;
}

#ifdef __x86_64__
/* The usual filters get loops of their own. */
__attribute__((target("avx2"))) static Cause weigh_avx2(Scratch *scratch, Slot slot,
                                                        const Axis *axis, Filter filter,
                                                        bool is_torchs, int skipped, Taps *taps) {
    return filter == BILINEAR ? weigh(scratch, slot, axis, BILINEAR, is_torchs, skipped, taps)
                              : weigh(scratch, slot, axis, BICUBIC, is_torchs, skipped, taps);
}
#endif

Cause compute_taps(Scratch *scratch, Slot slot, const Axis *axis, Filter filter, Taps *taps) {
    int64_t window_stop = (int64_t)axis->window_start + axis->window_size;
    int64_t start = MAX(axis->window_start, 0), stop = MIN(window_stop, axis->resized);
    *taps = (Taps){.first = axis->crop_start / axis->reduction, .size = 1};
    if (stop <= start) {
        return NULL;
    }
    taps->count = (int)(stop - start);
    taps->margin = (int)(axis->flip ? window_stop - stop : start - axis->window_start);
    const bool is_torchs = filter == TENSOR_BILINEAR || filter == TENSOR_BICUBIC;
    filter = !is_torchs ? filter : filter == TENSOR_BILINEAR ? BILINEAR : BICUBIC;
    if (is_nearest(filter) || axis->crop_size == axis->resized) {
        TRY(pick_nearest(scratch, slot, axis, filter, (int)start, taps));
#ifdef __x86_64__
    } else if (isa == &ISA_AVX2 && (filter == BILINEAR || filter == BICUBIC)) {
        TRY(weigh_avx2(scratch, slot, axis, filter, is_torchs, (int)start, taps));
#else
    } else if (filter == BILINEAR) {
        TRY(weigh(scratch, slot, axis, BILINEAR, is_torchs, (int)start, taps));
#endif
    } else {
        TRY(weigh(scratch, slot, axis, filter, is_torchs, (int)start, taps));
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

/* The weights of an antialiased resize along one axis, with the geometry of Pillow's filters. */
#pragma once

#include "common.h"

typedef enum {
    NEAREST,
    BOX,
    BILINEAR,
    BICUBIC,
    LANCZOS,
    AREA,
    TENSOR_NEAREST,
    TENSOR_NEAREST_EXACT,
    TENSOR_BILINEAR, /* These round their weights as torch does for levels. */
    TENSOR_BICUBIC,
    FILTER_COUNT,
} Filter;

INLINE bool is_nearest(Filter filter) {
    return filter == NEAREST || filter == TENSOR_NEAREST || filter == TENSOR_NEAREST_EXACT;
}

/* Outputs are computed this many at a time. */
enum { TAP_BLOCK = 8 };

/* What is asked for along one axis. */
typedef struct {
    int crop_start, crop_size; /* In full-size pixels. */
    int reduction;             /* Full-size pixels per decoded pixel. */
    int resized;
    int window_start, window_size;
    bool flip;
    bool mirrored; /* Resize the crop's mirror image, and mirror the result back. */
} Axis;

/* Output i is the sum over t of weight(i, t) * input[starts[i] + t], shifted and rounded. */
typedef struct {
    int count;        /* Outputs that the image covers. */
    int margin;       /* Outputs of fill before them. */
    int first, size;  /* The decoded pixels that they need. `starts` count from `first`. */
    int pairs;        /* Taps come in pairs, padded with zero weights that reach past `size`. */
    int spread;       /* The most that `starts` differ within half a block. */
    int shift;        /* An output's weights add up to 1 << shift; torch's only nearly. */
    bool identity;    /* Output i is input i; `starts` and `weights` are there all the same. */
    int32_t *starts;  /* Padded to whole blocks. */
    int16_t *weights; /* [block][pair][output in block][2] */
} Taps;

enum { PAIR_STEP = 2 * TAP_BLOCK };

/* The first pair of an output's weights. The next is PAIR_STEP further on. */
INLINE int16_t *weights_of(const Taps *taps, int output) {
    size_t block = output / TAP_BLOCK;
    return taps->weights + block * taps->pairs * PAIR_STEP + output % TAP_BLOCK * 2;
}

Cause compute_taps(Scratch *scratch, Slot slot, const Axis *axis, Filter filter, Taps *taps);

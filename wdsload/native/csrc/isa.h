/* The inner loops, once per instruction set. All versions give identical results. */
#pragma once

#include "taps.h"

/* Loops may read READ_SLACK bytes past their last tap, and round up the length of lines to
 * LINE_STEP and the number of grey rows to ROW_STEP. */
enum { READ_SLACK = 128, LINE_STEP = 32, ROW_STEP = 4 };

/* Up to this spread of taps, AVX2 is faster at three grey rows than at one of RGBX. */
enum { CLOSE_SPREAD = 12 };

/* Resize `count` rows horizontally. Row y becomes one line per channel, `line` bytes apart,
 * starting at to + y * channels * line. */
typedef void Across(const uint8_t *from, size_t stride, int count, const Taps *taps, uint8_t *to,
                    size_t line);

/* Bits after the point: of levels in a blur, in a texture and in a sample of it, and of places. */
enum { FINE_BITS = 6, TEXEL_BITS = 7, SAMPLE_BITS = 5, PLACE_BITS = 24, PHASE_BITS = 8 };
enum { PHASE_COUNT = 1 << PHASE_BITS, QUANTILE_COUNT = 4096 };

/* For each place between two pixels, the weight of each tap, once for each of four channels. They
 * add up to 1 << 14. */
typedef int16_t Phases[PHASE_COUNT][16] __attribute__((aligned(32)));

/* RGBX pixels to interpolate between. */
typedef struct {
    const int16_t *texels;
    size_t stride;
    Phases *phases;
    int taps; /* 2 or 4, each way. */
    int16_t rounding;
} Texture;

typedef struct {
    int64_t x, y, step_x, step_y;
} Walk;

/* Weights have YUV_BITS after the point. */
enum { YUV_BITS = 13 };

typedef struct {
    int16_t black, luma, red_v, green_u, green_v, blue_u;
} YuvMatrix;

/* Part of a frame's row. Chroma has its nearest line, and the next nearest to mix in. */
typedef struct {
    const uint8_t *luma, *u[2], *v[2];
    int depth;
    bool is_halved, ends_row;
} YuvLine;

INLINE uint32_t scramble(uint32_t bits) {
    bits = (bits ^ bits >> 16) * 0x9E3779B1;
    bits = (bits ^ bits >> 16) * 0x85EBCA77;
    return bits ^ bits >> 16;
}

typedef struct {
    const char *name;
    bool prefers_planes; /* Up to CLOSE_SPREAD. */
    Across *across_grey, *across_rgbx;
    /* An RGBX row becomes three lines. */
    void (*split)(const uint8_t *from, int width, uint8_t *to, size_t line);
    /* A frame's row becomes three lines of exactly `width` pixels. */
    void (*from_yuv)(const YuvLine *from, const YuvMatrix *matrix, int width, uint8_t *to,
                     size_t line);
    /* Mix 2 * pairs lines, `stride` bytes apart, into one. */
    void (*down)(const uint8_t *from, size_t stride, const int16_t *weights, int pairs, int shift,
                 int width, uint8_t *to);
    /* These write exactly `width` pixels. */
    void (*to_grey)(const uint8_t *const lines[3], int width, uint8_t *to);
    void (*to_floats)(const uint8_t *line, int width, float scale, float bias, float *to);
    /* As to_floats, past the cache where it can. Other cores see the result after end_stream. */
    void (*stream_floats)(const uint8_t *line, int width, float scale, float bias, float *to);
    void (*end_stream)(void);
    void (*interleave)(const uint8_t *const lines[3], int width, uint8_t *to);
    void (*interleave_floats)(const uint8_t *const lines[3], int width, const float *scale,
                              const float *bias, float *to);
    /* To float16, or to bfloat16 if `brain`. */
    void (*to_halves)(const float *floats, int count, bool brain, uint16_t *to);
    /* Copy up to the first 0xFF, and return how many bytes that was. May copy more of `size`. */
    size_t (*copy_until_ff)(const uint8_t *from, size_t size, uint8_t *to);

    void (*look_up)(const uint8_t table[256], size_t count, uint8_t *levels);
    void (*flip_bits)(uint8_t bits, size_t count, uint8_t *levels);
    /* Multiply each level's distance from `base` by the factor. */
    void (*blend)(const uint8_t *base, float factor, bool rounds, size_t count, uint8_t *levels);
    void (*to_tensor_grey)(const uint8_t *const lines[3], int width, uint8_t *to);
    uint32_t (*sum)(const uint8_t *levels, int count);
    void (*extremes)(const uint8_t *levels, size_t count, uint8_t *lowest, uint8_t *highest);
    /* Through Pillow's HSV, of 8 bits each. */
    void (*turn_hue)(uint8_t *red, uint8_t *green, uint8_t *blue, size_t count, uint8_t turn);
    void (*turn_fine_hue)(uint8_t *red, uint8_t *green, uint8_t *blue, size_t count, uint16_t turn);
    void (*smooth)(const uint8_t *row, size_t stride, size_t count, uint8_t *to);
    void (*reverse)(const uint8_t *row, int width, uint8_t *to);
    /* To and from levels with FINE_BITS. */
    void (*widen)(const uint8_t *plane, size_t width, size_t height, int16_t *to, size_t stride);
    void (*narrow)(const int16_t *fine, size_t stride, size_t width, size_t height, uint8_t *to);
    /* Weight i is for both pixels i steps from the centre, and they add up to 1 << 14. Unless
     * `rounding` is 0, it is added and the results are cut to whole levels. */
    void (*convolve)(const int16_t *centre, ptrdiff_t step, const int16_t *weights, int radius,
                     int rounding, size_t count, int16_t *to);
    void (*to_texels)(const uint8_t *const lines[3], int width, int16_t *to);
    /* RGBX pixels along a walk of first taps. May write three more. */
    void (*sample)(const Texture *texture, Walk walk, int count, uint8_t *to);
    /* Each value is the sum of two quantiles, picked by the scrambled counter. */
    void (*noise)(const float *quantiles, uint32_t counter, int count, float *to);
} Isa;

extern const Isa ISA_SCALAR, ISA_AVX2, ISA_NEON;

/* The best that this processor runs, unless use_isa chose another. */
extern const Isa *isa;

/* Returns false if this processor has no such instruction set. */
bool use_isa(const char *name);

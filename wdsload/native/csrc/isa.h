/* The inner loops, once per instruction set. All versions give identical results. */
#pragma once

#include "taps.h"

/* Loops may read READ_SLACK bytes past their last tap, and round up the length of lines to
 * LINE_STEP and the number of grey rows to ROW_STEP. */
enum { READ_SLACK = 128, LINE_STEP = 32, ROW_STEP = 4 };

/* Up to this spread of taps, splitting RGBX and resizing it as three grey rows is faster. */
enum { CLOSE_SPREAD = 12 };

/* Resize `count` rows horizontally. Row y becomes one line per channel, `line` bytes apart,
 * starting at to + y * channels * line. */
typedef void Across(const uint8_t *from, size_t stride, int count, const Taps *taps, uint8_t *to,
                    size_t line);

typedef struct {
    const char *name;
    Across *across_grey, *across_rgbx;
    /* An RGBX row becomes three lines. NULL where that gains nothing. */
    void (*split)(const uint8_t *from, int width, uint8_t *to, size_t line);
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
    /* Copy up to the first 0xFF, and return how many bytes that was. May copy more of `size`. */
    size_t (*copy_until_ff)(const uint8_t *from, size_t size, uint8_t *to);
} Isa;

extern const Isa ISA_SCALAR, ISA_AVX2, ISA_NEON;

/* The best that this processor runs, unless use_isa chose another. */
extern const Isa *isa;

/* Returns false if this processor has no such instruction set. */
bool use_isa(const char *name);

/* Write finished levels into a batch, in its layout and type. */
#pragma once

#include "common.h"

typedef enum { LEVELS, FLOAT32, FLOAT16, BFLOAT16, LABELS32, LABELS64 } ValueType;

/* See patches.py. A width of 0 leaves the image whole. */
typedef struct {
    int width, height, merge, copies;
} Patches;

/* See renditions.py. */
typedef struct {
    int channels, planar, fill, fast_scale, is_mask;
    float scale[3], bias[3];
    Patches patches;
    ValueType type;
    bool past_cache; /* For floats that would only push the decoder out of it. */
} Options;

/* The place of one image. */
typedef struct {
    void *values;
    int width, height;
    const Options *options;
} Output;

/* Write `count` pixels, from pixel number `at` on. Call end_output after the last. */
void write_pixels(const Output *output, const uint8_t *const lines[3], size_t at, int count);
void end_output(const Output *output);

/* Whether an image of this size is cut without a rest, into at most `room` values. */
bool fits_output(const Options *options, int width, int height, int64_t room);

/* Write a whole image as patches. Call end_output after it. */
Cause write_patches(Scratch *scratch, const Output *output, const uint8_t *const planes[3]);

/* Write row `y` of a mask. */
void write_labels(const Output *output, const int32_t *labels, size_t y);

/* These write the part of the box that is inside. */
void erase_box(const Output *output, Box box, const double values[3]);
void fill_with_noise(const Output *output, Box box, uint32_t seed);

/* A box of pixels, handed over from top to bottom a few rows at a time. */
#pragma once

#include "common.h"

/* With PLANES, a row is a line for each channel, and each line lies a stride after the last. */
enum { GREY = 1, PLANES = 3, RGBX = 4 };

typedef struct Rows Rows;
struct Rows {
    int bands; /* Bytes per pixel: GREY, PLANES or RGBX. */
    int lead;  /* Pixels written before the box's first, where a decoder cannot start there. */
    int span;  /* All pixels written per row. */
    Cause (*read)(Rows *rows, uint8_t *to, size_t stride, int count);
    void *state;
};

/* Decoded pixels in memory. Steps are in bytes, and may be negative. */
typedef struct {
    const uint8_t *origin;
    ptrdiff_t step_x, step_y, step_channel;
    int bands; /* GREY, RGBX, or 3 for RGB. */
} Pixels;

/* Read a box of `pixels`, which serves as the cursor and so must outlive `rows`. */
Rows rows_of_pixels(Pixels *pixels, Box box);

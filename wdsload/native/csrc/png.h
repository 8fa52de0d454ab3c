/* What the parts of the PNG code share. */
#pragma once

#include "image.h"

enum { PNG_GREY = 0, PNG_RGB = 2, PNG_PALETTE = 3, PNG_GREY_ALPHA = 4, PNG_RGBA = 6 };

typedef struct {
    const uint8_t *bytes;
    size_t size;
} Chunk;

typedef struct {
    int depth, colour, interlaced;
    int pixel_bits;
    Chunk palette, transparency;
    size_t first_data, data_size; /* The first IDAT chunk's place, and the size of them all. */

    int bands;
    bool as_mask;
    bool uses_colours;
    uint8_t colours[256][RGBX]; /* What each index or grey level looks like on white. */

    uint8_t *samples; /* Rows of `stride` bytes, each after a byte for its filter. */
    size_t stride;
    int unfiltered; /* Rows done so far. */
    int x, y;       /* Where reading goes on. */
} Png;

/* Undo the filters of rows `start` to `stop` in place. May touch 8 bytes after the last. */
void unfilter_rows(uint8_t *samples, size_t stride, int pixel_bits, int start, int stop);

/* Choose `bands`, and fill `colours` if the image needs them. */
void prepare_colours(Png *png);

/* Convert part of an unfiltered row to `bands` levels per pixel, on white. */
void convert_row(const Png *png, const uint8_t *row, int x, int width, uint8_t *to);

/* Part of a row of one sample a pixel, as bytes or, from 16 bits, as 32-bit integers. */
void copy_labels(const Png *png, const uint8_t *row, int x, int width, uint8_t *to);

/* Sample `x` of a row of samples of at most 8 bits. */
INLINE unsigned packed_sample(const uint8_t *row, size_t x, int depth) {
    return row[x * depth / 8] >> (8 - depth - x * depth % 8) & ((1u << depth) - 1);
}

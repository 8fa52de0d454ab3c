/* Loops that compilers vectorise well. Each isa_*.c defines TARGET and compiles its own copy. */
#pragma once

#include "isa.h"

/* Pillow's weights for mode L. */
TARGET static void to_grey(const uint8_t *const lines[3], int width, uint8_t *restrict to) {
    const uint8_t *red = lines[0], *green = lines[1], *blue = lines[2];
    for (int x = 0; x < width; x++) {
        to[x] = (red[x] * 19595 + green[x] * 38470 + blue[x] * 7471 + 32768) >> 16;
    }
}

TARGET static void to_floats(const uint8_t *line, int width, float scale, float bias,
                             float *restrict to) {
    for (int x = 0; x < width; x++) {
        to[x] = line[x] * scale + bias;
    }
}

TARGET static void interleave(const uint8_t *const lines[3], int width, uint8_t *restrict to) {
    const uint8_t *red = lines[0], *green = lines[1], *blue = lines[2];
    for (size_t x = 0; x < (size_t)width; x++) {
        to[3 * x] = red[x];
        to[3 * x + 1] = green[x];
        to[3 * x + 2] = blue[x];
    }
}

TARGET static void interleave_floats(const uint8_t *const lines[3], int width, const float *scale,
                                     const float *bias, float *restrict to) {
    const uint8_t *red = lines[0], *green = lines[1], *blue = lines[2];
    for (size_t x = 0; x < (size_t)width; x++) {
        to[3 * x] = red[x] * scale[0] + bias[0];
        to[3 * x + 1] = green[x] * scale[1] + bias[1];
        to[3 * x + 2] = blue[x] * scale[2] + bias[2];
    }
}

static size_t copy_until_ff_in_libc(const uint8_t *from, size_t size, uint8_t *to) {
    const uint8_t *found = memchr(from, 0xFF, size);
    size = found ? (size_t)(found - from) : size;
    memcpy(to, from, size);
    return size;
}

static inline void end_no_stream(void) {}

/* The members of an Isa that every file defines under the same names. */
#define COMMON_LOOPS                                                                          \
    .across_grey = across_grey, .across_rgbx = across_rgbx, .down = down, .to_grey = to_grey, \
    .to_floats = to_floats, .interleave = interleave, .interleave_floats = interleave_floats

#define PLAIN_EXTRAS \
    .stream_floats = to_floats, .end_stream = end_no_stream, .copy_until_ff = copy_until_ff_in_libc

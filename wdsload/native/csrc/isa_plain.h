/* Loops that compilers vectorise well. Each isa_*.c defines TARGET and compiles its own copy. */
#pragma once

#include "isa.h"

/* Pillow's weights for mode L. */
TARGET static void to_grey_plainly(const uint8_t *const lines[3], int width, uint8_t *restrict to) {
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

TARGET INLINE uint32_t bits_of(float value) { return load32(&value); }

/* Rounds to the nearest, and ties to even. */
TARGET static void to_halves(const float *floats, int count, bool brain, uint16_t *restrict to) {
    for (int i = 0; brain && i < count; i++) {
        uint32_t bits = bits_of(floats[i]);
        to[i] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    }
    for (int i = 0; !brain && i < count; i++) {
        int32_t bits = bits_of(floats[i]) & INT32_MAX;
        int32_t normal = (bits - ((127 - 15) << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
        /* Next to a half, a float's last bit is worth as much as a tiny float16's. */
        int32_t tiny = bits_of(__builtin_fabsf(floats[i]) + 0.5f) - bits_of(0.5f);
        int32_t is_tiny = -(normal < 1 << 10);
        to[i] = (tiny & is_tiny) | (MIN(normal, 0x7C00) & ~is_tiny) |
                (bits_of(floats[i]) >> 16 & 0x8000);
    }
}

static inline void split_plainly(const uint8_t *from, int width, uint8_t *to, size_t line) {
    uint8_t *restrict red = to, *restrict green = to + line, *restrict blue = to + 2 * line;
    for (size_t x = 0; x < (size_t)width; x++) {
        red[x] = from[4 * x];
        green[x] = from[4 * x + 1];
        blue[x] = from[4 * x + 2];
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
#define COMMON_LOOPS                                                                              \
    .across_grey = across_grey, .across_rgbx = across_rgbx, .down = down, .to_floats = to_floats, \
    .interleave = interleave, .interleave_floats = interleave_floats, .to_halves = to_halves

#define PLAIN_EXTRAS                                                                    \
    .split = split_plainly, .to_grey = to_grey_plainly, .to_texels = to_texels_plainly, \
    .stream_floats = to_floats, .end_stream = end_no_stream,                            \
    .copy_until_ff = copy_until_ff_in_libc

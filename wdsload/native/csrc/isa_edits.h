/* The loops of edits, for each isa_*.c to compile. It defines TARGET, a vector of `Words` and
 * `scaled`, their rounded product with 15 bits after the point. */
#pragma once

#include "isa.h"

INLINE uint16_t high_product(uint16_t a, uint16_t b) { return (uint32_t)a * b >> 16; }

/* Pillow's Image.blend. Unless it rounds to the nearest level, it rounds down. */
TARGET static void blend(const uint8_t *base, float factor, bool rounds, size_t count,
                         uint8_t *restrict levels) {
    const float half = rounds ? 0.5f : 0;
    for (size_t i = 0; i < count; i++) {
        int level = (int)(base[i] + factor * (levels[i] - base[i]) + half);
        levels[i] = MIN(MAX(level, 0), 255);
    }
}

/* torchvision's on tensors, which rounds down. Its weights add up to just under 1. */
TARGET static void to_tensor_grey(const uint8_t *const lines[3], int width, uint8_t *restrict to) {
    const uint8_t *red = lines[0], *green = lines[1], *blue = lines[2];
    for (ptrdiff_t x = 0; x < width; x++) {
        to[x] = (int)(red[x] * 0.2989f + green[x] * 0.587f + blue[x] * 0.114f);
    }
}

TARGET static void flip_bits(uint8_t bits, size_t count, uint8_t *levels) {
    for (size_t i = 0; i < count; i++) {
        levels[i] ^= bits;
    }
}

TARGET static uint32_t sum(const uint8_t *levels, int count) {
    uint32_t total = 0;
    for (int i = 0; i < count; i++) {
        total += levels[i];
    }
    return total;
}

TARGET static void extremes(const uint8_t *levels, size_t count, uint8_t *lowest,
                            uint8_t *highest) {
    uint8_t low = 255, high = 0;
    for (size_t i = 0; i < count; i++) {
        low = MIN(low, levels[i]);
        high = MAX(high, levels[i]);
    }
    *lowest = low;
    *highest = high;
}

INLINE int16_t least(int16_t a, int16_t b) { return MIN(a, b); }
INLINE int16_t most(int16_t a, int16_t b) { return MAX(a, b); }
INLINE int16_t distance(int16_t a, int16_t b) { return most(a - b, b - a); }

/* The hue in units of which `chroma` make a sixth of a turn. */
INLINE int16_t hue_of(int16_t red, int16_t green, int16_t blue, int16_t top, int16_t chroma) {
    int16_t near_red = green - blue + (green < blue ? (int16_t)(6 * chroma) : 0);
    int16_t near_green = blue - red + 2 * chroma, near_blue = red - green + 4 * chroma;
    int16_t other = green == top ? near_green : near_blue;
    return red == top ? near_red : other;
}

/* How far a hue takes a channel below the top one: from 0 to `sixth`, which is its unit. */
INLINE int16_t drop_of(int channel, int16_t hue, int16_t sixth) {
    int16_t drop = channel == 0 ? 2 * sixth - distance(hue, 3 * sixth)
                                : distance(hue, 2 * channel * sixth) - sixth;
    return least(most(drop, 0), sixth);
}

INLINE uint8_t lowered(int16_t top, uint16_t depth, int16_t drop) {
    return top - high_product(high_product(depth, drop * 257) + 128, 257);
}

TARGET static void turn_hue(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue,
                            size_t count, uint8_t turn) {
    for (size_t i = 0; i < count; i++) {
        uint8_t r = red[i], g = green[i], b = blue[i];
        uint8_t upper = MAX(r, g), top = MAX(upper, b), lower = MIN(r, g);
        uint8_t chroma = top - MIN(lower, b), wide = MAX(chroma, 1), tall = MAX(top, 1);
        int16_t stored = (int)(hue_of(r, g, b, top, chroma) * 42.5f / wide);
        uint16_t saturation = (int)((float)(uint16_t)(chroma * 255) / tall);
        int16_t hue = ((stored + turn) & 255) * 6;
        uint16_t depth = top * saturation;
        red[i] = lowered(top, depth, drop_of(0, hue, 255));
        green[i] = lowered(top, depth, drop_of(1, hue, 255));
        blue[i] = lowered(top, depth, drop_of(2, hue, 255));
    }
}

/* From sixteenths, as torchvision makes levels of floats: times 256 / 255, rounded down. */
INLINE uint8_t from_sixteenths(uint16_t fine) { return (uint16_t)(fine + (fine >> 8)) >> 4; }

TARGET static void turn_fine_hue(uint8_t *restrict red, uint8_t *restrict green,
                                 uint8_t *restrict blue, size_t count, uint16_t turn) {
    for (size_t i = 0; i < count; i++) {
        int16_t r = red[i] << 4, g = green[i] << 4, b = blue[i] << 4;
        int16_t top = most(most(r, g), b), chroma = top - least(least(r, g), b), whole = 6 * chroma;
        int16_t hue = hue_of(r, g, b, top, chroma) - whole + high_product(whole, turn);
        hue += hue < 0 ? whole : 0;
        red[i] = from_sixteenths(top - drop_of(0, hue, chroma));
        green[i] = from_sixteenths(top - drop_of(1, hue, chroma));
        blue[i] = from_sixteenths(top - drop_of(2, hue, chroma));
    }
}

/* Pillow's ImageFilter.SMOOTH. */
TARGET static void smooth(const uint8_t *row, size_t stride, size_t count, uint8_t *restrict to) {
    const uint8_t *above = row - stride - 1, *middle = row - 1, *below = row + stride - 1;
    for (size_t i = 0; i < count; i++) {
        uint16_t total = above[i] + above[i + 1] + above[i + 2] + middle[i] + 5 * middle[i + 1] +
                         middle[i + 2] + below[i] + below[i + 1] + below[i + 2] + 6;
        to[i] = high_product(total, 65536 / 13 + 1);
    }
}

TARGET static void reverse(const uint8_t *row, int width, uint8_t *restrict to) {
    for (ptrdiff_t x = 0; x < width; x++) {
        to[x] = row[width - 1 - x];
    }
}

TARGET static void widen_levels(const uint8_t *plane, size_t width, size_t height,
                                int16_t *restrict to, size_t stride) {
    for (size_t y = 0; y < height; y++, plane += width, to += stride) {
        for (size_t x = 0; x < width; x++) {
            to[x] = plane[x] << FINE_BITS;
        }
    }
}

TARGET static void narrow_levels(const int16_t *fine, size_t stride, size_t width, size_t height,
                                 uint8_t *restrict to) {
    for (size_t y = 0; y < height; y++, fine += stride, to += width) {
        for (size_t x = 0; x < width; x++) {
            to[x] = least((int16_t)(fine[x] + (1 << (FINE_BITS - 1))) >> FINE_BITS, 255);
        }
    }
}

/* Unsigned, since what pads a line is arbitrary and may overflow. */
TARGET INLINE Words load_words(const int16_t *from) {
    Words words;
    memcpy(&words, from, sizeof words);
    return words;
}

TARGET INLINE void convolve_by(int radius, const int16_t *centre, ptrdiff_t step,
                               const int16_t *restrict weights, int rounding, size_t count,
                               int16_t *restrict to) {
    enum { LANES = sizeof(Words) / sizeof(int16_t), VECTORS = LINE_STEP / LANES };
    const Words half = (Words){0} + (uint16_t)rounding;
    const Words kept = (Words){0} + (uint16_t)(0xFFFF << (rounding ? FINE_BITS : 0));
    for (size_t x = 0; x < count; x += LINE_STEP) {
        Words sums[VECTORS] = {0};
        const int16_t *before = centre + x, *after = before;
        for (int tap = 0; tap <= radius; tap++, before -= step, after += step) {
            Words weight = (Words){0} + (uint16_t)weights[tap];
            for (int i = 0; i < VECTORS; i++) {
                Words pair = load_words(before + i * LANES) + load_words(after + i * LANES);
                sums[i] += scaled(pair, weight);
            }
        }
        for (int i = 0; i < VECTORS; i++) {
            Words rounded = (sums[i] + half) & kept;
            memcpy(to + x + i * LANES, &rounded, sizeof rounded);
        }
    }
}

TARGET static void convolve(const int16_t *centre, ptrdiff_t step, const int16_t *weights,
                            int radius, int rounding, size_t count, int16_t *to) {
    /* A constant radius lets the compiler unroll the usual cases. */
    if (radius == 1) {
        convolve_by(1, centre, step, weights, rounding, count, to);
    } else if (radius == 2) {
        convolve_by(2, centre, step, weights, rounding, count, to);
    } else if (radius == 4) {
        convolve_by(4, centre, step, weights, rounding, count, to);
    } else {
        convolve_by(radius, centre, step, weights, rounding, count, to);
    }
}

TARGET static void to_texels_plainly(const uint8_t *const lines[3], int width,
                                     int16_t *restrict to) {
    const uint8_t *red = lines[0], *green = lines[1], *blue = lines[2];
    for (size_t x = 0; x < (size_t)width; x++) {
        to[4 * x] = red[x] << TEXEL_BITS;
        to[4 * x + 1] = green[x] << TEXEL_BITS;
        to[4 * x + 2] = blue[x] << TEXEL_BITS;
        to[4 * x + 3] = 255 << TEXEL_BITS;
    }
}

/* One output's first tap and its two rows of weights. */
typedef struct {
    const int16_t *texels, *across, *down;
} Footprint;

INLINE Footprint take_step(const Texture *texture, Walk *walk) {
    enum { SHIFT = PLACE_BITS - PHASE_BITS };
    Footprint footprint = {texture->texels + (walk->y >> PLACE_BITS) * texture->stride +
                               (walk->x >> PLACE_BITS) * 4,
                           (*texture->phases)[walk->x >> SHIFT & (PHASE_COUNT - 1)],
                           (*texture->phases)[walk->y >> SHIFT & (PHASE_COUNT - 1)]};
    walk->x += walk->step_x;
    walk->y += walk->step_y;
    return footprint;
}

TARGET static void noise(const float *quantiles, uint32_t counter, int count, float *restrict to) {
    for (int i = 0; i < count; i++) {
        uint32_t bits = scramble(counter + i);
        to[i] = quantiles[(int)(bits % QUANTILE_COUNT)] +
                quantiles[(int)((bits >> 16) % QUANTILE_COUNT)];
    }
}

#define EDIT_LOOPS                                                                                \
    .look_up = look_up, .flip_bits = flip_bits, .blend = blend, .sum = sum, .extremes = extremes, \
    .turn_hue = turn_hue, .turn_fine_hue = turn_fine_hue, .smooth = smooth, .reverse = reverse,   \
    .widen = widen_levels, .narrow = narrow_levels, .convolve = convolve, .sample = sample,       \
    .noise = noise, .to_tensor_grey = to_tensor_grey

/* The inner loops in plain C: the definition that the other versions must match. */
#define TARGET
#include "isa_plain.h"

typedef uint16_t Words __attribute__((vector_size(16)));

INLINE int16_t scaled_word(int16_t value, int16_t weight) {
    return (int16_t)((value * weight + (1 << 14)) >> 15);
}

INLINE Words scaled(Words values, Words weights) {
    for (size_t i = 0; i < sizeof values / sizeof values[0]; i++) {
        values[i] = scaled_word(values[i], weights[i]);
    }
    return values;
}

#include "isa_edits.h"
#include "isa_yuv.h"

INLINE uint8_t weighted_level(const uint8_t *from, size_t step, const int16_t *weights, int pairs,
                              int shift) {
    int32_t sum = 1 << (shift - 1);
    for (int pair = 0; pair < pairs; pair++, from += 2 * step, weights += PAIR_STEP) {
        sum += from[0] * weights[0] + from[step] * weights[1];
    }
    return (uint8_t)MIN(MAX(sum >> shift, 0), 255);
}

INLINE void across(const uint8_t *from, size_t stride, int count, const Taps *taps, int bands,
                   uint8_t *restrict to, size_t line) {
    int channels = MIN(bands, 3);
    for (int y = 0; y < count; y++, from += stride, to += channels * line) {
        for (int x = 0; x < taps->count; x++) {
            for (int channel = 0; channel < channels; channel++) {
                to[channel * line + x] =
                    weighted_level(from + taps->starts[x] * bands + channel, bands,
                                   weights_of(taps, x), taps->pairs, taps->shift);
            }
        }
    }
}

static void across_grey(const uint8_t *from, size_t stride, int count, const Taps *taps,
                        uint8_t *to, size_t line) {
    across(from, stride, count, taps, 1, to, line);
}

static void across_rgbx(const uint8_t *from, size_t stride, int count, const Taps *taps,
                        uint8_t *to, size_t line) {
    across(from, stride, count, taps, 4, to, line);
}

static void down(const uint8_t *from, size_t stride, const int16_t *weights, int pairs, int shift,
                 int width, uint8_t *restrict to) {
    for (int x = 0; x < width; x++) {
        to[x] = weighted_level(from + x, stride, weights, pairs, shift);
    }
}

static void look_up(const uint8_t table[256], size_t count, uint8_t *restrict levels) {
    for (size_t i = 0; i < count; i++) {
        levels[i] = table[levels[i]];
    }
}

static void sample(const Texture *texture, Walk walk, int count, uint8_t *restrict to) {
    for (int i = 0; i < count; i++, to += 4) {
        Footprint at = take_step(texture, &walk);
        for (int channel = 0; channel < 4; channel++) {
            int total = texture->rounding;
            for (int x = channel; x < 4 * texture->taps; x += 4) {
                int column = 0;
                for (int y = 0; y < texture->taps; y++) {
                    column += scaled_word(at.texels[y * texture->stride + x], at.down[4 * y]);
                }
                total += scaled_word(column, at.across[x]);
            }
            to[channel] = MIN(MAX(total >> SAMPLE_BITS, 0), 255);
        }
    }
}

const Isa ISA_SCALAR = {.name = "scalar", COMMON_LOOPS, EDIT_LOOPS, PLAIN_EXTRAS,
                      .from_yuv = from_yuv};

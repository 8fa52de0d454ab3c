/* The inner loops for 64-bit ARM. */
#ifdef __aarch64__

#include <arm_neon.h>

#define TARGET
#include "isa_plain.h"

typedef uint16x8_t Words;

INLINE Words scaled(Words values, Words weights) {
    return (Words)vqrdmulhq_s16((int16x8_t)values, (int16x8_t)weights);
}

#include "isa_edits.h"
#include "isa_yuv.h"

INLINE int16x8_t widen(uint8x8_t levels) { return vreinterpretq_s16_u16(vmovl_u8(levels)); }

INLINE int16x4_t repeat_pair(const int16_t *weights) {
    return vreinterpret_s16_u32(vdup_n_u32(load32(weights)));
}

/* Eight sums become eight levels, rounded and clamped. */
INLINE uint8x8_t to_levels(int32x4_t low, int32x4_t high, int shift) {
    int32x4_t right = vdupq_n_s32(-shift);
    return vqmovun_s16(
        vcombine_s16(vqmovn_s32(vrshlq_s32(low, right)), vqmovn_s32(vrshlq_s32(high, right))));
}

static void across_rgbx(const uint8_t *from, size_t stride, int count, const Taps *taps,
                        uint8_t *restrict to, size_t line) {
    const int pairs = taps->pairs, shift = taps->shift;
    for (int y = 0; y < count; y++, from += stride, to += 3 * line) {
        for (int x = 0; x < taps->count; x += TAP_BLOCK) {
            const int16_t *weights = weights_of(taps, x);
            int32x4_t sums[TAP_BLOCK] = {0};
            for (int pair = 0; pair < pairs; pair++, weights += PAIR_STEP) {
                for (int i = 0; i < TAP_BLOCK; i++) {
                    int16x8_t pixels = widen(vld1_u8(from + taps->starts[x + i] * 4 + pair * 8));
                    int16x4_t both = repeat_pair(weights + 2 * i);
                    sums[i] = vmlal_lane_s16(sums[i], vget_low_s16(pixels), both, 0);
                    sums[i] = vmlal_high_lane_s16(sums[i], pixels, both, 1);
                }
            }
            uint8x8x2_t left =
                vuzp_u8(to_levels(sums[0], sums[1], shift), to_levels(sums[2], sums[3], shift));
            uint8x8x2_t right =
                vuzp_u8(to_levels(sums[4], sums[5], shift), to_levels(sums[6], sums[7], shift));
            vst1_u8(to + x, vuzp1_u8(left.val[0], right.val[0]));
            vst1_u8(to + line + x, vuzp1_u8(left.val[1], right.val[1]));
            vst1_u8(to + 2 * line + x, vuzp2_u8(left.val[0], right.val[0]));
        }
    }
}

/* Adds a pair of taps to each of four outputs. */
INLINE int32x4_t add_grey_pairs(int32x4_t sums, const uint8_t *row, const int32_t *starts,
                                const int16_t *weights) {
    uint16x4_t pairs = {load16(row + starts[0]), load16(row + starts[1]), load16(row + starts[2]),
                        load16(row + starts[3])};
    int16x8_t levels = widen(vreinterpret_u8_u16(pairs)), factors = vld1q_s16(weights);
    return vaddq_s32(sums, vpaddq_s32(vmull_s16(vget_low_s16(levels), vget_low_s16(factors)),
                                      vmull_high_s16(levels, factors)));
}

static void across_grey(const uint8_t *from, size_t stride, int count, const Taps *taps,
                        uint8_t *restrict to, size_t line) {
    for (int y = 0; y < count; y++, from += stride, to += line) {
        for (int x = 0; x < taps->count; x += TAP_BLOCK) {
            const int16_t *weights = weights_of(taps, x);
            int32x4_t low = vdupq_n_s32(0), high = low;
            for (int pair = 0; pair < taps->pairs; pair++, weights += PAIR_STEP) {
                low = add_grey_pairs(low, from + 2 * pair, taps->starts + x, weights);
                high = add_grey_pairs(high, from + 2 * pair, taps->starts + x + 4, weights + 8);
            }
            vst1_u8(to + x, to_levels(low, high, taps->shift));
        }
    }
}

static void down(const uint8_t *from, size_t stride, const int16_t *weights, int pairs, int shift,
                 int width, uint8_t *restrict to) {
    for (int x = 0; x < width; x += 16) {
        int32x4_t a = vdupq_n_s32(0), b = a, c = a, d = a;
        for (int tap = 0; tap < 2 * pairs; tap++) {
            uint8x16_t levels = vld1q_u8(from + tap * stride + x);
            int16x8_t left = widen(vget_low_u8(levels)), right = widen(vget_high_u8(levels));
            int16_t weight = weights[tap / 2 * PAIR_STEP + tap % 2];
            a = vmlal_n_s16(a, vget_low_s16(left), weight);
            b = vmlal_high_n_s16(b, left, weight);
            c = vmlal_n_s16(c, vget_low_s16(right), weight);
            d = vmlal_high_n_s16(d, right, weight);
        }
        vst1q_u8(to + x, vcombine_u8(to_levels(a, b, shift), to_levels(c, d, shift)));
    }
}

static void look_up(const uint8_t table[256], size_t count, uint8_t *levels) {
    const uint8x16x4_t first = vld1q_u8_x4(table), second = vld1q_u8_x4(table + 64);
    const uint8x16x4_t third = vld1q_u8_x4(table + 128), fourth = vld1q_u8_x4(table + 192);
    size_t i = 0;
    for (; i + 16 <= count; i += 16) {
        uint8x16_t at = vld1q_u8(levels + i);
        vst1q_u8(levels + i, vqtbl4q_u8(first, at) | vqtbl4q_u8(second, at ^ 64) |
                                 vqtbl4q_u8(third, at ^ 128) | vqtbl4q_u8(fourth, at ^ 192));
    }
    for (; i < count; i++) {
        levels[i] = table[levels[i]];
    }
}

INLINE void sample_by(int taps, Texture texture, Walk walk, int count, uint8_t *restrict to) {
    for (int i = 0; i < count; i++, to += 4) {
        Footprint at = take_step(&texture, &walk);
        int16x8_t total = vdupq_n_s16(0);
        for (int x = 0; x < 4 * taps; x += 8) {
            int16x8_t columns = vdupq_n_s16(0);
            for (int y = 0; y < taps; y++) {
                columns +=
                    vqrdmulhq_n_s16(vld1q_s16(at.texels + y * texture.stride + x), at.down[4 * y]);
            }
            total += vqrdmulhq_s16(columns, vld1q_s16(at.across + x));
        }
        total += vextq_s16(total, total, 4) + vdupq_n_s16(texture.rounding);
        uint8x8_t levels = vqshrun_n_s16(total, SAMPLE_BITS);
        memcpy(to, &levels, 4);
    }
}

static void sample(const Texture *texture, Walk walk, int count, uint8_t *to) {
    if (texture->taps == 2) {
        sample_by(2, *texture, walk, count, to);
    } else {
        sample_by(4, *texture, walk, count, to);
    }
}

const Isa ISA_NEON = {.name = "neon", COMMON_LOOPS, EDIT_LOOPS, PLAIN_EXTRAS,
                      .from_yuv = from_yuv};

#endif

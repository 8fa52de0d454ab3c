/* The inner loops for x86-64. Levels are widened to 16 bits and multiplied a pair at a time. */
#ifdef __x86_64__

#include <immintrin.h>

#define TARGET __attribute__((target("avx2")))
#include "isa_plain.h"

#define BOTH_LANES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)

TARGET INLINE __m256i load_lanes(const uint8_t *low, const uint8_t *high) {
    return _mm256_loadu2_m128i((const __m128i *)high, (const __m128i *)low);
}

TARGET INLINE __m256i add_products(__m256i sums, __m256i levels, __m256i weights) {
    return _mm256_add_epi32(sums, _mm256_madd_epi16(levels, weights));
}

TARGET INLINE __m256i repeat_pair(const int16_t *weights) {
    return _mm256_set1_epi32((int)load32(weights));
}

/* In each lane, four vectors of sums become 16 clamped levels. */
TARGET INLINE __m256i to_levels(__m256i a, __m256i b, __m256i c, __m256i d, __m256i shift) {
    return _mm256_packus_epi16(
        _mm256_packs_epi32(_mm256_srav_epi32(a, shift), _mm256_srav_epi32(b, shift)),
        _mm256_packs_epi32(_mm256_srav_epi32(c, shift), _mm256_srav_epi32(d, shift)));
}

/* Four outputs of two rows, a row in each lane: RRRR GGGG BBBB. */
TARGET INLINE __m256i four_rgbx(const uint8_t *upper, const uint8_t *lower, const int32_t *starts,
                                const int16_t *weights, int pairs, __m256i half, __m256i shift) {
    const __m256i front = BOTH_LANES(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, -1, -1, -1, -1);
    const __m256i back = BOTH_LANES(8, -1, 12, -1, 9, -1, 13, -1, 10, -1, 14, -1, -1, -1, -1, -1);
    const __m256i by_channel = BOTH_LANES(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m256i sums[4] = {half, half, half, half};
    for (int pair = 0; pair < pairs; pair += 2) {
        for (int i = 0; i < 4; i++) {
            ptrdiff_t at = (ptrdiff_t)starts[i] * 4 + pair * 8;
            const int16_t *own = weights + pair * PAIR_STEP + 2 * i;
            __m256i pixels = load_lanes(upper + at, lower + at);
            sums[i] = add_products(sums[i], _mm256_shuffle_epi8(pixels, front), repeat_pair(own));
            if (pair + 1 < pairs) {
                sums[i] = add_products(sums[i], _mm256_shuffle_epi8(pixels, back),
                                       repeat_pair(own + PAIR_STEP));
            }
        }
    }
    return _mm256_shuffle_epi8(to_levels(sums[0], sums[1], sums[2], sums[3], shift), by_channel);
}

TARGET INLINE void store_rgb(__m128i red_green, __m128i blue, uint8_t *to, size_t line) {
    _mm_storel_epi64((__m128i *)to, red_green);
    _mm_storeh_pi((__m64 *)(to + line), _mm_castsi128_ps(red_green));
    _mm_storel_epi64((__m128i *)(to + 2 * line), blue);
}

TARGET INLINE void across_rgbx_by(int pairs, const uint8_t *from, size_t stride, int count,
                                  const Taps *taps, uint8_t *to, size_t line) {
    const __m256i half = _mm256_set1_epi32(1 << (taps->shift - 1));
    const __m256i shift = _mm256_set1_epi32(taps->shift);
    const int32_t *starts = taps->starts;
    const int width = taps->count;
    for (int y = 0; y < count; y += 2) {
        int next = MIN(y + 1, count - 1);
        const uint8_t *upper = from + y * stride, *lower = from + next * stride;
        uint8_t *to_upper = to + y * 3 * line, *to_lower = to + next * 3 * line;
        const int16_t *weights = taps->weights;
        for (int x = 0; x < width; x += TAP_BLOCK, weights += pairs * PAIR_STEP) {
            __m256i left = four_rgbx(upper, lower, starts + x, weights, pairs, half, shift);
            __m256i right = four_rgbx(upper, lower, starts + x + 4, weights + 8, pairs, half, shift);
            __m256i red_green = _mm256_unpacklo_epi32(left, right);
            __m256i blue = _mm256_unpackhi_epi32(left, right);
            store_rgb(_mm256_castsi256_si128(red_green), _mm256_castsi256_si128(blue),
                      to_upper + x, line);
            store_rgb(_mm256_extracti128_si256(red_green, 1), _mm256_extracti128_si256(blue, 1),
                      to_lower + x, line);
        }
    }
}

TARGET static void across_rgbx(const uint8_t *from, size_t stride, int count, const Taps *taps,
                               uint8_t *to, size_t line) {
    switch (taps->pairs) { /* A constant lets the compiler unroll the usual cases. */
    case 1:
        across_rgbx_by(1, from, stride, count, taps, to, line);
        break;
    case 2:
        across_rgbx_by(2, from, stride, count, taps, to, line);
        break;
    case 3:
        across_rgbx_by(3, from, stride, count, taps, to, line);
        break;
    default:
        across_rgbx_by(taps->pairs, from, stride, count, taps, to, line);
    }
}

/* A pair of neighbouring levels for each of eight outputs, however far apart those start. */
TARGET INLINE __m256i gather_pairs(const uint8_t *row, const int32_t *starts) {
    return _mm256_cvtepu8_epi16(_mm_setr_epi16(
        load16(row + starts[0]), load16(row + starts[1]), load16(row + starts[2]),
        load16(row + starts[3]), load16(row + starts[4]), load16(row + starts[5]),
        load16(row + starts[6]), load16(row + starts[7])));
}

TARGET static void across_grey(const uint8_t *from, size_t stride, int count, const Taps *taps,
                               uint8_t *to, size_t line) {
    const __m256i half = _mm256_set1_epi32(1 << (taps->shift - 1));
    const __m256i shift = _mm256_set1_epi32(taps->shift);
    const int pairs = taps->pairs;
    for (int x = 0; x < taps->count; x += TAP_BLOCK) {
        const int32_t *starts = taps->starts + x;
        const __m256i *weights = (const __m256i *)weights_of(taps, x);
        /* If four outputs start within 15 bytes, one shuffle picks all their pairs. */
        int low = MIN(starts[0], starts[3]), high = MIN(starts[4], starts[7]);
        bool close = MAX(starts[0], starts[3]) - low < 15 && MAX(starts[4], starts[7]) - high < 15;
        __m256i at = _mm256_sub_epi32(_mm256_loadu_si256((const __m256i *)starts),
                                      _mm256_setr_m128i(_mm_set1_epi32(low), _mm_set1_epi32(high)));
        __m256i picks = _mm256_add_epi32(_mm256_or_si256(at, _mm256_slli_epi32(at, 16)),
                                         _mm256_set1_epi32((int)0x80018000));
        for (int y = 0; y < count; y++) {
            const uint8_t *row = from + y * stride;
            __m256i sums = half;
            for (int pair = 0; pair < pairs; pair++, row += 2) {
                __m256i levels = close
                                     ? _mm256_shuffle_epi8(load_lanes(row + low, row + high), picks)
                                     : gather_pairs(row, starts);
                sums = add_products(sums, levels, _mm256_loadu_si256(weights + pair));
            }
            sums = _mm256_srav_epi32(sums, shift);
            __m128i words =
                _mm_packs_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
            _mm_storel_epi64((__m128i *)(to + y * line + x), _mm_packus_epi16(words, words));
        }
    }
}

TARGET INLINE void down_by(int pairs, const uint8_t *from, size_t stride, const int16_t *weights,
                           int shift, int width, uint8_t *restrict to) {
    const __m256i half = _mm256_set1_epi32(1 << (shift - 1)), zero = _mm256_setzero_si256();
    for (int x = 0; x < width; x += LINE_STEP) {
        __m256i a = half, b = half, c = half, d = half;
        for (int pair = 0; pair < pairs; pair++) {
            const uint8_t *row = from + 2 * pair * stride + x;
            __m256i upper = _mm256_loadu_si256((const __m256i *)row);
            __m256i lower = _mm256_loadu_si256((const __m256i *)(row + stride));
            __m256i left = _mm256_unpacklo_epi8(upper, lower);
            __m256i right = _mm256_unpackhi_epi8(upper, lower);
            __m256i both = repeat_pair(weights + pair * PAIR_STEP);
            a = add_products(a, _mm256_unpacklo_epi8(left, zero), both);
            b = add_products(b, _mm256_unpackhi_epi8(left, zero), both);
            c = add_products(c, _mm256_unpacklo_epi8(right, zero), both);
            d = add_products(d, _mm256_unpackhi_epi8(right, zero), both);
        }
        _mm256_storeu_si256((__m256i *)(to + x), to_levels(a, b, c, d, _mm256_set1_epi32(shift)));
    }
}

TARGET static void down(const uint8_t *from, size_t stride, const int16_t *weights, int pairs,
                        int shift, int width, uint8_t *to) {
    switch (pairs) {
    case 1:
        down_by(1, from, stride, weights, shift, width, to);
        break;
    case 2:
        down_by(2, from, stride, weights, shift, width, to);
        break;
    default:
        down_by(pairs, from, stride, weights, shift, width, to);
    }
}

const Isa ISA_AVX2 = ISA_NAMED("avx2", copy_until_ff_in_libc);

#endif

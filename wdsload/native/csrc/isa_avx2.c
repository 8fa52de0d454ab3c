/* The inner loops for x86-64. Levels are widened to 16 bits and multiplied a pair at a time. */
#ifdef __x86_64__

#include <immintrin.h>

#define TARGET __attribute__((target("avx2")))
#include "isa_plain.h"

typedef uint16_t Words __attribute__((vector_size(32)));

TARGET INLINE Words scaled(Words values, Words weights) {
    return (Words)_mm256_mulhrs_epi16((__m256i)values, (__m256i)weights);
}

#include "isa_edits.h"
#include "isa_yuv.h"

#define BOTH_LANES(...) _mm256_setr_epi8(__VA_ARGS__, __VA_ARGS__)
#define BY_CHANNEL BOTH_LANES(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)

TARGET INLINE __m256i load_bytes(const uint8_t *from) {
    return _mm256_loadu_si256((const __m256i *)from);
}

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
    __m256i sums[4] = {half, half, half, half};
    for (ptrdiff_t pair = 0; pair < pairs; pair += 2) {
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
    return _mm256_shuffle_epi8(to_levels(sums[0], sums[1], sums[2], sums[3], shift), BY_CHANNEL);
}

TARGET INLINE void store_halves(__m128i levels, uint8_t *to, size_t line) {
    _mm_storel_epi64((__m128i *)to, levels);
    _mm_storeh_pi((__m64 *)(to + line), _mm_castsi128_ps(levels));
}

TARGET INLINE void store_rgb(__m128i red_green, __m128i blue, uint8_t *to, size_t line) {
    store_halves(red_green, to, line);
    _mm_storel_epi64((__m128i *)(to + 2 * line), blue);
}

TARGET static void across_rgbx(const uint8_t *from, size_t stride, int count, const Taps *taps,
                               uint8_t *restrict to, size_t line) {
    const __m256i half = _mm256_set1_epi32(1 << (taps->shift - 1));
    const __m256i shift = _mm256_set1_epi32(taps->shift);
    const int32_t *starts = taps->starts;
    const int width = taps->count, pairs = taps->pairs;
    for (int y = 0; y < count; y += 2) {
        int next = MIN(y + 1, count - 1);
        const uint8_t *upper = from + y * stride, *lower = from + next * stride;
        uint8_t *to_upper = to + y * 3 * line, *to_lower = to + next * 3 * line;
        const int16_t *weights = taps->weights;
        for (int x = 0; x < width; x += TAP_BLOCK, weights += pairs * PAIR_STEP) {
            __m256i left = four_rgbx(upper, lower, starts + x, weights, pairs, half, shift);
            __m256i right =
                four_rgbx(upper, lower, starts + x + 4, weights + 8, pairs, half, shift);
            __m256i red_green = _mm256_unpacklo_epi32(left, right);
            __m256i blue = _mm256_unpackhi_epi32(left, right);
            store_rgb(_mm256_castsi256_si128(red_green), _mm256_castsi256_si128(blue), to_upper + x,
                      line);
            store_rgb(_mm256_extracti128_si256(red_green, 1), _mm256_extracti128_si256(blue, 1),
                      to_lower + x, line);
        }
    }
}

/* A pair of neighbouring levels for each of eight outputs, however far apart those start. */
TARGET INLINE __m256i gather_pairs(const uint8_t *row, const int32_t *starts) {
    return _mm256_cvtepu8_epi16(_mm_setr_epi16(load16(row + starts[0]), load16(row + starts[1]),
                                               load16(row + starts[2]), load16(row + starts[3]),
                                               load16(row + starts[4]), load16(row + starts[5]),
                                               load16(row + starts[6]), load16(row + starts[7])));
}

/* Eight outputs of four rows at a time. If the taps are `close`, 16 bytes hold two pairs for each
 * of four outputs, and shuffles pick them. */
TARGET INLINE void across_grey_by(int pairs, bool close, const uint8_t *from, size_t stride,
                                  int count, const Taps *taps, uint8_t *restrict to, size_t line) {
    const __m256i half = _mm256_set1_epi32(1 << (taps->shift - 1));
    const __m256i shift = _mm256_set1_epi32(taps->shift);
    const __m256i by_row = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    for (int x = 0; x < taps->count; x += TAP_BLOCK) {
        const int32_t *starts = taps->starts + x;
        const __m256i *weights = (const __m256i *)weights_of(taps, x);
        ptrdiff_t low = MIN(starts[0], starts[3]), high = MIN(starts[4], starts[7]);
        __m256i at = _mm256_sub_epi32(_mm256_loadu_si256((const __m256i *)starts),
                                      _mm256_setr_m128i(_mm_set1_epi32(low), _mm_set1_epi32(high)));
        __m256i front = _mm256_add_epi32(_mm256_or_si256(at, _mm256_slli_epi32(at, 16)),
                                         _mm256_set1_epi32((int)0x80018000));
        __m256i back = _mm256_add_epi16(front, _mm256_set1_epi16(2));
        const uint8_t *rows = from;
        uint8_t *lines = to + x;
        for (int y = 0; y < count; y += ROW_STEP) {
            __m256i sums[ROW_STEP] = {half, half, half, half};
            for (ptrdiff_t pair = 0; pair < pairs; pair += 2) {
                for (int i = 0; i < ROW_STEP; i++) {
                    const uint8_t *row = rows + i * stride + 2 * pair;
                    __m256i bytes = close ? load_lanes(row + low, row + high) : half;
                    __m256i levels =
                        close ? _mm256_shuffle_epi8(bytes, front) : gather_pairs(row, starts);
                    sums[i] = add_products(sums[i], levels, _mm256_loadu_si256(weights + pair));
                    if (pair + 1 < pairs) {
                        levels = close ? _mm256_shuffle_epi8(bytes, back)
                                       : gather_pairs(row + 2, starts);
                        sums[i] =
                            add_products(sums[i], levels, _mm256_loadu_si256(weights + pair + 1));
                    }
                }
            }
            __m256i levels = to_levels(sums[0], sums[1], sums[2], sums[3], shift);
            levels = _mm256_permutevar8x32_epi32(levels, by_row);
            store_halves(_mm256_castsi256_si128(levels), lines, line);
            store_halves(_mm256_extracti128_si256(levels, 1), lines + 2 * line, line);
            rows += ROW_STEP * stride;
            lines += ROW_STEP * line;
        }
    }
}

TARGET static void across_grey(const uint8_t *from, size_t stride, int count, const Taps *taps,
                               uint8_t *to, size_t line) {
    /* A constant number of pairs lets the compiler unroll the usual cases. */
    if (taps->spread > CLOSE_SPREAD) {
        across_grey_by(taps->pairs, false, from, stride, count, taps, to, line);
    } else if (taps->pairs == 1) {
        across_grey_by(1, true, from, stride, count, taps, to, line);
    } else if (taps->pairs == 2) {
        across_grey_by(2, true, from, stride, count, taps, to, line);
    } else if (taps->pairs == 3) {
        across_grey_by(3, true, from, stride, count, taps, to, line);
    } else if (taps->pairs == 4) {
        across_grey_by(4, true, from, stride, count, taps, to, line);
    } else {
        across_grey_by(taps->pairs, true, from, stride, count, taps, to, line);
    }
}

TARGET static void split(const uint8_t *from, int width, uint8_t *to, size_t line) {
    const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    for (ptrdiff_t x = 0; x < width; x += LINE_STEP) {
        const __m256i *pixels = (const __m256i *)(from + 4 * x);
        __m256i a = _mm256_shuffle_epi8(_mm256_loadu_si256(pixels), BY_CHANNEL);
        __m256i b = _mm256_shuffle_epi8(_mm256_loadu_si256(pixels + 1), BY_CHANNEL);
        __m256i c = _mm256_shuffle_epi8(_mm256_loadu_si256(pixels + 2), BY_CHANNEL);
        __m256i d = _mm256_shuffle_epi8(_mm256_loadu_si256(pixels + 3), BY_CHANNEL);
        __m256i left = _mm256_unpacklo_epi32(a, b), right = _mm256_unpacklo_epi32(c, d);
        __m256i channels[3] = {
            _mm256_unpacklo_epi64(left, right), _mm256_unpackhi_epi64(left, right),
            _mm256_unpacklo_epi64(_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d))};
        for (int i = 0; i < 3; i++) {
            _mm256_storeu_si256((__m256i *)(to + i * line + x),
                                _mm256_permutevar8x32_epi32(channels[i], in_order));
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

TARGET static size_t copy_until_ff(const uint8_t *from, size_t size, uint8_t *to) {
    size_t done = 0;
    for (; size - done >= 32; done += 32) {
        __m256i bytes = _mm256_loadu_si256((const __m256i *)(from + done));
        _mm256_storeu_si256((__m256i *)(to + done), bytes);
        unsigned found = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
        if (found) {
            return done + __builtin_ctz(found);
        }
    }
    return done + copy_until_ff_in_libc(from + done, size - done, to + done);
}

TARGET static void stream_floats(const uint8_t *line, int width, float scale, float bias,
                                 float *to) {
    /* A cache line that gets both kinds of store is slow. */
    if ((uintptr_t)to % 16 || width % 8 || width < 64) {
        to_floats(line, width, scale, bias, to);
        return;
    }
    for (ptrdiff_t x = 0; x < width; x += 8) {
        __m256i levels = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(line + x)));
        __m256 values = _mm256_cvtepi32_ps(levels) * _mm256_set1_ps(scale) + _mm256_set1_ps(bias);
        _mm_stream_ps(to + x, _mm256_castps256_ps128(values));
        _mm_stream_ps(to + x + 4, _mm256_extractf128_ps(values, 1));
    }
}

static void end_stream(void) { _mm_sfence(); }

/* The weights add up to 1, and green's is too big for 16 bits, so the rest is relative to it. */
TARGET INLINE __m256i grey_less_green(__m256i red_less_green, __m256i blue_less_green) {
    const __m256i weights = _mm256_set1_epi32(19595 | 7471 << 16), half = _mm256_set1_epi32(32768);
    __m256i low =
        add_products(half, _mm256_unpacklo_epi16(red_less_green, blue_less_green), weights);
    __m256i high =
        add_products(half, _mm256_unpackhi_epi16(red_less_green, blue_less_green), weights);
    return _mm256_packs_epi32(_mm256_srai_epi32(low, 16), _mm256_srai_epi32(high, 16));
}

TARGET static void to_grey(const uint8_t *const lines[3], int width, uint8_t *restrict to) {
    const uint8_t *reds = lines[0], *greens = lines[1], *blues = lines[2];
    const __m256i less = _mm256_set1_epi16((short)0xFF01), low_byte = _mm256_set1_epi16(255);
    ptrdiff_t x = 0;
    for (; x + 32 <= width; x += 32) {
        __m256i red = load_bytes(reds + x), green = load_bytes(greens + x),
                blue = load_bytes(blues + x);
        __m256i left =
            grey_less_green(_mm256_maddubs_epi16(_mm256_unpacklo_epi8(red, green), less),
                            _mm256_maddubs_epi16(_mm256_unpacklo_epi8(blue, green), less));
        __m256i right =
            grey_less_green(_mm256_maddubs_epi16(_mm256_unpackhi_epi8(red, green), less),
                            _mm256_maddubs_epi16(_mm256_unpackhi_epi8(blue, green), less));
        __m256i excess = _mm256_packus_epi16(left & low_byte, right & low_byte);
        _mm256_storeu_si256((__m256i *)(to + x), _mm256_add_epi8(green, excess));
    }
    to_grey_plainly((const uint8_t *[]){reds + x, greens + x, blues + x}, width - x, to + x);
}

TARGET static void to_texels(const uint8_t *const lines[3], int width, int16_t *restrict to) {
    const uint8_t *reds = lines[0], *greens = lines[1], *blues = lines[2];
    ptrdiff_t x = 0;
    for (; x + 8 <= width; x += 8) {
        __m128i red_green = _mm_unpacklo_epi8(_mm_loadu_si64(reds + x), _mm_loadu_si64(greens + x));
        __m128i blue = _mm_unpacklo_epi8(_mm_loadu_si64(blues + x), _mm_set1_epi8(-1));
        __m128i pixels[2] = {_mm_unpacklo_epi16(red_green, blue),
                             _mm_unpackhi_epi16(red_green, blue)};
        for (int i = 0; i < 2; i++) {
            _mm256_storeu_si256((__m256i *)(to + 4 * x) + i,
                                _mm256_slli_epi16(_mm256_cvtepu8_epi16(pixels[i]), TEXEL_BITS));
        }
    }
    to_texels_plainly((const uint8_t *[]){reds + x, greens + x, blues + x}, width - x, to + 4 * x);
}

/* A shuffle looks up 16 levels, and gives 0 for a negative place. So each sixteenth of the table
 * holds how it differs from the one before, and a level collects these up to its own. */
TARGET static void look_up(const uint8_t table[256], size_t count, uint8_t *levels) {
    __m256i parts[16];
    for (int i = 0; i < 16; i++) {
        const uint8_t *own = table + 16 * i;
        parts[i] = load_lanes(own, own);
        if (i % 8) {
            parts[i] ^= load_lanes(own - 16, own - 16);
        }
    }
    size_t at = 0;
    for (; at + 32 <= count; at += 32) {
        __m256i given = load_bytes(levels + at);
        __m256i place = given & _mm256_set1_epi8(127), dark = {0}, light = {0};
        for (int i = 0; i < 8; i++) {
            dark ^= _mm256_shuffle_epi8(parts[i], place);
            light ^= _mm256_shuffle_epi8(parts[8 + i], place);
            place = _mm256_subs_epi8(place, _mm256_set1_epi8(16));
        }
        _mm256_storeu_si256((__m256i *)(levels + at), _mm256_blendv_epi8(dark, light, given));
    }
    for (; at < count; at++) {
        levels[at] = table[levels[at]];
    }
}

TARGET INLINE Words load_word_lanes(const int16_t *low, const int16_t *high) {
    return (Words)load_lanes((const uint8_t *)low, (const uint8_t *)high);
}

TARGET INLINE __m256i cubic_terms(Footprint at, size_t stride) {
    Words columns = {0};
    for (int y = 0; y < 4; y++) {
        columns += scaled(load_words(at.texels + y * stride), (Words)repeat_pair(at.down + 4 * y));
    }
    return (__m256i)scaled(columns, load_words(at.across));
}

/* In each lane, the two halves of an output's sum. */
TARGET INLINE __m256i sample_two(int taps, Footprint a, Footprint b, size_t stride) {
    if (taps == 4) {
        __m256i first = cubic_terms(a, stride), second = cubic_terms(b, stride);
        return _mm256_add_epi16(_mm256_blend_epi32(first, second, 0xF0),
                                _mm256_permute2x128_si256(first, second, 0x21));
    }
    __m256i down = (__m256i)load_word_lanes(a.down, b.down);
    Words upper = load_word_lanes(a.texels, b.texels);
    Words lower = load_word_lanes(a.texels + stride, b.texels + stride);
    Words columns = scaled(upper, (Words)_mm256_unpacklo_epi64(down, down)) +
                    scaled(lower, (Words)_mm256_unpackhi_epi64(down, down));
    return (__m256i)scaled(columns, load_word_lanes(a.across, b.across));
}

TARGET INLINE void store_four(__m256i front, __m256i back, __m256i rounding, uint8_t *to) {
    __m256i sums =
        _mm256_add_epi16(_mm256_unpacklo_epi64(front, back), _mm256_unpackhi_epi64(front, back));
    sums = _mm256_srai_epi16(_mm256_add_epi16(sums, rounding), SAMPLE_BITS);
    sums = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(sums, sums),
                                       _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0));
    _mm_storeu_si128((__m128i *)to, _mm256_castsi256_si128(sums));
}

TARGET INLINE void sample_by(int taps, Texture texture, Walk walk, int count, uint8_t *to) {
    const __m256i rounding = _mm256_set1_epi16(texture.rounding);
    for (; count >= 4; count -= 4, to += 16) {
        __m256i pairs[2];
        for (int i = 0; i < 2; i++) {
            Footprint first = take_step(&texture, &walk);
            pairs[i] = sample_two(taps, first, take_step(&texture, &walk), texture.stride);
        }
        store_four(pairs[0], pairs[1], rounding, to);
    }
    for (; count > 0; count--, to += 4) {
        Footprint only = take_step(&texture, &walk);
        __m256i pair = sample_two(taps, only, only, texture.stride);
        store_four(pair, pair, rounding, to);
    }
}

TARGET static void sample(const Texture *texture, Walk walk, int count, uint8_t *to) {
    if (texture->taps == 2) {
        sample_by(2, *texture, walk, count, to);
    } else {
        sample_by(4, *texture, walk, count, to);
    }
}

const Isa ISA_AVX2 = {.name = "avx2",
                      COMMON_LOOPS,
                      EDIT_LOOPS,
                      .from_yuv = from_yuv,
                      .prefers_planes = true,
                      .split = split,
                      .to_grey = to_grey,
                      .to_texels = to_texels,
                      .stream_floats = stream_floats,
                      .end_stream = end_stream,
                      .copy_until_ff = copy_until_ff};

#endif

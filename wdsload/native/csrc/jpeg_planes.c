/* Turn a colour JPEG's coefficients into red, green and blue lines with AVX2.
 *
 * The arithmetic is libjpeg's, so the pixels are too. This is faster because it transforms two
 * blocks at once, and never packs pixels that the resizing would split again.
 *
 * No image's coefficients overflow the transform. Damaged ones can, and then the pixels differ
 * from libjpeg's, as those of its own versions do from each other.
 */
#include "isa.h"
#include "jpeg.h"

#ifdef __x86_64__

#include <immintrin.h>

#define TARGET __attribute__((target("avx2")))

enum { VECTOR = 32, MCUS_AT_ONCE = 8, MOST_BLOCKS = 6 };

/* The latest rows of one component, from the first wanted MCU on. */
typedef struct {
    uint8_t *levels;
    int wide, tall; /* Blocks in an MCU. */
    int ring;       /* Rows kept, a power of two. */
    const UINT16 *steps;
} Component;

typedef struct {
    JBLOCK blocks[MOST_BLOCKS * MCUS_AT_ONCE]; /* All zeros between uses. */
    Component components[3];
    Scan *scan;
    Box wanted; /* In MCUs. Its top moves down as they are decoded. */
    size_t stride;
    int lead, y;                     /* The box's first column in the lines, and its next row. */
    int chroma_width, chroma_height; /* From the first wanted column to the image's edge. */
    uint8_t *widened;                /* A line of each chroma component. */
} Planes;

TARGET INLINE __m256i load(const void *from) { return _mm256_loadu_si256(from); }

TARGET INLINE __m256i times(__m256i pairs, int16_t first, int16_t second) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32((uint16_t)first | (uint32_t)second << 16));
}

/* What each frequency adds to the first four of eight samples, in 13 bits. The other four mirror
 * them, with the odd frequencies negated. */
static const int16_t COSINES[4][8] = {{8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260},
                                      {8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436},
                                      {8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633},
                                      {8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363}};

/* Transform four columns of each lane's block: the left or the right ones. */
TARGET INLINE void transform_columns(const __m256i rows[8], bool right, bool smooth,
                                     __m256i sums[8]) {
    __m256i pairs[4];
    for (int i = 0; i < 4; i++) {
        __m256i a = rows[(int[]){0, 2, 1, 5}[i]], b = rows[(int[]){4, 6, 3, 7}[i]];
        pairs[i] = right ? _mm256_unpackhi_epi16(a, b) : _mm256_unpacklo_epi16(a, b);
    }
    /* The first column also brings the next pass's rounding, and the levels' centre of 128. */
    const int half = 1 << 10, first = right ? half : half + ((16 + 128 * 32) << 11);
    const __m256i rounding = _mm256_setr_epi32(first, half, half, half, first, half, half, half);
    for (int y = 0; y < 2; y++) {
        __m256i outer = _mm256_add_epi32(times(pairs[0], COSINES[y][0], COSINES[y][4]), rounding);
        __m256i inner = times(pairs[1], COSINES[y][2], COSINES[y][6]);
        for (int i = 0; i < 2; i++) {
            int at = i ? 3 - y : y;
            __m256i even = i ? _mm256_sub_epi32(outer, inner) : _mm256_add_epi32(outer, inner);
            __m256i odd = times(pairs[2], COSINES[at][1], COSINES[at][3]);
            if (!smooth) {
                odd = _mm256_add_epi32(odd, times(pairs[3], COSINES[at][5], COSINES[at][7]));
            }
            sums[at] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), 11);
            sums[7 - at] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), 11);
        }
    }
}

/* What frequencies `a` and `a + 2` of each lane's row add to its first four samples. */
TARGET INLINE __m256i terms(__m256i row, int a) {
    const int b = a + 2;
    __m256i pair = _mm256_shuffle_epi8(row, _mm256_set1_epi32(0x05040100 + 0x02020202 * a));
    __m128i cosines = _mm_setr_epi16(COSINES[0][a], COSINES[0][b], COSINES[1][a], COSINES[1][b],
                                     COSINES[2][a], COSINES[2][b], COSINES[3][a], COSINES[3][b]);
    return _mm256_madd_epi16(pair, _mm256_setr_m128i(cosines, cosines));
}

/* The last four samples come out backwards. */
TARGET INLINE __m256i transform_row(__m256i row, bool smooth) {
    __m256i even = terms(row, 0), odd = terms(row, 1);
    if (!smooth) {
        even = _mm256_add_epi32(even, terms(row, 4));
        odd = _mm256_add_epi32(odd, terms(row, 5));
    }
    return _mm256_packs_epi32(_mm256_srai_epi32(_mm256_add_epi32(even, odd), 18),
                              _mm256_srai_epi32(_mm256_sub_epi32(even, odd), 18));
}

/* Two blocks side by side. `smooth` ones have only the lower four frequencies each way. */
TARGET INLINE void transform_pair(const JBLOCK *blocks, const UINT16 *steps, bool smooth,
                                  uint8_t *to, size_t stride) {
    __m256i rows[8] = {0}, left[8], right[8] = {0};
    for (int y = 0; y < (smooth ? 4 : 8); y++) {
        __m256i both = _mm256_loadu2_m128i((__m128i *)blocks[1] + y, (__m128i *)blocks[0] + y);
        __m256i step = _mm256_broadcastsi128_si256(_mm_loadu_si128((__m128i *)steps + y));
        rows[y] = _mm256_mullo_epi16(both, step);
    }
    transform_columns(rows, false, smooth, left);
    if (!smooth) {
        transform_columns(rows, true, smooth, right);
    }
    const __m256i in_order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 2, 3, 7, 6, 5, 4, 8, 9, 10, 11, 15, 14, 13, 12));
    for (int y = 0; y < 8; y += 2, to += 2 * stride) {
        __m256i upper = transform_row(_mm256_packs_epi32(left[y], right[y]), smooth);
        __m256i lower = transform_row(_mm256_packs_epi32(left[y + 1], right[y + 1]), smooth);
        __m256i levels = _mm256_shuffle_epi8(_mm256_packus_epi16(upper, lower), in_order);
        levels = _mm256_permute4x64_epi64(levels, _MM_SHUFFLE(3, 1, 2, 0));
        _mm256_storeu2_m128i((__m128i *)(to + stride), (__m128i *)to, levels);
    }
}

/* Leaves the blocks zeroed. */
TARGET static void transform(JBLOCK *blocks, int count, const UINT16 *steps, uint8_t *to,
                             size_t stride) {
    for (; count > 0; count -= 2, blocks += 2, to += 2 * DCTSIZE) {
        __m256i *parts = (__m256i *)blocks;
        __m256i fine = (parts[0] | parts[1] | parts[4] | parts[5]) & (__m256i){0, -1, 0, -1};
        fine |= parts[2] | parts[3] | parts[6] | parts[7];
        if (_mm256_testz_si256(fine, fine)) {
            transform_pair(blocks, steps, true, to, stride);
        } else {
            transform_pair(blocks, steps, false, to, stride);
        }
        for (int i = 0; i < 8; i++) {
            ((volatile __m256i *)parts)[i] = _mm256_setzero_si256(); /* Not a slow `rep stos`. */
        }
    }
}

static uint8_t *line_of(const Planes *planes, int component, int y) {
    const Component *own = &planes->components[component];
    return own->levels + (y & (own->ring - 1)) * planes->stride;
}

static Cause decode_mcu_row(Planes *planes) {
    const Box wanted = planes->wanted;
    for (int x = 0; x < wanted.width; x += MCUS_AT_ONCE) {
        int count = MIN(MCUS_AT_ONCE, wanted.width - x);
        /* Blocks that are neighbours in the image are neighbours in `planes->blocks`. */
        for (int mcu = 0; mcu < count; mcu++) {
            const int wide = planes->components->wide, luma = wide * planes->components->tall;
            JBLOCKROW places[MOST_BLOCKS];
            for (int i = 0; i < MOST_BLOCKS; i++) {
                bool paired = wide == 2 && i < luma;
                places[i] = planes->blocks + (paired ? (i & 2) * MCUS_AT_ONCE + 2 * mcu + (i & 1)
                                                     : i * MCUS_AT_ONCE + mcu);
            }
            TRY(read_mcu_at(planes->scan, wanted.x + x + mcu, wanted.y, places));
        }
        JBLOCK *blocks = planes->blocks;
        for (int c = 0; c < 3; c++) {
            const Component *own = &planes->components[c];
            for (int y = 0; y < own->tall; y++, blocks += own->wide * MCUS_AT_ONCE) {
                uint8_t *line = line_of(planes, c, (wanted.y * own->tall + y) * DCTSIZE);
                transform(blocks, count * own->wide, own->steps, line + x * own->wide * DCTSIZE,
                          planes->stride);
            }
        }
    }
    planes->wanted.y++;
    return NULL;
}

TARGET INLINE __m256i load_words(const uint8_t *from) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)from));
}

TARGET INLINE __m256i three_to_one(__m256i near, __m256i far) {
    return _mm256_add_epi16(_mm256_add_epi16(near, near), _mm256_add_epi16(near, far));
}

/* Double a chroma line's width, weighing the nearer sample 3 to 1 each way. */
TARGET static void widen(uint8_t *near, uint8_t *far, int width, bool tall, uint8_t *to) {
    near[-1] = near[0], near[width] = near[width - 1];
    far[-1] = far[0], far[width] = far[width - 1];
    const __m256i rounding[2] = {_mm256_set1_epi16(tall ? 8 : 4), _mm256_set1_epi16(tall ? 7 : 8)};
    for (int x = 0; x < width; x += VECTOR / 2) {
        __m256i own = three_to_one(load_words(near + x), load_words(far + x)), sides[2];
        for (int i = 0; i < 2; i++) {
            int at = x - 1 + 2 * i;
            __m256i sum =
                three_to_one(own, three_to_one(load_words(near + at), load_words(far + at)));
            sides[i] = _mm256_srli_epi16(_mm256_add_epi16(sum, rounding[i]), 4);
        }
        _mm256_storeu_si256((__m256i *)(to + 2 * x), sides[0] | _mm256_slli_epi16(sides[1], 8));
    }
}

/* From 16-bit luma and centred chroma. These factors round every level as libjpeg's do. */
TARGET INLINE void to_colours(__m256i luma, __m256i cb, __m256i cr, __m256i colours[3]) {
    const __m256i half = _mm256_set1_epi32(1 << 15);
    __m256i low = _mm256_add_epi32(times(_mm256_unpacklo_epi16(cb, cr), -22554, 18734), half);
    __m256i high = _mm256_add_epi32(times(_mm256_unpackhi_epi16(cb, cr), -22554, 18734), half);
    __m256i green = _mm256_packs_epi32(_mm256_srai_epi32(low, 16), _mm256_srai_epi32(high, 16));
    __m256i red = _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(13172));
    __m256i blue = _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(-7471));
    colours[0] = _mm256_add_epi16(_mm256_add_epi16(luma, cr), red);
    colours[1] = _mm256_add_epi16(_mm256_sub_epi16(luma, cr), green);
    colours[2] = _mm256_add_epi16(_mm256_add_epi16(luma, cb), _mm256_add_epi16(cb, blue));
}

TARGET static void convert(const uint8_t *luma, const uint8_t *cb, const uint8_t *cr, int width,
                           uint8_t *to, size_t stride) {
    const __m256i zero = _mm256_setzero_si256(), centre = _mm256_set1_epi16(128);
    for (int done = 0; done < width; done += VECTOR) {
        int x = MIN(done, width - VECTOR);
        __m256i y = load(luma + x), b = load(cb + x), r = load(cr + x), low[3], high[3];
        to_colours(_mm256_unpacklo_epi8(y, zero),
                   _mm256_sub_epi16(_mm256_unpacklo_epi8(b, zero), centre),
                   _mm256_sub_epi16(_mm256_unpacklo_epi8(r, zero), centre), low);
        to_colours(_mm256_unpackhi_epi8(y, zero),
                   _mm256_sub_epi16(_mm256_unpackhi_epi8(b, zero), centre),
                   _mm256_sub_epi16(_mm256_unpackhi_epi8(r, zero), centre), high);
        for (int c = 0; c < 3; c++) {
            _mm256_storeu_si256((__m256i *)(to + c * stride + x),
                                _mm256_packus_epi16(low[c], high[c]));
        }
    }
}

static Cause read_planes(Rows *rows, uint8_t *to, size_t stride, int count) {
    Planes *planes = rows->state;
    const bool wide = planes->components->wide == 2, tall = planes->components->tall == 2;
    for (; count > 0; count--, planes->y++, to += 3 * stride) {
        int y = planes->y, near = y >> tall;
        int far = tall ? MIN(MAX(near + (y % 2 ? 1 : -1), 0), planes->chroma_height - 1) : near;
        while (planes->wanted.y * DCTSIZE <= MAX(near, far)) {
            TRY(decode_mcu_row(planes));
        }
        uint8_t *chroma[2];
        for (int c = 0; c < 2; c++) {
            chroma[c] = line_of(planes, c + 1, near);
            if (wide) {
                uint8_t *widened = planes->widened + c * planes->stride;
                widen(chroma[c], line_of(planes, c + 1, far), planes->chroma_width, tall, widened);
                chroma[c] = widened;
            }
        }
        convert(line_of(planes, 0, y) + planes->lead, chroma[0] + planes->lead,
                chroma[1] + planes->lead, rows->span, to, stride);
    }
    return NULL;
}

bool suits_planes(j_decompress_ptr info, Box box) {
    const jpeg_component_info *parts = info->comp_info;
    bool suits = isa == &ISA_AVX2 && info->jpeg_color_space == JCS_YCbCr && box.width >= VECTOR &&
                 parts->h_samp_factor <= 2 && parts->v_samp_factor <= parts->h_samp_factor;
    for (int c = 0; suits && c < 3; c++) {
        suits = info->cur_comp_info[c] == parts + c && (c == 0 || parts[c].MCU_blocks == 1);
    }
    return suits;
}

Cause start_planes(Scratch *scratch, j_decompress_ptr info, Scan *scan, Box wanted, Box box,
                   Rows *rows) {
    const int wide = info->max_h_samp_factor, tall = info->max_v_samp_factor;
    /* The loops run up to a vector over a line's end. An odd stride spreads over the cache. */
    const size_t stride = ROUND_UP((size_t)wanted.width * wide * DCTSIZE + 2 * VECTOR, 64) | 64;
    /* Interpolating down reaches into the next row of MCUs, so two are kept. */
    const int ring = tall * DCTSIZE;
    Planes *planes =
        scratch_take(scratch, SLOT_COMPONENTS, sizeof *planes + ((tall + 2) * ring + 3) * stride);
    if (!planes) {
        return OUT_OF_MEMORY;
    }
    *planes = (Planes){.scan = scan, .wanted = wanted, .stride = stride, .y = box.y};
    planes->lead = box.x - wanted.x * wide * DCTSIZE;
    planes->chroma_width =
        MIN((int)(info->image_width + 1) / 2 - wanted.x * DCTSIZE, wanted.width * DCTSIZE);
    planes->chroma_height = (int)info->comp_info[1].downsampled_height;
    uint8_t *lines = (uint8_t *)planes + ROUND_UP(sizeof *planes + 1, 64);
    for (int c = 0; c < 3; c++) {
        const jpeg_component_info *part = &info->comp_info[c];
        planes->components[c] =
            (Component){lines, part->h_samp_factor, part->v_samp_factor, part->v_samp_factor * ring,
                        part->quant_table->quantval};
        lines += planes->components[c].ring * stride;
    }
    planes->widened = lines;
    *rows = (Rows){.bands = PLANES, .span = box.width, .read = read_planes, .state = planes};
    return NULL;
}

#endif

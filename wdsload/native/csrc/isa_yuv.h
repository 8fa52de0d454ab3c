/* The loops from YUV to RGB, for each isa_*.c to compile. Their arithmetic is FFmpeg's. */
#pragma once

#include "isa.h"

/* A loop of a constant length has no slow tail, so the last run overlaps the one before. */
enum { YUV_RUN = 32 };

INLINE int16_t whole_part(int16_t level, int16_t weight) {
    return (int16_t)((int16_t)(level * (1 << (16 - YUV_BITS))) * weight >> 16);
}

INLINE uint16_t clamped(int16_t level) { return MIN(MAX(level, 0), 255); }

INLINE void store_pair(int16_t left, int16_t right, int16_t colour, uint8_t *to) {
    uint16_t both = clamped(left + colour) | clamped(right + colour) << 8;
    memcpy(to, &both, sizeof both);
}

INLINE void convert_pairs(const uint8_t *luma, const uint8_t *us, const uint8_t *vs, YuvMatrix m,
                          size_t count, uint8_t *restrict red, uint8_t *restrict green,
                          uint8_t *restrict blue) {
    for (size_t i = 0; i < count; i++) {
        uint16_t both = load16(luma + 2 * i);
        int16_t left = whole_part((both & 255) - m.black, m.luma), u = us[i] - 128;
        int16_t right = whole_part((both >> 8) - m.black, m.luma), v = vs[i] - 128;
        int16_t greenness = whole_part(u, m.green_u) + whole_part(v, m.green_v);
        store_pair(left, right, whole_part(v, m.red_v), red + 2 * i);
        store_pair(left, right, greenness, green + 2 * i);
        store_pair(left, right, whole_part(u, m.blue_u), blue + 2 * i);
    }
}

INLINE int sample_at(const uint8_t *line, size_t x, bool is_deep, int depth) {
    return is_deep ? MIN(load16(line + 2 * x), (1 << depth) - 1) : line[x];
}

INLINE uint8_t rounded(int sum) {
    return MIN(MAX((sum + (1 << (YUV_BITS + 6))) >> (YUV_BITS + 7), 0), 255);
}

INLINE int chroma_at(const uint8_t *const lines[2], size_t x, bool is_deep, int depth) {
    return 3 * sample_at(lines[0], x, is_deep, depth) + sample_at(lines[1], x, is_deep, depth);
}

/* Samples get 15 bits. `step` pixels share their chroma, a quarter of which is the `next` one's. */
INLINE void convert_finely(YuvLine from, YuvMatrix m, bool is_deep, size_t step, size_t next,
                           size_t first, size_t stop, uint8_t *restrict red,
                           uint8_t *restrict green, uint8_t *restrict blue) {
    const int depth = from.depth, shift = 15 - depth;
    for (size_t i = first; i < stop; i++) {
        int u = 3 * chroma_at(from.u, i, is_deep, depth);
        int v = 3 * chroma_at(from.v, i, is_deep, depth);
        u += chroma_at(from.u, i + next, is_deep, depth);
        v += chroma_at(from.v, i + next, is_deep, depth);
        u = (u << shift >> 4) - (128 << 7), v = (v << shift >> 4) - (128 << 7);
        for (size_t part = 0; part < step; part++) {
            size_t x = i * step + part;
            int y = ((sample_at(from.luma, x, is_deep, depth) << shift) - (m.black << 7)) * m.luma;
            red[x] = rounded(y + v * m.red_v);
            green[x] = rounded(y + u * m.green_u + v * m.green_v);
            blue[x] = rounded(y + u * m.blue_u);
        }
    }
}

TARGET static void from_yuv(const YuvLine *given, const YuvMatrix *matrix, int width, uint8_t *to,
                            size_t line) {
    const YuvLine from = *given;
    const YuvMatrix m = *matrix;
    const size_t pairs = width / 2;
    uint8_t *green = to + line, *blue = to + 2 * line;
    if (from.depth > 8 && from.is_halved) {
        convert_finely(from, m, true, 2, 1, 0, pairs - 1, to, green, blue);
        convert_finely(from, m, true, 2, !from.ends_row, pairs - 1, pairs, to, green, blue);
    } else if (from.depth > 8) {
        convert_finely(from, m, true, 1, 0, 0, width, to, green, blue);
    } else if (!from.is_halved) {
        convert_finely(from, m, false, 1, 0, 0, width, to, green, blue);
    } else if (pairs < YUV_RUN) {
        convert_pairs(from.luma, from.u[0], from.v[0], m, pairs, to, green, blue);
    } else {
        for (size_t done = 0; done < pairs; done += YUV_RUN) {
            size_t at = MIN(done, pairs - YUV_RUN), x = 2 * at;
            convert_pairs(from.luma + x, from.u[0] + at, from.v[0] + at, m, YUV_RUN, to + x,
                          green + x, blue + x);
        }
    }
}

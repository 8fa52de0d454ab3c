/* The loops over a PNG's bytes: filters, and conversion to 8-bit levels. */
#include "png.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };

/* Filters depend on the pixel to the left, so a vector holds the bytes of just one pixel. */
typedef uint8_t Bytes __attribute__((vector_size(8)));
typedef int16_t Words __attribute__((vector_size(16)));

INLINE Words load_words(const uint8_t *from) {
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, Words);
}

INLINE Words choose(Words mask, Words yes, Words no) { return (yes & mask) | (no & ~mask); }

/* Paeth's nearest of three, as thresholds, which leaves less that must wait for `left`. */
INLINE Words paeth_words(Words left, Words up, Words corner) {
    Words threshold = 3 * corner - up - left;
    Words low = choose(left > up, up, left), high = choose(left > up, left, up);
    return choose(threshold > low, choose(high > threshold, corner, low), high);
}

INLINE void unfilter_pixels(int filter, int step, uint8_t *row, const uint8_t *above, size_t size) {
    Words left = {0}, corner = {0}, stored = load_words(row);
    for (size_t i = 0; i < size; i += step) {
        Words up = filter == SUB ? corner : load_words(above + i);
        Words guess = filter == SUB       ? left
                      : filter == AVERAGE ? (left + up) >> 1
                                          : paeth_words(left, up, corner);
        left = (stored + guess) & 0xFF;
        corner = up;
        stored = load_words(row + i + step);
        Bytes bytes = __builtin_convertvector(left, Bytes);
        memcpy(row + i, &bytes, step);
    }
}

INLINE int paeth(int left, int up, int corner) {
    int threshold = 3 * corner - up - left, low = MIN(left, up), high = MAX(left, up);
    int inner = high > threshold ? corner : low;
    return threshold > low ? inner : high;
}

INLINE void unfilter_bytes(int filter, uint8_t *row, const uint8_t *above, size_t size) {
    int left = 0, corner = 0;
    for (size_t i = 0; i < size; i++) {
        int up = filter == SUB ? 0 : above[i];
        int guess = filter == SUB       ? left
                    : filter == AVERAGE ? (left + up) >> 1
                                        : paeth(left, up, corner);
        row[i] = left = (row[i] + guess) & 0xFF;
        corner = up;
    }
}

/* Constant filters and steps give each case a tight loop of its own. */
INLINE void unfilter_row(int filter, int step, uint8_t *row, const uint8_t *above, size_t size) {
    switch (step) {
    case 1:
        unfilter_bytes(filter, row, above, size);
        break;
    case 3:
        unfilter_pixels(filter, 3, row, above, size);
        break;
    case 4:
        unfilter_pixels(filter, 4, row, above, size);
        break;
    default:
        unfilter_pixels(filter, step, row, above, size);
    }
}

static void add_row_above(uint8_t *restrict row, const uint8_t *restrict above, size_t size) {
    for (size_t i = 0; i < size; i++) {
        row[i] += above[i];
    }
}

/* The first row has zeros above it. */
static void unfilter_first_row(int filter, int step, uint8_t *row, size_t size) {
    if (filter == SUB || filter == PAETH) {
        unfilter_row(SUB, step, row, NULL, size);
    } else if (filter == AVERAGE) {
        for (size_t i = step; i < size; i++) {
            row[i] += row[i - step] >> 1;
        }
    }
}

void unfilter_rows(uint8_t *samples, size_t stride, int pixel_bits, int start, int stop) {
    int step = MAX(pixel_bits / 8, 1);
    size_t size = stride - 1;
    for (int y = start; y < stop; y++) {
        uint8_t *row = samples + y * stride + 1;
        int filter = row[-1];
        if (y == 0) {
            unfilter_first_row(filter, step, row, size);
        } else if (filter == SUB) {
            unfilter_row(SUB, step, row, NULL, size);
        } else if (filter == UP) {
            add_row_above(row, row - stride, size);
        } else if (filter == AVERAGE) {
            unfilter_row(AVERAGE, step, row, row - stride, size);
        } else if (filter == PAETH) {
            unfilter_row(PAETH, step, row, row - stride, size);
        }
    }
}

INLINE uint8_t on_white(unsigned level, unsigned alpha) {
    return 255 - divide_by_255((255 - level) * alpha);
}

void prepare_colours(Png *png) {
    const Chunk palette = png->palette, transparency = png->transparency;
    png->bands = png->colour == PNG_RGB || png->colour == PNG_RGBA ? RGBX : GREY;
    png->uses_colours = png->colour == PNG_PALETTE || (png->colour == PNG_GREY && png->depth < 8);
    for (size_t i = 0, top = (1u << png->depth) - 1; png->uses_colours && i <= top; i++) {
        uint8_t *colour = png->colours[i];
        if (png->colour == PNG_GREY) {
            bool clear = transparency.size >= 2 && (transparency.bytes[1] & top) == i;
            colour[0] = clear ? 255 : i * 255 / top;
            continue;
        }
        unsigned alpha = i < transparency.size ? transparency.bytes[i] : 255;
        for (int c = 0; c < 3; c++) {
            colour[c] = on_white(i < palette.size / 3 ? palette.bytes[3 * i + c] : 0, alpha);
        }
        if (colour[0] != colour[1] || colour[0] != colour[2]) {
            png->bands = RGBX;
        }
    }
}

INLINE void look_up_colours(const Png *png, int depth, int bands, const uint8_t *row, int x,
                            int width, uint8_t *restrict to) {
    for (size_t i = 0; i < (size_t)width; i++) {
        memcpy(to + i * bands, png->colours[packed_sample(row, x + i, depth)], bands);
    }
}

static void convert_rgba(const uint8_t *from, size_t width, uint8_t *restrict to) {
    for (size_t i = 0; i < width; i++) {
        /* on_white, with red and blue sharing one multiplication. */
        uint32_t ink = ~load32(from + 4 * i), alpha = ~ink >> 24;
        uint32_t red_blue = (ink & 0xFF00FF) * alpha + 0x800080;
        red_blue = (red_blue + (red_blue >> 8 & 0xFF00FF)) >> 8 & 0xFF00FF;
        uint32_t pixel = ~(red_blue | divide_by_255((ink >> 8 & 0xFF) * alpha) << 8);
        memcpy(to + 4 * i, &pixel, 4);
    }
}

/* Any samples of 8 or 16 bits. */
INLINE void convert_samples(const Png *png, int size, const uint8_t *from, int width,
                            uint8_t *restrict to) {
    const int bands = png->bands, channels = MIN(bands, 3), step = png->pixel_bits / 8;
    const bool has_alpha = png->colour == PNG_GREY_ALPHA || png->colour == PNG_RGBA;
    const bool has_key = !has_alpha && png->transparency.size >= 2u * channels;
    for (int i = 0; i < width; i++, from += step, to += bands) {
        unsigned levels[4] = {0};
        bool clear = has_key;
        for (int c = 0; c < channels + has_alpha; c++) {
            unsigned sample = size == 2 ? load16_big(from + 2 * c) : from[c];
            clear = clear && sample == load16_big(png->transparency.bytes + 2 * c);
            levels[c] = size == 2 ? (sample + 128) / 257 : sample;
        }
        unsigned alpha = has_alpha ? levels[channels] : clear ? 0 : 255;
        for (int c = 0; c < channels; c++) {
            to[c] = on_white(levels[c], alpha);
        }
    }
}

void convert_row(const Png *png, const uint8_t *row, int x, int width, uint8_t *to) {
    const uint8_t *from = row + (size_t)x * (png->pixel_bits / 8);
    if (png->uses_colours) {
        if (png->depth < 8) {
            look_up_colours(png, png->depth, png->bands, row, x, width, to);
        } else if (png->bands == GREY) {
            look_up_colours(png, 8, GREY, row, x, width, to);
        } else {
            look_up_colours(png, 8, RGBX, row, x, width, to);
        }
    } else if (png->depth == 16) {
        convert_samples(png, 2, from, width, to);
    } else if (png->colour == PNG_RGBA) {
        convert_rgba(from, width, to);
    } else if (png->colour == PNG_GREY_ALPHA) {
        for (size_t i = 0; i < (size_t)width; i++) {
            to[i] = on_white(from[2 * i], from[2 * i + 1]);
        }
    } else if (png->transparency.size) {
        convert_samples(png, 1, from, width, to);
    } else if (png->colour == PNG_GREY) {
        memcpy(to, from, width);
    } else {
        for (size_t i = 0; i < (size_t)width; i++) {
            memcpy(to + i * RGBX, from + i * 3, RGBX);
        }
    }
}

void copy_labels(const Png *png, const uint8_t *row, int x, int width, uint8_t *restrict to) {
    if (png->depth == 8) {
        memcpy(to, row + x, width);
    }
    for (size_t i = 0; png->depth < 8 && i < (size_t)width; i++) {
        to[i] = packed_sample(row, x + i, png->depth);
    }
    for (size_t i = 0; png->depth == 16 && i < (size_t)width; i++) {
        memcpy(to + 4 * i, &(uint32_t){load16_big(row + 2 * (x + i))}, 4);
    }
}

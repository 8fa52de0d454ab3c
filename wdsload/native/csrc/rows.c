#include "rows.h"

/* Rows of a rotated image are columns in memory, so copy in tiles that stay in the cache. */
enum { TILE_WIDTH = 32, TILE_HEIGHT = 16 };

INLINE void copy_tiles(const Pixels *pixels, int bands, int width, int height, uint8_t *to,
                       size_t stride) {
    const Pixels from = *pixels;
    for (int top = 0; top < height; top += TILE_HEIGHT) {
        for (int left = 0; left < width; left += TILE_WIDTH) {
            for (int y = top; y < MIN(top + TILE_HEIGHT, height); y++) {
                const uint8_t *row = from.origin + y * from.step_y;
                for (int x = left; x < MIN(left + TILE_WIDTH, width); x++) {
                    memcpy(to + y * stride + x * bands, row + x * from.step_x, bands);
                }
            }
        }
    }
}

static void widen_rgb(const uint8_t *from, ptrdiff_t step_x, ptrdiff_t step_channel, int width,
                      uint8_t *to) {
    int x = 0;
    if (step_channel == 1 && step_x >= 3) {
        /* The fourth byte belongs to the next pixel, so the last is left to the loop below. */
        for (; x < width - 1; x++) {
            memcpy(to + x * RGBX, from + x * step_x, RGBX);
        }
    }
    for (; x < width; x++) {
        for (int channel = 0; channel < 3; channel++) {
            to[x * RGBX + channel] = from[x * step_x + channel * step_channel];
        }
    }
}

static Cause read_pixels(Rows *rows, uint8_t *to, size_t stride, int count) {
    Pixels *pixels = rows->state;
    if (rows->bands == PLANES) {
        for (int line = 0; line < 3 * count; line++) {
            ptrdiff_t at = line / 3 * pixels->step_y + line % 3 * pixels->step_channel;
            memcpy(to + line * stride, pixels->origin + at, rows->span);
        }
    } else if (pixels->bands == 3) {
        for (int y = 0; y < count; y++) {
            widen_rgb(pixels->origin + y * pixels->step_y, pixels->step_x, pixels->step_channel,
                      rows->span, to + y * stride);
        }
    } else if (pixels->step_x == pixels->bands) {
        for (int y = 0; y < count; y++) {
            memcpy(to + y * stride, pixels->origin + y * pixels->step_y, rows->span * rows->bands);
        }
    } else if (pixels->bands == GREY) {
        copy_tiles(pixels, GREY, rows->span, count, to, stride);
    } else {
        copy_tiles(pixels, RGBX, rows->span, count, to, stride);
    }
    pixels->origin += count * pixels->step_y;
    return NULL;
}

Rows rows_of_pixels(Pixels *pixels, Box box) {
    pixels->origin += box.x * pixels->step_x + box.y * pixels->step_y;
    int bands = pixels->bands == GREY ? GREY : pixels->step_x == 1 ? PLANES : RGBX;
    return (Rows){.bands = bands, .span = box.width, .read = read_pixels, .state = pixels};
}

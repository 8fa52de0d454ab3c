/* An image that is being edited, and the edits that move its pixels. */
#pragma once

#include "taps.h"

/* Planes follow each other without gaps. One stands for three equal ones. */
typedef struct {
    uint8_t *levels;
    int width, height, planes;
    Scratch *scratch;
    Slot slot; /* One of two, so that an edit can write the next canvas while it reads this one. */
} Canvas;

typedef enum { CONSTANT, EDGE, REFLECT, SYMMETRIC, PADDING_COUNT } Padding;

/* Take the other slot. What `canvas` showed before stays as it is, for a copy of it to read. */
Cause renew_canvas(Canvas *canvas, int width, int height, int planes);

INLINE size_t area_of(const Canvas *canvas) { return (size_t)canvas->width * canvas->height; }

INLINE uint8_t *plane_of(const Canvas *canvas, int channel) {
    return canvas->levels + (canvas->planes == 1 ? 0 : channel * area_of(canvas));
}

#define PLANES_OF(canvas) \
    ((const uint8_t *const[3]){plane_of(canvas, 0), plane_of(canvas, 1), plane_of(canvas, 2)})

/* The planes that a canvas needs to show this colour too. */
INLINE int planes_with(const Canvas *canvas, const uint8_t colour[3]) {
    return colour[0] == colour[1] && colour[0] == colour[2] ? canvas->planes : 3;
}

/* Which of `size` pixels shows at `place`, by any padding but CONSTANT. */
INLINE int padded_place(int place, int size, Padding padding) {
    if (padding == EDGE || size == 1) {
        return MIN(MAX(place, 0), size - 1);
    }
    int repeated = padding == SYMMETRIC, period = 2 * (size - 1 + repeated);
    place = place < 0 ? -place - repeated : place;
    place = place < period ? place : place % period;
    return place < size ? place : period - place - repeated;
}

Cause cut_window(Canvas *canvas, Box box, Padding padding, const uint8_t fill[3]);
Cause flip_canvas(Canvas *canvas, bool across, bool down);

/* See Edit.AFFINE in edits.py. */
typedef struct {
    const double *matrix;
    Filter filter;
    int width, height;
    uint8_t fill[3];
    bool as_tensor, has_fill;
} Warp;

Cause warp_canvas(Canvas *canvas, const Warp *warp);

enum { MAX_BLUR_RADIUS = 512 };

Cause gaussian_blur(Canvas *canvas, const double sizes[2], const double sigmas[2]);
Cause pillow_blur(Canvas *canvas, double radius);
Cause sharpen(Canvas *canvas, float factor, bool rounds);

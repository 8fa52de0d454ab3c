/* Resize rows of pixels into their place in a batch: across first, then down, as Pillow does. */
#pragma once

#include "output.h"
#include "rows.h"
#include "taps.h"

enum { FLIPPED = 1, MIRRORED = 2 };

/* One row of the views array; see view.py. */
typedef struct {
    int32_t image_w, image_h;
    int32_t crop_x, crop_y, crop_w, crop_h;
    int32_t resized_w, resized_h;
    int32_t window_x, window_y, out_w, out_h;
    int32_t flip_x, flip_y;
} View;

/* How a decoder shrinks the image: by a factor, after padding its left and top. */
typedef struct {
    int factor, left, top;
} Reduction;

static const Reduction FULL_SIZE = {.factor = 1};

typedef struct {
    Taps x, y;
    int out_w, out_h;
    Box needed; /* Never empty. */
} Plan;

/* Fails unless the view is one of an image of this size. */
Cause check_view(Scratch *scratch, const View *view, int width, int height);

Cause plan_resize(Scratch *scratch, const View *view, Filter filter, Reduction reduction,
                  Plan *plan);

/* `rows` holds the plan's needed box. */
Cause resize(Scratch *scratch, const Plan *plan, Rows *rows, const Output *output);

/* Read `height` rows into lines of a multiple of LINE_STEP bytes: one line for a grey row, or else
 * three. */
Cause read_lines(Scratch *scratch, Rows *rows, int width, int height, uint8_t *to, size_t line);

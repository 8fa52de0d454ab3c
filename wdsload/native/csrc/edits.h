/* An image's list of edits; see edits.py. */
#pragma once

#include "canvas.h"
#include "output.h"

typedef enum {
    NO_EDIT,
    BRIGHTNESS,
    CONTRAST,
    SOLARIZE,
    SOLARIZE_ADD,
    POSTERIZE,
    INVERT,
    AUTOCONTRAST,
    EQUALIZE,
    SATURATION,
    HUE,
    TENSOR_HUE,
    TO_GREY,
    SHARPNESS,
    GAUSSIAN_BLUR,
    PILLOW_BLUR,
    AFFINE,
    TENSOR_AFFINE,
    WINDOW,
    FLIP,
    RESIZE,
    ERASE,
    NOISE,
    TENSOR_CONTRAST,
    TENSOR_SATURATION,
    TENSOR_BRIGHTNESS,
    TENSOR_SHARPNESS,
    EDIT_KIND_COUNT,
} EditKind;

typedef struct {
    double kind, values[12];
} Edit;

typedef struct {
    const Edit *list;
    size_t count;
} Edits;

/* Whether the installed Pillow is 13.1 or later, whose blends and autocontrast round otherwise. */
extern bool pillow_rounds;

/* Whether the edits are safe to run on an image of this size, which becomes the size after them. */
bool check_edits(Edits edits, int *width, int *height);

bool needs_canvas(Edits edits);
Cause edit_canvas(Canvas *canvas, Edits edits);
void edit_output(const Output *output, Edits edits);

/* What look-ups have made of each plane's levels, without having touched them yet. */
typedef struct {
    uint8_t tables[3][256];
    bool pending;
} LookUps;

void add_look_up(LookUps *look_ups, Canvas *canvas, const Edit *edit);
void finish_look_ups(LookUps *look_ups, Canvas *canvas);

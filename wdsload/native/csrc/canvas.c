#include "canvas.h"

#include "isa.h"

Cause renew_canvas(Canvas *canvas, int width, int height, int planes) {
    Slot slot = canvas->slot == SLOT_CANVAS ? SLOT_NEXT_CANVAS : SLOT_CANVAS;
    uint8_t *levels = scratch_take(canvas->scratch, slot, (size_t)width * height * planes);
    *canvas = (Canvas){levels, width, height, planes, canvas->scratch, slot};
    return levels ? NULL : OUT_OF_MEMORY;
}

Cause cut_window(Canvas *canvas, Box box, Padding padding, const uint8_t fill[3]) {
    const Canvas old = *canvas;
    TRY(renew_canvas(canvas, box.width, box.height, planes_with(&old, fill)));
    int start = MIN(MAX(-box.x, 0), box.width);
    int stop = MAX(MIN(old.width - box.x, box.width), start);
    uint8_t *to = canvas->levels;
    for (int c = 0; c < canvas->planes; c++) {
        for (int y = box.y; y < box.y + box.height; y++, to += box.width) {
            if (padding == CONSTANT) {
                memset(to, fill[c], box.width);
                if (y < 0 || y >= old.height) {
                    continue;
                }
            }
            const uint8_t *row =
                plane_of(&old, c) + (size_t)padded_place(y, old.height, padding) * old.width;
            if (start < stop) {
                memcpy(to + start, row + box.x + start, stop - start);
            }
            for (int x = 0; padding != CONSTANT && x < start; x++) {
                to[x] = row[padded_place(box.x + x, old.width, padding)];
            }
            for (int x = stop; padding != CONSTANT && x < box.width; x++) {
                to[x] = row[padded_place(box.x + x, old.width, padding)];
            }
        }
    }
    return NULL;
}

Cause flip_canvas(Canvas *canvas, bool across, bool down) {
    const Canvas old = *canvas;
    TRY(renew_canvas(canvas, old.width, old.height, old.planes));
    uint8_t *to = canvas->levels;
    for (int c = 0; c < old.planes; c++) {
        for (size_t y = 0; y < (size_t)old.height; y++, to += old.width) {
            const uint8_t *row = plane_of(&old, c) + (down ? old.height - 1 - y : y) * old.width;
            if (across) {
                isa->reverse(row, old.width, to);
            } else {
                memcpy(to, row, old.width);
            }
        }
    }
    return NULL;
}

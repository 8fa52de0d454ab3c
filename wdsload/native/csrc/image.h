/* An encoded JPEG, PNG or WebP, seen upright. */
#pragma once

#include "job.h"

/* The cause for an image that may be sound, but that only Pillow can decode. Any step may
 * give it. */
extern const char FOREIGN[];

typedef struct Image Image;

/* Decoders work on the image as it is stored. */
typedef struct {
    /* Read the size and orientation. */
    Cause (*open)(Image *image);
    /* Check the structure that `open` did not reach. Optional. */
    Cause (*check)(Image *image);
    Cause (*start)(Image *image, Box box, int reduction, Rows *rows);
    /* Clean up, and pass on the cause or else check the data that no row needed. Optional. */
    Cause (*finish)(Image *image, Cause cause);
} Format;

struct Image {
    Scratch *scratch;
    const uint8_t *data;
    size_t size;
    const Format *format;
    void *decoder;
    uint32_t stored_width, stored_height;
    int orientation;   /* As in EXIF: 1 to 8. */
    int width, height; /* Upright. */
    bool as_mask;      /* Rows hold the stored integers: see pick_labels. */
    bool takes_planes; /* Rows may come as PLANES. */
    Pixels unturned;
};

extern const Format JPEG_FORMAT, PNG_FORMAT, WEBP_FORMAT;

/* Find libwebp through a loaded library that uses it. Until then, every WebP is FOREIGN. */
bool borrow_libwebp(const char *path);

Cause image_open(Image *image, Scratch *scratch, const uint8_t *data, size_t size);

/* Start on an upright box of the image, shrunk by `reduction`. Call image_finish in any case. */
Cause image_start(Image *image, Box box, int reduction, Rows *rows);
Cause image_finish(Image *image, Cause cause);

/* Check the structure or, with `decode`, every pixel. */
Cause image_check(Image *image, bool decode);

/* Decode once for all the jobs. A mask's job must be the only one. */
Cause image_render(Image *image, const Job *jobs, size_t count);

/* The orientation in an EXIF block, or 1 if it has no valid one. */
int exif_orientation(const uint8_t *exif, size_t size);

/* The box of a stored PNG that holds all but its pure white; all of it if it is blank. */
Cause png_ink_box(Image *image, Box *box);

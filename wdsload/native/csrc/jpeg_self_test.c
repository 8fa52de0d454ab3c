/* Our Huffman decoder stands in for libjpeg's through a private hook, so try that before use. */
#include <pthread.h>

#include "jpeg.h"

enum { SIDE = 48, MOST_BYTES = 1 << 14 };

/* Leaves out MCUs above and to the left, which libjpeg asks for in ways of their own. */
static const Box PART = {19, 19, 24, 24};

static bool hook_works;

static void encode_noise(j_compress_ptr info, uint8_t *file, unsigned long *size) {
    jpeg_create_compress(info);
    jpeg_mem_dest(info, &file, size);
    info->image_width = info->image_height = SIDE;
    info->input_components = 3;
    info->in_color_space = JCS_RGB;
    jpeg_set_defaults(info);
    jpeg_start_compress(info, TRUE);
    uint8_t row[3 * SIDE];
    for (uint32_t y = 0, noise = 1; y < SIDE; y++) {
        for (size_t i = 0; i < sizeof row; i++) {
            row[i] = (noise *= 69069) >> 24;
        }
        jpeg_write_scanlines(info, &(JSAMPROW){row}, 1);
    }
    jpeg_finish_compress(info);
}

static bool make_sample(Scratch *scratch, uint8_t *file, unsigned long *size) {
    static struct jpeg_compress_struct info;
    static Trap trap;
    info.err = set_up_trap(&trap, scratch);
    if (!_setjmp(trap.jump)) {
        encode_noise(&info, file, size);
    }
    jpeg_destroy_compress(&info);
    return !trap.cause;
}

static bool decode(Image image, Huffman huffman, uint8_t *pixels) {
    Rows rows;
    Cause cause = start_jpeg(&image, PART, 1, huffman, &rows);
    cause = cause ? cause : rows.read(&rows, pixels, SIDE * RGBX, PART.height);
    return !image_finish(&image, cause);
}

static void try_hook(void) {
    uint8_t file[MOST_BYTES], pixels[2][SIDE * SIDE * RGBX] = {0};
    unsigned long size = sizeof file;
    Scratch *scratch = scratch_of_thread();
    Image image;
    hook_works = scratch && make_sample(scratch, file, &size) &&
                 !image_open(&image, scratch, file, size) && decode(image, LIBJPEGS, pixels[0]) &&
                 decode(image, ON_TRIAL, pixels[1]) &&
                 memcmp(pixels[0], pixels[1], sizeof pixels[0]) == 0;
}

bool jpeg_hook_works(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, try_hook);
    return hook_works;
}

/* Decode a box of a JPEG with libjpeg-turbo, to the very pixels that the whole image has there. */
#include "jpeg.h"

#include <jerror.h>

enum { ROWS_PER_CALL = 16 };

typedef struct {
    struct jpeg_decompress_struct info;
    Trap trap;
    Scan *scan; /* NULL where libjpeg's own entropy decoders are at work. */
} Jpeg;

_Noreturn void spring_trap(struct jpeg_error_mgr *manager, Cause cause) {
    Trap *trap = (Trap *)manager;
    trap->cause = cause;
    _longjmp(trap->jump, 1);
}

static void on_error(j_common_ptr info) {
    if (info->err->msg_code == JERR_OUT_OF_MEMORY) {
        spring_trap(info->err, OUT_OF_MEMORY);
    }
    char message[JMSG_LENGTH_MAX];
    info->err->format_message(info, message);
    Scratch *scratch = ((Trap *)info->err)->scratch;
    spring_trap(info->err, format_cause(scratch, "the JPEG is corrupt: %s", message));
}

/* Only warnings after which libjpeg would make up pixels are errors. */
static void on_message(j_common_ptr info, int level) {
    (void)level;
    switch (info->err->msg_code) {
#if JPEG_LIB_VERSION >= 70 || defined(D_ARITH_CODING_SUPPORTED)
    case JWRN_ARITH_BAD_CODE:
#endif
    case JWRN_HIT_MARKER:
    case JWRN_HUFF_BAD_CODE:
    case JWRN_JPEG_EOF:
    case JWRN_MUST_RESYNC:
        on_error(info);
    }
}

struct jpeg_error_mgr *set_up_trap(Trap *trap, Scratch *scratch) {
    jpeg_std_error(&trap->manager);
    trap->manager.error_exit = on_error;
    trap->manager.emit_message = on_message;
    trap->scratch = scratch;
    return &trap->manager;
}

/* Pillow's conversion. Files hold inverted inks, so 255 is no ink. */
static void cmyk_to_rgbx(uint8_t *pixel, int width) {
    for (int x = 0; x < width; x++, pixel += RGBX) {
        unsigned light = pixel[3];
        for (int channel = 0; channel < 3; channel++) {
            pixel[channel] = light - divide_by_255((255 - pixel[channel]) * light);
        }
    }
}

static void read_scanlines(j_decompress_ptr info, uint8_t *to, size_t stride, int count) {
    for (int y = 0; y < count;) {
        JSAMPROW lines[ROWS_PER_CALL];
        int asked = MIN(count - y, ROWS_PER_CALL);
        for (int i = 0; i < asked; i++) {
            lines[i] = to + (y + i) * stride;
        }
        int given = (int)jpeg_read_scanlines(info, lines, asked);
        if (given == 0) {
            spring_trap(info->err, JPEG_TRUNCATED);
        }
        for (int i = 0; i < given && info->out_color_space == JCS_CMYK; i++) {
            cmyk_to_rgbx(lines[i], (int)info->output_width);
        }
        y += given;
    }
}

static Cause read_rows(Rows *rows, uint8_t *to, size_t stride, int count) {
    Jpeg *jpeg = rows->state;
    if (_setjmp(jpeg->trap.jump)) {
        return jpeg->trap.cause;
    }
    read_scanlines(&jpeg->info, to, stride, count);
    return NULL;
}

static Cause start_decoding(Image *image, Jpeg *jpeg, Box box, int reduction, Huffman huffman,
                            Rows *rows) {
    j_decompress_ptr info = &jpeg->info;
    jpeg_create_decompress(info);
    jpeg_mem_src(info, image->data, image->size);
    jpeg_read_header(info, TRUE);
    if (info->image_width != image->stored_width || info->image_height != image->stored_height) {
        return "the JPEG is corrupt: it states two sizes";
    }
    bool hooked = huffman != LIBJPEGS && !jpeg_has_multiple_scans(info) && !info->arith_code;
    Cause flaw = hooked ? NULL : check_jpeg_markers(image, 2);
    if (flaw) { /* structure.py tells whether no more than the end marker is missing. */
        return flaw == JPEG_TRUNCATED ? FOREIGN : flaw;
    }
    if (info->out_color_space != JCS_GRAYSCALE && info->out_color_space != JCS_CMYK) {
        info->out_color_space = JCS_EXT_RGBX;
    }
    info->scale_num = 1;
    info->scale_denom = reduction;
    jpeg_start_decompress(info);

    /* Chroma is interpolated, so a subsampled image needs one more pixel all round. libjpeg also
     * interpolates differently in a sliver, so the box starts well before the right edge. */
    int wide = info->num_components > 1 ? info->max_h_samp_factor : 1;
    int tall = info->num_components > 1 ? info->max_v_samp_factor : 1;
    int mcu_width = wide * DCTSIZE / reduction, mcu_height = tall * DCTSIZE / reduction;
    int width = (int)info->output_width;
    int left = MAX(wide > 1 ? MIN(box.x - 1, width - DCTSIZE) : box.x, 0) / mcu_width;
    int right = (box.x + box.width - 1 + (wide > 1)) / mcu_width + 1;
    int top = MAX(box.y - (tall > 1), 0) / mcu_height;
    int bottom = (box.y + box.height - 1 + (tall > 1)) / mcu_height + 1;

    JDIMENSION start = left * mcu_width, span = MIN(right * mcu_width, width) - start;
    jpeg_crop_scanline(info, &start, &span);
    if (huffman == ON_TRIAL && !hook_holds_function(info)) {
        return FOREIGN;
    }
    Box wanted = {left, top, MIN(right, (width - 1) / mcu_width + 1) - left, bottom - top};
    if (hooked) {
        TRY(take_over_scan(image, info, wanted, &jpeg->scan));
    }
#ifdef __x86_64__
    if (hooked && image->takes_planes && reduction == 1 && suits_planes(info, box)) {
        return start_planes(image->scratch, info, jpeg->scan, wanted, box, rows);
    }
#endif
    jpeg_skip_scanlines(info, box.y);
    *rows = (Rows){info->output_components, box.x - (int)start, (int)span, read_rows, jpeg};
    return info->output_components == GREY || info->output_components == RGBX ? NULL : FOREIGN;
}

Cause start_jpeg(Image *image, Box box, int reduction, Huffman huffman, Rows *rows) {
    Jpeg *jpeg = image->decoder = scratch_take(image->scratch, SLOT_DECODER, sizeof *jpeg);
    if (!jpeg) {
        return OUT_OF_MEMORY;
    }
    jpeg->scan = NULL;
    jpeg->info.err = set_up_trap(&jpeg->trap, image->scratch);
    if (_setjmp(jpeg->trap.jump)) {
        return jpeg->trap.cause;
    }
    return start_decoding(image, jpeg, box, reduction, huffman, rows);
}

static Cause start(Image *image, Box box, int reduction, Rows *rows) {
    return start_jpeg(image, box, reduction, jpeg_hook_works() ? OURS : LIBJPEGS, rows);
}

/* Have libjpeg read the rest of its only scan. Skipping the last row too would read nothing. */
static Cause read_to_end(Image *image, Jpeg *jpeg) {
    j_decompress_ptr info = &jpeg->info;
    uint8_t *row = scratch_take(image->scratch, SLOT_STRIP, info->output_width * RGBX);
    if (!row) {
        return OUT_OF_MEMORY;
    }
    if (_setjmp(jpeg->trap.jump)) {
        return jpeg->trap.cause;
    }
    if (!jpeg_has_multiple_scans(info) && info->output_scanline < info->output_height) {
        jpeg_skip_scanlines(info, info->output_height - info->output_scanline - 1);
        read_scanlines(info, row, 0, 1);
    }
    return NULL;
}

static Cause finish(Image *image, Cause cause) {
    Jpeg *jpeg = image->decoder;
    if (jpeg) {
        if (!cause) {
            cause = jpeg->scan ? finish_scan(jpeg->scan) : read_to_end(image, jpeg);
        }
        jpeg_destroy_decompress(&jpeg->info);
    }
    return cause;
}

static Cause check(Image *image) {
    Cause cause = check_jpeg_markers(image, 2);
    return cause == JPEG_TRUNCATED ? image_check(image, true) : cause;
}

const Format JPEG_FORMAT = {read_jpeg_header, check, start, finish};

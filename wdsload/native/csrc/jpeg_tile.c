/* Rewrite a JPEG's coefficients, untouched, as one sequential scan with restart markers. */
#include <stdlib.h>

#include "jpeg.h"

typedef struct {
    struct jpeg_destination_mgr manager;
    uint8_t *bytes;
    size_t capacity;
} Written;

typedef struct {
    struct jpeg_decompress_struct reader;
    struct jpeg_compress_struct writer;
    Trap trap;
    Written output;
} Tiler;

/* jpeg_mem_dest would lose track of its buffer when an error jumps out. */
static boolean grow_output(j_compress_ptr writer) {
    Written *output = (Written *)writer->dest;
    size_t used = output->capacity, capacity = MAX(2 * used, 1 << 16);
    uint8_t *bytes = realloc(output->bytes, capacity);
    if (!bytes) {
        spring_trap(writer->err, OUT_OF_MEMORY);
    }
    output->bytes = bytes;
    output->capacity = capacity;
    output->manager.next_output_byte = bytes + used;
    output->manager.free_in_buffer = capacity - used;
    return TRUE;
}

static void start_output(j_compress_ptr writer) { grow_output(writer); }
static void end_writing(j_compress_ptr writer) { (void)writer; }

static bool fits_one_scan(j_decompress_ptr reader) {
    int blocks = 0;
    for (int c = 0; c < reader->num_components; c++) {
        blocks += reader->comp_info[c].h_samp_factor * reader->comp_info[c].v_samp_factor;
        /* Decoders smooth a progressive file that lacks some scans, but never a baseline one. */
        for (int k = 0; k < DCTSIZE2 && reader->progressive_mode; k++) {
            if (reader->coef_bits[c][k] != 0) {
                return false;
            }
        }
    }
    return reader->num_components == 1 ||
           (reader->num_components <= MAX_COMPS_IN_SCAN && blocks <= C_MAX_BLOCKS_IN_MCU);
}

static void copy_metadata(j_decompress_ptr reader, j_compress_ptr writer) {
    for (jpeg_saved_marker_ptr saved = reader->marker_list; saved; saved = saved->next) {
        /* This segment points at further pictures after the image, which are not copied. */
        bool lists_pictures = saved->marker == JPEG_APP0 + 2 && saved->data_length >= 4 &&
                              memcmp(saved->data, "MPF", 4) == 0;
        if (!lists_pictures) {
            jpeg_write_marker(writer, saved->marker, saved->data, saved->data_length);
        }
    }
}

static void transcode(const Image *image, int interval, Tiler *tiler) {
    j_decompress_ptr reader = &tiler->reader;
    j_compress_ptr writer = &tiler->writer;
    jpeg_create_decompress(reader);
    jpeg_create_compress(writer);
    jpeg_mem_src(reader, image->data, image->size);
    jpeg_save_markers(reader, JPEG_COM, 0xFFFF);
    for (int i = 0; i < 16; i++) {
        jpeg_save_markers(reader, JPEG_APP0 + i, 0xFFFF);
    }
    jpeg_read_header(reader, TRUE);
    jvirt_barray_ptr *coefficients = jpeg_read_coefficients(reader);
    if (!fits_one_scan(reader)) {
        return;
    }
    jpeg_copy_critical_parameters(reader, writer);
    /* Decoders tell the colour space from these segments, so only the file's own may appear. */
    writer->write_JFIF_header = writer->write_Adobe_marker = FALSE;
    writer->optimize_coding = TRUE;
    writer->restart_interval = interval;
    writer->dest = &tiler->output.manager;
    jpeg_write_coefficients(writer, coefficients);
    copy_metadata(reader, writer);
    jpeg_finish_compress(writer);
}

static Cause transcode_in_trap(const Image *image, int interval, Tiler *tiler) {
    tiler->reader.err = tiler->writer.err = set_up_trap(&tiler->trap, image->scratch);
    if (_setjmp(tiler->trap.jump)) {
        return tiler->trap.cause;
    }
    transcode(image, interval, tiler);
    return NULL;
}

Cause tile_jpeg(Image *image, int interval, uint8_t **tiled, size_t *size) {
    *tiled = NULL;
    /* libjpeg overlooks some damage, which rewriting would hide for good. */
    TRY(image_check(image, true));
    Tiler tiler = {.output.manager = {.init_destination = start_output,
                                      .empty_output_buffer = grow_output,
                                      .term_destination = end_writing}};
    Cause cause = transcode_in_trap(image, interval, &tiler);
    jpeg_destroy_compress(&tiler.writer);
    jpeg_destroy_decompress(&tiler.reader);
    if (cause) {
        free(tiler.output.bytes);
        /* The image is sound, so this is one that a single baseline scan cannot express. */
        return cause == OUT_OF_MEMORY ? cause : NULL;
    }
    *tiled = tiler.output.bytes;
    *size = tiler.output.capacity - tiler.output.manager.free_in_buffer;
    return NULL;
}

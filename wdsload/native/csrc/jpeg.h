/* What the parts of the JPEG code share. */
#pragma once

#include <setjmp.h>
#include <stdio.h> /* jpeglib.h needs FILE. */

#include <jpeglib.h>

#include "image.h"

/* Earlier versions get cropping and skipping wrong. */
#if LIBJPEG_TURBO_VERSION_NUMBER < 2000090
#error "The kernel needs libjpeg-turbo 2.1 or later."
#endif

extern const char JPEG_TRUNCATED[];

/* Turns libjpeg's errors, and its warnings about lost data, into a jump with a cause. */
typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf jump;
    Scratch *scratch;
    Cause cause;
} Trap;

struct jpeg_error_mgr *set_up_trap(Trap *trap, Scratch *scratch);
_Noreturn void spring_trap(struct jpeg_error_mgr *manager, Cause cause);

/* Read the size and orientation from the segments before the first scan. */
Cause read_jpeg_header(Image *image);

/* Follow the markers from `position` to the end of the image, and bound the number of scans. */
Cause check_jpeg_markers(const Image *image, size_t position);

/* Whose Huffman decoder reads a file of one scan. ON_TRIAL is ours, if the hook looks right. */
typedef enum { LIBJPEGS, OURS, ON_TRIAL } Huffman;

Cause start_jpeg(Image *image, Box box, int reduction, Huffman huffman, Rows *rows);

/* Whether this libjpeg gives the right pixels through the hook. The first call finds out, and uses
 * the decoders' slots of the thread's scratch. */
bool jpeg_hook_works(void);

/* A Huffman decoder for a JPEG of one sequential scan, which stands in for libjpeg's. */
typedef struct Scan Scan;

/* Call after jpeg_start_decompress. False if libjpeg keeps data where the hook should be. */
bool hook_holds_function(j_decompress_ptr info);

/* Call after jpeg_start_decompress. Only the MCUs in `wanted` get their coefficients. */
Cause take_over_scan(Image *image, j_decompress_ptr info, Box wanted, Scan **scan);

/* Read one MCU into zeroed blocks. It must lie after the one before. */
Cause read_mcu_at(Scan *scan, int column, int row, JBLOCKROW *blocks);

/* On x86-64 only. Whether start_planes can do the rest of libjpeg's work on a full-size scan. */
bool suits_planes(j_decompress_ptr info, Box box);

/* `wanted` holds the MCUs under the box, and under its neighbours where chroma is interpolated. */
Cause start_planes(Scratch *scratch, j_decompress_ptr info, Scan *scan, Box wanted, Box box,
                   Rows *rows);

/* Check that the rest of the scan is sound, unless restart markers vouch for its length. */
Cause finish_scan(Scan *scan);

/* Rewrite losslessly with a restart marker every `interval` MCUs. The caller frees `*tiled`,
 * which is NULL if the image has to stay as it is. */
Cause tile_jpeg(Image *image, int interval, uint8_t **tiled, size_t *size);

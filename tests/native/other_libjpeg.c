/* Preloaded, this makes libjpeg act like a version whose private parts have changed, in the way
 * that the variable CHANGE names. Its own decoder goes on working. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>

typedef boolean Decode(j_decompress_ptr info, JBLOCKROW *blocks);

static Decode *own, *installed;
static void *data;

static Decode **hook(j_decompress_ptr info) { return (Decode **)info->entropy + 1; }
static int is(const char *change) { return strcmp(getenv("CHANGE"), change) == 0; }

static boolean in_another_order(j_decompress_ptr info, JBLOCKROW *blocks) {
    boolean done = installed(info, blocks);
    for (int i = 0; blocks && i < info->blocks_in_MCU; i++) {
        JCOEF second = blocks[i][0][1];
        blocks[i][0][1] = blocks[i][0][8];
        blocks[i][0][8] = second;
    }
    return done;
}

boolean jpeg_start_decompress(j_decompress_ptr info) {
    boolean (*real)(j_decompress_ptr) = dlsym(RTLD_NEXT, __func__);
    boolean done = real(info);
    own = *hook(info);
    if (is("layout")) {
        *hook(info) = data = data ? data : malloc(1);
    }
    return done;
}

static JDIMENSION around(j_decompress_ptr info, JSAMPARRAY rows, JDIMENSION count) {
    JDIMENSION (*read)(j_decompress_ptr, JSAMPARRAY, JDIMENSION);
    JDIMENSION (*skip)(j_decompress_ptr, JDIMENSION);
    read = dlsym(RTLD_NEXT, "jpeg_read_scanlines");
    skip = dlsym(RTLD_NEXT, "jpeg_skip_scanlines");
    static int depth;
    if (depth++ == 0) {
        installed = *hook(info);
        if (is("layout") && installed != data) {
            abort();
        }
        *hook(info) = is("order") && installed != own ? in_another_order : own;
    }
    count = rows ? read(info, rows, count) : skip(info, count);
    if (--depth == 0) {
        *hook(info) = installed;
    }
    return count;
}

JDIMENSION jpeg_read_scanlines(j_decompress_ptr info, JSAMPARRAY rows, JDIMENSION count) {
    return around(info, rows, count);
}

JDIMENSION jpeg_skip_scanlines(j_decompress_ptr info, JDIMENSION count) {
    return around(info, NULL, count);
}

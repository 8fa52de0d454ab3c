/* Decode a PNG: inflate all of it, then unfilter and convert only as far as rows are read.
 * A file with any flaw is left to structure.py, which tells whether its pixels are whole. */
#include "libdeflate.h"
#include "png.h"

static const char BAD_HEADER[] = "the PNG is corrupt: its header is invalid";

enum { SIGNATURE_SIZE = 8, CHUNK_OVERHEAD = 12, LAST_FILTER = 4, PASS_COUNT = 7 };

/* A bound on how much deflate can compress. */
enum { MAX_DEFLATE_RATIO = 1032 };

/* Adam7: each pass holds every step-th pixel from a first one. */
static const struct {
    int x, y, step_x, step_y;
} PASSES[PASS_COUNT] = {{0, 0, 8, 8}, {4, 0, 8, 8}, {0, 4, 4, 8}, {2, 0, 4, 4},
                        {0, 2, 2, 4}, {1, 0, 2, 2}, {0, 1, 1, 2}};

static bool is_type(Chunk chunk, const char *type) { return memcmp(chunk.bytes - 4, type, 4) == 0; }

static bool next_chunk(const Image *image, size_t *position, Chunk *chunk) {
    if (image->size - *position < CHUNK_OVERHEAD) {
        return false;
    }
    *chunk = (Chunk){image->data + *position + 8, load32_big(image->data + *position)};
    if (chunk->size > image->size - *position - CHUNK_OVERHEAD) {
        return false;
    }
    *position += chunk->size + CHUNK_OVERHEAD;
    return true;
}

static Cause read_header(Image *image, Png *png, Chunk chunk) {
    static const int SAMPLES[] = {
        [PNG_GREY] = 1, [PNG_RGB] = 3, [PNG_PALETTE] = 1, [PNG_GREY_ALPHA] = 2, [PNG_RGBA] = 4};
    if (!is_type(chunk, "IHDR") || chunk.size != 13) {
        return BAD_HEADER;
    }
    image->stored_width = load32_big(chunk.bytes);
    image->stored_height = load32_big(chunk.bytes + 4);
    int depth = png->depth = chunk.bytes[8], colour = png->colour = chunk.bytes[9];
    png->interlaced = chunk.bytes[12];
    if (!image->stored_width || !image->stored_height || colour > PNG_RGBA || !SAMPLES[colour] ||
        chunk.bytes[10] || chunk.bytes[11] || png->interlaced > 1) {
        return BAD_HEADER;
    }
    int lowest = SAMPLES[colour] == 1 ? 1 : 8, highest = colour == PNG_PALETTE ? 8 : 16;
    png->pixel_bits = depth * SAMPLES[colour];
    return depth >= lowest && depth <= highest && !(depth & (depth - 1)) ? NULL : BAD_HEADER;
}

static Cause open_png(Image *image) {
    if (!has_libdeflate()) {
        return FOREIGN;
    }
    Png *png = image->decoder = scratch_take(image->scratch, SLOT_DECODER, sizeof *png);
    if (!png) {
        return OUT_OF_MEMORY;
    }
    png->palette = png->transparency = (Chunk){0};
    png->first_data = png->data_size = 0;
    png->samples = NULL;
    size_t position = SIGNATURE_SIZE, start = position;
    for (Chunk chunk; next_chunk(image, &position, &chunk); start = position) {
        if (start == SIGNATURE_SIZE) {
            TRY(read_header(image, png, chunk));
        } else if (is_type(chunk, "IDAT")) {
            png->first_data = png->first_data ? png->first_data : start;
            png->data_size += chunk.size;
        } else if (is_type(chunk, "PLTE")) {
            png->palette = chunk;
        } else if (is_type(chunk, "tRNS")) {
            png->transparency = chunk;
        } else if (is_type(chunk, "IEND")) {
            bool whole = png->data_size && (png->colour != PNG_PALETTE || png->palette.size);
            return whole ? NULL : "the PNG is corrupt: it has no pixels or no palette";
        } else {
            if (is_type(chunk, "eXIf")) {
                image->orientation = exif_orientation(chunk.bytes, chunk.size);
            }
            continue;
        }
        if (crc32_of(chunk.bytes - 4, chunk.size + 4) != load32_big(chunk.bytes + chunk.size)) {
            return FOREIGN;
        }
    }
    return FOREIGN;
}

static size_t stride_of(const Png *png, size_t width) {
    return 1 + (width * png->pixel_bits + 7) / 8;
}

/* The size of a pass; no rows if it is empty. */
static Box pass_box(const Image *image, int pass) {
    int step_x = PASSES[pass].step_x, step_y = PASSES[pass].step_y;
    int width = ((int)image->stored_width - PASSES[pass].x + step_x - 1) / step_x;
    int height = ((int)image->stored_height - PASSES[pass].y + step_y - 1) / step_y;
    return (Box){PASSES[pass].x, PASSES[pass].y, width, width ? height : 0};
}

static Cause check_filters(const uint8_t *samples, size_t stride, int height) {
    for (int y = 0; y < height; y++) {
        if (samples[y * stride] > LAST_FILTER) {
            return "the PNG is corrupt: a row has an unknown filter";
        }
    }
    return NULL;
}

static void scatter_row(const Png *png, const uint8_t *from, Box pass, int step, uint8_t *to) {
    int bits = png->pixel_bits;
    for (size_t i = 0, x = pass.x; i < (size_t)pass.width; i++, x += step) {
        if (bits < 8) {
            to[x * bits / 8] |= packed_sample(from, i, bits) << (8 - bits - x * bits % 8);
        } else {
            memcpy(to + x * (bits / 8), from + i * (bits / 8), bits / 8);
        }
    }
}

static Cause deinterlace(Image *image, Png *png) {
    uint8_t *from = png->samples;
    size_t size = png->stride * image->stored_height + INFLATE_SLACK;
    if (!(png->samples = scratch_take(image->scratch, SLOT_DEINTERLACED, size))) {
        return OUT_OF_MEMORY;
    }
    memset(png->samples, 0, size);
    for (int pass = 0; pass < PASS_COUNT; pass++) {
        Box box = pass_box(image, pass);
        size_t stride = stride_of(png, box.width);
        TRY(check_filters(from, stride, box.height));
        unfilter_rows(from, stride, png->pixel_bits, 0, box.height);
        for (int y = 0; y < box.height; y++, from += stride) {
            uint8_t *row = png->samples + (box.y + y * PASSES[pass].step_y) * png->stride;
            scatter_row(png, from + 1, box, PASSES[pass].step_x, row + 1);
        }
    }
    return NULL;
}

static const uint8_t *join_data_chunks(const Image *image, const Png *png) {
    if (load32_big(image->data + png->first_data) == png->data_size) {
        return image->data + png->first_data + 8;
    }
    uint8_t *joined = scratch_take(image->scratch, SLOT_COMPRESSED, png->data_size);
    if (joined) {
        size_t position = png->first_data, done = 0;
        for (Chunk chunk; done < png->data_size && next_chunk(image, &position, &chunk);) {
            if (is_type(chunk, "IDAT") && chunk.size <= png->data_size - done) {
                memcpy(joined + done, chunk.bytes, chunk.size);
                done += chunk.size;
            }
        }
    }
    return joined;
}

static Cause unpack(Image *image, Png *png) {
    png->stride = stride_of(png, image->stored_width);
    size_t size = png->interlaced ? 0 : png->stride * image->stored_height;
    for (int pass = 0; png->interlaced && pass < PASS_COUNT; pass++) {
        Box box = pass_box(image, pass);
        size += stride_of(png, box.width) * box.height;
    }
    if (size / MAX_DEFLATE_RATIO > png->data_size) {
        return FOREIGN;
    }
    const uint8_t *compressed = join_data_chunks(image, png);
    png->samples = scratch_take(image->scratch, SLOT_INFLATED, size + INFLATE_SLACK);
    if (!compressed || !png->samples) {
        return OUT_OF_MEMORY;
    }
    if (!inflate_exactly(compressed, png->data_size, png->samples, size)) {
        return FOREIGN;
    }
    prepare_colours(png);
    png->unfiltered = 0;
    return png->interlaced ? deinterlace(image, png)
                           : check_filters(png->samples, png->stride, (int)image->stored_height);
}

static void unfilter_until(Png *png, int stop) {
    unfilter_rows(png->samples, png->stride, png->pixel_bits, png->unfiltered, stop);
    png->unfiltered = MAX(png->unfiltered, stop);
}

static const uint8_t *row_of(const Png *png, int y) { return png->samples + y * png->stride + 1; }

static Cause read_rows(Rows *rows, uint8_t *to, size_t stride, int count) {
    Png *png = rows->state;
    unfilter_until(png, png->y + count);
    for (int i = 0; i < count; i++) {
        const uint8_t *row = row_of(png, png->y++);
        (png->as_mask ? copy_labels : convert_row)(png, row, png->x, rows->span, to + i * stride);
    }
    return NULL;
}

static Cause start(Image *image, Box box, int reduction, Rows *rows) {
    (void)reduction;
    Png *png = image->decoder;
    if ((png->as_mask = image->as_mask) && png->pixel_bits != png->depth) {
        return FOREIGN;
    }
    if (!png->samples) {
        TRY(unpack(image, png));
    }
    png->x = box.x;
    png->y = box.y;
    int bands = !png->as_mask ? png->bands : png->depth == 16 ? RGBX : GREY;
    *rows = (Rows){.bands = bands, .span = box.width, .read = read_rows, .state = png};
    return NULL;
}

INLINE bool is_white(const uint8_t *row, int x, int bands) {
    return bands == GREY ? row[x] == 255 : (load32(row + x * RGBX) & 0xFFFFFF) == 0xFFFFFF;
}

Cause png_ink_box(Image *image, Box *box) {
    Png *png = image->decoder;
    TRY(unpack(image, png));
    int width = (int)image->stored_width, height = (int)image->stored_height;
    uint8_t *levels = scratch_take(image->scratch, SLOT_STRIP, width * png->bands);
    if (!levels) {
        return OUT_OF_MEMORY;
    }
    int left = width, right = 0, top = height, bottom = 0;
    const uint8_t *blank = NULL;
    for (int y = 0; y < height; y++) {
        unfilter_until(png, y + 1);
        const uint8_t *row = row_of(png, y);
        if (blank && memcmp(row, blank, png->stride - 1) == 0) {
            continue;
        }
        convert_row(png, row, 0, width, levels);
        int first = 0, stop = width;
        while (first < width && is_white(levels, first, png->bands)) {
            first++;
        }
        if (first == width) {
            blank = row;
            continue;
        }
        while (is_white(levels, stop - 1, png->bands)) {
            stop--;
        }
        left = MIN(left, first);
        right = MAX(right, stop);
        top = MIN(top, y);
        bottom = y + 1;
    }
    *box = right ? (Box){left, top, right - left, bottom - top} : (Box){0, 0, width, height};
    return NULL;
}

const Format PNG_FORMAT = {.open = open_png, .start = start};

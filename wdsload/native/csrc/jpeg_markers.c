/* Walk a JPEG's segments without decoding it. */
#include "jpeg.h"

const char JPEG_TRUNCATED[] = "the JPEG is truncated";

/* Each scan of a progressive file costs a pass over the image. Real files have about ten. */
enum { MAX_SCANS = 100 }; /* As in structure.py. */

enum { TEM = 0x01, SOI = 0xD8, EOI = 0xD9, SOS = 0xDA, APP1 = 0xE1 };

typedef struct {
    int marker;
    const uint8_t *body;
    size_t size;
} Segment;

/* The next segment, passing over entropy-coded data and stray bytes. False if the data ends. */
static bool next_segment(const Image *image, size_t *position, Segment *segment) {
    const uint8_t *at = image->data + *position, *end = image->data + image->size;
    int marker;
    do {
        if (end - at < 2 || !(at = memchr(at, 0xFF, end - at - 1))) {
            return false;
        }
        marker = *++at;
    } while (marker <= TEM || marker == 0xFF || (marker >= JPEG_RST0 && marker <= SOI));
    at++;
    *segment = (Segment){.marker = marker};
    if (marker == EOI) {
        return true;
    }
    if (end - at < 2 || end - at < load16_big(at)) {
        return false;
    }
    segment->body = at + 2;
    segment->size = MAX(load16_big(at), 2) - 2;
    *position = segment->body + segment->size - image->data;
    return true;
}

static bool starts_frame(int marker) {
    return (marker & 0xF0) == 0xC0 && marker != 0xC4 && marker != 0xC8 && marker != 0xCC;
}

Cause read_jpeg_header(Image *image) {
    bool seen_exif = false;
    size_t position = 2;
    for (Segment segment; next_segment(image, &position, &segment);) {
        if (segment.marker == SOS || segment.marker == EOI) {
            bool whole = segment.marker == SOS && image->stored_width && image->stored_height;
            return whole ? NULL : "the JPEG is corrupt: it has no size or no pixels";
        }
        if (starts_frame(segment.marker) && segment.size >= 5) {
            bool lossless_or_hierarchical = (segment.marker & 7) > 2;
            if (lossless_or_hierarchical || segment.body[0] != 8) {
                return FOREIGN;
            }
            image->stored_height = load16_big(segment.body + 1);
            image->stored_width = load16_big(segment.body + 3);
        } else if (segment.marker == APP1 && !seen_exif && segment.size >= 6 &&
                   memcmp(segment.body, "Exif\0\0", 6) == 0) {
            image->orientation = exif_orientation(segment.body, segment.size);
            seen_exif = true;
        }
    }
    return JPEG_TRUNCATED;
}

Cause check_jpeg_markers(const Image *image, size_t position) {
    int scans = 0;
    for (Segment segment; next_segment(image, &position, &segment);) {
        if (segment.marker == EOI) {
            return NULL;
        }
        if (segment.marker == SOS && ++scans > MAX_SCANS) {
            return format_cause(image->scratch, "the JPEG has more than %d scans", MAX_SCANS);
        }
    }
    return JPEG_TRUNCATED;
}

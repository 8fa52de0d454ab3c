/* Copy one span of a file or buffer, and verify it. */
#pragma once

#include "common.h"

enum { SPAN_OK, SPAN_SHORT, SPAN_BAD_CHECKSUM };

typedef struct {
    bool is_file;
    int descriptor;
    const uint8_t *bytes;
    int64_t size;
} SpanSource;

/* Returns a SPAN_ status, or minus the errno. The checksum is XXH64 with seed 0. */
int copy_span(const SpanSource *source, int64_t offset, int64_t size, uint64_t checksum,
              uint8_t *to);

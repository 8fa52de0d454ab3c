/* Copy spans of files and buffers, and verify each. */
#pragma once

#include "common.h"

enum { SPAN_OK, SPAN_SHORT, SPAN_BAD_CHECKSUM };

typedef struct {
    bool is_file;
    int descriptor;
    const uint8_t *bytes;
    int64_t size;
} SpanSource;

/* Columns of `count` values. A span of negative size is skipped. */
typedef struct {
    ptrdiff_t count;
    const int64_t *sources, *offsets, *sizes, *out_offsets;
    const uint64_t *checksums; /* XXH64 with seed 0. */
} Spans;

/* A status is a SPAN_ value, or minus the errno. */
void gather(const SpanSource *sources, const Spans *spans, uint8_t *out, int32_t *status);

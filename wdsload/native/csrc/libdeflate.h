/* libdeflate, borrowed from the `deflate` package, so that building needs none. */
#pragma once

#include "common.h"

/* Find it through a loaded library that has it. Call this once, before any other thread decodes. */
bool borrow_libdeflate(const char *path);
bool has_libdeflate(void);

uint32_t crc32_of(const uint8_t *bytes, size_t size);

/* Room after the output, which keeps libdeflate in its fast loop to the end. */
enum { INFLATE_SLACK = 320 };

/* Whether a zlib stream gives exactly the bytes wanted, and passes its checksum. */
bool inflate_exactly(const uint8_t *from, size_t size, uint8_t *to, size_t wanted);

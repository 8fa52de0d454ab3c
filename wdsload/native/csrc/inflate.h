/* Decompress a zlib stream whose size is known. */
#pragma once

#include "common.h"

/* Callers provide this many zero bytes after the input, and this much room after the output. */
enum { INFLATE_PADDING = 48, INFLATE_SLACK = 320 };

/* A bound on how much deflate can compress. */
enum { MAX_DEFLATE_RATIO = 1032 };

/* Fills `to`, or returns false. Like other PNG decoders, it puts up with surplus data and with a
 * missing checksum, though not with a wrong one. */
bool inflate_exactly(const uint8_t *from, size_t size, uint8_t *to, size_t wanted);

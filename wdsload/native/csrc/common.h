/* What every part of the kernel shares: causes of failure, byte order and scratch memory. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The kernel needs a little-endian processor."
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(value, step) (((value) + (step) - 1) / (step) * (step))

enum { MAX_PIXELS = 1 << 27, MAX_SIDE = 1000000 }; /* As in structure.py. */

/* Why an image failed, or NULL. Valid until this thread's next image. */
typedef const char *Cause;

#define TRY(call)              \
    do {                       \
        Cause tried = (call);  \
        if (UNLIKELY(tried)) { \
            return tried;      \
        }                      \
    } while (0)

extern const char OUT_OF_MEMORY[];

typedef struct {
    int x, y, width, height;
} Box;

INLINE uint16_t load16(const void *from) {
    uint16_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE uint32_t load32(const void *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE uint64_t load64(const void *from) {
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE uint16_t load16_big(const void *from) { return __builtin_bswap16(load16(from)); }
INLINE uint32_t load32_big(const void *from) { return __builtin_bswap32(load32(from)); }
INLINE uint64_t load64_big(const void *from) { return __builtin_bswap64(load64(from)); }

/* x / 255, rounded, for x up to 255 * 255. */
INLINE unsigned divide_by_255(unsigned x) { return (x + 128 + ((x + 128) >> 8)) >> 8; }

typedef enum {
    SLOT_DECODER,
    SLOT_COMPRESSED,
    SLOT_HUFFMAN,
    SLOT_INTERVALS,
    SLOT_COMPONENTS,
    SLOT_INFLATED,
    SLOT_DEINTERLACED,
    SLOT_UNTURNED,
    SLOT_WEIGHTS,
    SLOT_TAPS_X,
    SLOT_TAPS_Y,
    SLOT_TAPS_STRETCH,
    SLOT_STRIP,
    SLOT_PLANES,
    SLOT_NARROWED,
    SLOT_LINES,
    SLOT_DECODED,
    SLOT_CANVAS,
    SLOT_NEXT_CANVAS,
    SLOT_WIDENED,
    SLOT_COUNT,
} Slot;

/* One thread's working memory, kept between images because fresh pages cost more than decoding. */
typedef struct Scratch Scratch;

/* NULL when out of memory. Freed when the thread ends. */
Scratch *scratch_of_thread(void);

/* At least `size` bytes, aligned to 64, or NULL. The slot's earlier contents are lost. */
void *scratch_take(Scratch *scratch, Slot slot, size_t size);

/* Give back what only an unusually big image needed. */
void scratch_shrink(Scratch *scratch);

Cause format_cause(Scratch *scratch, const char *format, ...) __attribute__((format(printf, 2, 3)));

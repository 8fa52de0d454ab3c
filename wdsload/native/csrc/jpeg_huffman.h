/* Huffman decoding of a sequential JPEG's blocks, up to two coefficients per table lookup.
 *
 * A symbol is a code, which gives a run of zeros and a size, followed by a value of that size.
 */
#pragma once

#include "jpeg.h"

enum { DC_BITS = 8, AC_BITS = 10 };

/* Advances through a block's 64 coefficients that no run can reach. */
enum { END_OF_BLOCK = 128, LONG_CODE = 255 };

/* For codes too long for a lookup. */
typedef struct {
    uint32_t limit[17]; /* Codes of up to this length, left-aligned in 16 bits, are below it. */
    int32_t offset[17]; /* From a code of this length to its place in `symbols`. */
    uint8_t symbols[256];
} Codes;

typedef struct {
    struct {
        uint8_t bits; /* Of code and value; 0 for a long code. */
        uint8_t size;
    } lookup[1 << DC_BITS];
    Codes codes;
} DcTable;

/* One or two symbols. The first lies wholly within the lookup's bits, so its value is known;
 * of the last, only the code need. A lone symbol is both. */
typedef struct {
    uint8_t bits, advance;
    uint8_t first_bits, first_advance;
    int16_t first_value;
    uint16_t last_mask;
} Step;

typedef struct {
    Step lookup[1 << AC_BITS];
    Codes codes;
} AcTable;

/* These return false for a table that is no prefix code. */
bool build_dc_table(const JHUFF_TBL *source, DcTable *table);
bool build_ac_table(const JHUFF_TBL *source, AcTable *table);

/* From zigzag order to rows. Everything past the end of a block leads to its last place. */
extern uint8_t UNZIGZAG[256];

/* Reads data without stuffed bytes, and never checks for its end: callers pad it. */
typedef struct {
    const uint8_t *next;
    uint64_t window; /* The coming bits, from the top. All 64 are right after a refill. */
    unsigned count;  /* How many of them lie before `next`. */
} Bits;

/* A block is at most 64 symbols of 31 bits. */
enum { MAX_BLOCK_BYTES = 248 };

INLINE void refill(Bits *bits) {
    bits->window |= load64_big(bits->next) >> bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

INLINE void consume(Bits *bits, unsigned count) {
    bits->window <<= count;
    bits->count -= count;
}

/* Values in the lower half of their range stand for negative numbers. */
INLINE int to_signed(unsigned value, unsigned mask) {
    return (int)(value - (mask & -(2 * value < mask)));
}

/* The value that ends `count` bits from here. */
INLINE int peek_value(const Bits *bits, unsigned count, unsigned mask) {
    return to_signed((unsigned)(bits->window >> (-count & 63)) & mask, mask);
}

/* Consumes a code longer than `known` bits. Returns its symbol, or -1 if there is none. */
INLINE int read_long_code(Bits *bits, const Codes *codes, int known) {
    uint32_t front = (uint32_t)(bits->window >> 48);
    for (int length = known + 1; length <= 16; length++) {
        if (front < codes->limit[length]) {
            consume(bits, length);
            return codes->symbols[(int)(front >> (16 - length)) + codes->offset[length]];
        }
    }
    return -1;
}

INLINE int read_value(Bits *bits, unsigned size) {
    int value = peek_value(bits, size, (1u << size) - 1);
    consume(bits, size);
    return value;
}

/* Takes a step that stays inside the block; `place` is that of the latest coefficient. */
INLINE bool take_inner_step(Bits *bits, const Step *step, size_t *place, JCOEF *block) {
    size_t reached = *place + step->advance;
    if (UNLIKELY(reached >= 63)) {
        return false;
    }
    unsigned count = step->bits;
    if (block) {
        int last_value = peek_value(bits, count, step->last_mask);
        block[UNZIGZAG[*place + step->first_advance]] = step->first_value;
        block[UNZIGZAG[reached]] = (JCOEF)last_value;
    }
    consume(bits, count);
    *place = reached;
    return true;
}

/* Takes a block's last step, of which the second symbol may belong to the next block. */
INLINE bool take_last_step(Bits *bits, const Step *step, size_t place, JCOEF *block) {
    size_t first = place + step->first_advance;
    unsigned only_first = -((first >= 63) & (step->first_bits != step->bits));
    size_t reached = place + ((step->first_advance & only_first) | (step->advance & ~only_first));
    if (block) {
        int last_value = peek_value(bits, step->bits, step->last_mask);
        block[UNZIGZAG[first]] = step->first_value;
        block[UNZIGZAG[reached]] = (step->first_value & only_first) | (last_value & ~only_first);
    }
    consume(bits, (step->first_bits & only_first) | (step->bits & ~only_first));
    /* Some encoders let zeros run over the end. No sound file puts a value there. */
    return !UNLIKELY(reached - 64 < 64) || !(only_first ? step->first_value : step->last_mask);
}

/* Reads a block into zeroed coefficients, or passes over it if `block` is NULL. At least 12 bits
 * of the window are right before and after. Returns false if the data is corrupt. */
INLINE bool read_block(Bits *bits, const DcTable *dc, const AcTable *ac, unsigned *dc_value,
                       JCOEF *block) {
    size_t front = bits->window >> (64 - DC_BITS);
    unsigned count = dc->lookup[front].bits;
    refill(bits);
    if (UNLIKELY(count == 0)) {
        int size = read_long_code(bits, &dc->codes, DC_BITS);
        if (size < 0) {
            return false;
        }
        *dc_value += read_value(bits, size);
    } else {
        *dc_value += peek_value(bits, count, (1u << dc->lookup[front].size) - 1);
        consume(bits, count);
    }
    if (block) {
        block[0] = (JCOEF)*dc_value;
    }

    for (size_t place = 0;;) {
        /* Looking up before refilling keeps the refill off the chain of dependent loads. Two
         * steps take at most 52 bits, which leaves enough for the next lookup. */
        const Step *step = &ac->lookup[bits->window >> (64 - AC_BITS)];
        refill(bits);
        if (take_inner_step(bits, step, &place, block)) {
            step = &ac->lookup[bits->window >> (64 - AC_BITS)];
            if (take_inner_step(bits, step, &place, block)) {
                continue;
            }
        }
        if (!UNLIKELY(step->advance == LONG_CODE)) {
            return take_last_step(bits, step, place, block);
        }

        refill(bits);
        int symbol = read_long_code(bits, &ac->codes, AC_BITS);
        if (symbol < 0) {
            return false;
        }
        unsigned run = symbol >> 4, size = symbol & 15;
        if (size == 0 && run != 15) {
            return true;
        }
        place += run + 1;
        int value = read_value(bits, size);
        if (block) {
            block[UNZIGZAG[place]] = (JCOEF)value;
        }
        if (place >= 63) {
            return place == 63 || size == 0;
        }
    }
}

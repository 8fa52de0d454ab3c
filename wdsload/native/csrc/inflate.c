/* RFC 1950 and 1951. zlib takes about twice as long, on tiny images as on big ones. */
#include "inflate.h"

enum { MAX_LENGTH = 15, LOOKUP_BITS = 11, LITERAL_SYMBOLS = 288, DISTANCE_SYMBOLS = 32 };

/* An entry: the bits to consume (code and extra) in its low byte, then four bits for the code's
 * length, then flags, and a literal or a base value in the high half. Zero is no code at all. */
enum { IS_LITERAL = 1 << 12, IS_END = 1 << 13, IS_NUMBER = 1 << 14 };

typedef struct {
    uint32_t lookup[1 << LOOKUP_BITS];
    unsigned mask; /* Short codes get a short table, which is quicker to fill. */
    uint16_t counts[MAX_LENGTH + 1];
    uint16_t symbols[LITERAL_SYMBOLS]; /* In the order of their codes. */
    const uint32_t *meanings;
} Table;

typedef struct {
    const uint8_t *next, *end;
    uint64_t window; /* The coming bits, from the bottom. All 64 are right after a refill. */
    unsigned count;  /* How many of them lie before `next`. */
} Bits;

static uint32_t LITERAL_MEANINGS[LITERAL_SYMBOLS], DISTANCE_MEANINGS[DISTANCE_SYMBOLS];
static uint16_t REVERSED[1 << LOOKUP_BITS];
static Table FIXED_LITERALS, FIXED_DISTANCES;

INLINE void refill(Bits *bits) {
    bits->window |= load64(bits->next) << bits->count;
    bits->next += (63 - bits->count) >> 3;
    bits->count |= 56;
}

INLINE void consume(Bits *bits, unsigned count) {
    bits->window >>= count & 63;
    bits->count -= count;
}

INLINE unsigned take(Bits *bits, unsigned count) {
    unsigned value = bits->window & ((1u << count) - 1);
    consume(bits, count);
    return value;
}

/* Cheap, and keeps reads within the padding. `overran` is exact. */
INLINE bool far_past_end(const Bits *bits) { return bits->next > bits->end + 8; }
INLINE bool overran(const Bits *bits) { return bits->next - bits->count / 8 > bits->end; }

INLINE uint32_t entry_of(const Table *table, int symbol, int length) {
    return table->meanings[symbol] + length * 0x101;
}

static bool build_table(Table *table, const uint8_t *lengths, int count, const uint32_t *meanings) {
    /* Tiny images use few symbols. Listing those first spares the other loops a branch. */
    uint16_t used[LITERAL_SYMBOLS + 1], places[MAX_LENGTH + 1];
    int used_count = 0;
    for (int symbol = 0; symbol < count; symbol++) {
        used[used_count] = symbol;
        used_count += lengths[symbol] != 0;
    }
    memset(table->counts, 0, sizeof table->counts);
    for (int i = 0; i < used_count; i++) {
        table->counts[lengths[used[i]]]++;
    }
    int longest = 1, free_codes = 1;
    for (int length = 1, place = 0; length <= MAX_LENGTH; place += table->counts[length++]) {
        places[length] = place;
        longest = table->counts[length] ? length : longest;
        if ((free_codes = 2 * free_codes - table->counts[length]) < 0) {
            return false;
        }
    }
    for (int i = 0; i < used_count; i++) {
        table->symbols[places[lengths[used[i]]]++] = used[i];
    }

    /* Codes arrive bit-reversed, so the table for one more bit starts as two copies. */
    int width = MIN(longest, LOOKUP_BITS);
    const uint16_t *symbol = table->symbols;
    table->meanings = meanings;
    table->mask = (1u << width) - 1;
    table->lookup[0] = 0;
    for (int length = 1, code = 0; length <= width; length++) {
        size_t half = (size_t)1 << (length - 1);
        memcpy(table->lookup + half, table->lookup, half * sizeof(uint32_t));
        for (int i = table->counts[length]; i > 0; i--, code += 1 << (LOOKUP_BITS - length)) {
            table->lookup[REVERSED[code]] = entry_of(table, *symbol++, length);
        }
    }
    return true;
}

__attribute__((constructor)) static void fill_constant_tables(void) {
    for (int code = 1; code < 1 << LOOKUP_BITS; code++) {
        REVERSED[code] = REVERSED[code >> 1] >> 1 | (code & 1) << (LOOKUP_BITS - 1);
    }
    for (uint32_t literal = 0; literal < 256; literal++) {
        LITERAL_MEANINGS[literal] = literal << 16 | IS_LITERAL;
    }
    LITERAL_MEANINGS[256] = IS_END;
    for (uint32_t i = 0, base = 3; i < 28; i++) {
        uint32_t extra = i < 4 ? 0 : i / 4 - 1;
        LITERAL_MEANINGS[257 + i] = base << 16 | IS_NUMBER | extra;
        base += 1u << extra;
    }
    LITERAL_MEANINGS[285] = 258 << 16 | IS_NUMBER;
    for (uint32_t i = 0, base = 1; i < 30; i++) {
        uint32_t extra = i < 2 ? 0 : i / 2 - 1;
        DISTANCE_MEANINGS[i] = base << 16 | IS_NUMBER | extra;
        base += 1u << extra;
    }

    uint8_t lengths[LITERAL_SYMBOLS];
    for (int i = 0; i < LITERAL_SYMBOLS; i++) {
        lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : 8;
    }
    build_table(&FIXED_LITERALS, lengths, LITERAL_SYMBOLS, LITERAL_MEANINGS);
    memset(lengths, 5, DISTANCE_SYMBOLS);
    build_table(&FIXED_DISTANCES, lengths, DISTANCE_SYMBOLS, DISTANCE_MEANINGS);
}

static uint32_t find_long_code(const Table *table, uint64_t window) {
    for (int length = 1, rank = 0, place = 0; length <= MAX_LENGTH; length++, window >>= 1) {
        rank = 2 * rank + (window & 1);
        if (rank < table->counts[length]) {
            return entry_of(table, table->symbols[place + rank], length);
        }
        rank -= table->counts[length];
        place += table->counts[length];
    }
    return 0;
}

INLINE unsigned take_number(Bits *bits, uint32_t entry) {
    return (entry >> 16) + (take(bits, entry & 0xFF) >> (entry >> 8 & 15));
}

static bool read_tables(Bits *shared, Table *literals, Table *distances) {
    static const uint8_t ORDER[19] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                      11, 4,  12, 3, 13, 2, 14, 1, 15};
    enum { REPEAT = 16, FEW_ZEROS, MANY_ZEROS };
    Bits bits = *shared;
    int literal_count = take(&bits, 5) + 257, distance_count = take(&bits, 5) + 1;
    int header_count = take(&bits, 4) + 4, total = literal_count + distance_count;
    uint8_t header[19] = {0}, lengths[LITERAL_SYMBOLS + DISTANCE_SYMBOLS + 16] = {0};
    for (int i = 0; i < header_count; i++) {
        if (i % 16 == 0) {
            refill(&bits);
        }
        header[ORDER[i]] = take(&bits, 3);
    }
    if (!build_table(distances, header, 19, LITERAL_MEANINGS)) {
        return false;
    }
    int done = 0;
    while (done < total && !far_past_end(&bits)) {
        uint32_t entry = distances->lookup[bits.window & distances->mask];
        refill(&bits);
        consume(&bits, entry & 0xFF);
        unsigned symbol = entry >> 16;
        if (!entry || (symbol == REPEAT && done == 0)) {
            return false;
        } else if (symbol < REPEAT) {
            lengths[done++] = symbol;
        } else if (symbol == REPEAT) {
            int count = take(&bits, 2) + 3;
            memset(lengths + done, lengths[done - 1], 8);
            memset(lengths + done + count, 0, 8);
            done += count;
        } else {
            done += symbol == FEW_ZEROS ? take(&bits, 3) + 3 : take(&bits, 7) + 11;
        }
    }
    *shared = bits;
    return done == total && build_table(literals, lengths, literal_count, LITERAL_MEANINGS) &&
           build_table(distances, lengths + literal_count, distance_count, DISTANCE_MEANINGS);
}

/* May write up to 31 bytes too many. */
INLINE void copy_match(uint8_t *to, size_t distance, size_t length) {
    const uint8_t *from = to - distance, *end = to + length;
    if (distance >= 16) {
        do {
            memcpy(to, from, 16);
            memcpy(to + 16, from + 16, 16);
            from += 32;
        } while ((to += 32) < end);
    } else if (distance == 1) {
        uint8_t run[16];
        memset(run, *from, 16);
        do {
            memcpy(to, run, 16);
            memcpy(to + 16, run, 16);
        } while ((to += 32) < end);
    } else {
        /* Only `distance` bytes of each copy are right, and the next one covers the others. */
        do {
            uint8_t chunk[16];
            memcpy(chunk, from, 16);
            memcpy(to, chunk, 16);
        } while ((to += distance) < end);
    }
}

/* Returns how far the output got, at the block's end or the output's. NULL for corrupt data. */
static uint8_t *read_compressed(Bits *shared, const Table *literals, const Table *distances,
                                const uint8_t *start, uint8_t *to, const uint8_t *end) {
    const unsigned literal_mask = literals->mask, distance_mask = distances->mask;
    Bits bits = *shared;
    refill(&bits);
    /* A round takes at most 48 bits, so the next lookup need not wait for the refill. */
    while (to < end && !far_past_end(&bits)) {
        uint32_t entry = literals->lookup[bits.window & literal_mask];
        refill(&bits);
        if (entry & IS_LITERAL) {
            for (int i = 0; i < 4 && entry & IS_LITERAL; i++) {
                consume(&bits, entry & 0xFF);
                *to++ = entry >> 16;
                entry = literals->lookup[bits.window & literal_mask];
            }
            if (entry & IS_LITERAL || to >= end) {
                continue;
            }
            refill(&bits);
        }
        if (UNLIKELY(!(entry & IS_NUMBER))) {
            entry = entry ? entry : find_long_code(literals, bits.window);
            if (entry & IS_LITERAL) {
                consume(&bits, entry & 0xFF);
                *to++ = entry >> 16;
                continue;
            }
            if (entry & IS_END) {
                consume(&bits, entry & 0xFF);
                break;
            }
            if (!(entry & IS_NUMBER)) {
                return NULL;
            }
        }
        size_t length = take_number(&bits, entry);
        entry = distances->lookup[bits.window & distance_mask];
        if (UNLIKELY(!entry)) {
            entry = find_long_code(distances, bits.window);
        }
        size_t distance = take_number(&bits, entry);
        if (UNLIKELY(!(entry & IS_NUMBER) || distance > (size_t)(to - start))) {
            return NULL;
        }
        copy_match(to, distance, length);
        to += length;
    }
    *shared = bits;
    return to;
}

static uint8_t *read_stored(Bits *bits, uint8_t *to, const uint8_t *end) {
    const uint8_t *from = bits->next - bits->count / 8;
    if (bits->end - from < 4) {
        return NULL;
    }
    ptrdiff_t size = load16(from);
    if ((size ^ load16(from + 2)) != 0xFFFF || bits->end - from - 4 < size) {
        return NULL;
    }
    *bits = (Bits){.next = from + 4 + size, .end = bits->end};
    size = MIN(size, end - to);
    memcpy(to, from + 4, size);
    return to + size;
}

/* Sums by columns, which compilers vectorise, and weighs the columns once per batch of rows. */
static uint32_t adler32(const uint8_t *bytes, size_t size) {
    enum { MODULUS = 65521, COLUMNS = 16, MAX_ROWS = 4096 };
    uint64_t low = 1, high = 0;
    while (size >= COLUMNS) {
        size_t rows = MIN(size / COLUMNS, MAX_ROWS);
        uint32_t sums[COLUMNS] = {0}, sums_of_sums[COLUMNS] = {0};
        for (size_t row = 0; row < rows; row++, bytes += COLUMNS, size -= COLUMNS) {
#pragma GCC unroll 1
            for (int i = 0; i < COLUMNS; i++) {
                sums[i] += bytes[i];
                sums_of_sums[i] += sums[i];
            }
        }
        high += low * rows * COLUMNS;
        for (int i = 0; i < COLUMNS; i++) {
            low += sums[i];
            high += (uint64_t)sums_of_sums[i] * COLUMNS - (uint64_t)sums[i] * i;
        }
        low %= MODULUS;
        high %= MODULUS;
    }
    for (; size > 0; size--) {
        low += *bytes++;
        high += low;
    }
    return (uint32_t)(high % MODULUS << 16 | low % MODULUS);
}

bool inflate_exactly(const uint8_t *from, size_t size, uint8_t *start, size_t wanted) {
    enum { STORED, FIXED, DYNAMIC, DEFLATE = 8, HAS_DICTIONARY = 32 };
    if (size < 2 || (from[0] & 15) != DEFLATE || from[1] & HAS_DICTIONARY ||
        load16_big(from) % 31) {
        return false;
    }
    Bits bits = {.next = from + 2, .end = from + size};
    Table literals, distances;
    /* One byte more than is wanted, so that a sound stream is read to its end. */
    uint8_t *to = start, *end = start + wanted + 1;
    for (bool last = false; to < end && !last && bits.next - bits.count / 8 < bits.end;) {
        refill(&bits);
        last = take(&bits, 1);
        unsigned type = take(&bits, 2);
        if (type == STORED) {
            to = read_stored(&bits, to, end);
        } else if (type == FIXED) {
            to = read_compressed(&bits, &FIXED_LITERALS, &FIXED_DISTANCES, start, to, end);
        } else if (type == DYNAMIC && read_tables(&bits, &literals, &distances)) {
            to = read_compressed(&bits, &literals, &distances, start, to, end);
        } else {
            return false;
        }
        if (!to || overran(&bits)) {
            return false;
        }
    }
    if (to != start + wanted) {
        return to >= end;
    }
    const uint8_t *trailer = bits.next - bits.count / 8;
    return bits.end - trailer < 4 || load32_big(trailer) == adler32(start, wanted);
}

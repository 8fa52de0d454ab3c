/* Build the lookup tables. Most photos bring their own codes, so this runs for every image. */
#include "jpeg_huffman.h"

uint8_t UNZIGZAG[256];

__attribute__((constructor)) static void fill_unzigzag(void) {
    memset(UNZIGZAG, 63, sizeof UNZIGZAG);
    int place = 0;
    for (int diagonal = 0; diagonal < 15; diagonal++) {
        for (int i = MAX(diagonal - 7, 0); i <= MIN(diagonal, 7); i++) {
            int row = diagonal % 2 ? i : diagonal - i;
            UNZIGZAG[place++] = row * 8 + diagonal - row;
        }
    }
}

static bool build_codes(const JHUFF_TBL *source, Codes *codes) {
    int code = 0, count = 0;
    codes->limit[0] = 0;
    for (int length = 1; length <= 16; length++, code *= 2) {
        codes->offset[length] = count - code;
        code += source->bits[length];
        count += source->bits[length];
        if (code > 1 << length || count > 256) {
            return false;
        }
        codes->limit[length] = (uint32_t)code << (16 - length);
    }
    memcpy(codes->symbols, source->huffval, sizeof codes->symbols);
    return true;
}

/* Codes are handed out in order, so each one's entries follow those of the one before. */

bool build_dc_table(const JHUFF_TBL *source, DcTable *table) {
    if (!source || !build_codes(source, &table->codes)) {
        return false;
    }
    memset(table->lookup, 0, sizeof table->lookup);
    const UINT8 *size = source->huffval;
    for (int length = 1, at = 0; length <= 16; length++) {
        for (int i = 0; i < source->bits[length]; i++, size++) {
            if (*size > 15) {
                return false;
            }
            for (int left = (1 << DC_BITS) >> length; left > 0; left--, at++) {
                table->lookup[at].bits = length + *size;
                table->lookup[at].size = *size;
            }
        }
    }
    return true;
}

static Step lone_step(int length, int symbol) {
    int run = symbol >> 4, size = symbol & 15;
    int advance = size == 0 && run != 15 ? END_OF_BLOCK : run + 1;
    return (Step){length + size, advance, length + size, advance, 0, (1 << size) - 1};
}

static Step *repeat_step(Step step, int count, Step *to) {
    for (int i = 0; i < count; i++) {
        memcpy(to + i, &step, sizeof step);
    }
    return to + count;
}

/* The entries that start with `first`, whose value is all zeros, and have `spare` bits more. */
static void add_second_symbols(const JHUFF_TBL *source, Step first, int spare, Step *to) {
    Step *end = to + (1 << spare);
    const UINT8 *symbol = source->huffval;
    for (int length = 1; length <= spare; length++) {
        for (int i = 0; i < source->bits[length]; i++) {
            Step last = lone_step(length, *symbol++), both = first;
            both.bits += last.bits;
            both.advance += last.advance;
            both.last_mask = last.last_mask;
            to = repeat_step(both, 1 << (spare - length), to);
        }
    }
    repeat_step(first, (int)(end - to), to);
}

/* Fill in the first value, which is all that differs between the groups of one first symbol. */
static void spread_first_values(unsigned mask, size_t group, Step *steps) {
    for (int value = (int)mask; value >= 0; value--) {
        Step filled = {.first_value = (int16_t)to_signed(value, mask)};
        for (size_t i = 0; i < group; i++) {
            uint64_t step = load64(steps + i) | load64(&filled);
            memcpy(steps + value * group + i, &step, sizeof step);
        }
    }
}

bool build_ac_table(const JHUFF_TBL *source, AcTable *table) {
    if (!source || !build_codes(source, &table->codes)) {
        return false;
    }
    Step *to = table->lookup;
    const UINT8 *symbol = source->huffval;
    for (int length = 1; length <= AC_BITS; length++) {
        int count = 1 << (AC_BITS - length);
        for (int i = 0; i < source->bits[length]; i++, to += count) {
            Step first = lone_step(length, *symbol++);
            int spare = AC_BITS - first.bits;
            if (spare <= 0 || first.advance == END_OF_BLOCK) {
                repeat_step(first, count, to);
            } else {
                add_second_symbols(source, first, spare, to);
                spread_first_values(first.last_mask, (size_t)1 << spare, to);
            }
        }
    }
    repeat_step((Step){.advance = LONG_CODE}, (int)(table->lookup + (1 << AC_BITS) - to), to);
    return true;
}

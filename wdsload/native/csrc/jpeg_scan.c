/* Feed libjpeg the coefficients under a crop, and spend as little as possible on the others.
 *
 * Entropy decoding is most of a JPEG's cost, and libjpeg does all of it up to the crop's last
 * row. This decoder is faster, and jumps from one restart marker to another where there are any.
 */
#define _GNU_SOURCE /* For dladdr. */
#include <dlfcn.h>

#include "isa.h"
#include "jpeg_huffman.h"

static const char BAD_CODE[] = "the JPEG is corrupt: its compressed pixels make no sense";
static const char ENDS_EARLY[] = "the JPEG is truncated or corrupt: its pixels end early";
static const char BAD_RESTART[] = "the JPEG is truncated or corrupt: a restart marker is missing";

/* The end of the data is checked once per MCU. */
enum { PADDING = D_MAX_BLOCKS_IN_MCU * MAX_BLOCK_BYTES + 32 };

/* How libjpeg's jpeg_entropy_decoder begins. Its header is not installed everywhere, but this
 * much has been the same in every release. */
typedef struct {
    void (*start_pass)(j_decompress_ptr info);
    boolean (*decode_mcu)(j_decompress_ptr info, JBLOCKROW *blocks);
} EntropyDecoder;

struct Scan {
    DcTable dc_tables[NUM_HUFF_TBLS];
    AcTable ac_tables[NUM_HUFF_TBLS];
    struct {
        const DcTable *dc;
        const AcTable *ac;
        int component;
    } blocks[D_MAX_BLOCKS_IN_MCU];
    int block_count;

    uint8_t *data;  /* Without stuffed bytes and markers. */
    size_t *starts; /* Of each restart interval in `data`, and then its end. */
    int interval;   /* In MCUs; all of them if there are no restart markers. */
    int columns, mcu_count;
    bool lacks_end; /* No marker ends the image, so only the scan's length shows it to be whole. */

    Box wanted;
    int column, row; /* Of the MCU that libjpeg asks for next. */

    Bits bits;
    unsigned dc_values[MAX_COMPS_IN_SCAN];
    int mcu, stop;      /* The MCU at `bits`, and the first of the next interval. */
    const uint8_t *end; /* Of this interval. */
    Cause (*advance)(Scan *scan, int mcu, JBLOCKROW *blocks);
};

static Cause build_tables(Scan *scan, j_decompress_ptr info) {
    bool has_dc[NUM_HUFF_TBLS] = {false}, has_ac[NUM_HUFF_TBLS] = {false};
    scan->block_count = info->blocks_in_MCU;
    for (int i = 0; i < scan->block_count; i++) {
        int component = info->MCU_membership[i];
        /* jpeg_start_decompress has refused numbers without a table. */
        int dc = info->cur_comp_info[component]->dc_tbl_no;
        int ac = info->cur_comp_info[component]->ac_tbl_no;
        if ((!has_dc[dc] && !build_dc_table(info->dc_huff_tbl_ptrs[dc], &scan->dc_tables[dc])) ||
            (!has_ac[ac] && !build_ac_table(info->ac_huff_tbl_ptrs[ac], &scan->ac_tables[ac]))) {
            return "the JPEG is corrupt: a Huffman table is invalid";
        }
        has_dc[dc] = has_ac[ac] = true;
        scan->blocks[i].dc = &scan->dc_tables[dc];
        scan->blocks[i].ac = &scan->ac_tables[ac];
        scan->blocks[i].component = component;
    }
    return NULL;
}

/* Copy the scan without its stuffed bytes, noting where each restart interval starts. */
static Cause unstuff(Scan *scan, const Image *image, const uint8_t *from) {
    const uint8_t *end = image->data + image->size;
    int count = (scan->mcu_count + scan->interval - 1) / scan->interval, found = 0;
    uint8_t *to = scan->data = scratch_take(image->scratch, SLOT_COMPRESSED, end - from + PADDING);
    scan->starts = scratch_take(image->scratch, SLOT_INTERVALS, (count + 1) * sizeof(size_t));
    if (!to || !scan->starts) {
        return OUT_OF_MEMORY;
    }
    scan->starts[0] = 0;
    while (found < count) {
        size_t plain = isa->copy_until_ff(from, end - from, to);
        from += plain;
        to += plain;
        while (from < end && *from == 0xFF) {
            from++;
        }
        scan->lacks_end = from == end;
        int marker = scan->lacks_end ? -1 : *from++;
        if (marker == 0) {
            *to++ = 0xFF;
        } else if (marker == JPEG_RST0 + found % 8 || found == count - 1) {
            scan->starts[++found] = to - scan->data;
        } else {
            return scan->lacks_end ? JPEG_TRUNCATED : BAD_RESTART;
        }
    }
    memset(to, 0, PADDING);
    Cause cause = scan->lacks_end ? NULL : check_jpeg_markers(image, from - 2 - image->data);
    scan->lacks_end |= cause == JPEG_TRUNCATED;
    return scan->lacks_end ? NULL : cause;
}

static void enter_interval(Scan *scan, int number) {
    scan->bits = (Bits){.next = scan->data + scan->starts[number]};
    refill(&scan->bits);
    memset(scan->dc_values, 0, sizeof scan->dc_values);
    scan->mcu = number * scan->interval;
    scan->stop = scan->mcu + scan->interval;
    scan->end = scan->data + scan->starts[number + 1];
}

INLINE Cause read_mcu(Scan *scan, Bits *bits, JBLOCKROW *blocks) {
    for (int i = 0; i < scan->block_count; i++) {
        JCOEF *block = blocks ? blocks[i][0] : NULL;
        if (blocks && !block) {
            __builtin_unreachable();
        }
        if (!read_block(bits, scan->blocks[i].dc, scan->blocks[i].ac,
                        &scan->dc_values[scan->blocks[i].component], block)) {
            return BAD_CODE;
        }
    }
    return bits->next - bits->count / 8 > scan->end ? ENDS_EARLY : NULL;
}

/* Pass over the MCUs before `mcu`, then read that one, into `blocks` if there are any. */
INLINE Cause advance(Scan *scan, int mcu, JBLOCKROW *blocks) {
    if (mcu >= scan->stop) {
        enter_interval(scan, mcu / scan->interval);
    }
    Bits bits = scan->bits;
    for (int left = mcu - scan->mcu + !blocks; left > 0; left--) {
        TRY(read_mcu(scan, &bits, NULL));
    }
    if (blocks) {
        TRY(read_mcu(scan, &bits, blocks));
    }
    scan->bits = bits;
    scan->mcu = mcu + 1;
    return NULL;
}

static Cause advance_plain(Scan *scan, int mcu, JBLOCKROW *blocks) {
    return advance(scan, mcu, blocks);
}

#ifdef __x86_64__
__attribute__((target("bmi2"))) static Cause advance_bmi2(Scan *scan, int mcu, JBLOCKROW *blocks) {
    return advance(scan, mcu, blocks);
}
#endif

Cause read_mcu_at(Scan *scan, int column, int row, JBLOCKROW *blocks) {
    Cause cause = scan->advance(scan, row * scan->columns + column, blocks);
    return cause && scan->lacks_end ? JPEG_TRUNCATED : cause;
}

static boolean decode_mcu(j_decompress_ptr info, JBLOCKROW *blocks) {
    Scan *scan = info->client_data;
    int column = scan->column, row = scan->row;
    if (++scan->column == scan->columns) {
        scan->column = 0;
        scan->row++;
    }
    if (blocks && (unsigned)(column - scan->wanted.x) < (unsigned)scan->wanted.width &&
        (unsigned)(row - scan->wanted.y) < (unsigned)scan->wanted.height) {
        Cause cause = read_mcu_at(scan, column, row, blocks);
        if (cause) {
            spring_trap(info->err, cause);
        }
    }
    return TRUE;
}

bool hook_holds_function(j_decompress_ptr info) {
    Dl_info place;
    return dladdr(((EntropyDecoder *)info->entropy)->decode_mcu, &place);
}

Cause take_over_scan(Image *image, j_decompress_ptr info, Box wanted, Scan **result) {
    Scan *scan = scratch_take(image->scratch, SLOT_HUFFMAN, sizeof *scan);
    if (!scan) {
        return OUT_OF_MEMORY;
    }
    scan->columns = (int)info->MCUs_per_row;
    scan->mcu_count = scan->columns * (int)info->MCU_rows_in_scan;
    scan->interval = info->restart_interval ? (int)info->restart_interval : scan->mcu_count;
    scan->wanted = wanted;
    scan->wanted.height = MIN(wanted.height, (int)info->MCU_rows_in_scan - wanted.y);
    scan->column = scan->row = 0;
    scan->advance = advance_plain;
#ifdef __x86_64__
    if (isa == &ISA_AVX2) {
        scan->advance = advance_bmi2;
    }
#endif
    TRY(unstuff(scan, image, info->src->next_input_byte));
    TRY(build_tables(scan, info));
    enter_interval(scan, 0);
    info->client_data = *result = scan;
    ((EntropyDecoder *)info->entropy)->decode_mcu = decode_mcu;
    return NULL;
}

Cause finish_scan(Scan *scan) {
    Cause cause =
        scan->mcu < scan->mcu_count ? scan->advance(scan, scan->mcu_count - 1, NULL) : NULL;
    /* Whatever took the place of lost data would hardly end on the very byte. */
    bool ends_there = !cause && scan->bits.next - scan->bits.count / 8 == scan->end;
    return scan->lacks_end && !ends_there ? JPEG_TRUNCATED : cause;
}

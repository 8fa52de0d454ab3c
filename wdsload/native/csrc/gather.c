#include "gather.h"

#include <errno.h>
#include <unistd.h>

/* A system call costs more than copying this much, so small neighbours share one. */
enum { SMALL_SPAN = 4096, GROUP_BYTES = 32768 };

/* XXH64, as its specification defines it. */
static const uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
                      P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

INLINE uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }
INLINE uint64_t absorb(uint64_t lane, uint64_t word) { return rotate(lane + word * P2, 31) * P1; }
INLINE uint64_t merge(uint64_t hash, uint64_t lane) { return (hash ^ absorb(0, lane)) * P1 + P4; }

static uint64_t xxh64(const uint8_t *bytes, size_t size) {
    const uint8_t *end = bytes + size;
    uint64_t hash = P5;
    if (size >= 32) {
        uint64_t a = P1 + P2, b = P2, c = 0, d = -P1;
        for (; end - bytes >= 32; bytes += 32) {
            a = absorb(a, load64(bytes));
            b = absorb(b, load64(bytes + 8));
            c = absorb(c, load64(bytes + 16));
            d = absorb(d, load64(bytes + 24));
        }
        hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
        hash = merge(merge(merge(merge(hash, a), b), c), d);
    }
    hash += size;
    for (; end - bytes >= 8; bytes += 8) {
        hash = rotate(hash ^ absorb(0, load64(bytes)), 27) * P1 + P4;
    }
    if (end - bytes >= 4) {
        hash = rotate(hash ^ load32(bytes) * P1, 23) * P2 + P3;
        bytes += 4;
    }
    for (; bytes < end; bytes++) {
        hash = rotate(hash ^ *bytes * P5, 11) * P1;
    }
    hash = (hash ^ hash >> 33) * P2;
    hash = (hash ^ hash >> 29) * P3;
    return hash ^ hash >> 32;
}

/* Returns how many bytes the file had there, or minus the errno. */
static int64_t read_file(int descriptor, int64_t offset, int64_t size, uint8_t *to) {
    int64_t done = 0;
    while (done < size) {
        ssize_t count = pread(descriptor, to + done, MIN(size - done, 1 << 30), offset + done);
        if (count == 0) {
            break;
        }
        if (count < 0 && errno != EINTR) {
            return -errno;
        }
        done += MAX(count, 0);
    }
    return done;
}

static int copy_span(const SpanSource *source, int64_t offset, int64_t size, uint64_t checksum,
                     uint8_t *to) {
    if (offset < 0) {
        return -EINVAL;
    }
    if (source->is_file) {
        int64_t count = read_file(source->descriptor, offset, size, to);
        if (count != size) {
            return count < 0 ? (int)count : SPAN_SHORT;
        }
    } else if (size > MAX(source->size - offset, 0)) {
        return SPAN_SHORT;
    } else if (size > 0) {
        memmove(to, source->bytes + offset, size);
    }
    return xxh64(to, size) == checksum ? SPAN_OK : SPAN_BAD_CHECKSUM;
}

/* Spans in a row that one read of bytes `low` to `high` can serve. `stop` is the next span. */
typedef struct {
    ptrdiff_t stop;
    int members;
    int64_t low, high;
} Group;

static Group find_group(const Spans *spans, ptrdiff_t first) {
    Group group = {.stop = first, .low = INT64_MAX};
    for (; group.stop < spans->count; group.stop++) {
        int64_t offset = spans->offsets[group.stop], size = spans->sizes[group.stop];
        if (size < 0) {
            continue;
        }
        if (spans->sources[group.stop] != spans->sources[first] || size > SMALL_SPAN ||
            offset < 0 || offset > INT64_MAX - size) {
            break;
        }
        int64_t low = MIN(group.low, offset), high = MAX(group.high, offset + size);
        if (high - low > MIN(GROUP_BYTES, (group.members + 1L) * SMALL_SPAN)) {
            break;
        }
        group = (Group){group.stop, group.members + 1, low, high};
    }
    return group;
}

void gather(const SpanSource *sources, const Spans *spans, uint8_t *out, int32_t *status) {
    uint8_t nearby[GROUP_BYTES];
    for (ptrdiff_t i = 0; i < spans->count;) {
        if (spans->sizes[i] < 0) {
            status[i++] = SPAN_OK;
            continue;
        }
        SpanSource source = sources[spans->sources[i]];
        Group group = source.is_file ? find_group(spans, i) : (Group){0};
        int64_t count = group.members < 2 ? -1
                                          : read_file(source.descriptor, group.low,
                                                      group.high - group.low, nearby);
        if (count >= 0) {
            source = (SpanSource){.bytes = nearby, .size = count};
        } else { /* Read alone, a span also gets an error of its own. */
            group = (Group){.stop = i + 1};
        }
        for (; i < group.stop; i++) {
            status[i] = spans->sizes[i] < 0
                            ? SPAN_OK
                            : copy_span(&source, spans->offsets[i] - group.low, spans->sizes[i],
                                        spans->checksums[i], out + spans->out_offsets[i]);
        }
    }
}

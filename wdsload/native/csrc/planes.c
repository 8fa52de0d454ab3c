#include "planes.h"

#include <stdlib.h>

/* Rows converted at a time. Their lines are a multiple of ROW_STEP. */
enum { CONVERTED_ROWS = 8 };

/* No sum of products overflows below this. */
enum { MAX_WEIGHT = 20000 };

typedef struct {
    const Planes *planes;
    const Taps *stretch; /* NULL if the pixels are square. */
    int x, y, width;     /* The stored pixels of the next row: whole pairs, if chroma is halved. */
    int lead;            /* How many of them come before the first that is needed. */
    uint8_t *strip;
    size_t line;
} PlaneReader;

bool check_planes(const Planes *planes, const ptrdiff_t sizes[3]) {
    const YuvMatrix *m = &planes->matrix;
    const int width = planes->width, height = planes->height;
    int weight = MAX(MAX(abs(m->green_u), abs(m->green_v)), MAX(abs(m->red_v), abs(m->blue_u)));
    if (MIN(MIN(width, height), planes->shown_width) < 1 ||
        MAX(MAX(width, height), planes->shown_width) > MAX_SIDE || width & planes->halved_x ||
        height & planes->halved_y || planes->depth < 8 || planes->depth > 12 || m->black < 0 ||
        m->black > 255 || MAX(weight, abs(m->luma)) > MAX_WEIGHT) {
        return false;
    }
    for (int c = 0; c < 3; c++) {
        ptrdiff_t bytes = (width >> (c && planes->halved_x)) * (planes->depth > 8 ? 2 : 1);
        ptrdiff_t rows = height >> (c && planes->halved_y);
        if (planes->strides[c] < bytes || planes->strides[c] > sizes[c] / rows) {
            return false;
        }
    }
    return true;
}

static YuvLine line_at(const Planes *planes, int x, int y, int width) {
    const int bytes = planes->depth > 8 ? 2 : 1, last = (planes->height >> planes->halved_y) - 1;
    const int near = y >> planes->halved_y;
    const int far = planes->halved_y ? MIN(MAX(near + (y & 1 ? 1 : -1), 0), last) : near;
    const uint8_t *u = planes->lines[1] + (x >> planes->halved_x) * bytes;
    const uint8_t *v = planes->lines[2] + (x >> planes->halved_x) * bytes;
    const ptrdiff_t *strides = planes->strides;
    return (YuvLine){planes->lines[0] + y * strides[0] + x * bytes,
                     {u + near * strides[1], u + far * strides[1]},
                     {v + near * strides[2], v + far * strides[2]},
                     planes->depth,
                     planes->halved_x,
                     x + width == planes->width};
}

static Cause read_planes(Rows *rows, uint8_t *to, size_t stride, int count) {
    PlaneReader *reader = rows->state;
    const size_t line = reader->line;
    for (; count > 0; count -= CONVERTED_ROWS) {
        int lines = 3 * MIN(CONVERTED_ROWS, count);
        for (int i = 0; i < lines; i += 3) {
            YuvLine from = line_at(reader->planes, reader->x, reader->y++, reader->width);
            isa->from_yuv(&from, &reader->planes->matrix, reader->width, reader->strip + i * line,
                          line);
        }
        const uint8_t *needed = reader->strip + reader->lead;
        if (reader->stretch) {
            isa->across_grey(needed, line, lines, reader->stretch, to, stride);
        }
        for (int i = 0; !reader->stretch && i < lines; i++) {
            memcpy(to + i * stride, needed + i * line, rows->span);
        }
        to += lines * stride;
    }
    return NULL;
}

Cause run_job_on_planes(Scratch *scratch, const Job *job, const Planes *planes) {
    Plan plan;
    Taps stretch = {0};
    TRY(check_view(scratch, job->view, planes->shown_width, planes->height));
    TRY(plan_resize(scratch, job->view, job->filter, FULL_SIZE, &plan));
    Box box = plan.needed;
    PlaneReader reader = {.planes = planes, .y = box.y};
    if (planes->shown_width != planes->width) {
        Axis axis = {0, planes->width, 1, planes->shown_width, box.x, box.width, false, false};
        TRY(compute_taps(scratch, SLOT_TAPS_STRETCH, &axis, BILINEAR, &stretch));
        reader.stretch = &stretch, box.x = stretch.first, box.width = stretch.size;
    }
    reader.lead = box.x & planes->halved_x;
    reader.x = box.x - reader.lead;
    reader.width = ROUND_UP(box.width + reader.lead, 1 + planes->halved_x);
    reader.line = ROUND_UP((size_t)reader.width, LINE_STEP);
    size_t size = 3 * CONVERTED_ROWS * reader.line + 2 * (size_t)stretch.pairs + READ_SLACK;
    if (!(reader.strip = scratch_take(scratch, SLOT_DECODED, size))) {
        return OUT_OF_MEMORY;
    }
    Rows rows = {.bands = PLANES, .span = plan.needed.width, .read = read_planes, .state = &reader};
    return run_job(scratch, job, &plan, &rows);
}

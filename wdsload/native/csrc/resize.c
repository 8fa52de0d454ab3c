#include "resize.h"

#include "isa.h"

/* Rows decoded at a time: few enough to be resized while they are still in the cache. */
enum { STRIP_ROWS = 16 };

/* libjpeg-turbo writes aligned rows past the cache, and these are read again at once. */
enum { MISALIGNMENT = 8 };

/* The image after the horizontal pass: in each row, one line per channel. */
typedef struct {
    uint8_t *levels;
    size_t line;
    int channels;
} Narrowed;

static bool lies_within(int start, int size, int limit) {
    return start >= 0 && size > 0 && size <= limit - start;
}

Cause check_view(Scratch *scratch, const View *view, int width, int height) {
    if (view->image_w != width || view->image_h != height) {
        return format_cause(scratch, "the image is %dx%d, but %dx%d was expected", width, height,
                            view->image_w, view->image_h);
    }
    if (!lies_within(view->crop_x, view->crop_w, width) || view->resized_w < 1 ||
        !lies_within(view->crop_y, view->crop_h, height) || view->resized_h < 1) {
        return "the crop is empty or lies outside the image";
    }
    return NULL;
}

Cause plan_resize(Scratch *scratch, const View *view, Filter filter, Reduction reduction,
                  Plan *plan) {
    if (MAX(view->out_w, view->out_h) > MAX_SIDE) {
        return "the result would be over 1,000,000 pixels a side";
    }
    Axis x = {view->crop_x + reduction.left,
              view->crop_w,
              reduction.factor,
              view->resized_w,
              view->window_x,
              view->out_w,
              view->flip_x & FLIPPED,
              view->flip_x & MIRRORED};
    Axis y = {view->crop_y + reduction.top,
              view->crop_h,
              reduction.factor,
              view->resized_h,
              view->window_y,
              view->out_h,
              view->flip_y & FLIPPED,
              view->flip_y & MIRRORED};
    TRY(compute_taps(scratch, SLOT_TAPS_X, &x, filter, &plan->x));
    TRY(compute_taps(scratch, SLOT_TAPS_Y, &y, filter, &plan->y));
    plan->out_w = view->out_w;
    plan->out_h = view->out_h;
    plan->needed = (Box){plan->x.first, plan->y.first, plan->x.size, plan->y.size};
    return NULL;
}

static uint8_t *take_strip(Scratch *scratch, const Rows *rows, size_t slack, size_t *stride) {
    *stride = ROUND_UP((size_t)rows->span * rows->bands, 64);
    uint8_t *strip = scratch_take(scratch, SLOT_STRIP, STRIP_ROWS * *stride + slack + MISALIGNMENT);
    return strip ? strip + MISALIGNMENT : NULL;
}

Cause read_lines(Scratch *scratch, Rows *rows, int width, int height, uint8_t *to, size_t line) {
    if (rows->bands != RGBX && rows->span == width) {
        return rows->read(rows, to, line, height);
    }
    size_t stride;
    uint8_t *strip = take_strip(scratch, rows, READ_SLACK, &stride);
    for (int y = 0; y < height; y += STRIP_ROWS) {
        int count = MIN(STRIP_ROWS, height - y);
        TRY(strip ? rows->read(rows, strip, stride, count) : OUT_OF_MEMORY);
        for (int i = 0; i < count; i++, to += MIN(rows->bands, 3) * line) {
            const uint8_t *from = strip + i * stride + rows->lead * rows->bands;
            if (rows->bands == GREY) {
                memcpy(to, from, width);
            } else {
                isa->split(from, width, to, line);
            }
        }
    }
    return NULL;
}

static Cause resize_across(Scratch *scratch, const Plan *plan, Rows *rows, Narrowed *narrowed) {
    const Taps *taps = &plan->x;
    const int height = plan->y.size, channels = narrowed->channels;
    size_t row_size = channels * narrowed->line;
    size_t size = (height + MAX(2 * plan->y.pairs, ROW_STEP)) * row_size;
    if (!(narrowed->levels = scratch_take(scratch, SLOT_NARROWED, size))) {
        return OUT_OF_MEMORY;
    }
    if (taps->identity) {
        return read_lines(scratch, rows, taps->count, height, narrowed->levels, narrowed->line);
    }

    bool by_planes = rows->bands == PLANES ||
                     (rows->bands == RGBX && isa->prefers_planes && taps->spread <= CLOSE_SPREAD);
    size_t slack = 2 * (size_t)taps->pairs * rows->bands + READ_SLACK;
    size_t stride = ROUND_UP((size_t)taps->size, LINE_STEP);
    uint8_t *strip = by_planes ? scratch_take(scratch, SLOT_PLANES, STRIP_ROWS * 3 * stride + slack)
                               : take_strip(scratch, rows, slack, &stride);
    if (!strip) {
        return OUT_OF_MEMORY;
    }
    for (int y = 0; y < height; y += STRIP_ROWS) {
        int count = MIN(STRIP_ROWS, height - y);
        uint8_t *to = narrowed->levels + y * row_size;
        if (by_planes) {
            TRY(read_lines(scratch, rows, taps->size, count, strip, stride));
            isa->across_grey(strip, stride, 3 * count, taps, to, narrowed->line);
        } else {
            TRY(rows->read(rows, strip, stride, count));
            (channels == 1 ? isa->across_grey : isa->across_rgbx)(
                strip + rows->lead * rows->bands, stride, count, taps, to, narrowed->line);
        }
    }
    return NULL;
}

/* The lines of covered row `y`, with their margins. `buffers` holds three times `room` bytes, and
 * starts out as fill. */
static void resize_down(const Plan *plan, const Narrowed *narrowed, int y, int fill,
                        uint8_t *buffers, size_t room, const uint8_t *lines[3]) {
    const Taps *taps = &plan->y;
    size_t line = narrowed->line, row_size = narrowed->channels * line;
    const uint8_t *row = narrowed->levels + taps->starts[y] * row_size;
    const int16_t *weights = weights_of(taps, y);
    if (plan->x.count == plan->out_w) {
        if (!taps->identity) {
            isa->down(row, row_size, weights, taps->pairs, taps->shift, (int)row_size, buffers);
            row = buffers;
        }
        for (int c = 0; c < narrowed->channels; c++) {
            lines[c] = row + c * line;
        }
        return;
    }
    for (int c = 0; c < narrowed->channels; c++) {
        uint8_t *to = buffers + c * room + plan->x.margin;
        isa->down(row + c * line, row_size, weights, taps->pairs, taps->shift, plan->x.count, to);
        memset(to + plan->x.count, fill, LINE_STEP);
        lines[c] = buffers + c * room;
    }
}

/* A small grey image that is only converted is one long row, which saves a call for each. */
static Cause convert_whole(Scratch *scratch, Rows *rows, const Output *output) {
    int area = output->width * output->height;
    uint8_t *levels = scratch_take(scratch, SLOT_NARROWED, area);
    TRY(levels ? rows->read(rows, levels, output->width, output->height) : OUT_OF_MEMORY);
    Options cached = *output->options;
    cached.past_cache = false;
    write_pixels(&(Output){output->values, area, 1, &cached},
                 (const uint8_t *[]){levels, levels, levels}, 0, area);
    return NULL;
}

Cause resize(Scratch *scratch, const Plan *plan, Rows *rows, const Output *output) {
    const Options *options = output->options;
    if (plan->x.identity && plan->y.identity && rows->bands == GREY && rows->span == plan->out_w &&
        plan->x.count == plan->out_w && plan->y.count == plan->out_h && plan->out_w < 64) {
        return convert_whole(scratch, rows, output);
    }
    Narrowed narrowed = {.line = ROUND_UP((size_t)plan->x.count, LINE_STEP),
                         .channels = MIN(rows->bands, 3)};
    int covered = plan->x.count ? plan->y.count : 0;
    if (covered) {
        TRY(resize_across(scratch, plan, rows, &narrowed));
    }

    size_t room = ROUND_UP((size_t)plan->out_w, LINE_STEP) + 2 * LINE_STEP;
    uint8_t *buffers = scratch_take(scratch, SLOT_LINES, 5 * room);
    if (!buffers) {
        return OUT_OF_MEMORY;
    }
    memset(buffers, options->fill, 5 * room);
    uint8_t *grey = buffers + 3 * room, *blank = buffers + 4 * room;
    for (int y = 0; y < plan->out_h; y++) {
        const uint8_t *lines[3] = {blank, blank, blank};
        int row = y - plan->y.margin;
        if (row >= 0 && row < covered) {
            resize_down(plan, &narrowed, row, options->fill, buffers, room, lines);
            if (narrowed.channels == 1) {
                lines[1] = lines[2] = lines[0];
            } else if (options->channels == 1) {
                isa->to_grey(lines, plan->out_w, grey);
                lines[0] = grey;
            }
        }
        write_pixels(output, lines, (size_t)y * plan->out_w, plan->out_w);
    }
    end_output(output);
    return NULL;
}

#include "output.h"

#include <math.h>
#include <pthread.h>

#include "isa.h"

/* Pixels whose floats wait on the stack to be narrowed. */
enum { PIECE = 512 };

enum { MOST_PATCH_PIXELS = 1 << 24 };

static void write_halves(const Output *output, const uint8_t *const lines[3], size_t at,
                         int count) {
    const Options *options = output->options;
    size_t plane = (size_t)output->width * output->height;
    uint16_t *halves = output->values;
    bool brain = options->type == BFLOAT16;
    float floats[3 * PIECE];
    for (int x = 0; x < count; x += PIECE) {
        int size = MIN(PIECE, count - x);
        const uint8_t *piece[3] = {lines[0] + x, lines[1] + x, lines[2] + x};
        if (options->channels == 3 && !options->planar) {
            isa->interleave_floats(piece, size, options->scale, options->bias, floats);
            isa->to_halves(floats, 3 * size, brain, halves + 3 * (at + x));
            continue;
        }
        for (int c = 0; c < options->channels; c++) {
            isa->to_floats(piece[c], size, options->scale[c], options->bias[c], floats);
            isa->to_halves(floats, size, brain, halves + c * plane + at + x);
        }
    }
}

void write_pixels(const Output *output, const uint8_t *const lines[3], size_t at, int count) {
    const Options *options = output->options;
    size_t plane = (size_t)output->width * output->height;
    uint8_t *levels = output->values;
    float *floats = output->values;
    if (options->type == FLOAT16 || options->type == BFLOAT16) {
        write_halves(output, lines, at, count);
    } else if (options->channels == 3 && !options->planar) {
        if (options->type == FLOAT32) {
            isa->interleave_floats(lines, count, options->scale, options->bias, floats + 3 * at);
        } else {
            isa->interleave(lines, count, levels + 3 * at);
        }
    } else {
        for (int c = 0; c < options->channels; c++, at += plane) {
            if (options->type == FLOAT32) {
                (options->past_cache ? isa->stream_floats : isa->to_floats)(
                    lines[c], count, options->scale[c], options->bias[c], floats + at);
            } else {
                memcpy(levels + at, lines[c], count);
            }
        }
    }
}

void end_output(const Output *output) {
    if (output->options->past_cache) {
        isa->end_stream();
    }
}

bool fits_output(const Options *options, int width, int height, int64_t room) {
    Patches p = options->patches;
    if (p.width) {
        bool is_sound = MIN(MIN(p.width, p.height), MIN(p.merge, p.copies)) > 0 &&
                        (double)p.width * p.height * p.copies <= MOST_PATCH_PIXELS;
        if (!is_sound || options->is_mask || width % ((int64_t)p.width * p.merge) ||
            height % ((int64_t)p.height * p.merge)) {
            return false;
        }
        room /= p.copies;
    }
    return (int64_t)width * height <= room / options->channels;
}

/* The patch in this column and row, as an image of its own in which its copies follow it. */
static Output patch_at(const Output *output, int column, int row) {
    const Options *options = output->options;
    const Patches p = options->patches;
    size_t columns = output->width / p.width;
    size_t number = (row - row % p.merge) * columns +
                    (size_t)(column - column % p.merge + row % p.merge) * p.merge + column % p.merge;
    size_t value_size = options->type == LEVELS ? 1 : options->type == FLOAT32 ? 4 : 2;
    size_t size = value_size * options->channels * p.width * p.height * p.copies;
    return (Output){(uint8_t *)output->values + number * size, p.width, p.height * p.copies,
                    options};
}

/* A patch's rows are too short to pay for a call of memcpy. */
INLINE void copy_row(uint8_t *to, const uint8_t *from, int count) {
    if (count < 8 || count > 16) {
        memcpy(to, from, count);
    } else {
        memcpy(to, from, 8);
        memcpy(to + count - 8, from + count - 8, 8);
    }
}

Cause write_patches(Scratch *scratch, const Output *output, const uint8_t *const planes[3]) {
    const Patches p = output->options->patches;
    const size_t area = (size_t)p.width * p.height, line = area * p.copies, width = output->width;
    uint8_t *levels = scratch_take(scratch, SLOT_LINES, 3 * line);
    if (!levels) {
        return OUT_OF_MEMORY;
    }
    const uint8_t *const lines[3] = {levels, levels + line, levels + 2 * line};
    for (int row = 0; row < output->height / p.height; row++) {
        for (int column = 0; column < output->width / p.width; column++) {
            for (int c = 0; c < output->options->channels; c++) {
                const uint8_t *from = planes[c] + row * p.height * width + column * p.width;
                uint8_t *to = levels + c * line;
                for (int y = 0; y < p.height; y++) {
                    copy_row(to + y * p.width, from + y * width, p.width);
                }
                for (int copy = 1; copy < p.copies; copy++) {
                    memcpy(to + copy * area, to, area);
                }
            }
            Output patch = patch_at(output, column, row);
            write_pixels(&patch, lines, 0, (int)line);
        }
    }
    return NULL;
}

void write_labels(const Output *output, const int32_t *restrict labels, size_t y) {
    const size_t width = output->width;
    if (output->options->type == LABELS32) {
        memcpy((int32_t *)output->values + y * width, labels, width * sizeof *labels);
    } else if (output->options->type == LABELS64) {
        int64_t *restrict to = (int64_t *)output->values + y * width;
        for (size_t x = 0; x < width; x++) {
            to[x] = labels[x];
        }
    } else {
        uint8_t *restrict to = (uint8_t *)output->values + y * width;
        for (size_t x = 0; x < width; x++) {
            to[x] = (uint8_t)labels[x];
        }
    }
}

/* Write at most a PIECE of one channel, from pixel number `at` on. */
static void write_values(const Output *output, int channel, size_t at, const float *values,
                         int count) {
    const Options *options = output->options;
    size_t step = options->planar ? 1 : options->channels;
    at = at * step + channel * (options->planar ? (size_t)output->width * output->height : 1);
    if (options->type == LEVELS) {
        for (int i = 0; i < count; i++) {
            ((uint8_t *)output->values)[at + i * step] = (uint8_t)MIN(MAX(values[i], 0), 255);
        }
    } else if (options->type == FLOAT32) {
        for (int i = 0; i < count; i++) {
            ((float *)output->values)[at + i * step] = values[i];
        }
    } else {
        uint16_t halves[PIECE];
        isa->to_halves(values, count, options->type == BFLOAT16, halves);
        for (int i = 0; i < count; i++) {
            ((uint16_t *)output->values)[at + i * step] = halves[i];
        }
    }
}

/* The same within row `y` of the image, which may be cut into patches. */
static void write_in_row(const Output *output, int channel, int x, int y, const float *values,
                         int count) {
    const Patches p = output->options->patches;
    if (!p.width) {
        write_values(output, channel, (size_t)y * output->width + x, values, count);
        return;
    }
    for (int size; count > 0; x += size, values += size, count -= size) {
        Output patch = patch_at(output, x / p.width, y / p.height);
        size = MIN(count, p.width - x % p.width);
        for (int row = y % p.height; row < patch.height; row += p.height) {
            write_values(&patch, channel, (size_t)row * p.width + x % p.width, values, size);
        }
    }
}

/* Of a normal distribution with a variance of a half. */
static float quantiles[QUANTILE_COUNT];

static void find_quantiles(void) {
    double x = 0;
    for (int i = 0; i < QUANTILE_COUNT / 2; i++) {
        for (int round = 0; round < 7; round++) { /* Newton's method. */
            x -= (erf(x) - (2.0 * i + 1) / QUANTILE_COUNT) * exp(x * x) / M_2_SQRTPI;
        }
        quantiles[QUANTILE_COUNT / 2 + i] = (float)x;
        quantiles[QUANTILE_COUNT / 2 - 1 - i] = (float)-x;
    }
}

/* With `constants`, or else with noise from `counter` on. */
static void overwrite(const Output *output, Box box, const double *constants, uint32_t counter) {
    int left = MAX(box.x, 0), right = MIN(box.x + box.width, output->width);
    int top = MAX(box.y, 0), bottom = MIN(box.y + box.height, output->height);
    float values[PIECE];
    for (int c = 0; c < output->options->channels; c++) {
        for (int i = 0; constants && i < PIECE; i++) {
            values[i] = (float)constants[c];
        }
        for (int y = top; y < bottom; y++) {
            for (int x = left; x < right; x += PIECE) {
                int count = MIN(PIECE, right - x);
                if (!constants) {
                    isa->noise(quantiles, counter, count, values);
                    counter += count;
                }
                write_in_row(output, c, x, y, values, count);
            }
        }
    }
}

void erase_box(const Output *output, Box box, const double values[3]) {
    overwrite(output, box, values, 0);
}

void fill_with_noise(const Output *output, Box box, uint32_t seed) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_quantiles);
    overwrite(output, box, NULL, scramble(seed));
}

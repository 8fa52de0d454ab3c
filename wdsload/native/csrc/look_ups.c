/* Edits that are a table from level to level. Neighbours fold into one pass over the pixels. */
#include "edits.h"
#include "isa.h"

enum { PIECE = 2048 };

/* Two tables need no looking up: one that changes nothing, and one that only inverts. */
static void look_up(const uint8_t table[256], size_t count, uint8_t *levels) {
    uint8_t flipped = table[0], other = 0;
    for (int level = 0; level < 256; level++) {
        other |= table[level] ^ level ^ flipped;
    }
    if (other) {
        isa->look_up(table, count, levels);
    } else if (flipped) {
        isa->flip_bits(flipped, count, levels);
    }
}

void finish_look_ups(LookUps *look_ups, Canvas *canvas) {
    for (int c = 0; look_ups->pending && c < canvas->planes; c++) {
        look_up(look_ups->tables[c], area_of(canvas), plane_of(canvas, c));
    }
    look_ups->pending = false;
}

static double mean_grey(const Canvas *canvas, bool as_tensor) {
    const size_t area = area_of(canvas);
    uint64_t sum = 0;
    uint8_t grey[PIECE];
    for (size_t at = 0; at < area; at += PIECE) {
        const uint8_t *const *planes = PLANES_OF(canvas);
        int count = (int)MIN(PIECE, area - at);
        const uint8_t *lines[] = {planes[0] + at, planes[1] + at, planes[2] + at};
        (as_tensor ? isa->to_tensor_grey : isa->to_grey)(lines, count, grey);
        sum += isa->sum(grey, count);
    }
    return (double)sum / area;
}

/* Unlike Pillow, torchvision keeps the mean's fraction. */
static void spread_from(double mean, double factor, uint8_t table[256]) {
    for (int i = 0; i < 256; i++) {
        double level = table[i] * factor + mean * (1 - factor);
        table[i] = (uint8_t)MIN(MAX(level, 0), 255);
    }
}

static void stretch(const uint8_t *plane, size_t area, uint8_t table[256]) {
    uint8_t low, high;
    isa->extremes(plane, area, &low, &high);
    double scale = 255.0 / MAX(high - low, 1);
    for (int level = low; low < high && level <= high; level++) {
        table[level] = pillow_rounds ? (level - low) * 255 / (high - low)
                                     : (uint8_t)(level * scale - low * scale);
    }
}

static void equalize(const uint8_t *plane, size_t area, uint8_t table[256]) {
    /* Neighbours are often equal, and would wait for each other's count. */
    enum { WAYS = 8 };
    uint32_t counts[WAYS][256 + 8] = {0};
    size_t at = 0;
    for (; at + WAYS <= area; at += WAYS) {
        for (int way = 0; way < WAYS; way++) {
            counts[way][plane[at + way]]++;
        }
    }
    for (; at < area; at++) {
        counts[0][plane[at]]++;
    }
    uint32_t brightest = 0;
    for (int level = 0; level < 256; level++) {
        for (int way = 1; way < WAYS; way++) {
            counts[0][level] += counts[way][level];
        }
        brightest = counts[0][level] ? counts[0][level] : brightest;
    }
    uint32_t step = (uint32_t)(area - brightest) / 255, below = step / 2;
    for (int level = 0; step && level < 256; below += counts[0][level++]) {
        table[level] = MIN(below / step, 255);
    }
}

static void make_identity(uint8_t table[256]) {
    for (int level = 0; level < 256; level++) {
        table[level] = level;
    }
}

void add_look_up(LookUps *look_ups, Canvas *canvas, const Edit *edit) {
    const EditKind kind = (EditKind)edit->kind;
    const double *values = edit->values;
    const bool is_contrast = kind == CONTRAST || kind == TENSOR_CONTRAST;
    if (is_contrast || kind == AUTOCONTRAST || kind == EQUALIZE) {
        finish_look_ups(look_ups, canvas); /* These depend on the pixels. */
    }
    const double mean = is_contrast ? mean_grey(canvas, kind == TENSOR_CONTRAST) : 0;
    uint8_t base[256];
    memset(base, (int)(mean + 0.5), sizeof base);
    for (int c = 0; c < canvas->planes; c++) {
        uint8_t *table = look_ups->tables[c];
        if (!look_ups->pending) {
            make_identity(table);
        }
        if (kind == BRIGHTNESS || kind == CONTRAST || kind == TENSOR_BRIGHTNESS) {
            const bool rounds = pillow_rounds && kind != TENSOR_BRIGHTNESS;
            isa->blend(base, (float)values[0], rounds, 256, table);
        } else if (kind == TENSOR_CONTRAST) {
            spread_from(mean, values[0], table);
        } else if (kind == AUTOCONTRAST || kind == EQUALIZE) {
            (kind == EQUALIZE ? equalize : stretch)(plane_of(canvas, c), area_of(canvas), table);
        } else {
            for (int i = 0, number = (int)values[0]; i < 256; i++) {
                int level = table[i];
                if (kind == POSTERIZE) {
                    table[i] = level & 0xFF00 >> MIN(number, 8);
                } else if (kind == SOLARIZE_ADD) {
                    table[i] = level < values[1] ? MIN(MAX(level + number, 0), 255) : level;
                } else if (kind == INVERT || level >= values[0]) {
                    table[i] = 255 - level;
                }
            }
        }
    }
    look_ups->pending = true;
}

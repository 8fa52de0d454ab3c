#include "image.h"

#include "isa.h"

const char FOREIGN[] = "the kernel does not decode this format";

/* How to get from upright coordinates to stored ones: mirror each axis, then swap them. */
static const struct {
    bool mirror_x, mirror_y, swap;
} TURNS[9] = {
    [2] = {true, false, false}, [3] = {true, true, false}, [4] = {false, true, false},
    [5] = {false, false, true}, [6] = {true, false, true}, [7] = {true, true, true},
    [8] = {false, true, true},
};

static uint16_t read16(const uint8_t *from, bool big) {
    return big ? load16_big(from) : load16(from);
}
static uint32_t read32(const uint8_t *from, bool big) {
    return big ? load32_big(from) : load32(from);
}

int exif_orientation(const uint8_t *exif, size_t size) {
    enum { ORIENTATION = 0x112, SHORT = 3, LONG = 4, ENTRY_SIZE = 12 };
    while (size >= 6 && memcmp(exif, "Exif\0\0", 6) == 0) {
        exif += 6;
        size -= 6;
    }
    if (size < 8 || (memcmp(exif, "MM\0*", 4) != 0 && memcmp(exif, "II*\0", 4) != 0)) {
        return 1;
    }
    bool big = exif[0] == 'M';
    size_t directory = read32(exif + 4, big);
    if (directory > size - 2) {
        return 1;
    }
    size_t count = MIN(read16(exif + directory, big), (size - directory - 2) / ENTRY_SIZE);
    for (const uint8_t *entry = exif + directory + 2; count--; entry += ENTRY_SIZE) {
        if (read16(entry, big) == ORIENTATION && read32(entry + 4, big) == 1) {
            int type = read16(entry + 2, big);
            uint32_t value = type == SHORT  ? read16(entry + 8, big)
                             : type == LONG ? read32(entry + 8, big)
                                            : 1;
            return value >= 1 && value <= 8 ? (int)value : 1;
        }
    }
    return 1;
}

Cause image_open(Image *image, Scratch *scratch, const uint8_t *data, size_t size) {
    *image = (Image){.scratch = scratch, .data = data, .size = size, .orientation = 1};
    if (size >= 3 && memcmp(data, "\xff\xd8\xff", 3) == 0) {
        image->format = &JPEG_FORMAT;
    } else if (size >= 8 && memcmp(data, "\x89PNG\r\n\x1a\n", 8) == 0) {
        image->format = &PNG_FORMAT;
    } else if (size >= 12 && memcmp(data, "RIFF", 4) == 0 && memcmp(data + 8, "WEBP", 4) == 0) {
        image->format = &WEBP_FORMAT;
    } else {
        return FOREIGN;
    }
    TRY(image->format->open(image));
    uint32_t width = image->stored_width, height = image->stored_height;
    if ((uint64_t)width * height > MAX_PIXELS || MAX(width, height) > MAX_SIDE) {
        return format_cause(scratch, "the image is %ux%u, over the limit of %s", width, height,
                            "134,217,728 pixels and 1,000,000 a side");
    }
    bool swap = TURNS[image->orientation].swap;
    image->width = (int)(swap ? height : width);
    image->height = (int)(swap ? width : height);
    return NULL;
}

/* Decode the whole box as it is stored, then hand it out turned. */
static Cause start_turned(Image *image, Box box, int reduction, Rows *rows) {
    bool mirror_x = TURNS[image->orientation].mirror_x;
    bool mirror_y = TURNS[image->orientation].mirror_y, swap = TURNS[image->orientation].swap;
    int x = mirror_x ? (image->width + reduction - 1) / reduction - box.x - box.width : box.x;
    int y = mirror_y ? (image->height + reduction - 1) / reduction - box.y - box.height : box.y;
    Box stored = swap ? (Box){y, x, box.height, box.width} : (Box){x, y, box.width, box.height};
    TRY(image->format->start(image, stored, reduction, rows));

    /* An odd number of cache lines, so that a column does not land in a single cache set. */
    ptrdiff_t stride = ROUND_UP(rows->span * rows->bands, 64) | 64;
    uint8_t *buffer = scratch_take(image->scratch, SLOT_UNTURNED, stride * stored.height);
    if (!buffer) {
        return OUT_OF_MEMORY;
    }
    TRY(rows->read(rows, buffer, stride, stored.height));

    Pixels *pixels = &image->unturned;
    *pixels = (Pixels){.origin = buffer + rows->lead * rows->bands,
                       .step_x = swap ? stride : rows->bands,
                       .step_y = swap ? rows->bands : stride,
                       .bands = rows->bands};
    if (mirror_x) {
        pixels->origin += (box.width - 1) * pixels->step_x;
        pixels->step_x = -pixels->step_x;
    }
    if (mirror_y) {
        pixels->origin += (box.height - 1) * pixels->step_y;
        pixels->step_y = -pixels->step_y;
    }
    *rows = rows_of_pixels(pixels, (Box){0, 0, box.width, box.height});
    return NULL;
}

Cause image_start(Image *image, Box box, int reduction, Rows *rows) {
    return image->orientation == 1 ? image->format->start(image, box, reduction, rows)
                                   : start_turned(image, box, reduction, rows);
}

Cause image_finish(Image *image, Cause cause) {
    return image->format->finish ? image->format->finish(image, cause) : cause;
}

static Cause decode_and_discard(Image *image) {
    Rows rows;
    Box all = {0, 0, (int)image->stored_width, (int)image->stored_height};
    TRY(image->format->start(image, all, 1, &rows));
    uint8_t *row = scratch_take(image->scratch, SLOT_STRIP, rows.span * rows.bands);
    return row ? rows.read(&rows, row, 0, all.height) : OUT_OF_MEMORY;
}

Cause image_check(Image *image, bool decode) {
    if (decode) {
        return image_finish(image, decode_and_discard(image));
    }
    return image->format->check ? image->format->check(image) : NULL;
}

/* The most that a JPEG can shrink in the decoder and still be as big as every result. */
static Reduction choose_reduction(const Image *image, const Job *jobs, size_t count) {
    int most = image->format == &JPEG_FORMAT ? 8 : 1;
    for (const Job *job = jobs; job < jobs + count; job++) {
        const View *view = job->view;
        int own = MIN(view->crop_w / view->resized_w, view->crop_h / view->resized_h);
        most = job->output.options->fast_scale && !is_nearest(job->filter) ? MIN(most, own) : 1;
    }
    int factor = most >= 8 ? 8 : most >= 4 ? 4 : most >= 2 ? 2 : 1;
    /* The decoder pads the stored right and bottom, which a mirror brings to the front. */
    return (Reduction){factor,
                       TURNS[image->orientation].mirror_x ? -image->width & (factor - 1) : 0,
                       TURNS[image->orientation].mirror_y ? -image->height & (factor - 1) : 0};
}

static Box box_around_crops(const Job *jobs, size_t count, Reduction reduction) {
    int left = INT32_MAX, top = INT32_MAX, right = 0, bottom = 0;
    for (const Job *job = jobs; job < jobs + count; job++) {
        int x = job->view->crop_x + reduction.left, y = job->view->crop_y + reduction.top;
        left = MIN(left, x / reduction.factor);
        top = MIN(top, y / reduction.factor);
        right = MAX(right, (x + job->view->crop_w - 1) / reduction.factor + 1);
        bottom = MAX(bottom, (y + job->view->crop_h - 1) / reduction.factor + 1);
    }
    return (Box){left, top, right - left, bottom - top};
}

static Cause decode_box(Image *image, Box box, int reduction, Pixels *pixels) {
    Rows rows;
    TRY(image_start(image, box, reduction, &rows));
    int channels = MIN(rows.bands, 3);
    size_t line = ROUND_UP((size_t)box.width, LINE_STEP);
    uint8_t *lines = scratch_take(image->scratch, SLOT_DECODED, line * channels * box.height);
    *pixels = (Pixels){lines, 1, channels * line, line, channels};
    return lines ? read_lines(image->scratch, &rows, box.width, box.height, lines, line)
                 : OUT_OF_MEMORY;
}

Cause image_render(Image *image, const Job *jobs, size_t count) {
    Scratch *scratch = image->scratch;
    if ((image->as_mask = jobs->output.options->is_mask) && image->format != &PNG_FORMAT) {
        return FOREIGN;
    }
    for (size_t i = 0; i < count; i++) {
        TRY(check_view(scratch, jobs[i].view, image->width, image->height));
    }
    image->takes_planes = image->orientation == 1;
    Reduction reduction = choose_reduction(image, jobs, count);
    if (count == 1) { /* Then rows are resized as they are decoded. */
        Plan plan;
        TRY(plan_resize(scratch, jobs->view, jobs->filter, reduction, &plan));
        Rows rows;
        Cause cause = image_start(image, plan.needed, reduction.factor, &rows);
        return image_finish(image, cause ? cause : run_job(scratch, jobs, &plan, &rows));
    }
    Box box = box_around_crops(jobs, count, reduction);
    Pixels pixels;
    TRY(image_finish(image, decode_box(image, box, reduction.factor, &pixels)));
    for (size_t i = 0; i < count; i++) {
        TRY(run_job_on_pixels(scratch, &jobs[i], pixels, reduction, box.x, box.y));
    }
    return NULL;
}

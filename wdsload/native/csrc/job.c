#include "job.h"

#include "isa.h"

static Cause run_on_canvas(Scratch *scratch, const Job *job, const Plan *plan, Rows *rows) {
    const Options *options = job->output.options;
    Canvas canvas = {.scratch = scratch};
    TRY(renew_canvas(&canvas, plan->out_w, plan->out_h, MIN(rows->bands, 3)));
    Options levels = {.channels = canvas.planes, .planar = true, .fill = options->fill};
    TRY(resize(scratch, plan, rows, &(Output){canvas.levels, plan->out_w, plan->out_h, &levels}));
    TRY(edit_canvas(&canvas, job->edits));
    if (options->channels == 1) {
        TRY(edit_canvas(&canvas, (Edits){&(Edit){.kind = TO_GREY}, 1}));
    }
    if (options->patches.width) {
        TRY(write_patches(scratch, &job->output, PLANES_OF(&canvas)));
    } else {
        write_pixels(&job->output, PLANES_OF(&canvas), 0, (int)area_of(&canvas));
    }
    end_output(&job->output);
    return NULL;
}

/* A mask's rows hold a byte for each pixel, or as RGBX a 32-bit integer. */
static Cause pick_labels(Scratch *scratch, const Job *job, const Plan *plan, Rows *rows) {
    const Options *options = job->output.options;
    const size_t stride = (size_t)rows->span * rows->bands, width = plan->out_w;
    if (options->type == LEVELS && rows->bands != GREY) {
        return "the mask has more than 8 bits";
    }
    uint8_t *stored = scratch_take(scratch, SLOT_NARROWED, stride * plan->y.size);
    int32_t *labels = scratch_take(scratch, SLOT_LINES, width * sizeof *labels);
    TRY(stored && labels ? rows->read(rows, stored, stride, plan->y.size) : OUT_OF_MEMORY);
    const int32_t *columns = plan->x.starts, count = plan->x.count;
    for (int y = 0, previous = -2; y < plan->out_h; y++) {
        int row = y - plan->y.margin;
        row = row >= 0 && row < plan->y.count ? plan->y.starts[row] : -1;
        for (size_t x = 0; row != previous && MIN(row, previous) < 0 && x < width; x++) {
            labels[x] = options->fill;
        }
        if (row != previous && row >= 0) {
            const uint8_t *from = stored + row * stride;
            int32_t *to = labels + plan->x.margin;
            for (int x = 0; rows->bands == GREY && x < count; x++) {
                to[x] = from[columns[x]];
            }
            for (int x = 0; rows->bands == RGBX && x < count; x++) {
                to[x] = (int32_t)load32(from + columns[x] * RGBX);
            }
        }
        previous = row;
        write_labels(&job->output, labels, y);
    }
    return NULL;
}

Cause run_job(Scratch *scratch, const Job *job, const Plan *plan, Rows *rows) {
    if (job->output.options->is_mask) {
        return pick_labels(scratch, job, plan, rows);
    }
    bool is_direct = !needs_canvas(job->edits) && !job->output.options->patches.width;
    TRY(is_direct ? resize(scratch, plan, rows, &job->output)
                  : run_on_canvas(scratch, job, plan, rows));
    edit_output(&job->output, job->edits);
    return NULL;
}

Cause run_job_on_pixels(Scratch *scratch, const Job *job, Pixels pixels, Reduction reduction,
                        int left, int top) {
    Plan plan;
    TRY(plan_resize(scratch, job->view, job->filter, reduction, &plan));
    Box box = {plan.needed.x - left, plan.needed.y - top, plan.needed.width, plan.needed.height};
    Rows rows = rows_of_pixels(&pixels, box);
    return run_job(scratch, job, &plan, &rows);
}

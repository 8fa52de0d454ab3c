/* One result of one image: its view is resized, edited and written. */
#pragma once

#include "edits.h"
#include "resize.h"

typedef struct {
    const View *view;
    Filter filter;
    Edits edits;
    Output output; /* Of the size after the edits. */
} Job;

/* `rows` holds the plan's needed box. */
Cause run_job(Scratch *scratch, const Job *job, const Plan *plan, Rows *rows);

/* `pixels` start at pixel `left`, `top` of the reduced image, and hold the job's crop. */
Cause run_job_on_pixels(Scratch *scratch, const Job *job, Pixels pixels, Reduction reduction,
                        int left, int top);

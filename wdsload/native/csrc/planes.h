/* A video frame as its decoder left it. Only the part that a view needs becomes RGB. */
#pragma once

#include "isa.h"
#include "job.h"

/* See planes.py. */
typedef struct {
    const uint8_t *lines[3];
    ptrdiff_t strides[3];
    int width, height, shown_width;
    int depth, halved_x, halved_y;
    YuvMatrix matrix;
} Planes;

/* Whether they are safe to read, if they lie in buffers of these sizes. */
bool check_planes(const Planes *planes, const ptrdiff_t sizes[3]);

Cause run_job_on_planes(Scratch *scratch, const Job *job, const Planes *planes);

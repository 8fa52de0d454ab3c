/* Resize and edit seeded random pixels in every way, and print a digest of the results.
 * Usage: resize_digest INSTRUCTION_SET */
#include <stdio.h>

#include "isa.h"
#include "job.h"

enum { SIDE = 160, MAX_OUT = 80 };

static int below(int limit) {
    static uint64_t state;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)((state >> 33) % limit);
}

static View random_view(void) {
    View view = {.image_w = SIDE, .image_h = SIDE};
    view.crop_w = 1 + below(SIDE);
    view.crop_h = 1 + below(SIDE);
    view.crop_x = below(SIDE - view.crop_w + 1);
    view.crop_y = below(SIDE - view.crop_h + 1);
    view.resized_w = 1 + below(MAX_OUT);
    view.resized_h = 1 + below(MAX_OUT);
    view.window_x = below(3) ? 0 : below(20) - 10;
    view.window_y = below(3) ? 0 : below(20) - 10;
    view.out_w = below(3) ? view.resized_w : 1 + below(MAX_OUT);
    view.out_h = below(3) ? view.resized_h : 1 + below(MAX_OUT);
    view.flip_x = below(4);
    view.flip_y = below(4);
    return view;
}

static double between(double low, double high) { return low + (high - low) * below(1000) / 999; }

static Edit random_edit(EditKind kind) {
    switch (kind) {
    case GAUSSIAN_BLUR:
        return (Edit){kind, {1 + 2 * below(9), 1 + 2 * below(9), between(0.1, 3), between(0.1, 3)}};
    case AFFINE:
    case TENSOR_AFFINE:
        return (Edit){kind,
                      {between(-2, 2), between(-1, 1), below(30), between(-1, 1), between(-2, 2),
                       below(30), below(3) ? BILINEAR + (kind == AFFINE) * below(2) : NEAREST, 9,
                       99}};
    case WINDOW:
        return (Edit){kind, {below(9) - 4, below(9) - 4, 1 + below(40), 33, below(PADDING_COUNT)}};
    case RESIZE:
        return (Edit){kind, {1 + below(40), 1 + below(40), below(FILTER_COUNT)}};
    case ERASE:
    case NOISE:
        return (Edit){kind, {below(20), below(20), below(50), below(50), below(1000)}};
    default:
        return (Edit){kind, {between(0, kind == POSTERIZE ? 8 : 3), below(256)}};
    }
}

int main(int count, char **arguments) {
    static uint8_t image[SIDE * SIDE * 3];
    static float out[MAX_OUT * MAX_OUT * 3];
    if (count != 2 || !use_isa(arguments[1])) {
        return 1;
    }
    for (size_t i = 0; i < sizeof image; i++) {
        image[i] = below(2) ? below(256) : 255 * below(2);
    }
    uint64_t digest = 0;
    for (int i = 0; i < 900; i++) {
        View view = random_view();
        Options options = {.channels = i % 3 ? 3 : 1,
                           .planar = below(2),
                           .type = below(BFLOAT16 + 1),
                           .past_cache = below(2),
                           .scale = {0.0171f, 0.0175f, 0.0174f},
                           .bias = {-2.118f, -2.036f, -1.804f}};
        Edit edit = random_edit(i % 2 ? NO_EDIT : i / 2 % EDIT_KIND_COUNT);
        Job job = {&view, below(FILTER_COUNT), {&edit, 1}, {out, view.out_w, view.out_h, &options}};
        Pixels pixels = {image, 3, SIDE * 3, 1, i % 7 < 2 ? GREY : 3};
        if (i % 7 == 6) {
            pixels = (Pixels){image, 1, SIDE, SIDE * SIDE, 3};
        }
        if (!check_edits(job.edits, &job.output.width, &job.output.height) ||
            run_job_on_pixels(scratch_of_thread(), &job, pixels, FULL_SIZE, 0, 0)) {
            return 1;
        }
        size_t size = job.output.width * job.output.height * options.channels;
        size *= options.type == LEVELS ? 1 : options.type == FLOAT32 ? 4 : 2;
        for (size_t at = 0; at < size; at++) {
            digest = digest * 1099511628211u + ((uint8_t *)out)[at];
        }
    }
    printf("%016llx\n", (unsigned long long)digest);
    return 0;
}

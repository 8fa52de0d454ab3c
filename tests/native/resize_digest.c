/* Resize seeded random pixels in every way, and print a digest of the results.
 * Usage: resize_digest INSTRUCTION_SET */
#include <stdio.h>

#include "isa.h"
#include "resize.h"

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
    for (int i = 0; i < 600; i++) {
        View view = random_view();
        Options options = {.filter = i % FILTER_COUNT,
                           .channels = i % 3 ? 3 : 1,
                           .planar = i / 2 % 2,
                           .floats = i % 2,
                           .past_cache = i % 8 == 7,
                           .scale = {0.0171f, 0.0175f, 0.0174f},
                           .bias = {-2.118f, -2.036f, -1.804f}};
        Pixels pixels = {image, 3, SIDE * 3, 1, i % 7 < 2 ? GREY : 3};
        if (render_pixels(scratch_of_thread(), pixels, &view, &options, out)) {
            return 1;
        }
        size_t size = view.out_w * view.out_h * options.channels * (options.floats ? 4 : 1);
        for (size_t at = 0; at < size; at++) {
            digest = digest * 1099511628211u + ((uint8_t *)out)[at];
        }
    }
    printf("%016llx\n", (unsigned long long)digest);
    return 0;
}

#include "common.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

const char OUT_OF_MEMORY[] = "there is not enough memory for the image";

enum { ALIGNMENT = 64, KEPT_BYTES = 64 << 20 };

/* Spare room would hide overruns from AddressSanitizer. */
#ifdef __SANITIZE_ADDRESS__
static const bool EXACT_SIZES = true;
#else
static const bool EXACT_SIZES = false;
#endif

struct Scratch {
    void *memory[SLOT_COUNT];
    size_t capacity[SLOT_COUNT];
    char cause[320];
};

static pthread_key_t key;
static bool has_key;

static void release(Scratch *scratch, int slot) {
    free(scratch->memory[slot]);
    scratch->memory[slot] = NULL;
    scratch->capacity[slot] = 0;
}

static void destroy(void *scratch) {
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        release(scratch, slot);
    }
    free(scratch);
}

__attribute__((constructor)) static void create_key(void) {
    has_key = pthread_key_create(&key, destroy) == 0;
}

Scratch *scratch_of_thread(void) {
    if (!has_key) {
        return NULL;
    }
    Scratch *scratch = pthread_getspecific(key);
    if (!scratch && (scratch = calloc(1, sizeof *scratch)) && pthread_setspecific(key, scratch)) {
        free(scratch);
        return NULL;
    }
    return scratch;
}

void *scratch_take(Scratch *scratch, Slot slot, size_t size) {
    if (size >= scratch->capacity[slot] || EXACT_SIZES) {
        size_t capacity = EXACT_SIZES ? size : size + size / 4 + ALIGNMENT;
        void *memory;
        release(scratch, slot);
        if (posix_memalign(&memory, ALIGNMENT, capacity)) {
            return NULL;
        }
        scratch->memory[slot] = memory;
        scratch->capacity[slot] = capacity;
    }
    return scratch->memory[slot];
}

void scratch_shrink(Scratch *scratch) {
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        if (scratch->capacity[slot] > KEPT_BYTES) {
            release(scratch, slot);
        }
    }
}

Cause format_cause(Scratch *scratch, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(scratch->cause, sizeof scratch->cause, format, arguments);
    va_end(arguments);
    return scratch->cause;
}

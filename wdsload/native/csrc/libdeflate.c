#include "libdeflate.h"

#include <dlfcn.h>
#include <pthread.h>

static struct {
    void *(*create)(void);
    int (*inflate)(void *inflater, const void *from, size_t size, void *to, size_t room,
                   size_t *written);
    uint32_t (*crc32)(uint32_t crc, const void *bytes, size_t size);
    pthread_key_t inflater; /* One for each thread. */
    bool found;
} libdeflate;

bool borrow_libdeflate(const char *path) {
    void *library = libdeflate.found ? NULL : dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (library) {
        libdeflate.create = dlsym(library, "libdeflate_alloc_decompressor");
        libdeflate.inflate = dlsym(library, "libdeflate_zlib_decompress");
        libdeflate.crc32 = dlsym(library, "libdeflate_crc32");
        void (*destroy)(void *) = dlsym(library, "libdeflate_free_decompressor");
        libdeflate.found = libdeflate.create && libdeflate.inflate && libdeflate.crc32 && destroy &&
                           pthread_key_create(&libdeflate.inflater, destroy) == 0;
    }
    return libdeflate.found;
}

bool has_libdeflate(void) { return libdeflate.found; }

uint32_t crc32_of(const uint8_t *bytes, size_t size) { return libdeflate.crc32(0, bytes, size); }

bool inflate_exactly(const uint8_t *from, size_t size, uint8_t *to, size_t wanted) {
    void *inflater = pthread_getspecific(libdeflate.inflater);
    if (!inflater && (inflater = libdeflate.create())) {
        pthread_setspecific(libdeflate.inflater, inflater);
    }
    size_t written, room = wanted + INFLATE_SLACK;
    return inflater && libdeflate.inflate(inflater, from, size, to, room, &written) == 0 &&
           written == wanted;
}

/* Decode a box of a WebP with the libwebp that Pillow has loaded, so building needs none.
 * Files with transparency, frames or EXIF are left to Pillow. */
#include <dlfcn.h>

#include "image.h"

static const char DAMAGED[] = "the WebP is truncated or corrupt";

/* The layout of libwebp's WebPDecoderConfig in this version of its ABI, which it checks. */
enum { ABI_VERSION = 0x0209, MODE_RGBA = 1 };

typedef struct {
    struct {
        int width, height, has_alpha, has_animation, unused[6];
    } features;
    struct {
        int mode, width, height, is_external;
        uint8_t *pixels;
        int stride;
        size_t size;
        uint64_t unused[10];
    } output;
    struct {
        int defaults[2], use_crop;
        Box crop;
        int unused[12];
    } options;
} Config;

_Static_assert(sizeof(void *) != 8 || sizeof(Config) == 240, "Config must match libwebp's.");

static struct {
    int (*initialise)(Config *config, int version);
    int (*read_features)(const uint8_t *data, size_t size, void *features, int version);
    int (*decode)(const uint8_t *data, size_t size, Config *config);
    bool found;
} libwebp;

bool borrow_libwebp(const char *path) {
    void *library = sizeof(void *) == 8 ? dlopen(path, RTLD_NOW | RTLD_NOLOAD) : NULL;
    if (library) {
        Config config;
        libwebp.initialise = dlsym(library, "WebPInitDecoderConfigInternal");
        libwebp.read_features = dlsym(library, "WebPGetFeaturesInternal");
        libwebp.decode = dlsym(library, "WebPDecode");
        libwebp.found = libwebp.initialise && libwebp.read_features && libwebp.decode &&
                        libwebp.initialise(&config, ABI_VERSION);
    }
    return libwebp.found;
}

static Cause open_webp(Image *image) {
    enum { FLAGS_AT = 20, HAS_EXIF = 8 };
    Config config;
    if (!libwebp.found) {
        return FOREIGN;
    }
    if (image->size <= FLAGS_AT || load32(image->data + 4) > image->size - 8 ||
        libwebp.read_features(image->data, image->size, &config.features, ABI_VERSION) != 0) {
        return DAMAGED;
    }
    bool has_exif = memcmp(image->data + 12, "VP8X", 4) == 0 && image->data[FLAGS_AT] & HAS_EXIF;
    if (has_exif || config.features.has_alpha || config.features.has_animation) {
        return FOREIGN;
    }
    image->stored_width = config.features.width;
    image->stored_height = config.features.height;
    return NULL;
}

static Cause start(Image *image, Box box, int reduction, Rows *rows) {
    (void)reduction;
    /* Chroma is interpolated at half size, so take more all round, from an even corner. */
    int left = MAX(box.x - 2, 0) & ~1, top = MAX(box.y - 2, 0) & ~1;
    int right = MIN(box.x + box.width + 2, (int)image->stored_width);
    int bottom = MIN(box.y + box.height + 2, (int)image->stored_height);

    Config config;
    libwebp.initialise(&config, ABI_VERSION);
    config.options.use_crop = true;
    config.options.crop = (Box){left, top, right - left, bottom - top};
    config.output.mode = MODE_RGBA;
    config.output.is_external = true;
    config.output.stride = (right - left) * RGBX;
    config.output.size = (size_t)config.output.stride * (bottom - top);
    config.output.pixels = scratch_take(image->scratch, SLOT_INFLATED, config.output.size);
    Pixels *pixels = scratch_take(image->scratch, SLOT_DECODER, sizeof *pixels);
    if (!config.output.pixels || !pixels) {
        return OUT_OF_MEMORY;
    }
    if (libwebp.decode(image->data, image->size, &config) != 0) {
        return DAMAGED;
    }
    *pixels = (Pixels){config.output.pixels, RGBX, config.output.stride, 1, RGBX};
    *rows = rows_of_pixels(pixels, (Box){box.x - left, box.y - top, box.width, box.height});
    return NULL;
}

const Format WEBP_FORMAT = {.open = open_webp, .start = start};

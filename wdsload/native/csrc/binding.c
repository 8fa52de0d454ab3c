/* The only file that knows Python: it checks every buffer, then works with the GIL released. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>

#include "gather.h"
#include "isa.h"
#include "jpeg.h"
#include "libdeflate.h"

#define QUOTE(text) #text
#define TEXT_OF(macro) QUOTE(macro)

/* More bytes than a core's own cache holds. */
enum { BIG_OUTPUT = 1 << 20 };

enum { BIG_FILE = 1 << 18 };

static PyObject *BadImage;

/* The buffers of one call, released together. */
typedef struct {
    Py_buffer buffers[8];
    int count;
} Held;

static PyObject *release(Held *held, PyObject *result) {
    while (held->count > 0) {
        PyBuffer_Release(&held->buffers[--held->count]);
    }
    return result;
}

static void *refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

/* Does nothing once an error is set, so a caller may take all its buffers and then check. */
static Py_buffer *hold(Held *held, PyObject *object, int flags) {
    if (PyErr_Occurred() || PyObject_GetBuffer(object, &held->buffers[held->count], flags) < 0) {
        return NULL;
    }
    return &held->buffers[held->count++];
}

static void *hold_array(Held *held, PyObject *object, Py_ssize_t count, Py_ssize_t item_size,
                        int flags) {
    Py_buffer *buffer = hold(held, object, flags);
    if (buffer && (buffer->len % item_size || buffer->len / item_size != count)) {
        return refuse("the arrays differ in length");
    }
    return buffer ? buffer->buf : NULL;
}

static bool fits(int64_t start, int64_t size, int64_t limit) {
    return start >= 0 && size >= 0 && size <= limit - start;
}

static Scratch *need_scratch(void) {
    Scratch *scratch = PyErr_Occurred() ? NULL : scratch_of_thread();
    if (!scratch && !PyErr_Occurred()) {
        PyErr_NoMemory();
    }
    return scratch;
}

/* Raises BadImage, or returns None for an image that is left to Pillow. */
static PyObject *report(Cause cause) {
    if (cause == FOREIGN) {
        Py_RETURN_NONE;
    }
    PyErr_SetString(BadImage, cause);
    return NULL;
}

/* Returns how many sources are open, which is fewer than `count` after an error. */
static Py_ssize_t open_sources(PyObject *objects, Py_ssize_t count, SpanSource *sources,
                               Py_buffer *buffers) {
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *object = PySequence_GetItem(objects, i);
        if (object && PyLong_Check(object)) {
            sources[i].is_file = PyArg_Parse(object, "i", &sources[i].descriptor);
        } else if (object && PyObject_GetBuffer(object, &buffers[i], PyBUF_SIMPLE) == 0) {
            sources[i] = (SpanSource){.bytes = buffers[i].buf, .size = buffers[i].len};
        }
        Py_XDECREF(object);
        if (PyErr_Occurred()) {
            return i;
        }
    }
    return count;
}

static PyObject *py_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *objects, *given[7];
    if (!PyArg_ParseTuple(arguments, "OOOOOOOO", &objects, &given[0], &given[1], &given[2],
                          &given[3], &given[4], &given[5], &given[6])) {
        return NULL;
    }
    Held held = {.count = 0};
    Py_ssize_t source_count = PySequence_Size(objects);
    Py_ssize_t count = source_count < 0 ? 0 : PyObject_Length(given[0]);
    const int64_t *numbers = hold_array(&held, given[0], count, 8, PyBUF_SIMPLE);
    const int64_t *offsets = hold_array(&held, given[1], count, 8, PyBUF_SIMPLE);
    const int64_t *sizes = hold_array(&held, given[2], count, 8, PyBUF_SIMPLE);
    const uint64_t *checksums = hold_array(&held, given[3], count, 8, PyBUF_SIMPLE);
    const Py_buffer *out = hold(&held, given[4], PyBUF_WRITABLE);
    const int64_t *starts = hold_array(&held, given[5], count, 8, PyBUF_SIMPLE);
    int32_t *status = hold_array(&held, given[6], count, 4, PyBUF_WRITABLE);
    if (PyErr_Occurred()) {
        return release(&held, NULL);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (sizes[i] >= 0 &&
            !(fits(numbers[i], 1, source_count) && fits(starts[i], sizes[i], out->len))) {
            return release(&held, refuse("a span has no source or does not fit the output"));
        }
    }

    Py_buffer *buffers = PyMem_Calloc(source_count, sizeof(Py_buffer) + sizeof(SpanSource));
    if (!buffers) {
        return release(&held, PyErr_NoMemory());
    }
    SpanSource *sources = (SpanSource *)(buffers + source_count);
    Py_ssize_t opened = open_sources(objects, source_count, sources, buffers);
    if (opened == source_count) {
        Py_BEGIN_ALLOW_THREADS
        gather(sources, &(Spans){count, numbers, offsets, sizes, starts, checksums}, out->buf,
               status);
        Py_END_ALLOW_THREADS
    }
    for (Py_ssize_t i = 0; i < opened; i++) {
        PyBuffer_Release(&buffers[i]);
    }
    PyMem_Free(buffers);
    return release(&held, opened == source_count ? Py_NewRef(Py_None) : NULL);
}

static int parse_options(PyObject *tuple, void *address) {
    Options *o = address;
    if (!PyArg_ParseTuple(tuple, "iipipffffff", &o->filter, &o->channels, &o->planar, &o->fill,
                          &o->fast_scale, &o->scale[0], &o->scale[1], &o->scale[2], &o->bias[0],
                          &o->bias[1], &o->bias[2])) {
        return 0;
    }
    if (!fits(o->filter, 1, FILTER_COUNT) || (o->channels != 1 && o->channels != 3)) {
        refuse("the filter or the number of channels is unknown");
        return 0;
    }
    return 1;
}

static const Py_buffer *hold_output(Held *held, PyObject *object, Options *options) {
    const Py_buffer *out = hold(held, object, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE | PyBUF_FORMAT);
    if (!out) {
        return NULL;
    }
    options->floats = strcmp(out->format, "f") == 0;
    options->past_cache = options->floats && out->len >= BIG_OUTPUT;
    bool known = options->floats || strcmp(out->format, "B") == 0;
    return known ? out : refuse("out must be contiguous, and uint8 or float32");
}

static bool check_room(const Py_buffer *out, int64_t start, const View *view, int channels) {
    int64_t room = out->len / out->itemsize;
    if (view->out_w < 0 || view->out_h < 0 || !fits(start, 0, room) ||
        (int64_t)view->out_w * view->out_h > (room - start) / channels) {
        refuse("a view does not fit the output");
        return false;
    }
    return true;
}

/* A cause that outlives the next image. */
static Cause keep_cause(Cause cause) {
    Cause copy = cause && cause != FOREIGN && cause != OUT_OF_MEMORY ? strdup(cause) : cause;
    return cause && !copy ? OUT_OF_MEMORY : copy;
}

/* Frees the kept causes. */
static PyObject *causes_to_dict(Cause *causes, Py_ssize_t count) {
    PyObject *dict = PyDict_New();
    for (Py_ssize_t i = 0; i < count; i++) {
        if (causes[i] && dict) {
            PyObject *row = PyLong_FromSsize_t(i);
            PyObject *text = Py_BuildValue("z", causes[i] == FOREIGN ? NULL : causes[i]);
            if (!row || !text || PyDict_SetItem(dict, row, text) < 0) {
                Py_CLEAR(dict);
            }
            Py_XDECREF(row);
            Py_XDECREF(text);
        }
        if (causes[i] != FOREIGN && causes[i] != OUT_OF_MEMORY) {
            free((void *)causes[i]);
        }
    }
    PyMem_Free(causes);
    return dict;
}

static PyObject *py_render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given[6];
    Options options;
    if (!PyArg_ParseTuple(arguments, "OOOOOOO&", &given[0], &given[1], &given[2], &given[3],
                          &given[4], &given[5], parse_options, &options)) {
        return NULL;
    }
    Held held = {.count = 0};
    Py_ssize_t count = PyObject_Length(given[1]);
    const Py_buffer *data = hold(&held, given[0], PyBUF_SIMPLE);
    const int64_t *offsets = hold_array(&held, given[1], count, 8, PyBUF_SIMPLE);
    const int64_t *sizes = hold_array(&held, given[2], count, 8, PyBUF_SIMPLE);
    const View *views = hold_array(&held, given[3], count, sizeof(View), PyBUF_SIMPLE);
    const Py_buffer *out = hold_output(&held, given[4], &options);
    const int64_t *starts = hold_array(&held, given[5], count, 8, PyBUF_SIMPLE);
    Scratch *scratch = need_scratch();
    if (!scratch) {
        return release(&held, NULL);
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (sizes[i] > 0 && !fits(offsets[i], sizes[i], data->len)) {
            return release(&held, refuse("an image lies outside the data"));
        }
        if (!check_room(out, starts[i], &views[i], options.channels)) {
            return release(&held, NULL);
        }
    }
    Cause *causes = PyMem_Calloc(count, sizeof *causes);
    if (!causes) {
        return release(&held, PyErr_NoMemory());
    }

    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count; i++) {
        Image image;
        Cause cause = sizes[i] <= 0 ? FOREIGN
                                    : image_open(&image, scratch, (uint8_t *)data->buf + offsets[i],
                                                 sizes[i]);
        void *target = (uint8_t *)out->buf + starts[i] * out->itemsize;
        causes[i] = keep_cause(cause ? cause : image_render(&image, &views[i], &options, target));
    }
    scratch_shrink(scratch);
    Py_END_ALLOW_THREADS
    return release(&held, causes_to_dict(causes, count));
}

static PyObject *py_render_pixels(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given[3];
    Options options;
    if (!PyArg_ParseTuple(arguments, "OOOO&", &given[0], &given[1], &given[2], parse_options,
                          &options)) {
        return NULL;
    }
    Held held = {.count = 0};
    const Py_buffer *array = hold(&held, given[0], PyBUF_STRIDES);
    const View *view = hold_array(&held, given[1], 1, sizeof(View), PyBUF_SIMPLE);
    const Py_buffer *out = hold_output(&held, given[2], &options);
    Scratch *scratch = need_scratch();
    if (!scratch || !check_room(out, 0, view, options.channels)) {
        return release(&held, NULL);
    }
    const Py_ssize_t *shape = array->shape, *steps = array->strides;
    if (array->itemsize != 1 || array->ndim != 3 || MAX(shape[0], shape[1]) > MAX_SIDE ||
        (shape[2] != GREY && shape[2] != 3)) {
        return release(&held, refuse("the pixels are not grey or RGB bytes, or are too many"));
    }
    Cause cause = check_view(scratch, view, (int)shape[1], (int)shape[0]);
    if (cause) {
        return release(&held, refuse(cause));
    }
    Pixels pixels = {array->buf, steps[1], steps[0], steps[2], (int)shape[2]};
    Py_BEGIN_ALLOW_THREADS
    cause = render_pixels(scratch, pixels, view, &options, out->buf);
    scratch_shrink(scratch);
    Py_END_ALLOW_THREADS
    return release(&held, cause ? refuse(cause) : Py_NewRef(Py_None));
}

static PyObject *decode(Image *image, int trim) {
    if (trim && (image->format != &PNG_FORMAT || image->orientation != 1)) {
        Py_RETURN_NONE;
    }
    Box box = {0, 0, image->width, image->height};
    Rows rows;
    Cause cause;
    Py_BEGIN_ALLOW_THREADS
    cause = trim ? png_ink_box(image, &box) : NULL;
    cause = cause ? cause : image_start(image, box, 1, &rows);
    Py_END_ALLOW_THREADS

    size_t stride = cause ? 0 : (size_t)box.width * rows.bands;
    PyObject *pixels = PyBytes_FromStringAndSize(NULL, stride * box.height);
    uint8_t *to = pixels ? (uint8_t *)PyBytes_AsString(pixels) : NULL;
    Py_BEGIN_ALLOW_THREADS
    cause = cause ? cause : to ? rows.read(&rows, to, stride, box.height) : OUT_OF_MEMORY;
    cause = image_finish(image, cause);
    Py_END_ALLOW_THREADS
    if (cause) {
        Py_XDECREF(pixels);
        return pixels ? report(cause) : NULL;
    }
    return Py_BuildValue("iiN", box.width, box.height, pixels);
}

static PyObject *check(Image *image, int decode_too) {
    Cause cause;
    Py_BEGIN_ALLOW_THREADS
    cause = image_check(image, decode_too);
    Py_END_ALLOW_THREADS
    return cause ? report(cause) : Py_BuildValue("ii", image->width, image->height);
}

static PyObject *tile(Image *image, int interval) {
    if (!fits(interval - 1, 1, UINT16_MAX)) {
        return refuse("a restart interval is 1 to 65535");
    }
    if (image->format != &JPEG_FORMAT) {
        Py_RETURN_NONE;
    }
    uint8_t *tiled;
    size_t size = 0;
    Cause cause;
    Py_BEGIN_ALLOW_THREADS
    cause = tile_jpeg(image, interval, &tiled, &size);
    Py_END_ALLOW_THREADS
    PyObject *result = cause ? report(cause) : Py_BuildValue("y#", tiled, (Py_ssize_t)size);
    free(tiled);
    return result;
}

/* Run one of the three functions above on an encoded image and a number. */
static PyObject *with_image(PyObject *arguments, const char *format,
                            PyObject *(*work)(Image *, int)) {
    Held held = {.count = 1};
    int number;
    if (!PyArg_ParseTuple(arguments, format, &held.buffers[0], &number)) {
        return NULL;
    }
    Scratch *scratch = need_scratch();
    if (!scratch) {
        return release(&held, NULL);
    }
    Image image;
    /* Opening a PNG reads all of it, but for a small one getting the GIL back takes longer. */
    PyThreadState *thread = held.buffers[0].len >= BIG_FILE ? PyEval_SaveThread() : NULL;
    Cause cause = image_open(&image, scratch, held.buffers[0].buf, held.buffers[0].len);
    if (thread) {
        PyEval_RestoreThread(thread);
    }
    PyObject *result = cause ? report(cause) : work(&image, number);
    scratch_shrink(scratch);
    return release(&held, result);
}

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return with_image(arguments, "y*p", decode);
}

static PyObject *py_check(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return with_image(arguments, "y*p", check);
}

static PyObject *py_tile_jpeg(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return with_image(arguments, "y*i", tile);
}

static PyObject *py_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyUnicode_FromString(isa->name);
}

static PyObject *py_use_isa(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    return PyArg_ParseTuple(arguments, "s", &name) ? PyBool_FromLong(use_isa(name)) : NULL;
}

static PyObject *py_borrow_libwebp(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    return PyArg_ParseTuple(arguments, "y", &path) ? PyBool_FromLong(borrow_libwebp(path)) : NULL;
}

static PyObject *py_borrow_libdeflate(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *path;
    return PyArg_ParseTuple(arguments, "y", &path) ? PyBool_FromLong(borrow_libdeflate(path))
                                                   : NULL;
}

static PyObject *py_jpeg_hook_works(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    return PyBool_FromLong(jpeg_hook_works());
}

static PyMethodDef METHODS[] = {
    {"gather", py_gather, METH_VARARGS, NULL},
    {"render", py_render, METH_VARARGS, NULL},
    {"render_pixels", py_render_pixels, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"check", py_check, METH_VARARGS, NULL},
    {"tile_jpeg", py_tile_jpeg, METH_VARARGS, NULL},
    {"isa", py_isa, METH_NOARGS, NULL},
    {"use_isa", py_use_isa, METH_VARARGS, NULL},
    {"borrow_libwebp", py_borrow_libwebp, METH_VARARGS, NULL},
    {"borrow_libdeflate", py_borrow_libdeflate, METH_VARARGS, NULL},
    {"jpeg_hook_works", py_jpeg_hook_works, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "wdsload.native._kernel",
                             .m_size = -1, .m_methods = METHODS};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&MODULE);
    BadImage = module ? PyErr_NewException("wdsload.native._kernel.BadImage", NULL, NULL) : NULL;
    if (!BadImage || PyModule_AddObjectRef(module, "BadImage", BadImage) < 0 ||
        PyModule_AddStringConstant(module, "LIBJPEG_TURBO", TEXT_OF(LIBJPEG_TURBO_VERSION)) < 0) {
        Py_CLEAR(module);
    }
    return module;
}

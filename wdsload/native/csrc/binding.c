/* The only file that knows Python: it checks every buffer, then works with the GIL released. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdlib.h>

#include "gather.h"
#include "isa.h"
#include "jpeg.h"
#include "libdeflate.h"
#include "planes.h"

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

/* A rendition's arrays, checked: see renditions.py. */
typedef struct {
    Held held;
    const View *views;
    const int32_t *filters;
    const Edit *edits;
    size_t edit_count; /* For each image. */
    const Py_buffer *out;
    const int64_t *starts;
    Options options;
} Rendition;

static bool find_type(const Py_buffer *out, Options *options) {
    static const char IMAGE_FORMATS[] = "BfeH"; /* In the order of ValueType. */
    const char *format = out->format, *found = strchr(IMAGE_FORMATS, format[0]);
    if (strlen(format) != 1) {
        return false;
    }
    if (options->is_mask && format[0] != 'B') {
        options->type = out->itemsize == 4 ? LABELS32 : LABELS64;
        return strchr("ilq", format[0]);
    }
    options->type = found ? (ValueType)(found - IMAGE_FORMATS) : LEVELS;
    options->past_cache = options->type == FLOAT32 && out->len >= BIG_OUTPUT;
    return found;
}

/* Returns what is wrong with the job, if anything. */
static const char *find_job(const Rendition *rendition, Py_ssize_t row, Job *job) {
    const View *view = &rendition->views[row];
    const Options *options = &rendition->options;
    const Py_buffer *out = rendition->out;
    int filter = rendition->filters[row], width = view->out_w, height = view->out_h;
    if (!fits(filter, 1, FILTER_COUNT) || (options->is_mask && !is_nearest(filter))) {
        return "a filter is unknown";
    }
    Edits edits = {rendition->edits + row * rendition->edit_count, rendition->edit_count};
    if ((options->is_mask && edits.count) || !check_edits(edits, &width, &height)) {
        return "an edit is unknown, or its values are out of range";
    }
    int64_t start = rendition->starts[row], room = out->len / out->itemsize;
    if (width < 0 || height < 0 || !fits(start, 0, room) ||
        !fits_output(options, width, height, room - start)) {
        return "a view does not fit the output";
    }
    void *values = (uint8_t *)out->buf + start * out->itemsize;
    *job = (Job){view, filter, edits, {values, width, height, options}};
    return NULL;
}

/* Sets an error unless every one of `count` jobs is sound. Release its buffers either way. */
static void hold_rendition(PyObject *tuple, Py_ssize_t count, Rendition *rendition) {
    PyObject *given[5];
    Options *o = &rendition->options;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(tuple, "OOOOO(ipipp(fff)(fff)(iiii))", &given[0], &given[1], &given[2],
                          &given[3], &given[4], &o->channels, &o->planar, &o->fill, &o->fast_scale,
                          &o->is_mask, &o->scale[0], &o->scale[1], &o->scale[2], &o->bias[0],
                          &o->bias[1], &o->bias[2], &o->patches.width, &o->patches.height,
                          &o->patches.merge, &o->patches.copies)) {
        return;
    }
    Held *held = &rendition->held;
    rendition->views = hold_array(held, given[0], count, sizeof(View), PyBUF_SIMPLE);
    rendition->filters = hold_array(held, given[1], count, 4, PyBUF_SIMPLE);
    const Py_buffer *edits = hold(held, given[2], PyBUF_SIMPLE);
    rendition->out = hold(held, given[3], PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE | PyBUF_FORMAT);
    rendition->starts = hold_array(held, given[4], count, 8, PyBUF_SIMPLE);
    if (PyErr_Occurred()) {
        return;
    }
    rendition->edits = edits->buf;
    rendition->edit_count = edits->len / sizeof(Edit) / MAX(count, 1);
    const char *fault = NULL;
    if (!find_type(rendition->out, o) || (o->channels != 1 && o->channels != 3)) {
        fault = "out must be contiguous, and uint8, float32, float16 or uint16";
    }
    for (Py_ssize_t row = 0; !fault && row < count; row++) {
        fault = find_job(rendition, row, &(Job){0});
    }
    if (fault) {
        refuse(fault);
    }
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

/* The encoded images of one call. */
typedef struct {
    Py_ssize_t count;
    const uint8_t *data;
    const int64_t *offsets, *sizes;
} Files;

static PyObject *render_files(Files files, const Rendition *renditions, Py_ssize_t job_count) {
    Scratch *scratch = need_scratch();
    if (!scratch) {
        return NULL;
    }
    Cause *causes = PyMem_Calloc(files.count * sizeof(Cause) + job_count * sizeof(Job), 1);
    if (!causes) {
        return PyErr_NoMemory();
    }
    Job *jobs = (Job *)(causes + files.count);
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; row < files.count; row++) {
        Image image;
        int64_t size = files.sizes[row];
        Cause cause =
            size > 0 ? image_open(&image, scratch, files.data + files.offsets[row], size) : FOREIGN;
        for (Py_ssize_t i = 0; !cause && i < job_count; i++) {
            cause = find_job(&renditions[i], row, &jobs[i]);
        }
        causes[row] = keep_cause(cause ? cause : image_render(&image, jobs, job_count));
    }
    scratch_shrink(scratch);
    Py_END_ALLOW_THREADS
    return causes_to_dict(causes, files.count);
}

static PyObject *py_render(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given[3], *tuples;
    if (!PyArg_ParseTuple(arguments, "OOOO!", &given[0], &given[1], &given[2], &PyTuple_Type,
                          &tuples)) {
        return NULL;
    }
    Held held = {.count = 0};
    Py_ssize_t count = PyObject_Length(given[1]), job_count = PyTuple_Size(tuples);
    const Py_buffer *data = hold(&held, given[0], PyBUF_SIMPLE);
    const int64_t *offsets = hold_array(&held, given[1], count, 8, PyBUF_SIMPLE);
    const int64_t *sizes = hold_array(&held, given[2], count, 8, PyBUF_SIMPLE);
    if (PyErr_Occurred() || job_count == 0) {
        return release(&held, PyErr_Occurred() ? NULL : refuse("there is no rendition"));
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (sizes[i] > 0 && !fits(offsets[i], sizes[i], data->len)) {
            return release(&held, refuse("an image lies outside the data"));
        }
    }
    Rendition *renditions = PyMem_Calloc(job_count, sizeof *renditions);
    if (!renditions) {
        return release(&held, PyErr_NoMemory());
    }
    for (Py_ssize_t i = 0; i < job_count; i++) {
        hold_rendition(PyTuple_GetItem(tuples, i), count, &renditions[i]);
        if (renditions[i].options.is_mask && job_count > 1) {
            refuse("a mask has one rendition");
        }
    }
    PyObject *result =
        render_files((Files){count, data->buf, offsets, sizes}, renditions, job_count);
    for (Py_ssize_t i = 0; i < job_count; i++) {
        release(&renditions[i].held, NULL);
    }
    PyMem_Free(renditions);
    return release(&held, result);
}

static Cause render_one(Scratch *scratch, const Py_buffer *array, const Rendition *rendition,
                        Py_ssize_t row) {
    const Py_ssize_t *shape = array->shape, *steps = array->strides;
    if (array->itemsize != 1 || array->ndim != 3 || MAX(shape[1], shape[2]) > MAX_SIDE ||
        (shape[0] != GREY && shape[0] != 3) || rendition->options.is_mask) {
        return "the pixels are not grey or RGB bytes, or are too many";
    }
    Job job;
    TRY(find_job(rendition, row, &job));
    TRY(check_view(scratch, job.view, (int)shape[2], (int)shape[1]));
    Pixels pixels = {array->buf, steps[2], steps[1], steps[0], (int)shape[0]};
    return run_job_on_pixels(scratch, &job, pixels, FULL_SIZE, 0, 0);
}

static PyObject *py_render_each(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *images, *tuple;
    if (!PyArg_ParseTuple(arguments, "O!O", &PyTuple_Type, &images, &tuple)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_Size(images), held = 0;
    Py_buffer *arrays = PyMem_Calloc(count, sizeof *arrays);
    if (!arrays) {
        return PyErr_NoMemory();
    }
    while (held < count &&
           PyObject_GetBuffer(PyTuple_GetItem(images, held), &arrays[held], PyBUF_STRIDES) == 0) {
        held++;
    }
    Rendition rendition = {0};
    hold_rendition(tuple, count, &rendition);
    Scratch *scratch = need_scratch();
    Cause cause = NULL;
    if (scratch) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t row = 0; !cause && row < count; row++) {
            cause = render_one(scratch, &arrays[row], &rendition, row);
        }
        scratch_shrink(scratch);
        Py_END_ALLOW_THREADS
    }
    while (held > 0) {
        PyBuffer_Release(&arrays[--held]);
    }
    PyMem_Free(arrays);
    return release(&rendition.held, !scratch ? NULL : cause ? refuse(cause) : Py_NewRef(Py_None));
}

static Cause render_array(Scratch *scratch, const Py_buffer *array, const Rendition *rendition,
                          Py_ssize_t row) {
    const Py_ssize_t *shape = array->shape, *steps = array->strides;
    Job job;
    TRY(find_job(rendition, row, &job));
    TRY(check_view(scratch, job.view, (int)shape[2], (int)shape[1]));
    Pixels pixels = {(uint8_t *)array->buf + row * steps[0], steps[2], steps[1], steps[3],
                     (int)shape[3]};
    return run_job_on_pixels(scratch, &job, pixels, FULL_SIZE, 0, 0);
}

static PyObject *py_render_arrays(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *pixels, *tuple;
    if (!PyArg_ParseTuple(arguments, "OO", &pixels, &tuple)) {
        return NULL;
    }
    Rendition rendition = {0};
    const Py_buffer *array = hold(&rendition.held, pixels, PyBUF_STRIDES);
    if (!array) {
        return NULL;
    }
    const Py_ssize_t *shape = array->shape;
    hold_rendition(tuple, array->ndim ? shape[0] : 0, &rendition);
    Scratch *scratch = need_scratch();
    if (!scratch) {
        return release(&rendition.held, NULL);
    }
    Cause cause = NULL;
    if (array->itemsize != 1 || array->ndim != 4 || MAX(shape[1], shape[2]) > MAX_SIDE ||
        (shape[3] != GREY && shape[3] != 3) || rendition.options.is_mask) {
        cause = "the pixels are not grey or RGB bytes, or are too many";
    }
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t row = 0; !cause && row < shape[0]; row++) {
        cause = render_array(scratch, array, &rendition, row);
    }
    scratch_shrink(scratch);
    Py_END_ALLOW_THREADS
    return release(&rendition.held, cause ? refuse(cause) : Py_NewRef(Py_None));
}

static PyObject *py_render_planes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *given[3], *tuple;
    Planes p;
    YuvMatrix *m = &p.matrix;
    if (!PyArg_ParseTuple(arguments, "((OOO)(nnn)(ii)ii(pp)(hhhhhh))O", &given[0], &given[1],
                          &given[2], &p.strides[0], &p.strides[1], &p.strides[2], &p.width,
                          &p.height, &p.shown_width, &p.depth, &p.halved_x, &p.halved_y, &m->black,
                          &m->luma, &m->red_v, &m->green_u, &m->green_v, &m->blue_u, &tuple)) {
        return NULL;
    }
    Rendition rendition = {0};
    ptrdiff_t sizes[3];
    for (int c = 0; c < 3; c++) {
        const Py_buffer *plane = hold(&rendition.held, given[c], PyBUF_SIMPLE);
        p.lines[c] = plane ? plane->buf : NULL;
        sizes[c] = plane ? plane->len : 0;
    }
    hold_rendition(tuple, 1, &rendition);
    Scratch *scratch = need_scratch();
    if (!scratch) {
        return release(&rendition.held, NULL);
    }
    if (!check_planes(&p, sizes) || rendition.options.is_mask) {
        return release(&rendition.held, refuse("the planes do not fit their description"));
    }
    Job job;
    Cause cause;
    Py_BEGIN_ALLOW_THREADS
    cause = find_job(&rendition, 0, &job);
    cause = cause ? cause : run_job_on_planes(scratch, &job, &p);
    scratch_shrink(scratch);
    Py_END_ALLOW_THREADS
    return release(&rendition.held, cause ? refuse(cause) : Py_NewRef(Py_None));
}

enum { UPRIGHT, TRIMMED, AS_STORED };

static PyObject *decode(Image *image, int manner) {
    bool trim = manner == TRIMMED;
    if (trim && (image->format != &PNG_FORMAT || image->orientation != 1)) {
        Py_RETURN_NONE;
    }
    if (manner == AS_STORED) {
        image->orientation = 1;
        image->width = (int)image->stored_width;
        image->height = (int)image->stored_height;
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
    return with_image(arguments, "y*i", decode);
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

static PyObject *py_follow_pillow(PyObject *Py_UNUSED(module), PyObject *rounds) {
    pillow_rounds = rounds == Py_True;
    Py_RETURN_NONE;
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
    {"render_each", py_render_each, METH_VARARGS, NULL},
    {"render", py_render, METH_VARARGS, NULL},
    {"render_arrays", py_render_arrays, METH_VARARGS, NULL},
    {"render_planes", py_render_planes, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {"check", py_check, METH_VARARGS, NULL},
    {"tile_jpeg", py_tile_jpeg, METH_VARARGS, NULL},
    {"isa", py_isa, METH_NOARGS, NULL},
    {"use_isa", py_use_isa, METH_VARARGS, NULL},
    {"follow_pillow", py_follow_pillow, METH_O, NULL},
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
#ifdef Py_GIL_DISABLED
    /* Each thread has its own scratch, and what they share is set once, on import. */
    if (module) {
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
    }
#endif
    return module;
}

import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.images import (
    all_cases,
    encode,
    exif,
    picture,
    random_box,
    random_view,
    whole_view,
)
from tests.support.rendering import crop_view, difference, needs_kernel, render_one, view_levels
from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.native import extension, reference
from wdsload.native.view import FILTERS


@needs_kernel
@pytest.mark.parametrize("filter", FILTERS)
def test_any_view_of_any_image_matches_pillow(filter):
    rng = np.random.default_rng(0)
    for name, data in all_cases().items():
        image = reference.open_image(data)
        for _ in range(6):
            view = random_view(rng, *image.size)
            channels, planar = int(rng.choice([1, 3])), rng.random() < 0.5
            got = render_one(data, view, filter=filter, channels=channels, planar=planar, fill=77)
            # Pillow versions differ in which axis they resize first. This makes it the width.
            x, y, w, h, resized_w = view[2:7]
            narrowed = image.crop((x, y, x + w, y + h))
            across = [*whole_view(w, h, (resized_w, h))[:12], view[12] & native.MIRRORED, 0]
            narrowed = Image.fromarray(view_levels(narrowed, across, filter, 3, 0))
            rest = [*whole_view(*narrowed.size)[:6], *view[6:]]
            error = difference(got, view_levels(narrowed, rest, filter, channels, 77))
            assert error.max() <= (0 if "nearest" in filter else 2), (name, view)
            assert error.mean() < 0.3 or error.size < 200, (name, view)


@needs_kernel
def test_a_crop_has_the_pixels_of_the_whole_image():
    rng = np.random.default_rng(1)
    for name, data in all_cases().items():
        whole = np.asarray(reference.open_image(data))
        height, width, _ = whole.shape
        boxes = [random_box(rng, width, height) for _ in range(30)]
        boxes += [[x, 0, 1, height] for x in range(width)]
        boxes += [[0, y, width, 1] for y in range(height)]
        for x, y, w, h in boxes:
            cropped = render_one(data, crop_view(width, height, [x, y, w, h]))
            assert np.array_equal(cropped, whole[y : y + h, x : x + w]), (name, x, y, w, h)


@needs_kernel
def test_real_images_match_pillow_in_the_training_and_evaluation_chains(shared_data):
    rng = np.random.default_rng(2)
    paths = [*(shared_data / "photos").rglob("*.*"), *(shared_data / "images").rglob("*.*")]
    assert len(paths) > 200
    for path in sorted(paths):
        data = path.read_bytes()
        image = reference.open_image(data)
        width, height = (side * 256 // min(image.size) for side in image.size)
        centre = [(width - 224) // 2, (height - 224) // 2, 224, 224]
        for view in (
            [*image.size, *random_box(rng, *image.size), 224, 224, 0, 0, 224, 224, 1, 0],
            [*image.size, 0, 0, *image.size, width, height, *centre, 0, 0],
        ):
            expected = view_levels(image, view, "bilinear", 3, 0)
            assert difference(render_one(data, view), expected).mean() < 0.4, (path.name, view)


def test_a_view_means_crop_resize_window_then_flips(either_path):
    image = picture(50, 40)
    view = [50, 40, 5, 6, 30, 20, 45, 12, -2, 3, 40, 12, 1, 0]
    resized = image.crop((5, 6, 35, 26)).resize((45, 12), Image.Resampling.BILINEAR)
    expected = np.full((12, 40, 3), 9)
    expected[:9, 2:] = np.asarray(resized)[3:, :38]
    got = render_one(encode(image, "PNG"), view, fill=9)
    assert difference(got, expected[:, ::-1]).max() <= 1


@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["jpeg-420", "jpeg-grey", "bmp"])
def test_floats_are_levels_scaled_and_shifted(either_path, name, channels, planar):
    data = all_cases()[name]
    scale, bias = np.float32([[0.017, 0.0175, 0.0174], [-2.1, -2.0, -1.8]])[:, :channels]
    for size in (37, 21), (64, 40):
        view = whole_view(*native.check_image(data), size)
        options = {"channels": channels, "planar": planar}
        floats = render_one(data, view, np.float32, scale=scale, bias=bias, **options)
        assert np.array_equal(floats, render_one(data, view, **options) * scale + bias)


@pytest.mark.parametrize("scale, bias", [(1 / 255, 0), (2 / 255, -1)])
def test_black_and_white_reach_the_ends_of_the_range_exactly(either_path, scale, bias):
    data = encode(Image.linear_gradient("L"), "PNG")
    floats = render_one(data, whole_view(256, 256), np.float32, scale=scale, bias=bias)
    assert (floats.min(), floats.max()) == (bias, 1)


@pytest.mark.parametrize("start", [0, 1, 4])
def test_a_big_float_batch_has_the_same_values_at_any_alignment(either_path, start):
    data, view = all_cases()["jpeg-420"], whole_view(93, 75, (320, 320))
    out = np.empty(start + 3 * 320 * 320, np.float32)
    assert native.render(data, [0], [len(data)], [view], out, [start], scale=0.3, bias=-2) == {}
    levels = render_one(data, view).transpose(2, 0, 1).ravel()
    assert np.array_equal(out[start:], levels * np.float32(0.3) - 2)


@pytest.mark.parametrize("filter", FILTERS)
@pytest.mark.parametrize("size", [(1, 1), (7, 300), (3001, 2)])
def test_white_stays_white_at_any_scale(either_path, filter, size):
    data = encode(Image.new("RGB", (3000, 20), "white"), "PNG")
    assert (render_one(data, whole_view(3000, 20, size), filter=filter) == 255).all()


def test_a_batch_writes_each_row_in_its_place_and_names_those_that_fail(either_path):
    files = [all_cases()[name] for name in ("jpeg-420", "gif", "png-photo", "jpeg-444")]
    views = [whole_view(*native.check_image(data), (9, 7)) for data in files]
    files[2] = files[2][:-40]
    sizes = [len(data) for data in files]
    offsets = np.cumsum([0, *sizes[:-1]])
    out = np.full((5, 200), 123, np.uint8)
    failures = native.render(b"".join(files), offsets, sizes, views, out, [800, 0, 400, 200])
    assert failures == {2: "the PNG is truncated"}
    for row, place in (0, 4), (1, 0), (3, 1):
        expected = render_one(files[row], views[row]).transpose(2, 0, 1)
        assert np.array_equal(out[place, :189], expected.ravel())
    assert (out[:, 189:] == 123).all() and (out[3] == 123).all()


def test_an_empty_batch_and_an_absent_image_are_handled(either_path):
    out = np.empty(3, np.uint8)
    assert native.render(b"", [], [], np.empty((0, 14)), out, []) == {}
    assert "not an image" in native.render(b"", [0], [-1], [whole_view(1, 1)], out, [0])[0]


@pytest.mark.parametrize("name", ["jpeg-420", "png-photo", "bmp"])
def test_a_view_of_another_image_fails(either_path, name):
    data = all_cases()[name]
    width, height = native.check_image(data)
    with pytest.raises(DataError, match=f"is {width}x{height}, but 5x5 was expected"):
        render_one(data, whole_view(5, 5))
    with pytest.raises(DataError, match="outside the image"):
        render_one(data, crop_view(width, height, [1, 0, width, 1]))


@pytest.mark.parametrize(
    "change",
    [
        {"offsets": [1]},
        {"offsets": [-1]},
        {"sizes": [5, 5]},
        {"out_offsets": [1]},
        {"out_offsets": [-1]},
        {"out": np.empty(48, np.float64)},
        {"out": np.empty(96, np.uint8)[::2]},
        {"views": [whole_view(93, 75, (2**31 - 1, 2**31 - 1))]},
        {"filter": "cubic"},
        {"channels": 2},
        {"scale": (1, 2)},
    ],
)
def test_arguments_that_do_not_fit_are_refused(either_path, change):
    data = all_cases()["jpeg-420"]
    arguments = {"offsets": [0], "sizes": [len(data)], "views": [whole_view(93, 75, (4, 4))]}
    arguments |= {"out": np.empty(48, np.uint8), "out_offsets": [0]}
    assert native.render(data, **arguments) == {}
    with pytest.raises(UsageError):
        native.render(data, **arguments | change)


def test_decoded_pixels_may_have_any_strides(either_path):
    rng = np.random.default_rng(3)
    rgb = np.asarray(picture(60, 50))
    planes = np.ascontiguousarray(rgb.transpose(2, 0, 1)).transpose(1, 2, 0)
    for pixels in rgb, rgb[3:40, 5:41], rgb[::-1, ::-2, ::-1], planes, rgb[..., 1], rgb[..., :1]:
        image = Image.fromarray(np.ascontiguousarray(pixels.squeeze())).convert("RGB")
        view = random_view(rng, *image.size)
        out = np.empty((view[11], view[10], 3), np.uint8)
        native.render_pixels(pixels, view, out, planar=False, filter="bicubic")
        assert difference(out, view_levels(image, view, "bicubic", 3, 0)).max() <= 2
    with pytest.raises(UsageError, match="is 60x50, but 5x5 was expected"):
        native.render_pixels(rgb, whole_view(5, 5), out)


@needs_kernel
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("factor", [2, 4, 8])
def test_fast_scale_is_close_but_not_the_same(orientation, factor):
    photo = picture(60, 50).resize((443, 345), Image.Resampling.BICUBIC)
    data = encode(photo, exif=exif(orientation), quality=90)
    side = 300 // factor - 3
    view = [*native.check_image(data), 13, 27, 301, 305, side, side, 0, 0, side, side, 0, 0]
    error = difference(render_one(data, view, fast_scale=True), render_one(data, view))
    assert 0 < error.mean() < 2.5


@needs_kernel
def test_the_plain_and_vector_loops_give_identical_results():
    def render_all():
        rng = np.random.default_rng(4)
        for number, data in enumerate([*all_cases().values()] * 5):
            view = random_view(rng, *native.check_image(data))
            options = {"filter": FILTERS[number % len(FILTERS)], "channels": 3 if number % 3 else 1}
            yield render_one(data, view, np.float32, scale=0.3, planar=number % 2, **options)

    best = extension.kernel.isa()
    expected = list(render_all())
    try:
        assert extension.kernel.use_isa("scalar")
        assert all(map(np.array_equal, render_all(), expected))
    finally:
        extension.kernel.use_isa(best)


@needs_kernel
def test_webp_is_decoded_by_the_kernel():
    assert native.describe()["formats"] == ["jpeg", "png", "webp"]
    assert extension.kernel.check(all_cases()["webp"], True) == (60, 41)


@needs_kernel
def test_threads_do_not_disturb_each_other():
    def render(data):
        view = whole_view(*native.check_image(data), (50, 50))
        return render_one(data, view, np.float32, edits=edits.table)

    edits = native.Edits(1)
    edits.add(native.Edit.AFFINE, 1, 0.2, 0, 0.1, 1, 0, FILTERS.index("bicubic"))
    edits.add(native.Edit.PILLOW_BLUR, 1)
    edits.add(native.Edit.NOISE, 5, 5, 9, 9)

    files = [*all_cases().values()] * 4
    with ThreadPoolExecutor(4) as pool:
        assert all(map(np.array_equal, pool.map(render, files), map(render, files)))


def test_many_views_of_one_decode_equal_each_alone(either_path):
    rng, files = np.random.default_rng(6), [*all_cases().values()]
    files.append(files[0][:-99])
    sizes = [len(data) for data in files]
    shapes = [native.check_image(data) for data in [*files[:-1], files[0]]]
    renditions = []
    for dtype in np.uint8, np.float32, np.float16:
        views = [random_view(rng, *shape) for shape in shapes]
        out = np.zeros((len(files), 3 * 99 * 99), dtype)
        edits = native.Edits(len(files))
        edits.add(native.Edit.INVERT, rows=rng.random(len(files)) < 0.5)
        style = {"filter": rng.integers(len(FILTERS), size=len(files)), "edits": edits.table}
        renditions.append(native.rendition(views, out, range(0, out.size, out[0].size), **style))
    failures = native.render_many(b"".join(files), np.cumsum([0, *sizes[:-1]]), sizes, renditions)
    assert list(failures) == [len(files) - 1]
    for views, filters, edits, out, *_ in renditions:
        for row, data in enumerate(files[:-1]):
            style = {"filter": FILTERS[filters[row]], "edits": edits[row, None]}
            alone = render_one(data, views[row], out.dtype, **style).transpose(2, 0, 1).ravel()
            assert np.array_equal(out[row, : alone.size], alone)


@needs_kernel
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_many_views_share_the_smallest_reduction(orientation):
    data = encode(picture(443, 345), exif=exif(orientation))
    size, outs = native.check_image(data), np.empty((2, 3, 40, 40), np.uint8)
    boxes = [13, 27, 101, 105], [201, 150, 90, 171]
    views = [[*size, *box, 40, 40, 0, 0, 40, 40, 0, 0] for box in boxes]
    both = [native.rendition(views[i], outs[i], [0], fast_scale=True) for i in range(2)]
    assert native.render_many(data, [0], [len(data)], both) == {}
    for view, out in zip(views, outs, strict=True):
        assert np.array_equal(out.transpose(1, 2, 0), render_one(data, view, fast_scale=True))


@pytest.mark.parametrize("name", ["jpeg-420", "jpeg-grey", "png-photo", "bmp"])
def test_a_view_of_opened_pixels_equals_that_of_the_file(either_path, name):
    data = all_cases()[name]
    pixels = native.open_pixels(data)
    assert np.array_equal(pixels, native.open_image(data))
    view = native.View(*random_view(np.random.default_rng(7), *native.check_image(data)))
    out = np.empty((view.out_h, view.out_w, 3), np.uint8)
    native.render_pixels(pixels, view, out, filter="bicubic", planar=False)
    assert np.array_equal(out, render_one(data, view, filter="bicubic"))
    with pytest.raises(DataError):
        native.open_pixels(data[:-99], native.check_image(data))


@needs_kernel
@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs Python 3.14t")
def test_the_kernel_leaves_the_gil_off():
    script = "import sys, wdsload.native as n; sys.exit(sys._is_gil_enabled() or not n.available())"
    subprocess.run([sys.executable, "-c", script], check=True)

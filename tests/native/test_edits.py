"""Each edit gives the pixels of the library whose operation it stands for."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from scipy import stats
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F
from torchvision.transforms.v2.functional._geometry import _get_inverse_affine_matrix

from tests.support.images import all_cases, picture, random_view, whole_view
from tests.support.rendering import difference, edited, needs_kernel, random_edits, render_one
from wdsload import native
from wdsload.errors import UsageError
from wdsload.native import FILTERS, PADDINGS, Edit, extension

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (45, 67, 3), np.uint8))
DULL = Image.eval(picture(80, 70), lambda level: level // 3 + 40)
PICTURES = [picture(93, 75), picture(32, 32), NOISE, DULL, picture(40, 50).convert("L")]
SLIVERS = [picture(1, 1), picture(2, 9), picture(9, 2), Image.new("RGB", (20, 20), "olive")]
FACTORS = [0, 0.1, 0.6, 1, 1.37, 1.9]


def on_tensor(function):
    return lambda image, *values: function(F.pil_to_tensor(image), *values).permute(1, 2, 0)


def solarize_add(image, amount):
    return image.point(lambda level: min(255, level + amount) if level < 128 else level)


def assert_close(found, expected, mean, most=255):
    error = difference(found, expected)
    assert error.mean() <= mean and error.max() <= most, (error.mean(), error.max())


@pytest.mark.parametrize(
    "kind, function, values",
    [
        (Edit.BRIGHTNESS, F.adjust_brightness, FACTORS),
        (Edit.CONTRAST, F.adjust_contrast, FACTORS),
        (Edit.SATURATION, F.adjust_saturation, FACTORS),
        (Edit.SHARPNESS, F.adjust_sharpness, FACTORS),
        (Edit.SOLARIZE, F.solarize, [0, 77.5, 128, 255]),
        (Edit.POSTERIZE, F.posterize, range(1, 9)),
        (Edit.INVERT, lambda image, _: F.invert(image), [0]),
        (Edit.AUTOCONTRAST, lambda image, _: F.autocontrast(image), [0]),
        (Edit.EQUALIZE, lambda image, _: F.equalize(image), [0]),
        (Edit.GREY, lambda image, _: F.rgb_to_grayscale(image, 3), [0]),
    ],
)
def test_an_edit_of_levels_is_pillows_and_close_on_tensors(either_path, kind, function, values):
    for image, value in itertools.product(PICTURES + SLIVERS, values):
        found, rgb = edited(image, (kind, value)), image.convert("RGB")
        assert np.array_equal(found, function(rgb, value)), (image, value)
        if image in PICTURES and f"TENSOR_{kind.name}" not in Edit.__members__:
            assert_close(found, on_tensor(function)(rgb, value), 1)


@pytest.mark.parametrize(
    "kind, function",
    [
        (Edit.TENSOR_BRIGHTNESS, F.adjust_brightness),
        (Edit.TENSOR_CONTRAST, F.adjust_contrast),
        (Edit.TENSOR_SATURATION, F.adjust_saturation),
        (Edit.TENSOR_SHARPNESS, F.adjust_sharpness),
    ],
)
def test_the_blends_of_tensors_at_any_strength(either_path, kind, function):
    for image, factor in itertools.product(PICTURES + SLIVERS, [0.0, 0.63, 1.0, 1.87, 3.0, 8.0]):
        expected = on_tensor(function)(image.convert("RGB"), factor)
        assert_close(edited(image, (kind, factor)), expected, 0.05)


def test_solarize_add_lifts_the_dark_half(either_path):
    for amount in 0, 60, 200:
        found = edited(NOISE, (Edit.SOLARIZE_ADD, amount, 128))
        assert np.array_equal(found, solarize_add(NOISE, amount))


@pytest.mark.parametrize("turn", [-0.5, -0.1, 0, 0.003, 0.07, 0.3, 0.5])
def test_hue_in_pillow_and_on_tensors(either_path, turn):
    cube = np.uint8(list(itertools.product(range(0, 256, 17), repeat=3))).reshape(64, 64, 3)
    for image in *PICTURES[:4], Image.fromarray(cube):
        assert_close(edited(image, (Edit.HUE, turn)), F.adjust_hue(image, turn), 0.15, 7)
        expected = on_tensor(F.adjust_hue)(image, turn)
        assert_close(edited(image, (Edit.TENSOR_HUE, turn)), expected, 0.15, 1)


@pytest.mark.parametrize("sizes", [(1, 1), (3, 3), (9, 5), (23, 23), (1, 61)])
def test_torchvisions_blur(either_path, sizes):
    for image, sigmas in itertools.product(PICTURES, [(0.1, 0.1), (0.7, 2), (2, 2), (30, 9)]):
        expected = F.gaussian_blur(image.convert("RGB"), sizes, sigmas)
        assert_close(edited(image, (Edit.GAUSSIAN_BLUR, *sizes, *sigmas)), expected, 0.1, 1)


@pytest.mark.parametrize("radius", [0, 0.1, 0.5, 1, 1.4, 1.5, 2, 2.4, 3, 4, 5, 60])
def test_pillows_blur(either_path, radius):
    for image in PICTURES + SLIVERS[:3]:
        expected = image.convert("RGB").filter(ImageFilter.GaussianBlur(radius))
        assert_close(edited(image, (Edit.PILLOW_BLUR, radius)), expected, 0.6, 6)


# Angle, translation, scale and shear.
MOVES = [(0, [0, 0], 1, [0, 0]), (0, [7, -3], 1, [0, 0]), (0, [0, 0], 1.37, [0, 0])]
MOVES += [(27, [0, 0], 1, [0, 0]), (0, [0, 0], 1, [16.3, 0]), (180, [0, 0], 1, [0, 0])]
MOVES += [(-131, [5, 2], 0.71, [4, -9]), (0, [500, 0], 1, [0, 0])]


@pytest.mark.parametrize("filter", ["nearest", "bilinear", "bicubic"])
def test_pillows_affine_maps(either_path, filter):
    mode = Image.Resampling[filter.upper()]
    for image, move, fill in zip(
        PICTURES * 8, MOVES * 5, itertools.cycle([(124, 116, 9), (0,) * 3, (9,) * 3])
    ):
        matrix = _get_inverse_affine_matrix([image.width / 2, image.height / 2], *move)
        for size, shift in (image.size, 0), ((101, 30), 0.5), (image.size, -3.27):
            matrix[2] += shift
            rgb = image.convert("RGB")
            expected = rgb.transform(size, Image.Transform.AFFINE, matrix, mode, fillcolor=fill)
            edit = Edit.AFFINE, *matrix, FILTERS.index(filter), *fill, *size
            error = difference(edited(image, edit, size=size), expected)
            # Rounding decides whether a place exactly on the edge is inside.
            assert error.mean() <= (0 if filter == "nearest" else 0.5) and (error > 2).mean() < 0.01


@pytest.mark.parametrize("filter", ["nearest", "bilinear"])
@pytest.mark.parametrize("fill", [None, (0, 0, 0), (124, 200, 9)])
def test_affine_maps_of_tensors(either_path, filter, fill):
    for image, move in itertools.product(PICTURES, MOVES):
        matrix = _get_inverse_affine_matrix([image.width / 2, image.height / 2], *move)
        expected = on_tensor(F.affine)(image.convert("RGB"), *move, InterpolationMode(filter), fill)
        edit = Edit.TENSOR_AFFINE, *matrix, FILTERS.index(filter), *(fill or [-1])
        assert_close(edited(image, edit), expected, 0.2, 255 if filter == "nearest" else 2)


@pytest.mark.parametrize("mode", PADDINGS)
def test_a_window_pads_and_crops(either_path, mode):
    for image, padding in itertools.product(PICTURES + SLIVERS, [(4, 4, 4, 4), (0, 150, 99, 1)]):
        expected = F.pad(image.convert("RGB"), list(padding), (1, 2, 3), mode)
        for x, y, w, h in (0, 0, *expected.size), (3, 2, 5, 6):
            edit = Edit.WINDOW, x - padding[0], y - padding[1], w, h, PADDINGS.index(mode), 1, 2, 3
            found = edited(image, edit, size=(w, h))
            assert np.array_equal(found, expected.crop((x, y, x + w, y + h)))


def test_edits_run_in_their_order(either_path):
    for image in PICTURES:
        expected = ImageEnhance.Brightness(image.convert("RGB")).enhance(1.4)
        expected = ImageOps.posterize(ImageOps.solarize(expected, 200), 5)
        expected = ImageOps.invert(ImageOps.equalize(ImageOps.mirror(expected)))
        expected = ImageEnhance.Contrast(expected).enhance(0.5).resize((31, 50), Image.NEAREST)
        edits = (Edit.BRIGHTNESS, 1.4), (Edit.SOLARIZE, 200), (Edit.POSTERIZE, 5), (Edit.FLIP, 1, 0)
        edits += (Edit.EQUALIZE,), (Edit.NONE,), (Edit.INVERT,), (Edit.CONTRAST, 0.5)
        edits += ((Edit.RESIZE, 31, 50, FILTERS.index("nearest")),)
        assert np.array_equal(edited(image, *edits, size=(31, 50)), expected)
        grey = edited(image, *edits, size=(31, 50), channels=1)
        assert np.array_equal(grey[..., 0], expected.convert("L"))


def test_each_image_has_a_list_of_its_own(either_path):
    edits, levels = native.Edits(4), np.full((4, 2, 2, 3), 100, np.uint8)
    edits.add(Edit.BRIGHTNESS, [0.5, 2], rows=np.array([3, 1]))
    for _ in range(11):
        edits.add(Edit.SOLARIZE_ADD, 1, 255, rows=np.array([False, True, True, False]))
    edits.add(np.array([Edit.NONE, Edit.INVERT, Edit.NONE, Edit.INVERT]))
    edits.add(Edit.INVERT, rows=np.array([], int))
    out, views = np.empty_like(levels), [whole_view(2, 2)] * 4
    native.render_arrays(levels, native.rendition(views, out, range(0, 48, 12), edits=edits.table))
    assert out.reshape(4, -1).T.tolist() == [[100, 255 - 211, 111, 255 - 50]] * 12


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float16])
@pytest.mark.parametrize("planar", [True, False])
def test_erasing_writes_values_after_everything_else(either_path, dtype, planar):
    data, view, edits = all_cases()["jpeg-420"], whole_view(93, 75, (600, 20)), native.Edits(1)
    edits.add(Edit.INVERT)
    style = {"scale": 0.02, "bias": -2, "planar": planar}
    expected = render_one(data, view, dtype, edits=edits.table, **style)
    expected[5:, 3:590] = 7, 0, 9
    edits = native.Edits(1)
    edits.add(Edit.ERASE, 3, 5, 587, 99, 7, 0, 9)
    edits.add(Edit.INVERT)
    assert np.array_equal(render_one(data, view, dtype, edits=edits.table, **style), expected)


def test_noise_is_standard_normal_and_follows_its_seed(monkeypatch):
    def noise(seed):
        black = np.zeros((102, 602), np.uint8)
        values = edited(black, (Edit.NOISE, 1, 1, 600, 100, seed), dtype=np.float32)
        assert not values[[0, -1]].any() and not values[:, [0, -1]].any()
        return values[1:-1, 1:-1]

    first, second = noise(2**32 - 1), noise(2**32 - 2)
    assert stats.kstest(first.ravel(), "norm").pvalue > 0.01 and abs(first).max() > 4
    neighbours = [np.roll(first, 1, axis).ravel() for axis in range(3)]
    assert abs(np.corrcoef([first.ravel(), second.ravel(), *neighbours])[0, 1:]).max() < 0.01
    monkeypatch.setattr(extension, "why_missing", "this test turned it off")
    assert np.allclose(noise(2**32 - 1), first, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("planar", [True, False])
def test_half_floats_are_rounded_as_torch_rounds_them(either_path, dtype, planar):
    data, view = all_cases()["jpeg-420"], whole_view(93, 75, (555, 9))
    for scale, bias in (1 / 255, 0), ((0.0171, 1e-7, 257), (-2.1, -1e-5, -300)):
        style = {"scale": scale, "bias": bias, "planar": planar}
        expected = torch.from_numpy(render_one(data, view, np.float32, **style)).to(dtype)
        found = render_one(data, view, np.float16 if dtype is torch.float16 else np.uint16, **style)
        assert torch.equal(torch.from_numpy(found).view(dtype), expected)


@pytest.mark.parametrize(
    "edit",
    [(99,), (Edit.BRIGHTNESS, np.nan), (Edit.RESIZE, 5, 5, 2), (Edit.WINDOW, 0, 0, -1, 2)],
)
def test_an_edit_that_makes_no_sense_or_does_not_fit_is_refused(either_path, edit):
    with pytest.raises(UsageError):
        edited(picture(4, 4), edit)


@needs_kernel
def test_the_plain_and_vector_loops_edit_identically():
    def edit_all():
        rng, pixels = np.random.default_rng(5), np.asarray(NOISE)
        for number in range(600):
            out = np.zeros(3 * 70 * 70, ["u1", "f4", "f2", "u2"][number % 4])
            view, edits = random_view(rng, *NOISE.size), random_edits(rng)
            native.render_pixels(pixels, view, out, edits=edits, scale=0.01)
            yield out

    best, expected = extension.kernel.isa(), list(edit_all())
    try:
        assert extension.kernel.use_isa("scalar")
        assert all(map(np.array_equal, edit_all(), expected))
    finally:
        extension.kernel.use_isa(best)

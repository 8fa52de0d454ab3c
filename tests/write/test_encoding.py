import io

import numpy as np
import PIL
import pytest
from packaging.version import Version
from PIL import Image

from wdsload import native
from wdsload.errors import UsageError
from wdsload.write.encoding import encode_value

RNG = np.random.default_rng(0)
DEPTH = np.array([[500, 1000, 5000, 10000]], np.uint16)
COLOURS = RNG.integers(0, 256, (20, 20, 4), np.uint8)
COLOURS[0, 0, 3] = 0
IMAGES = {
    "bool": Image.fromarray(COLOURS[..., 0] > 127),
    "grey": Image.fromarray(COLOURS[..., 0]),
    "grey and alpha": Image.fromarray(COLOURS[..., 2:]),
    "rgb": Image.fromarray(COLOURS[..., :3]),
    "rgba": Image.fromarray(COLOURS),
    "palette": Image.fromarray(COLOURS[..., :3]).quantize(),
    "uint16": Image.fromarray(DEPTH),
    "int32": Image.fromarray(DEPTH.astype(np.int32) * 100),
    "float": Image.fromarray(DEPTH.astype(np.float32) / 7),
}
EIGHT_BITS = {"bool", "grey", "rgb", "palette"}
HOLDS = {
    "png": EIGHT_BITS | {"grey and alpha", "rgba", "uint16"},
    "webp": EIGHT_BITS - {"palette"} | {"grey and alpha", "rgba"},
    "tiff": set(IMAGES),
    "bmp": EIGHT_BITS | ({"rgba"} if Version(PIL.__version__) >= Version("13.1") else set()),
    "gif": EIGHT_BITS - {"rgb"},
    "ppm": {"bool", "grey", "rgb", "uint16", "float"},
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", HOLDS)
def test_an_image_reads_back_the_same_or_is_refused(kind):
    held = set()
    for name, image in IMAGES.items():
        try:
            read = Image.open(io.BytesIO(encode_value(kind, image)))
        except UsageError:
            continue
        if image.mode[0] not in "IF":
            image, read = image.convert("RGBA"), read.convert("RGBA")
        assert np.array_equal(image, read), name
        held.add(name)
    assert held == HOLDS[kind]


@pytest.mark.parametrize("kind", ["webp", "jpg", "avif", "gif", "bmp"])
def test_depth_is_refused_and_the_advice_works(kind):
    with pytest.raises(UsageError, match=f"depth.{kind}"):
        encode_value(f"depth.{kind}", DEPTH)
    assert np.array_equal(Image.open(io.BytesIO(encode_value("depth.png", DEPTH))), DEPTH)


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff", "bmp"])
def test_a_photo_keeps_its_orientation_or_is_refused(kind):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.new("RGB", (12, 7)).save(file, "JPEG", exif=exif)
    if kind == "bmp":
        with pytest.raises(UsageError, match="orientation"):
            encode_value(kind, Image.open(file))
    else:
        assert native.open_image(encode_value(kind, Image.open(file))).size == (7, 12)


def animation():
    file = io.BytesIO()
    IMAGES["grey"].save(file, "GIF", save_all=True, append_images=[IMAGES["palette"]])
    return Image.open(file)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("gif", animation(), "one frame"),
        ("png", np.zeros((2, 2, 3), np.uint16), "one channel"),
        ("png", np.full((2, 2), np.nan), "0 to 1"),
        ("npy", np.ma.masked_less([1, 2], 2), "mask"),
        ("npy", [1, "a"], "would change"),
        ("npy", [2**60 + 1, 0.5], "would change"),
        ("npy", "latents.npy", "pathlib"),
        ("mp4", "clip.mp4", "pathlib"),
        ("mp4", 3, "give bytes"),
        ("npz", {"allow_pickle": np.ones(1)}, "allow_pickle"),
        ("json", {"a": {1: "x", "1": "y"}}, "same text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_losses_are_refused(field, value, cause):
    with pytest.raises(UsageError, match=cause):
        encode_value(field, value)


@pytest.mark.parametrize("depth", [DEPTH / 10_000, np.array([[0.0001, 0.0002]], np.float32)])
def test_a_float_map_is_not_rounded_and_the_advice_works(depth):
    with pytest.raises(UsageError, match=r"256 levels\. Use npy"):
        encode_value("png", depth)
    assert np.array_equal(np.load(io.BytesIO(encode_value("npy", depth))), depth)
    encode_value("png", (depth * 255).round().astype("uint8"))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_float_picture_is_stored_in_8_bits(dtype):
    grey, colours = np.arange(256).reshape(16, 16), COLOURS[..., :3]
    for pixels, floats in (grey, grey / 255), (colours, abs(colours - 0.2) / 255):
        stored = Image.open(io.BytesIO(encode_value("png", floats.astype(dtype))))
        assert np.array_equal(stored, pixels)


@pytest.mark.parametrize("kind", ["gif", "png", "bmp", "tif", "webp"])
def test_a_mask_keeps_its_ids_or_is_refused(kind):
    ids = np.array([[0, 1, 15, 255]], np.uint8)
    mask = Image.fromarray(ids).convert("P")
    mask.putpalette([level for n in range(256) for level in (n, 255 - n, 9)])
    if kind == "webp":
        with pytest.raises(UsageError, match="indices of a palette"):
            encode_value(kind, mask)
        encode_value(kind, mask.convert("RGB"))
    else:
        for value in mask, ids:
            assert np.array_equal(Image.open(io.BytesIO(encode_value(kind, value))), ids)

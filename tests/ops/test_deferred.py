"""Python code gets an image without pixels, and cannot tell it from a real one."""

import contextlib
import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import encode, exif, picture
from tests.support.promises import check_promises
from wdsload import native
from wdsload.ops.vision.deferred.image import pending_pixels

JPEG = encode(picture(61, 40), exif=exif(6))


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    folder = datasets.write(tmp_path_factory.mktemp("photo"), [{"__key__": "a", "jpg": JPEG}])
    return wdsload.open(folder).decode(x="jpg")


def changed(change):
    """The image after a change in place, beside a crop from before it."""

    def use(image):
        earlier = image.crop((0, 0, 20, 20))
        change(image)
        return np.concatenate([np.ravel(image), np.ravel(earlier)])

    return use


def pasted_into(image):
    canvas = Image.new("RGB", (70, 70), "red")
    canvas.paste(image, (3, 4))
    return canvas


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return Image.open(file).copy()


def closed(image):
    image.close()
    with pytest.raises(ValueError, match="closed"):
        image.load()
    return 0


USES = {
    "itself": lambda image: image,
    "numpy": np.array,
    "torch": v2.functional.pil_to_tensor,
    "copy": lambda image: copy.copy(image.copy()),
    "deepcopy": copy.deepcopy,
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "paste": changed(lambda image: image.paste("blue", (2, 3, 30, 9))),
    "draw": changed(lambda image: ImageDraw.Draw(image).line((0, 0, 30, 30), "red", 3)),
    "pixel access": changed(lambda image: image.load().__setitem__((1, 1), (1, 2, 3))),
    "alpha": changed(lambda image: image.putalpha(7)),
    "bytes, then paste": changed(lambda image: [image.tobytes(), image.paste(0, (0, 0, 9, 9))]),
    "pasted into": pasted_into,
    "save": saved,
    "close": closed,
    "past the edge": lambda image: image.crop((-5, 30, 50.5, 90)),
    "outside": lambda image: image.crop((100, 100, 104, 103)),
    "far outside": lambda image: image.crop((5_000_000, 0, 5_000_004, 3)),
    "wide blur": lambda image: image.filter(ImageFilter.GaussianBlur(400)),
    "empty": lambda image: image.crop((3, 3, 3, 9)).size,
    "grey": lambda image: image.convert("L"),
    "turn": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "resize a box": lambda image: image.resize((9, 7), box=(1, 2, 30, 31)),
    "equality": lambda image: [image.copy() == saved(image), saved(image) == image.copy()],
    "chops": lambda image: ImageChops.difference(image, ImageOps.mirror(image)),
    "enhance": lambda image: ImageEnhance.Contrast(image).enhance(2),
    "core": lambda image: [*image.im.size, *image.im.getpixel((3, 4))],
    "thumbnail": changed(lambda image: image.thumbnail((20, 20))),
    "table": lambda image: image.point([0.6 * level for level in range(256)] * 3),
    "exif": ImageOps.exif_transpose,
    "facts": lambda image: [*image.size, len(image.getbands()), image.format is None],
    "fill by type": v2.Pad(2, {Image.Image: 9, "others": 0}),
}


@pytest.mark.parametrize("name", USES)
def test_any_use_gives_pillows_result(photo, name):
    found = photo.transform("x", lambda image: USES[name](image))[0]["x"]
    expected = USES[name](native.open_image(JPEG))
    assert type(found) is type(expected)
    assert np.array_equal(found, expected)


def noted_at_random(seed, image):
    chance = random.Random(seed)
    for _ in range(chance.randint(1, 5)):
        left, top = (chance.randrange(-2, side) for side in image.size)
        size = chance.randint(1, 50), chance.randint(1, 50)
        inside = left // 4, top // 4, left + 3, top + 3
        image = chance.choice(
            [
                lambda im, s=size, x=left, y=top: im.crop((x, y, x + s[0], y + s[1])),
                lambda im, box=inside: im.crop(box),
                lambda im, s=size: im.resize(s, chance.randrange(5)),
                lambda im: im.transpose(chance.choice([0, 1, 3])),
                lambda im: im.convert("RGB").filter(ImageFilter.GaussianBlur(chance.random() * 2)),
            ]
        )(image)
    return image


def test_any_run_of_noted_operations_gives_pillows_result(photo):
    def views(image):
        made = [noted_at_random(seed, image) for seed in range(300)]
        assert all(map(pending_pixels, made))
        return made

    for seed, found in enumerate(photo.transform("x", views)[0]["x"]):
        expected = noted_at_random(seed, native.open_image(JPEG))
        assert type(found) is Image.Image and found.size == expected.size
        assert abs(np.asarray(found, int) - expected).max() <= 2, seed


def test_only_what_is_kept_gets_pixels(photo, monkeypatch):
    def crop(image):
        return image.convert("RGB").crop((1, 2, 30, 30)).resize((9, 9))

    for name in "open_image", "open_pixels":
        monkeypatch.delattr(native, name)
    assert photo.transform("x", crop)[0]["x"].size == (9, 9)
    assert photo.map(lambda sample: {"y": crop(sample["x"])})[0]["y"].size == (9, 9)


def swallowing(image):
    with contextlib.suppress(Exception):
        image.load()
    return 0


def wrapping(image):
    try:
        return np.asarray(image.resize((8, 8)))
    except Exception as error:
        raise RuntimeError("my own") from error


@pytest.mark.parametrize("use", [lambda image: image.size, swallowing, wrapping, copy.copy])
@pytest.mark.parametrize("damaged", [JPEG[: len(JPEG) * 3 // 4], b"no image", b""], ids=len)
def test_a_damaged_file_is_a_bad_sample_whatever_the_code_does(tmp_path, use, damaged):
    samples = [{"__key__": "good", "jpg": JPEG}, {"__key__": "bad", "jpg": damaged}]
    folder = datasets.write(tmp_path, samples)
    with pytest.raises(wdsload.DataError, match=r"'bad'.*'jpg' cannot be decoded"):
        list(wdsload.open(folder).decode(x="jpg").transform("x", use))
    skipping = wdsload.open(folder, on_error="skip").decode(x="jpg").transform("x", use)
    assert skipping.batch(2)[0]["__valid__"].tolist() == [True, False]


def test_the_promises_hold(tmp_path):
    def mine(image):
        left = random.randrange(9)
        return torch.tensor(np.array(image.crop((left, 0, 30, 30)).resize((8, 8))))

    data = datasets.open_pictures(datasets.write_pictures(tmp_path)).shuffle(seed=1)
    data = data.transform("image", v1.Compose([v1.RandomHorizontalFlip(), mine]))
    check_promises(lambda size: data.batch(global_size=size))

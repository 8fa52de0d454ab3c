"""From one state of the generators, a user's code does what it does on a plain Pillow image."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from timm.data.auto_augment import rand_augment_transform
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision import transforms as v1
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import encode, picture
from tests.support.promises import check_promises
from wdsload import native
from wdsload.ops.vision.deferred import functionals

JPEG = encode(picture(72, 56))
IMAGE = native.open_image(JPEG)


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    sample = {"__key__": "a", "jpg": JPEG, "b.jpg": JPEG}
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("photo"), [sample]))


def drawn_on(image):
    ImageDraw.Draw(image).rectangle((2, 3, random.randint(4, 12), 9), "red")
    return image


def shrunk_in_place(image):
    image.thumbnail((30, 30))
    return image


def by_type(image):
    return ImageOps.mirror(image) if type(image) is Image.Image else None


def tagged(image):
    image.info = {"seen": np.random.randint(9)}
    return image


def twice(image, crop=v2.RandomCrop(14)):  # noqa: B008
    state, first = torch.get_rng_state(), crop(image)
    torch.set_rng_state(state)
    return Image.blend(first, crop(image), 0.5).resize((20, 20))


# The kernel's results equal Pillow's for these.
EXACT = [
    *(drawn_on, by_type, tagged),
    v2.Pad(2, {Image.Image: 99, "others": 0}),
    lambda image: image.convert("L").convert("RGB"),
    lambda image: ImageOps.solarize(image, random.randrange(257)),
    lambda image: image.point(lambda level: level // 2),
    lambda image: ImageEnhance.Color(image).enhance(np.random.rand()),
    lambda image: Image.fromarray(np.array(image)[::-1]),
    rand_augment_transform("rand-m5", {"interpolation": Image.Resampling.NEAREST}),
    *(
        transform
        for version in (v1, v2)
        for transform in (
            version.RandomCrop(18, pad_if_needed=True),
            version.RandomHorizontalFlip(),
            version.ColorJitter(0.4, 0.4, 0.4),
            version.RandomGrayscale(0.5),
            version.RandomPosterize(3),
            version.RandomInvert(),
            version.RandomEqualize(),
            version.RandomAutocontrast(),
            version.RandomAdjustSharpness(2),
            version.RandomRotation(40, expand=True, fill=7),
            version.RandomAffine(20, (0.1, 0.2), (0.8, 1.2), 9),
            version.TrivialAugmentWide(),
        )
    ),
]
# These may round otherwise. They come last, since a threshold would enlarge that.
CLOSE = [
    *(shrunk_in_place, twice),
    lambda image: image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2))),
    lambda image: image.rotate(random.uniform(0, 90), random.choice([2, 3]), fillcolor=(9, 8, 7)),
    RandomResizedCropAndInterpolation(20, interpolation="random"),
    *(version.RandomResizedCrop(20) for version in (v1, v2)),
    *(version.ColorJitter(hue=0.3) for version in (v1, v2)),
    *(version.GaussianBlur((3, 5)) for version in (v1, v2)),
]


def program(seed, image):
    """Steps at random, each on any of the images so far. It keeps all of those, or the last."""
    for seeding in random.seed, np.random.seed, torch.manual_seed:
        seeding(seed)
    chance, images = random.Random(seed), [image]
    steps = chance.choices(EXACT, k=chance.randint(1, 5)) + chance.choices(CLOSE, k=seed % 2)
    for step in steps:
        images.append(step(chance.choice(images[-2:])))
        del images[: -1 if seed % 3 else 0]
    tensor = chance.choice([v1.ToTensor(), v1.PILToTensor(), v2.ToImage()])(images[-1])
    return images, tensor, (random.random(), np.random.rand(), torch.rand(1).item())


def test_any_program_gives_pillows_result_and_draws_the_same_numbers(photo):
    seeds = iter(range(400))
    data = photo.repeat(400).decode(x="jpg").transform("x", lambda x: program(next(seeds), x))
    for seed, sample in enumerate(list(data)):
        (images, tensor, numbers), expected = sample["x"], program(seed, IMAGE.copy())
        assert numbers == expected[2], seed
        for found, plain in zip(images, expected[0], strict=True):
            assert vars(found).keys() == vars(plain).keys() and type(found) is Image.Image
            assert (found.mode, found.size, found.info) == (plain.mode, plain.size, plain.info)
            assert abs(np.asarray(found, int) - plain).mean() <= seed % 2, seed
        assert (type(tensor), tensor.dtype) == (type(expected[1]), expected[1].dtype)
        assert tensor.shape == expected[1].shape and (seed % 2 or torch.equal(tensor, expected[1]))


def test_code_runs_on_its_own_objects(photo):
    class Counting:
        def __init__(self):
            self.parts = {"crop": v2.CenterCrop(4), "calls": 0}

        def __call__(self, image):
            self.parts["calls"] += 1
            self.parts["crop"].size = self.parts["calls"], 5
            return self, self.parts["crop"](image).height

    mine = Counting()
    results = [sample["x"] for sample in photo.repeat(3).decode(x="jpg").transform("x", mine)]
    assert results == [(mine, 1), (mine, 2), (mine, 3)] and mine.parts["calls"] == 3


def test_stages_that_rewind_the_generator_get_one_crop(photo):
    states, crop = [], v1.RandomCrop(8)
    first = v1.Compose([lambda image: states.append(torch.get_rng_state()) or image, crop])
    second = v1.Compose([lambda image: torch.set_rng_state(states.pop()) or image, crop])
    data = photo.repeat(9).decode(a="jpg", b="b.jpg").transform("a", first).transform("b", second)
    samples = list(data)
    assert all(each["a"] == each["b"] for each in samples) and samples[0]["a"] != samples[1]["a"]


def test_an_image_or_a_method_that_is_kept_works_later(photo):
    kept = []

    def keep(image):
        kept.extend([ImageOps.mirror(image), ImageOps.flip(image).crop, image.crop])
        image.paste("red", (0, 0, 9, 9))
        return 0

    photo.decode(x="jpg").transform("x", keep)[0]
    keep(IMAGE.copy())
    assert kept[0] == kept[3]
    assert all(kept[at]((1, 1, 20, 20)) == kept[at + 3]((1, 1, 20, 20)) for at in (1, 2))


def test_threads_may_share_an_image(photo):
    def views(image):
        dark = v2.functional.adjust_brightness(image, 0.5)
        with ThreadPoolExecutor(4) as pool:
            return [
                *pool.map(lambda x: np.array(dark.crop((x, 0, 50, 9)) if x else dark), range(9))
            ]

    found = photo.decode(x="jpg").transform("x", views)[0]["x"]
    assert all(map(np.array_equal, found, views(IMAGE)))


class MultiCrop:
    def __init__(self, version):
        self.view = version.Compose(
            [
                version.RandomResizedCrop(16),
                version.RandomHorizontalFlip(),
                version.ColorJitter(0.4, 0.4, 0.2, 0.1),
                version.RandomGrayscale(0.5),
                version.GaussianBlur(3),
                lambda image: ImageOps.solarize(image.filter(ImageFilter.GaussianBlur(1))),
                v1.ToTensor(),
            ]
        )

    def __call__(self, image):
        return torch.stack([self.view(image) for _ in range(4)])


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_each_view_is_one_call_of_the_kernel_and_they_share_a_decode(photo, version, monkeypatch):
    data, calls = photo.repeat(8).decode(x="jpg").transform("x", MultiCrop(version)), []
    list(data)  # each function is tested on first use
    for name in "open_pixels", "render", "open_image", "render_pixels":
        real = getattr(native, name)
        spy = lambda *a, f=real, n=name, **k: calls.append(n) or f(*a, **k)  # noqa: E731
        monkeypatch.setattr(native, name, spy)
    data.batch(8)[0]
    assert sorted(calls) == ["open_pixels"] * 8 + ["render"] + ["render_pixels"] * 31


def test_a_library_transform_uses_the_kernel_on_an_image_from_your_decoder(photo, monkeypatch):
    data = photo.decode(x=("jpg", lambda data: IMAGE)).transform("x", v2.ColorJitter((0.5, 0.5)))
    expected = ImageEnhance.Brightness(IMAGE).enhance(0.5)
    assert data[0]["x"] == expected
    if native.available():
        monkeypatch.delattr(Image, "blend")
    assert vars(found := data[0]["x"]).keys() == vars(IMAGE).keys() and found == expected


def test_work_that_many_views_share_is_done_once(photo, monkeypatch):
    def tiles(image):
        blurred = image.filter(ImageFilter.GaussianBlur(2))
        return [blurred.crop((left, 0, left + 9, 9)) for left in range(20)]

    real, edited = native.render_pixels, []
    spy = lambda *a, **k: edited.append(k["edits"] is not None) or real(*a, **k)  # noqa: E731
    data = photo.decode(x="jpg").transform("x", tiles)
    monkeypatch.setattr(native, "render_pixels", spy)
    assert len(data[0]["x"]) == 20 and sum(edited) <= 2


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchvision_is_left_as_it_was_and_stays_scriptable(photo):
    before = dict(vars(v1.functional))
    script = lambda image: torch.jit.script(v1.RandomEqualize(1))(v1.PILToTensor()(image))  # noqa: E731
    assert torch.equal(photo.decode(x="jpg").transform("x", script)[0]["x"], script(IMAGE))
    assert vars(v1.functional) == before


def test_a_function_that_torchvision_has_changed_is_not_taken_over(photo, monkeypatch):
    monkeypatch.setattr(v1.functional.F_pil, "adjust_hue", lambda x, _: ImageOps.invert(x))
    monkeypatch.delattr(v2.functional._utils, "_KERNEL_REGISTRY")
    fresh = functionals._wrappings.__wrapped__()
    monkeypatch.setattr(functionals, "_wrappings", lambda: fresh)
    data = photo.decode(x="jpg").transform("x", lambda x: v1.functional.adjust_hue(x, 0.1))
    assert data[0]["x"] == ImageOps.invert(IMAGE)


def test_the_promises_hold(tmp_path):
    data = datasets.open_pictures(datasets.write_pictures(tmp_path)).shuffle(seed=1)
    data = data.transform("image", MultiCrop(v1))
    check_promises(lambda size: data.batch(global_size=size))

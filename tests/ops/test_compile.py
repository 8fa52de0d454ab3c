"""`wdsload.compile(t)` does what `t` does, wherever it is called."""

import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from timm.data import create_transform
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.chains import explained
from tests.support.datasets import MEAN, STD
from tests.support.images import encode, picture
from tests.support.promises import check_promises
from wdsload import native

IMAGES = [picture(48, 36), picture(35, 50, seed=1), picture(40, 40, seed=2)]
FLOATS = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
CROP = v2.Compose([v2.RandomResizedCrop(16), v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4)])
TRANSFORMS = {
    "v2": v2.Compose([CROP, *FLOATS, v2.RandomErasing(1)]),
    "v1": v1.Compose([v1.RandomCrop(20), v1.GaussianBlur(5), v1.ToTensor(), v1.Normalize(0.5, 1)]),
    "no tensor": CROP,
    "own code within": v1.Compose([v1.RandomCrop(20), ImageOps.invert, CROP, v1.PILToTensor()]),
    "unknown": v2.RandomPerspective(p=1),
    "function": ImageOps.mirror,
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    pngs = [encode(image, "PNG") for image in IMAGES]
    samples = [{"__key__": str(n), "png": png, "b.png": pngs[0]} for n, png in enumerate(pngs)]
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("photos"), samples))


def seeded(seed, fn, *inputs):
    torch.manual_seed(seed)
    return fn(*inputs), torch.rand(1)


def assert_alike(found, expected):
    assert type(found) is type(expected) and np.shape(found) == np.shape(expected)
    ours, theirs = np.asarray(found), np.asarray(expected)
    assert ours.dtype == theirs.dtype
    assert abs(ours.astype(float) - theirs).mean() < (1 if ours.dtype == np.uint8 else 1 / 60)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_gives_the_transforms_result_inside_and_outside_wdsload(photos, name):
    compiled = pickle.loads(pickle.dumps(wdsload.compile(TRANSFORMS[name])))
    inside = photos.decode(x="png").transform("x", lambda image: seeded(3, compiled, image))
    for image, sample in zip(IMAGES, inside, strict=True):
        expected, next_number = seeded(3, TRANSFORMS[name], image)
        for found, number in sample["x"], seeded(3, compiled, image):
            assert_alike(found, expected)
            assert number == next_number


def test_outside_wdsload_the_kernel_does_the_work_and_the_image_is_left_alone(monkeypatch):
    compiled, image = wdsload.compile(TRANSFORMS["v2"]), IMAGES[0].copy()
    compiled(image)
    if native.available():
        monkeypatch.delattr(Image.Image, "resize")
        monkeypatch.delattr(Image, "blend")
    assert compiled(image).shape == (3, 16, 16) and image == IMAGES[0]
    assert vars(wdsload.compile(CROP)(image)).keys() == vars(image).keys()


@pytest.mark.parametrize("other", ["RGB", "L", "P", "mask", "tensor"])
def test_rewinding_torch_gives_any_kind_of_value_the_same_crop(other):
    crop = wdsload.compile(v2.Compose([v2.RandomCrop(9), v2.RandomHorizontalFlip()]))
    labels = np.random.default_rng(0).integers(0, 200, (30, 40), np.uint8)
    image, tensor = Image.fromarray(labels).convert("RGB"), torch.from_numpy(labels)
    kinds = {"mask": tv_tensors.Mask(tensor), "tensor": tensor}
    value = kinds[other] if other in kinds else Image.fromarray(labels).convert(other)
    for _ in range(5):
        state = torch.get_rng_state()
        first = np.asarray(crop(image))[..., 0]
        torch.set_rng_state(state)
        assert np.array_equal(first, np.atleast_3d(crop(value))[..., 0])


@pytest.mark.parametrize("name", ["timm", "choice"])
def test_torchs_generator_alone_decides_what_other_generators_would(name):
    made = {
        "timm": create_transform(16, is_training=True, auto_augment="rand-m9", re_prob=0.5),
        "choice": v1.RandomChoice([v1.CenterCrop(side) for side in range(1, 30)]),
    }
    compiled, found = wdsload.compile(made[name]), []
    for seed in 0, 0, 1, 1:
        random.random(), np.random.rand()
        before = random.getstate()
        found.append(np.asarray(seeded(seed, compiled, IMAGES[0])[0]).tobytes())
        assert random.getstate() == before
    assert found[0] == found[1] != found[2] == found[3]


def test_several_values_are_transformed_together():
    joint = v2.Compose([CROP, *FLOATS])
    mask = tv_tensors.Mask(torch.arange(36 * 48).reshape(36, 48))
    for inputs in (IMAGES[0], mask), ({"image": IMAGES[0], "mask": mask, "label": 3},):
        both = [seeded(1, fn, *inputs)[0] for fn in (wdsload.compile(joint), joint)]
        found, expected = ([*each.values()] if len(inputs) == 1 else each for each in both)
        assert_alike(found[0], expected[0])
        assert torch.equal(found[1], expected[1]) and found[2:] == expected[2:]


def test_changed_settings_are_obeyed():
    crop, normalise = v1.CenterCrop(4), v1.Normalize([0.0], [1.0])
    chain = v1.Compose([crop, v1.ToTensor(), normalise])
    compiled = wdsload.compile(chain)
    for change in (
        lambda: None,
        lambda: setattr(crop, "size", (7, 7)),
        lambda: setattr(normalise, "std", [0.1]),
        lambda: normalise.mean.__setitem__(0, 0.5),
        lambda: chain.transforms.insert(0, v1.RandomInvert(1)),
    ):
        change()
        torch.testing.assert_close(compiled(IMAGES[0]), chain(IMAGES[0]))


def test_errors_are_the_transforms_own():
    with pytest.raises(ValueError, match="larger than"):
        wdsload.compile(v1.RandomCrop(99))(IMAGES[0])
    with pytest.raises(wdsload.UsageError, match="compile"):
        wdsload.compile("resize")


def test_given_straight_to_transform_it_is_compiled_as_the_transform_is(photos):
    data = photos.decode(x="png")
    ours = data.transform("x", wdsload.compile(TRANSFORMS["v2"]))
    assert "Python" not in explained(ours)
    assert torch.equal(
        ours.batch(3)[0]["x"], data.transform("x", TRANSFORMS["v2"]).batch(3)[0]["x"]
    )


def test_the_promises_hold(tmp_path):
    view = wdsload.compile(TRANSFORMS["v2"])
    data = datasets.open_pictures(datasets.write_pictures(tmp_path)).shuffle(seed=1)
    data = data.transform("image", lambda image: torch.cat([view(image), view(image)]))
    check_promises(lambda size: data.batch(global_size=size))

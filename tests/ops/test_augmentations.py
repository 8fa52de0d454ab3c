"""Compiled colour, warps, policies and erasing are the libraries' own augmentation."""

import functools
import random

import numpy as np
import pytest
import torch
from open_clip import transform as clip
from PIL import Image
from scipy.stats import ks_2samp
from timm.data import auto_augment, create_transform, random_erasing
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

import wdsload
from tests.support import datasets
from tests.support.chains import chain_of, draw, explained
from tests.support.datasets import MEAN, STD, TO_FLOAT
from tests.support.images import encode, picture
from tests.support.promises import check_promises
from wdsload.native import Edit

BILINEAR, BICUBIC = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
# A narrow range of levels, or autocontrast would change nothing.
IMAGE = picture(45, 34).point(lambda level: level * 0.8 + 10)
SMALL = IMAGE.resize((24, 18))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    sample = {"__key__": "a", "png": encode(IMAGE, "PNG"), "small.png": encode(SMALL, "PNG")}
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("one"), [sample]))


def compiled(stored, transform, count=1, field="png"):
    data = stored.repeat(count).decode(x=field).transform("x", transform)
    assert "Python" not in explained(data)
    return [sample["x"] for sample in data]


def as_array(value):
    is_pil = isinstance(value, Image.Image)
    return (
        np.atleast_3d(np.asarray(value, float)) if is_pil else value.movedim(0, 2).float().numpy()
    )


def distance(ours, theirs):
    ours, theirs = as_array(ours), as_array(theirs)
    return abs(ours - theirs).mean() if ours.shape == theirs.shape else np.inf


def fixed(t):
    return {
        "brightness": t.ColorJitter(brightness=(1.3, 1.3)),
        "contrast": t.ColorJitter(contrast=(0.6, 0.6)),
        "saturation": t.ColorJitter(saturation=(1.7, 1.7)),
        "strong contrast": t.ColorJitter(contrast=(5, 5)),
        "strong saturation": t.ColorJitter(saturation=(6, 6)),
        "hue": t.ColorJitter(hue=(-0.2, -0.2)),
        "grey": t.RandomGrayscale(1),
        "three greys": t.Grayscale(3),
        "grey, then colour": t.Compose([t.Grayscale(), t.RandomEqualize(1)]),
        "blur": t.GaussianBlur((5, 9), 1.4),
        "solarize": t.RandomSolarize(120, 1),
        "posterize": t.RandomPosterize(3, 1),
        "equalize": t.RandomEqualize(1),
        "autocontrast": t.RandomAutocontrast(1),
        "invert": t.RandomInvert(1),
        "sharpness": t.RandomAdjustSharpness(2.5, 1),
        "rotation": t.RandomRotation((25, 25), fill=(10, 200, 30)),
        "rotation about": t.RandomRotation((-70, -70), BILINEAR, center=(10, 12), fill=90),
        "affine": t.RandomAffine((15, 15), None, (1.2, 1.2), (10, 10, -20, -20), BILINEAR),
        "affine about": t.RandomAffine((-31, -31), shear=(7, 7), center=(5, 20), fill=200),
        "pad": t.Pad([1, 2, 3, 4], 77),
        "pad in colour": t.Pad([3, 5], (1, 200, 3)),
        **{mode: t.Pad(6, padding_mode=mode) for mode in ("edge", "reflect", "symmetric")},
        "apply": t.RandomApply([t.RandomInvert(1), t.CenterCrop(20)], 1),
        "never": t.RandomApply([t.RandomInvert(1)], 0),
        "choice": t.RandomChoice([t.RandomInvert(1), t.RandomVerticalFlip(1)], [0, 1]),
        "colour first": t.Compose([t.RandomEqualize(1), t.Resize(20), t.RandomHorizontalFlip(1)]),
    }


@pytest.mark.parametrize("on_tensors", [False, True], ids=["pil", "tensor"])
@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_fixed_parameters_give_torchvisions_pixels(stored, version, on_tensors):
    for name, transform in fixed(version).items():
        if on_tensors and name in ("pad in colour", "grey, then colour"):
            continue
        whole = version.Compose([version.PILToTensor()] * on_tensors + [transform])
        assert distance(*compiled(stored, whole), whole(IMAGE)) < 1, name


@pytest.mark.parametrize("degrees", [0, 33, 90, 180, -100, 270])
def test_an_expanding_rotation_has_pillows_size(stored, degrees):
    for centre in None, (3, 4):
        rotation = v1.RandomRotation((degrees, degrees), BICUBIC, True, centre)
        assert distance(*compiled(stored, rotation), rotation(IMAGE)) < 1


def assert_same_outcomes(ours, theirs):
    """For transforms with few outcomes: each of ours is one of theirs, and the reverse."""
    ours, theirs = (np.unique([*map(as_array, each)], axis=0) for each in (ours, theirs))
    distances = abs(ours[:, None] - theirs).mean((2, 3, 4))
    assert distances.min(1).max() < 1 and distances.min(0).max() < 1


@pytest.mark.parametrize("on_tensors", [False, True], ids=["pil", "tensor"])
@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_each_operation_of_torchvisions_policies_is_theirs(stored, version, on_tensors):
    torch.manual_seed(0)
    for policy in version.RandAugment(1, 13, fill=50), version.TrivialAugmentWide(2, BILINEAR):
        whole = version.Compose([version.PILToTensor()] * on_tensors + [policy])
        ours = compiled(stored, whole, 500, "small.png")
        assert_same_outcomes(ours, [whole(SMALL) for _ in range(500)])


@pytest.mark.parametrize("magnitude", [3, 10, 14])
def test_each_operation_of_timms_is_theirs(stored, magnitude):
    random.seed(0)
    hparams = {"translate_const": 9, "interpolation": Image.BICUBIC, "magnitude_max": 12}
    for name in set(auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}:
        policy = auto_augment.RandAugment([auto_augment.AugmentOp(name, 1, magnitude, hparams)], 1)
        ours = compiled(stored, policy, 16, "small.png")
        assert_same_outcomes(ours, [policy(SMALL) for _ in range(16)])


@functools.cache
def random_transforms():
    some = [v2.RandomInvert(1), v2.RandomSolarize(100, 1), v2.RandomPosterize(2, 1)]
    erasing = random_erasing.RandomErasing
    return {
        "jitter": v1.ColorJitter(0.4, 0.4, 0.4, 0.1),
        "blur": v2.GaussianBlur(5),
        "affine": v2.RandomAffine(20, (0.2, 0.1), (0.8, 1.2), (-5, 9, 0, 20)),
        "choice": v2.RandomChoice(some, [1, 2, 5]),
        "order": v1.RandomOrder(some),
        "apply": v2.RandomApply([v2.RandomGrayscale(0.7), v2.RandomRotation(40)], 0.6),
        "rand v1": v1.RandAugment(3),
        "trivial v2": v2.TrivialAugmentWide(),
        "auto v1": v1.AutoAugment(),
        "auto v2": v2.AutoAugment(v2.AutoAugmentPolicy.SVHN),
        "erasing": v2.Compose([*TO_FLOAT, v2.RandomErasing(0.7, value=2), v2.Normalize(MEAN, STD)]),
        "noise": v1.Compose([v1.ToTensor(), v1.RandomErasing(0.8, value="random")]),
        "timm rand": auto_augment.rand_augment_transform("rand-m9-mstd2-inc1", {}),
        "timm weights": auto_augment.rand_augment_transform("rand-m7-mstd101-p0.9-t3aw", {}),
        "timm auto": auto_augment.auto_augment_transform(
            "original-mstd0.5", {"translate_const": 9}
        ),
        "timm erasing": v1.Compose([v1.ToTensor(), erasing(0.8, max_count=3, device="cpu")]),
        "timm colours": v1.Compose([v1.ToTensor(), erasing(mode="rand", device="cpu")]),
        "timm whole": create_transform(
            16, True, interpolation="random", re_prob=1, re_mode="pixel"
        ),
        "clip": clip.image_transform(
            16, True, aug_cfg={"color_jitter": (0.4,) * 4, "color_jitter_prob": 0.8}
        ),
        "sizes": v2.RandomChoice(
            [v2.RandomResize(9, 30), v2.ScaleJitter((30, 20)), v2.RandomShortestSize([9, 30], 35)]
        ),
    }


def statistics(value):
    levels = as_array(value)
    parts = levels, levels[:5], levels[:, :5], levels[..., 0], abs(np.diff(levels, axis=1))
    return [*(part.mean() for part in parts), levels.std(), levels.size]


@pytest.mark.parametrize("name", random_transforms())
def test_random_parameters_have_the_librarys_distribution(stored, name):
    transform = random_transforms()[name]
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    ours = np.array([*map(statistics, compiled(stored, transform, 800, "small.png"))])
    theirs = np.array([statistics(transform(SMALL)) for _ in range(400)])
    # Outcomes that come often must not count as different for their last bits.
    blur = np.random.default_rng(0).normal(0, 0.05, (1200, 1)) * (
        theirs.std(0) + abs(theirs.mean(0)) / 30
    )
    assert ks_2samp(ours + blur[:800], theirs + blur[800:]).pvalue.min() > 0.0005


def test_jitter_takes_each_order_equally_often():
    kinds = draw([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], (9, 9), 12000).edits.table[:, :, 0]
    orders, counts = np.unique(kinds, axis=0, return_counts=True)
    assert len(orders) == 24 and counts.min() > 420
    assert set(orders[0]) == {Edit.BRIGHTNESS, Edit.CONTRAST, Edit.SATURATION, Edit.HUE}


def evaluation_transforms():
    for mode in "center", "squash", "border":
        yield create_transform((3, 20, 24), crop_mode=mode, interpolation="bicubic")
    yield create_transform(20, use_prefetcher=True)
    for mode in "shortest", "longest", "squash":
        yield clip.image_transform((20, 24), False, resize_mode=mode, fill_color=9)


@pytest.mark.parametrize("transform", [*evaluation_transforms()])
def test_timms_and_open_clips_evaluation_gives_their_pixels(stored, transform):
    (ours,), theirs = compiled(stored, transform), transform(IMAGE)
    assert ours.dtype == theirs.dtype
    assert distance(ours, theirs) < (1 if ours.dtype == torch.uint8 else 1 / 70)


def test_a_later_transform_leaves_the_crops_as_they_were(stored):
    crop = [v2.RandomResizedCrop(12), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    plain = compiled(stored, v2.Compose(crop), 20)
    inverted = compiled(stored, v2.Compose([*crop, v2.RandomInvert(1)]), 20)
    assert torch.equal(255 - torch.stack(plain), torch.stack(inverted))


def test_a_patched_transform_runs_as_python(stored, monkeypatch):
    class Mine(v2.RandomInvert):
        pass

    hooked, replaced = v2.RandomInvert(1), v1.RandomInvert(1)
    hooked.register_forward_hook(lambda *_: SMALL)
    replaced.forward = lambda image: SMALL
    policy = auto_augment.rand_augment_transform("rand-n1", {})
    policy.ops[0].aug_fn = lambda image, **_: image
    monkeypatch.setattr(v2.RandomEqualize, "transform", lambda *_: SMALL)
    for transform in Mine(), hooked, replaced, policy, v2.RandomEqualize(1):
        assert not chain_of([transform]).taken
    assert stored.decode(x="png").transform("x", hooked)[0]["x"] == SMALL


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_are_batched_and_seen_by_later_code(stored, dtype):
    data = stored.repeat(40).decode(x="png")
    data = data.transform("x", v2.Compose([v2.ToImage(), v2.ToDtype(dtype, scale=True)]))
    expected = v2.functional.pil_to_tensor(IMAGE) / 255
    for each, workers in (data, 2), (data.transform("x", torch.clone), 0), (data.map(dict), 1):
        (batch,) = each.batch(40).load(workers=workers)
        assert batch["x"].dtype == dtype and (batch["x"] - expected).abs().max() < 0.004


def test_the_promises_hold(tmp_path):
    recipe = create_transform(16, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.5)
    other = v2.Compose([v2.TrivialAugmentWide(), v2.RandomResizedCrop(8), v2.ColorJitter(0.5, 0.5)])
    data = wdsload.open(datasets.write_pictures(tmp_path)).shuffle(seed=1)
    data = data.decode(a="jpg;png", b="jpg;png").transform("a", recipe).transform("b", other)
    check_promises(lambda size: data.transform("b", v2.ToImage()).batch(global_size=size))

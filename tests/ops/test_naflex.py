"""timm's NaFlex transforms, compiled: timm's sizes, draws, patches and batches."""

import random

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from timm.data import create_transform, naflex_transforms
from timm.data.naflex_dataset import NaFlexCollator
from torchvision import transforms as v1

import wdsload
from tests.support import datasets
from tests.support.chains import chain_of, draw, explained
from tests.support.images import encode, picture
from tests.support.promises import check_promises

IMAGES = [picture(*size) for size in [(90, 61), (33, 70), (64, 64), (300, 3), (1, 1), (50, 45)]]
LEVEL = 1 / 255 / 0.224


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    samples = [{"__key__": str(at), "png": encode(each, "PNG")} for at, each in enumerate(IMAGES)]
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("naflex"), samples)).decode(x="png")


def naflex(**options):
    return create_transform(**{"naflex": True, "patchify": True, "max_seq_len": 20} | options)


def collated(rows, length=20):
    return NaFlexCollator(length)([(row, 0) for row in rows])[0]


def assert_alike(ours, theirs, level=LEVEL):
    assert type(ours) is dict and [*ours] == [*theirs]
    torch.testing.assert_close(ours["patches"], theirs["patches"], rtol=0, atol=4 * level)
    assert (ours["patches"].float() - theirs["patches"].float()).abs().mean() < level / 2
    torch.testing.assert_close(ours | {"patches": 0}, theirs | {"patches": 0})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"patch_size": (6, 10), "interpolation": "bicubic"},
        {"patchify_channels_last": False},
        {"patchify_flatten": False},
        {"patchify_flatten": False, "patchify_channels_last": False, "patch_size": (9, 4)},
        {"use_prefetcher": True},
    ],
    ids=str,
)
def test_evaluation_gives_timms_rows_and_batches(data, options):
    transform = naflex(**options)
    ours, rows = data.transform("x", transform), [*map(transform, IMAGES)]
    level = 1 if "use_prefetcher" in options else LEVEL
    assert "Python" not in explained(ours)
    assert_alike(ours.batch(6)[0]["x"], collated(rows), level)
    for sample, row in zip(ours, rows, strict=True):
        assert_alike(sample["x"], row, level)


def test_code_gets_timms_own_dicts(data):
    ours = data.transform("x", naflex(is_training=True))
    expected = ours.batch(6)[0]["x"]
    copied = ours.transform("x", dict.copy).batch(6)[0]["x"]
    own = ours.batch(6, collate=lambda samples: collated(each["x"] for each in samples))[0]
    for found in copied, {key: own[key] for key in expected}:
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert ours.transform("x", len).batch(6)[0]["x"].tolist() == [3] * 6


def test_a_batch_is_the_same_where_the_transform_runs_as_python(data):
    transform = naflex()
    ours = data.map(dict).transform("x", transform)
    assert_alike(ours.batch(6)[0]["x"], collated(map(transform, IMAGES)))
    padding = v1.Compose([v1.Resize(20, max_size=2000), naflex_transforms.Patchify(16)])
    rows = [*map(padding, IMAGES)]
    assert_alike(data.transform("x", padding).batch(6)[0]["x"], collated(rows, 250))


def test_no_patch_is_cut_off(data):
    resize = naflex_transforms.ResizeToSequence(16, 4)
    transform = v1.Compose([resize, naflex_transforms.Patchify(8)])
    ours = data.transform("x", transform).batch(6).to_tuple("y;x")
    assert_alike(ours[0][0], collated(map(transform, IMAGES), 16))


def test_sizes_are_timms():
    chance = np.random.default_rng(0)
    for _ in range(20):
        sizes = np.exp(chance.uniform(0, 9, (2, 100))).astype(int)
        patch, length = tuple(chance.integers(1, 33, 2).tolist()), int(chance.integers(1, 2000))
        most = [None, 1.0, 0.3][chance.integers(3)]
        chain = chain_of([naflex_transforms.ResizeToSequence(patch, length, max_ratio=most)])
        ours = chain.draw(sizes, np.zeros(100, np.uint64)).size[::-1].T.tolist()
        size_of = naflex_transforms.get_image_size_for_seq
        assert ours == [[*size_of(hw, patch, length, True, most)[1]] for hw in sizes[::-1].T]


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((500, 375), {}),
        ((90, 700), {"scale": (0.9, 1.2), "ratio": (0.3, 3), "attempts": 3}),
        ((333, 500), {"final_scale_range": (0.3, 1), "patch_size": (8, 14)}),
        ((333, 250), {"max_ratio": 1.0}),
        ((333, 250), {"max_ratio": 0.8, "final_scale_range": (0.5, 1)}),
    ],
)
def test_crops_are_drawn_as_timm_draws_them(size, options, monkeypatch):
    crop = naflex_transforms.RandomResizedCropToSequence(max_seq_len=200, **options)
    views = draw([crop], size, 1500).views
    ours = np.concatenate([views.crop_at[::-1], views.crop[::-1], views.resized[::-1]])
    image, drawn = torch.empty(3, *size[::-1]), []
    monkeypatch.setattr(
        naflex_transforms.F,
        "resized_crop",
        lambda img, top, left, height, width, size, **_: drawn.append(
            (top, left, height, width, *size)
        ),
    )
    random.seed(0)
    for _ in range(1500):
        crop(image)
    theirs = np.array(drawn).T
    for one, other in (*zip(ours, theirs, strict=True), (ours[2] / ours[3], theirs[2] / theirs[3])):
        assert ks_2samp(one, other, method="asymp").pvalue > 0.001


@pytest.mark.parametrize("mode", ["pixel", "const"])
def test_training_patches_are_those_of_the_augmented_image(data, mode):
    options = {"is_training": True, "auto_augment": "rand-m9", "re_prob": 0.7, "re_mode": mode}
    options |= {"interpolation": "random", "vflip": 0.5, "re_count": 2}
    data = data.select(slice(3)).repeat(6)
    ours, whole = (data.transform("x", naflex(patchify=cuts, **options)) for cuts in (True, False))
    assert "Python" not in explained(ours)
    expected = collated(naflex_transforms.Patchify(16)(sample["x"]) for sample in whole)
    torch.testing.assert_close(ours.batch(18)[0]["x"], expected, rtol=0, atol=0)


def test_the_promises_hold(data):
    def flat(batch):
        return {key: value for key, value in batch["x"].items() if key != "seq_len"}

    data = data.repeat(4).shuffle(seed=1).transform("x", naflex(is_training=True, re_prob=0.5))
    check_promises(lambda size: data.batch(global_size=size).map(flat))

"""Recognised chains give what torchvision gives."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

import wdsload
from tests.support import datasets
from tests.support.chains import chain_of, draw
from tests.support.datasets import MEAN, STD, TO_FLOAT
from tests.support.images import encode, picture
from wdsload import native
from wdsload.read import RankShare, feed_for

SIZES = [(97, 61), (40, 75), (50, 50), (21, 30), (1, 9), (9, 1)]
MIRROR, UPSIDE_DOWN = v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip(1)
RECOGNISED = {
    "evaluation": [v2.Resize(36), v2.CenterCrop(31), *TO_FLOAT, v2.Normalize(MEAN, STD)],
    "v1": [v1.Resize(36), v1.CenterCrop((20, 31)), v1.ToTensor(), v1.Normalize(MEAN, STD)],
    "uint8": [v2.Resize((20, 33), InterpolationMode.BICUBIC), v2.PILToTensor()],
    "tensor first": [v2.ToImage(), v2.Resize((20, 33)), v2.ToDtype(torch.float32, scale=True)],
    "unscaled": [v2.ToImage(), v2.ToDtype(torch.float32)],
    "padding": [v2.CenterCrop((45, 64)), v1.PILToTensor(), v1.ConvertImageDtype(torch.float32)],
    "flips first": [MIRROR, UPSIDE_DOWN, v2.CenterCrop(24), v2.ToImage()],
    "flips last": [v2.Resize(30, max_size=40), v2.CenterCrop(25), MIRROR, v2.ToImage()],
    "grey": [v2.Grayscale(), v2.Resize((9, 9)), *TO_FLOAT, v2.Normalize([0.5], [0.5])],
    "two resizes": [v2.Resize(40), v2.Resize(20), v2.ToImage()],
    "crop then resize": [v2.CenterCrop(30), MIRROR, v2.Resize(20), v2.ToImage()],
    "nearest tensor": [v2.ToImage(), MIRROR, v2.Resize(17, InterpolationMode.NEAREST)],
    "bfloat16": [v2.Resize((8, 9)), v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)],
    "float16": [v1.ToTensor(), v1.Normalize(MEAN, STD), v1.ConvertImageDtype(torch.float16)],
    "pil": [v2.Resize(20)],
    "nested": [v2.Compose([v2.Resize([20])]), torch.nn.Sequential(UPSIDE_DOWN, v2.ToImage())],
}


class MyResize(v2.Resize):
    pass


PARTLY = {
    "subclass": ([MyResize(20), v2.ToImage()], 0),
    "aliased": ([v2.ToImage(), v2.Resize(20, antialias=False)], 1),
    "late padding": ([*TO_FLOAT, v2.Normalize(MEAN, STD), v2.CenterCrop(64)], 3),
    "doubles": ([v2.ToImage(), v2.ToDtype(torch.float64)], 1),
    "colour of floats": ([*TO_FLOAT, v2.RandomInvert(1)], 2),
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    samples = [{"__key__": f"{w}x{h}", "png": encode(picture(w, h), "PNG")} for w, h in SIZES]
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("images"), samples)).decode(x="png")


def levels(value, transforms):
    """In steps of 1/255, whatever the chain's output range."""
    if isinstance(value, Image.Image):
        return np.asarray(value, float)
    scale = chain_of(transforms).scale
    return value.double().numpy() / (1 if scale is None else scale[:, None, None])


def assert_matches(data, transforms):
    whole = v2.Compose(transforms)
    for plain, ours in zip(data, data.transform("x", whole), strict=True):
        expected, found = whole(plain["x"]), ours["x"]
        assert getattr(found, "dtype", None) == getattr(expected, "dtype", None)
        difference = levels(found, transforms) - levels(expected, transforms)
        assert (
            difference.shape
            == levels(found, transforms).shape
            == levels(expected, transforms).shape
        )
        assert abs(difference).mean() < 1, plain["__key__"]


@pytest.mark.parametrize("name", RECOGNISED)
def test_a_recognised_chain_matches_torchvision(images, name):
    assert_matches(images.select(range(4)) if "last" in name else images, RECOGNISED[name])
    explained = images.transform("x", v2.Compose(RECOGNISED[name])).batch(1).load(workers=2)
    assert "2 threads" in explained.explain() and "Python" not in explained.explain()


@pytest.mark.parametrize("name", PARTLY)
def test_what_follows_the_prefix_runs_through_torchvision(images, name):
    transforms, taken = PARTLY[name]
    assert len(chain_of(transforms).taken) == taken
    assert_matches(images, transforms)
    explained = images.transform("x", v2.Compose(transforms)).batch(1).load(workers=2).explain()
    assert "not recognised, as" in explained and "2 worker processes" in explained


def test_real_files_match_torchvision(shared_data, tmp_path):
    files = [p for d in ("photos", "images") for p in (shared_data / d).rglob("*") if p.is_file()]
    samples = ({"__key__": str(at), "jpg": path.read_bytes()} for at, path in enumerate(files))
    data = wdsload.open(datasets.write(tmp_path, samples)).decode(x="jpg")
    assert len(data) == 272
    finish = [*TO_FLOAT, v2.Normalize(MEAN, STD)]
    assert_matches(data, [v2.Resize(256), v2.CenterCrop(224), *finish])

    train = data.transform("x", datasets.train_chain(224))
    feed = feed_for(train._definition, RankShare((1,)))
    (samples, _), *_ = feed.pick(feed.start, range(len(data))).windows()
    chain = chain_of(datasets.train_chain(224).transforms)
    sizes = np.stack([samples.cells[side][:, 0] for side in ("width", "height")])
    views = chain.draw(sizes, samples.info["seed"]).views.table().tolist()
    for plain, ours, view in zip(data, train, views, strict=True):
        left, top, width, height = view[2:6]
        crop = functional.resized_crop(plain["x"], top, left, height, width, [224, 224])
        expected = v2.Compose(finish)(functional.hflip(crop) if view[12] else crop)
        assert abs(levels(ours["x"] - expected, finish)).mean() < 1


@pytest.mark.parametrize("size", [(500, 375), (100, 900), (3, 2), (2000, 10)])
def test_crops_follow_torchvisions_distribution(size):
    crop = v2.RandomResizedCrop(8)
    ours = draw([crop, v2.RandomHorizontalFlip(0.3)], size).views.table()
    torch.manual_seed(0)
    theirs = [crop.make_params([Image.new("1", size)]) for _ in range(2000)]
    for column, name in enumerate(["left", "top", "width", "height"], 2):
        assert ks_2samp(ours[:, column], [each[name] for each in theirs]).pvalue > 0.001
    assert ours[:, 12].mean() == pytest.approx(0.3, abs=0.03)
    assert ks_2samp(ours[ours[:, 12] == 1, 4], ours[ours[:, 12] == 0, 4]).pvalue > 0.001


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("options", [{"padding": [1, 2, 3, 0], "fill": 9}, {"pad_if_needed": True}])
def test_random_crops_are_those_that_torchvision_can_make(tmp_path, version, options):
    image = picture(5, 4)
    folder = datasets.write(tmp_path, [{"__key__": "a", "png": encode(image, "PNG")}])
    crop = version.RandomCrop((6, 4), **options)
    ours = wdsload.open(folder).repeat(200).decode(x="png").transform("x", crop)
    torch.manual_seed(0)
    assert {each["x"].tobytes() for each in ours} == {crop(image).tobytes() for _ in range(200)}


def test_a_crop_larger_than_the_image_names_the_sample(images):
    with pytest.raises(ValueError, match=r"'21x30'.*smaller than the crop"):
        list(images.transform("x", v2.RandomCrop(35)))


def test_an_image_over_the_limit_is_refused(tmp_path):
    jpeg = bytearray(encode(picture(16, 16)))
    at = jpeg.index(b"\xff\xc0") + 5
    jpeg[at : at + 4] = (60000).to_bytes(2) * 2
    data = wdsload.open(datasets.write(tmp_path, [{"__key__": "huge", "jpg": bytes(jpeg)}]))
    for transform in v2.ToImage(), datasets.train_chain():
        with pytest.raises(wdsload.DataError, match=f"'huge'.*{native.MAX_PIXELS:,}"):
            data.decode(x="jpg").transform("x", transform)[0]


@pytest.mark.parametrize(
    "arrays",
    [
        np.arange(3 * 20, dtype=np.uint8).reshape(3, 4, 5),
        np.arange(3 * 60, dtype=np.uint8).reshape(3, 4, 5, 3),
        [np.asfortranarray(np.arange(20, dtype=np.uint8).reshape(4, 5) + n) for n in range(3)],
        [np.ones((2, 3), np.uint8), np.ones((3, 2), np.uint8), np.ones((4, 4), np.uint8)],
        np.linspace(0, 1, 60, dtype=np.float32).reshape(3, 4, 5),
    ],
)
def test_arrays_are_converted_as_torchvision_does(tmp_path, arrays):
    def saved(array):
        np.save(file := io.BytesIO(), array)
        return file.getvalue()

    samples = [{"__key__": str(at), "npy": saved(array)} for at, array in enumerate(arrays)]
    chain = v2.Compose([*TO_FLOAT, v2.Normalize([0.5], [0.25])])
    data = wdsload.open(datasets.write(tmp_path, samples)).decode(x="npy").transform("x", chain)
    for sample, array in zip(data, arrays, strict=True):
        torch.testing.assert_close(sample["x"], chain(array).as_subclass(torch.Tensor))


def test_later_stages_see_the_image_type_that_torchvision_gives(images):
    paired = images.select([0]).transform("x", v2.ToImage())
    by_type = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    assert paired.transform("x", by_type)[0]["x"].dtype == torch.float32
    pure = paired.transform("x", v2.ToPureTensor())
    assert pure.transform("x", type)[0]["x"] is torch.Tensor

"""One draw serves an image, its mask and its boxes; and `record=` tells what it was."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

import wdsload
from tests.support import datasets
from tests.support.chains import explained
from tests.support.datasets import MEAN, STD, TO_FLOAT
from tests.support.images import encode, exif, picture
from tests.support.promises import check_promises
from wdsload import decoders, native

SIZES = [(53, 37), (30, 47), (40, 40), (19, 23)]
MIRROR, EXACT = v2.RandomHorizontalFlip(1), InterpolationMode.NEAREST_EXACT
FILL = {tv_tensors.Mask: 255, "others": 0}
TYPES = {tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64, "others": None}
FINISH = [v2.ToImage(), v2.ToDtype(TYPES, scale=True), v2.Normalize(MEAN, STD)]
FIXED = {
    "resize": [v2.Resize((21, 33)), *FINISH, v2.ToPureTensor()],
    "flip first": [MIRROR, v2.Resize(27), v2.CenterCrop(31), *TO_FLOAT],
    "exact": [v2.ToImage(), v2.Resize((21, 33), EXACT), v2.RandomVerticalFlip(1)],
    "colour first": [v2.RandomInvert(1), v2.Resize(20), v2.Pad([1, 2, 3, 4], FILL), MIRROR],
    "whole crop": [v2.RandomResizedCrop(24, (9, 9), (1, 1), EXACT), v2.PILToTensor()],
}
RANDOM = {
    "resized crop": [v2.RandomResizedCrop(24), v2.RandomHorizontalFlip()],
    "jitter": [
        v2.RandomHorizontalFlip(),
        v2.ScaleJitter((40, 40), (0.5, 1.5)),
        v2.RandomCrop(32, pad_if_needed=True, fill=FILL),
    ],
    "twice": [v2.RandomCrop(18), v2.RandomResize(20, 30), v2.RandomVerticalFlip()],
}


def boxes_of(data):
    width, height = json.loads(data)
    corners = [[2, 3, width - 4, height - 9], [9, 9, 15, 18]]
    return tv_tensors.BoundingBoxes(
        corners, format="XYXY", canvas_size=(height, width), dtype=float
    )


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The mask is 16 bits deep in one, and the ruler's levels tell each pixel's place."""
    samples = []
    for number, (width, height) in enumerate(SIZES):
        x, y = np.meshgrid(np.arange(width), np.arange(height))
        labels = (x + 7 * y) % 200 if number else x + 100 * y
        ruler = np.stack([4 * x + 2, 4 * y + 2, 0 * x + 255], 2).astype(np.uint8)
        images = {
            "png": picture(width, height, seed=number),
            "mask.png": Image.fromarray(labels.astype(np.uint8 if number else np.uint16)),
            "ruler.png": Image.fromarray(ruler),
        }
        fields = {name: encode(image, "PNG") for name, image in images.items()}
        samples.append({"__key__": str(number), "json": [width, height], **fields})
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("scenes"), samples))


def with_targets(scenes, image="png"):
    return scenes.decode(image=image, mask=("mask.png", decoders.mask), boxes=("json", boxes_of))


@pytest.mark.parametrize("names", [("image", "mask"), ("mask", "boxes", "image")], ids=len)
@pytest.mark.parametrize("name", FIXED)
def test_fixed_parameters_give_torchvisions_targets(scenes, name, names):
    joint, plain = v2.Compose(FIXED[name]), with_targets(scenes)
    data = plain.transform(names, joint)
    assert ("a deferred" if "boxes" in names else "'mask' from mask.png with") in explained(data)
    assert "boxes" in names or "stage" not in explained(data)
    for before, after in zip(plain, data, strict=True):
        for each, expected in zip(names, joint(*map(before.get, names)), strict=True):
            if each != "image":
                assert (type(after[each]), after[each].dtype) == (type(expected), expected.dtype)
                assert torch.equal(after[each], expected)
                continue
            ours, theirs = (functional.to_image(one) for one in (after[each], expected))
            limit = (1 / 60 if name == "resize" else 1 / 255) if ours.is_floating_point() else 1
            assert ours.shape == theirs.shape and (ours.float() - theirs).abs().mean() < limit


@pytest.mark.parametrize("names", [("image", "mask"), ("image", "mask", "boxes")], ids=len)
def test_convert_image_dtype_converts_targets_too(scenes, names):
    joint = v2.Compose([v2.ToImage(), v2.Resize(20), v2.ConvertImageDtype(), MIRROR])
    plain = with_targets(scenes)
    for before, after in zip(plain, plain.transform(names, joint), strict=True):
        for name, expected in zip(names[1:], joint(*map(before.get, names))[1:], strict=True):
            torch.testing.assert_close(after[name], expected)


@pytest.mark.parametrize("name", RANDOM)
def test_random_crops_keep_image_mask_and_boxes_together(scenes, name):
    """With and without boxes, as those take different ways."""
    first = with_targets(scenes.select([0]).repeat(30), "ruler.png")
    for names in ("image", "mask"), ("image", "mask", "boxes"):
        samples = list(first.transform(names, v2.Compose(RANDOM[name])))
        assert len({sample["mask"].sum().item() for sample in samples}) > 20
        for sample in samples:
            ruler, mask = np.asarray(sample["image"]), sample["mask"].numpy()
            is_shown = ruler[..., 2] == 255
            assert (is_shown == (mask != 255)).mean() > 0.99
            places = np.stack([mask % 100, mask // 100], 2) + 0.5
            assert abs(ruler[..., :2] / 4 - places)[is_shown].max() < 2
            if "boxes" in names:
                left, top, right, bottom = sample["boxes"][1].tolist()
                y, x = np.mgrid[: mask.shape[0], : mask.shape[1]] + 0.5
                inside = places[(left < x) & (x < right) & (top < y) & (y < bottom)]
                assert ((inside > (7, 7)) & (inside < (17, 20))).all()


def test_a_grey_image_and_its_mask_flip_together(scenes):
    joint = v2.Compose([v2.RandomPosterize(8), v2.Grayscale(), v2.RandomHorizontalFlip()])
    first = with_targets(scenes.select([0]).repeat(20), "ruler.png")
    found = set()
    for sample in first.transform(("image", "mask"), joint):
        top_rows = np.asarray(sample["image"])[0], sample["mask"][0]
        found.add(tuple(bool(row[0] > row[-1]) for row in top_rows))
    assert found == {(True, True), (False, False)}


def test_a_recorded_crop_gives_the_same_image_and_mask(scenes):
    plain = with_targets(scenes.repeat(5))
    data = plain.transform(("image", "mask"), v2.Compose(RANDOM["resized crop"]), record="crop")
    for before, after in zip(plain, data, strict=True):
        assert after["crop_source"].tolist() == list(before["mask"].shape)
        for name in "image", "mask":
            again = functional.resized_crop(
                before[name], *after["crop"].round().int().tolist(), [24, 24]
            )
            again = functional.hflip(again) if after["crop_flipped"] else again
            difference = abs(np.asarray(again, int) - np.asarray(after[name]))
            assert difference.max() <= (name == "image")


@pytest.mark.parametrize("name", ["jitter", "twice"])
def test_a_record_is_in_the_sources_pixels(scenes, name):
    chain = v2.Compose([*RANDOM[name], v2.PILToTensor()])
    data = scenes.repeat(6).decode(x="ruler.png").transform("x", chain, record="seen")
    for sample in data.transform("x", torch.clone):
        (top, left, height, width), shown = sample["seen"].tolist(), sample["x"].numpy()
        y, x = (np.mgrid[: shown.shape[1], : shown.shape[2]].T + 0.5).T
        y, x = y / shown.shape[1], x / shown.shape[2]
        x = left + width * (1 - x if sample["seen_flipped"] else x)
        y = top + height * (1 - y if sample.get("seen_upside_down") else y)
        assert abs(shown[:2] / 4 - [x, y])[:, shown[2] == 255].max() < 0.8


def test_a_record_is_of_the_upright_image_and_is_batched(tmp_path):
    sample = {"__key__": "a", "jpg": encode(picture(60, 40), exif=exif(6))}
    chain = v2.Compose([v2.Resize(20), v2.CenterCrop(20), v2.ToImage()])
    for index in True, False:
        data = wdsload.open(datasets.write(tmp_path / str(index), [sample]), index=index)
        (batch,) = data.decode(x="jpg").transform("x", chain, record="crop").batch(1)
        assert batch["crop"].tolist() == [[10, 0, 40, 40]] and batch["crop"].dtype == torch.float32
        assert batch["crop_source"].tolist() == [[60, 40]]
        assert batch["crop_flipped"].dtype == torch.bool and "crop_upside_down" not in batch


def test_a_chain_that_cannot_tell_is_refused_and_the_advice_works(scenes):
    data, crop = scenes.decode(x="png"), v2.RandomResizedCrop(8)
    for untold in v2.RandomRotation(9), v2.RandAugment(), v2.Lambda(lambda image: image):
        with pytest.raises(wdsload.UsageError, match=r"cannot tell.*a later transform"):
            data.transform("x", v2.Compose([crop, untold]), record="crop")
        assert "crop" in data.transform("x", crop, record="crop").transform("x", untold)[0]
    with pytest.raises(wdsload.UsageError, match="after this transform"):
        data.map(dict).transform("x", crop, record="crop")
    with pytest.raises(wdsload.UsageError, match="would replace 'x'"):
        data.transform("x", crop, record="x")


@pytest.mark.parametrize("own_code", [False, True])
def test_views_of_one_field_read_and_decode_it_once(scenes, monkeypatch, own_code):
    decoded = []
    for name, count in ("render_many", lambda a: len(a[1])), ("open_pixels", lambda a: 1):
        real = getattr(native, name)
        spy = lambda *a, f=real, n=count: decoded.append(n(a)) or f(*a)  # noqa: E731
        monkeypatch.setattr(native, name, spy)
    monkeypatch.delattr(native, "open_image")
    monkeypatch.delattr(native, "render")
    crop = v2.Compose([v2.RandomResizedCrop(8), *[np.array] * own_code, v2.ToImage()])
    data = scenes.decode(a="png", b="png").transform("a", crop).transform("b", crop)
    with data.batch(4).load(workers=0) as loader:
        (batch,) = loader
        assert loader.stats()["bytes"] == sum(len(sample["png"]) for sample in scenes)
    assert sum(decoded) == 4 and not torch.equal(batch["a"], batch["b"])
    assert "one decode for 2 views" in explained(data)


def test_a_conversion_within_a_container_reaches_the_mask(scenes):
    joint = v2.Compose([v2.Resize(9), v2.RandomChoice([v2.ToPureTensor()])])
    assert type(with_targets(scenes).transform(("image", "mask"), joint)[0]["mask"]) is torch.Tensor


LAYERS = {
    "uint16": lambda mask: mask.numpy().astype(">u2"),
    "bool": lambda mask: mask.numpy() % 2 == 1,
    "channels last": lambda mask: np.dstack([mask.numpy() / 3] * 2),
    "channels first": lambda mask: np.stack([mask.numpy() / 3] * 2),
    "tensor": lambda mask: mask.as_subclass(torch.Tensor).float()[None],
}


@pytest.mark.parametrize("way", ["transform", "map"])
@pytest.mark.parametrize("name", LAYERS)
def test_an_array_of_the_images_size_moves_as_its_mask_does(scenes, name, way):
    def add(sample):
        return sample | {
            "depth": LAYERS[name](sample["mask"]),
            "vector": np.arange(6).reshape(2, 3),
        }

    turn = v2.RandomApply([v2.RandomRotation(30), v2.RandomInvert(1)])
    joint = v2.Compose([*RANDOM["resized crop"], turn, v2.Pad(2)])
    data = with_targets(scenes.repeat(3)).map(add)
    names = "depth", "image", "mask", "vector"
    for sample in data.map(joint) if way == "map" else data.transform(names, joint):
        expected, depth = LAYERS[name](sample["mask"]), sample["depth"]
        assert (type(depth), depth.dtype) == (type(expected), expected.dtype)
        assert np.allclose(depth, expected) and sample["vector"].shape == (2, 3)


def test_a_stored_depth_map_is_flipped_before_or_after_it_becomes_a_tensor(scenes):
    data = scenes.decode(image="png", depth=("mask.png", decoders.raw))
    for steps in [MIRROR, v2.ToImage()], [v2.ToImage(), MIRROR]:
        depth = data.transform(("image", "depth"), v2.Compose(steps))[1]["depth"]
        assert np.array_equal(depth[0], data[1]["depth"][:, ::-1])


def test_a_batchs_masks_move_with_its_images(scenes):
    joint = v2.Compose([v2.Resize((8, 9)), v2.PILToTensor()])
    data = with_targets(scenes.select([1, 2])).transform(("image", "mask"), joint).batch(2)
    flipped = data.transform(("image", "mask"), MIRROR)[0]
    assert all(torch.equal(flipped[name], data[0][name].flip(-1)) for name in ("image", "mask"))


def test_sizes_may_differ_for_a_function_but_not_for_one_draw(tmp_path):
    sizes = {"lr.png": (16, 12), "hr.png": (64, 48), "tall.png": (48, 64)}
    sample = {name: picture(*size).convert("L") for name, size in sizes.items()}
    data = wdsload.open(datasets.write(tmp_path, [{"__key__": "a", **sample}]))

    def run(fn, other):
        return data.decode(a="hr.png", b=other).transform(("a", "b"), fn)[0]

    def shrink(a, b):
        return a.resize(b.size), b

    for other in "lr.png", "tall.png":
        assert run(v2.Compose([shrink, MIRROR]), other)["a"].size == sizes[other]
    assert run(lambda a, b: (a, b), ("lr.png", decoders.mask))["b"].shape == (12, 16)
    with pytest.raises(wdsload.DataError, match="'a' is 64x48, 'b' is 16x12"):
        run(MIRROR, ("lr.png", decoders.raw))
    with pytest.raises(wdsload.DataError, match="on its side"):
        run(lambda a, b: (a, b), ("tall.png", decoders.mask))


def beside_photo(folder, array, turn=1, size=(64, 48)):
    photo = encode(picture(*size), "JPEG", exif=exif(turn))
    return wdsload.open(datasets.write(folder, [{"__key__": "a", "jpg": photo, "npy": array}]))


@pytest.mark.parametrize("shape", [(24, 32), (64, 48), (2, 96, 128), (24, 32, 1)])
def test_an_array_of_the_images_shape_at_another_size_is_refused(tmp_path, shape):
    data = beside_photo(tmp_path, np.zeros(shape)).decode(image="jpg", depth="npy")
    with pytest.raises(wdsload.DataError, match="'image' is 64x48, 'depth' is"):
        data.transform(("image", "depth"), MIRROR)[0]
    assert data.transform("image", MIRROR)[0]["depth"].shape == shape


@pytest.mark.parametrize("shape", [(4, 4), (77, 512), (48,)])
@pytest.mark.parametrize("fn", [MIRROR, v2.RandAugment()])
def test_an_array_that_is_no_picture_passes_a_joint_transform(tmp_path, shape, fn):
    array = np.random.default_rng(0).random(shape)
    data = beside_photo(tmp_path, array, 3, (48, 48)).decode(image="jpg", side="npy")
    assert np.array_equal(data.transform(("image", "side"), fn)[0]["side"], array)


@pytest.mark.parametrize("policy", [v2.RandAugment(), v2.RandomApply([v2.TrivialAugmentWide()])])
def test_a_policy_that_would_leave_a_depth_map_behind_is_refused(tmp_path, policy):
    data = beside_photo(tmp_path, np.zeros((48, 64))).decode(image="jpg", depth="npy")
    with pytest.raises(wdsload.StageError, match="RandomAffine for both"):
        data.transform(("image", "depth"), policy)[0]
    assert data.transform(("image", "depth"), v2.RandomAffine(9))[0]["depth"].shape == (48, 64)


@pytest.mark.parametrize("turn, size", [(3, (64, 48)), (6, (48, 48))])
def test_a_depth_array_beside_a_turned_photo_needs_a_word(tmp_path, turn, size):
    depth = np.random.default_rng(0).random(size[::-1])
    data = beside_photo(tmp_path, depth, turn, size)
    with pytest.raises(wdsload.DataError, match="upright=False"):
        data.decode(image="jpg", depth="npy").transform(("image", "depth"), MIRROR)[0]
    for upright in True, False:
        said = data.decode(image=("jpg", decoders.image(upright)), depth="npy")
        moved = said.transform(("image", "depth"), MIRROR)[0]
        assert np.array_equal(moved["depth"], depth[:, ::-1])


def test_a_coloured_mask_is_a_bad_sample(scenes):
    data = scenes.decode(image="png", mask=("ruler.png", decoders.mask))
    with pytest.raises(wdsload.DataError, match=r"'0'.*'ruler.png'.*colours"):
        data.transform(("image", "mask"), v2.Resize(9))[0]


@pytest.mark.parametrize("names", [("image", "mask"), ("image", "mask", "boxes")], ids=len)
def test_the_promises_hold(scenes, names):
    joint = v2.Compose([*RANDOM["jitter"], v2.ColorJitter(0.3), *FINISH])
    record = None if "boxes" in names else "crop"
    data = with_targets(scenes.repeat(5).shuffle(seed=1)).transform(names, joint, record=record)
    check_promises(lambda size: data.batch(global_size=size))

"""On a deferred image, torchvision's commonest transforms give the same by a shorter way."""

import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import encode, picture

IMAGES = [picture(48, 36), picture(35, 50, seed=1), picture(40, 40, seed=2)]


def seeded(seed, fn, image):
    torch.manual_seed(seed)
    return fn(image), torch.rand(1)


def distortions(tv):
    return [
        tv.RandomResizedCrop((12, 17), (0.1, 1.5), interpolation=tv.InterpolationMode.BICUBIC),
        tv.RandomHorizontalFlip(),
        tv.RandomApply([tv.Compose([tv.ColorJitter(0.4, 0, 0.2, 0.1)]), tv.RandomVerticalFlip()]),
        tv.RandomGrayscale(0.3),
        tv.RandomResizedCrop(9, (1.1, 1.2), (0.9, 1.1)),  # no attempt fits
    ]


@pytest.mark.parametrize("tv", [v1, v2])
def test_the_commonest_transforms_draw_their_own_numbers_without_being_called(tv, monkeypatch):
    chain, images = tv.Compose(distortions(tv)), [image.copy() for image in IMAGES] * 20
    for image in images:
        image.info["dpi"] = 72
    one_by_one = wdsload.compile(tv.Compose([torch.nn.Identity(), lambda x: chain(x)]))
    expected = [seeded(seed, one_by_one, image) for seed, image in enumerate(images)]
    compiled = wdsload.compile(chain)
    compiled(images[0])
    monkeypatch.setattr(torch, "rand", lambda *size, rand=torch.rand: calls.append(1) or rand(1))
    for seed, (image, number) in enumerate(expected):
        calls = []
        found, next_number = seeded(seed, compiled, images[seed])
        assert found == image and next_number == number and len(calls) == 1


def test_a_stage_after_your_code_sees_settings_that_the_code_changes(tmp_path):
    crop = v1.RandomResizedCrop(4)

    def grow(image):
        crop.size = (image.width // 2,) * 2
        return image

    samples = [{"__key__": str(n), "png": encode(each, "PNG")} for n, each in enumerate(IMAGES)]
    photos = wdsload.open(datasets.write(tmp_path, samples))
    found = photos.decode(x="png").transform("x", v1.Compose([grow, crop]))
    assert [sample["x"].width for sample in found] == [image.width // 2 for image in IMAGES]


def test_a_size_that_becomes_one_number_means_what_it_does_to_torchvision():
    crop = v1.RandomResizedCrop(8)
    crop.size = 12
    assert seeded(0, wdsload.compile(crop), IMAGES[0])[0].size == seeded(0, crop, IMAGES[0])[0].size


def test_a_hook_that_is_added_later_is_called():
    flip, seen = v1.RandomHorizontalFlip(), []
    compiled = wdsload.compile(flip)
    compiled(IMAGES[0])
    flip.register_forward_hook(lambda *arguments: seen.append(1))
    for _ in range(100):
        compiled(IMAGES[0])
    assert len(seen) == 100


@pytest.mark.parametrize("inplace", [False, True])
def test_normalising_in_your_code_gives_the_very_same_floats(inplace):
    normalise = v1.Normalize((0.485, 0.456, 0.406), [0.229, 0.224, 0.225], inplace)
    ours, theirs = (v1.ToTensor()(IMAGES[0]) for _ in range(2))
    assert torch.equal(wdsload.compile(lambda tensor: normalise(tensor))(ours), normalise(theirs))
    assert torch.equal(ours, theirs)
    with pytest.raises(ValueError, match="zero"):
        wdsload.compile(lambda tensor: v1.Normalize([0.0] * 3, [0.0] * 3)(tensor))(ours)

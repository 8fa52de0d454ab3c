"""Transforms that the user's own code holds are compiled inside a copy of it."""

import functools
import pickle
import random

import cloudpickle
import numpy as np
import pytest
import torch
from PIL import ImageFilter, ImageOps
from scipy.stats import ks_2samp
from torchvision import transforms as v1
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.chains import explained
from tests.support.images import encode, picture
from tests.support.promises import check_promises
from wdsload import native

IMAGE = picture(48, 36)
INSIDE = "compiled inside your code"
FIXED = v1.Compose([v1.Resize(20), ImageOps.invert, v1.RandomHorizontalFlip(1), v1.ToTensor()])
CROP = v2.RandomResizedCrop(8)
counted = 0


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    sample = {"__key__": "a", "png": encode(IMAGE, "PNG")}
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("one"), [sample]))


def blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class MultiCrop:
    def __init__(self):
        colour = v1.Compose([v1.RandomHorizontalFlip(), v1.RandomApply([v1.ColorJitter(0.4)], 0.8)])
        self.large = v1.Compose([v1.RandomResizedCrop(16, (0.4, 1)), colour, blur, v1.ToTensor()])
        self.small = v1.Compose([v1.RandomResizedCrop(8, (0.05, 0.4)), colour, v1.ToTensor()])

    def __call__(self, image):
        return [self.large(image), *(self.small(image) for _ in range(3))]


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList([v2.Resize(20), v2.RandomInvert(1)])
        self.named = {"rest": (v2.Compose(FIXED.transforms[2:]),)}

    def forward(self, image):
        for part in self.parts:
            assert isinstance(part, v2.Transform)
            image = part(image)
        return self.named["rest"][0](image)


def closure(chain):
    return lambda image: chain(image)


HOLDERS = {
    "global": lambda image: FIXED(image.convert("RGB")),
    "closure": closure(FIXED),
    "default": lambda image, chain=FIXED: chain(image),
    "partial": functools.partial(lambda chain, image: chain(image), FIXED),
    "module": Module(),
    "method": Module().forward,
    "after a lambda": v1.Compose([v1.Lambda(lambda image: image.convert("RGB")), FIXED]),
    "after pixels": lambda image: FIXED(image.point(lambda level: level)),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_each_kind_of_holder_is_compiled_and_gives_the_same(photo, name, monkeypatch):
    expected = FIXED(IMAGE)
    data = photo.decode(x="png").transform("x", HOLDERS[name])
    assert INSIDE in explained(data)
    for module in v1.functional, v2.functional:
        monkeypatch.delattr(module, "resize")
    assert (data[0]["x"] - expected).abs().mean() < 1 / 255


def test_views_differ_follow_the_distribution_and_share_a_decode(photo, monkeypatch):
    mine, decodes = MultiCrop(), []
    for name in "open_pixels", "render", "open_image":
        real = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *a, f=real, **k: decodes.append(1) or f(*a, **k))
    ours = [sample["x"] for sample in photo.repeat(320).decode(x="png").transform("x", mine)]
    assert 320 <= len(decodes) < 340 and type(mine.large) is v1.Compose
    assert not any(torch.equal(views[1], views[2]) for views in ours)
    torch.manual_seed(0)
    theirs = [mine(IMAGE) for _ in ours]
    for view in 0, 3:
        for measure in torch.mean, torch.std:
            both = ([measure(views[view]).item() for views in each] for each in (ours, theirs))
            assert ks_2samp(*both).pvalue > 0.001


def test_images_of_many_sizes_draw_in_a_chunk_as_they_do_alone(photo):
    def cut(image):
        return CROP(image.crop((0, 0, random.randint(9, 48), random.randint(9, 36))))

    data = photo.repeat(24).decode(x="png").transform("x", cut)
    assert INSIDE in explained(data)
    assert [sample["x"] for sample in data] == [data[at]["x"] for at in range(24)]


def reseeding(image):
    seed = random.randrange(2**31)
    return [(torch.manual_seed(seed), CROP(each))[1] for each in (image, image.convert("L"))]


def rewinding(image):
    state = torch.get_rng_state()
    first = CROP(image)
    torch.set_rng_state(state)
    return first, CROP(image.convert("L"))


def hidden_seeding(image, method="manual_" + "seed"):
    return [(getattr(torch, method)(5), CROP(each))[1] for each in (image, image.convert("L"))]


@pytest.mark.parametrize("pair", [reseeding, rewinding, hidden_seeding])
def test_code_that_seeds_torch_to_repeat_a_crop_still_repeats_it(photo, pair):
    for sample in photo.repeat(5).decode(x="png").transform("x", pair):
        image, grey = sample["x"]
        assert abs(np.asarray(image.convert("L"), int) - grey).max() <= 2


def test_code_that_changes_its_transforms_is_obeyed(photo):
    class Growing:
        def __init__(self):
            self.crop = v2.CenterCrop(4)
            self.chain = v2.Compose([self.crop])

        def __call__(self, image):
            self.crop.size = side = random.randint(1, 30), 5
            return self.chain(image).size[::-1] == side

    assert all(each["x"] for each in photo.repeat(9).decode(x="png").transform("x", Growing()))


class Stateful:
    def __init__(self):
        self.side, self.crop = 0, v1.CenterCrop(20)
        self.chain = v1.Compose([self.crop, v1.Lambda(lambda image: self.side)])

    def draw(self):
        self.side = random.randint(1, 99)

    def through_a_lambda(self, image):
        self.draw()
        return self.chain(image) == self.side

    def changed_once(self, image):
        if not self.side:
            self.crop.size, self.side = (5, 5), 5
        return self.crop(image).size == (5, 5)

    def note(self, image):
        self.draw()
        return self.side

    def recall(self, side):
        return side == self.side

    def only_reads(self, image):
        return self.crop(image).size == (20, 20)


@pytest.mark.parametrize("names", ["through_a_lambda", "changed_once", "note recall", "only_reads"])
def test_attributes_that_the_code_assigns_are_seen_by_all_of_it(photo, names):
    data, mine = photo.repeat(4).decode(x="png"), Stateful()
    for name in names.split():
        data = data.transform("x", getattr(mine, name))
    assert (INSIDE in explained(data)) == (names == "only_reads")
    assert [sample["x"] for sample in data] == [True] * 4


def test_code_that_assigns_a_global_assigns_the_real_one(photo):
    def counting(image):
        global counted
        counted += 1
        return CROP(image)

    before = counted
    list(photo.repeat(3).decode(x="png").transform("x", counting))
    assert counted == before + 3


def test_other_inputs_and_errors_are_the_originals(photo):
    data = photo.decode(x="png")
    grey = data.transform("x", lambda image: FIXED(image.convert("L")))[0]["x"]
    assert torch.equal(grey, FIXED(IMAGE.convert("L")))
    with pytest.raises(ValueError, match="larger than"):
        data.transform("x", closure(v1.RandomCrop(99)))[0]


def test_a_worker_makes_its_own_copy_and_default_collate_batches_each_view(photo):
    data = photo.repeat(4).decode(x="png").transform("x", MultiCrop())
    data = data.batch(4, collate=torch.utils.data.default_collate)
    with data.load(workers=1) as loader:
        assert INSIDE in loader.explain()
        sent = pickle.loads(cloudpickle.dumps(loader._engine.compiled))  # as to a spawned worker
        assert INSIDE in str(sent.programs[0].operations[-1].explain())
        (batch,) = loader
    assert [views.shape[2] for views in batch["x"]] == [16, 8, 8, 8]
    assert all(map(torch.equal, batch["x"], data[0]["x"]))


def test_the_promises_hold(tmp_path):
    data = datasets.open_pictures(datasets.write_pictures(tmp_path)).shuffle(seed=1)
    data = data.transform("image", MultiCrop())
    data = data.transform("image", lambda views: torch.cat([view.flatten() for view in views]))
    check_promises(lambda size: data.batch(global_size=size))

"""Every generator that user code can draw from is seeded for each sample, and left as it was."""

import copy
import functools
import itertools
import random
import subprocess
import sys
import types
import weakref

import albumentations as A
import cv2
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import encode, picture
from tests.support.warm import warm_python
from wdsload.ops.user_code.held_objects import held_by

COUNT = 16
RAMP = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)  # a crop's corner tells its place


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    fields = {"png": encode(picture(64, 64), "PNG"), "cls": 1}
    samples = ({"__key__": key, **fields} for key in datasets.keys(COUNT))
    return datasets.write(tmp_path_factory.mktemp("same"), samples)


@pytest.fixture
def data(folder):
    return wdsload.open(folder).decode(n="cls")


def draws(batches, workers=0, **options):
    """Of two epochs."""
    with batches.load(workers=workers, **options) as loader:
        return [x for _ in range(2) for batch in loader for x in batch["x"].tolist()]


def check_seeded(batches, count=COUNT):
    found = draws(batches, 2)
    assert found == draws(batches, 0)
    assert len({*map(str, found)}) == 2 * count
    return found


def draw(generator):
    if isinstance(generator, torch.Generator):
        return torch.rand((), dtype=torch.float64, generator=generator).item()
    return generator.gauss() if isinstance(generator, random.Random) else generator.normal()


MAKERS = [
    random.Random,
    np.random.default_rng,
    np.random.RandomState,
    lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    lambda seed: np.random.Generator(np.random.MT19937(seed)),
    lambda seed: np.random.Generator(np.random.Philox(seed)),
    lambda seed: torch.Generator().manual_seed(seed),
]


def test_equal_generators_stay_equal_others_differ_and_all_are_restored(data):
    held = [make(seed) for make in MAKERS for seed in (1, 1, 2)]
    expected = [*map(draw, copy.deepcopy(held))]
    found = check_seeded(data.map(lambda _: {"x": np.array([*map(draw, held)])}).batch(4))
    assert all(row[0::3] == row[1::3] for row in found)
    assert len({x for row in found for x in row}) == 2 * COUNT * 2 * len(MAKERS)
    assert [*map(draw, held)] == expected


def test_equal_generators_stay_equal_across_operations_and_none_repeats_itself(folder):
    first, second, third = ([make(1) for make in MAKERS] for _ in range(3))

    def drawn(held):
        return [*map(draw, held)]

    data = wdsload.open(folder).decode(a=("cls", lambda _: drawn(first)), b="cls")
    data = data.transform("b", lambda _: drawn(second)).attach("index")
    data = data.map(lambda s: {"x": np.array([s["a"], s["b"], *map(drawn, (third, first))])})
    for decoded, transformed, mapped, again in check_seeded(data.batch(4)):
        assert decoded == transformed == mapped and not {*again} & {*decoded}


@pytest.mark.skipif(np.__version__ < "2", reason="numpy 1 cannot replace a generator's seed")
def test_spawned_generators_are_seeded_and_the_users_own_goes_on(data):
    rng = np.random.default_rng(0)
    check_seeded(data.map(lambda _: {"x": rng.spawn(1)[0].random()}).batch(4))
    assert rng.spawn(1)[0].random() == np.random.default_rng(0).spawn(1)[0].random()


def test_code_that_makes_a_generator_for_each_sample_runs_once_on_each(data):
    held, seen = types.SimpleNamespace(), []

    def by_key(sample):
        held.rng = random.Random(sample["__key__"])
        seen.append(sample["__key__"])
        return {"x": held.rng.random()}

    draws(data.map(by_key).batch(4))
    assert seen == 2 * datasets.keys(COUNT)


class Permuted:
    def __init__(self):
        self.rng, self.noise, self.order = np.random.RandomState(0), random.Random(0), None

    def __call__(self, _):
        if self.order is None:
            self.order = self.rng.permutation(9)
        return {"x": np.array([*self.order, self.noise.random()])}


def test_a_constant_that_is_drawn_at_the_first_call_follows_the_users_seed(data):
    expected = np.random.RandomState(0).permutation(9).tolist()
    assert all(row[:9] == expected for row in check_seeded(data.map(Permuted()).batch(4)))
    assert data.map(Permuted())[3]["x"][:9].tolist() == expected


def test_indexing_seeds_held_generators_and_reads_the_transforms_each_time(data, folder):
    rng, resize = random.Random(0), v2.Resize((8, 8))
    drawn = data.map(lambda _: {"x": rng.random()})
    assert [drawn[at]["x"] for at in range(COUNT)] == [sample["x"] for sample in drawn]
    resized = wdsload.open(folder).decode(x="png").transform("x", resize)
    assert resized[0]["x"].size == (8, 8)
    resize.size = [4, 4]
    assert resized[0]["x"].size == (4, 4)


class InSlot:
    __slots__ = ("rng",)

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self):
        return self.rng.random()


class InBase:
    rng = random.Random(0)

    @classmethod
    @torch.no_grad()
    def draw(cls):
        return cls.rng.random()


class Lazy:
    rng = None

    def __call__(self):
        self.rng = self.rng or np.random.default_rng(0)
        return self.rng.random()


installed = types.ModuleType("helpers")
source = "import random\nrng = random.Random(0)\ndef draw(): return rng.random()"
exec(compile(source, "/lib/site-packages/helpers.py", "exec"), vars(installed))


def cached():
    get = functools.cache(lambda: random.Random(0))
    return lambda: get().random()


def beside_data():
    table = [[[n] for n in range(100)] for _ in range(100)]
    held = {"table": table, "parts": [types.SimpleNamespace(inner={"rng": random.Random(0)})]}
    return lambda: held["parts"][0].inner["rng"].random()


PLACES = {
    "slot": InSlot,
    "base class": lambda: type("Derived", (InBase,), {}).draw,
    "bound method": lambda: np.random.default_rng(0).random,
    "partial": lambda: functools.partial(draw, random.Random(0)),
    "iterator": lambda: map(draw, itertools.repeat(random.Random(0))).__next__,
    "installed module": lambda: lambda: installed.draw(),
    "made at the first call": Lazy,
    "cache": cached,
    "beside large data": beside_data,
    "opencv": lambda: lambda: cv2.randu(np.zeros((1, 1)), 0, 1).item(),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_is_found_wherever_it_is_kept(data, place):
    fn = PLACES[place]()
    check_seeded(data.map(lambda _: {"x": fn()}).batch(4))


def test_a_generator_is_found_in_a_module_that_the_function_imports(data, monkeypatch):
    def imports(_):
        from helpers import rng

        return {"x": rng.random()}

    monkeypatch.setitem(sys.modules, "helpers", installed)
    check_seeded(data.map(imports).batch(4))


def test_every_kind_of_stage_is_seeded(folder, data):
    rng = np.random.default_rng()
    check_seeded(wdsload.open(folder).decode(x=("cls", lambda _: rng.random())).batch(4))
    check_seeded(data.batch(4, collate=lambda _: {"x": rng.random(1)}), COUNT // 4)
    check_seeded(data.batch(4).map(lambda _: {"x": rng.random(1)}), COUNT // 4)
    packs = data.pack_sequences("cls", 2, merge=lambda _: {"x": rng.random()})
    check_seeded(packs.batch(2), COUNT // 2)


def test_a_seed_that_the_function_sets_counts(data):
    rng = random.Random()
    fixed = data.map(lambda _: {"x": rng.seed(3) or rng.random()})
    assert {*draws(fixed.batch(4))} == {random.Random(3).random()}


def test_the_search_runs_no_code_and_does_not_grow_with_the_data():
    def refuse(*_):
        raise RuntimeError("not set up yet")

    class Table(dict):
        values = keys = __iter__ = __len__ = refuse

    class Rows(list):
        __iter__ = __getitem__ = __len__ = refuse

    members = {"__class__": property(refuse), "__getattribute__": refuse, "__getattr__": refuse}
    lazy = [type("Lazy", (), {name: member})() for name, member in members.items()]
    rng = random.Random(0)
    held = [*lazy, weakref.proxy(Table()), Table(rows=Rows([rng])), [[n] for n in range(50_000)]]
    found = list(held_by(lambda: held))
    assert any(each is rng for each in found) and len(found) < 100


def crop(seed=None):
    return A.Compose([A.RandomCrop(8, 8), A.OneOf([A.HorizontalFlip(), A.NoOp()], p=1)], seed=seed)


def corner(augment):
    return augment(image=RAMP)["image"][0, 0].item()


@pytest.mark.parametrize("is_held", [True, False])
def test_albumentations_is_seeded(data, is_held):
    held = crop()
    check_seeded(data.map(lambda _: {"x": corner(held if is_held else crop())}).batch(4))


@pytest.mark.parametrize(
    "pair", [lambda: (crop(7), crop(7)), lambda: (one := crop(), copy.deepcopy(one))]
)
def test_albumentations_that_start_equal_stay_equal(data, pair):
    held = pair()
    found = check_seeded(data.map(lambda _: {"x": np.array([*map(corner, held)])}).batch(4))
    assert all(first == second for first, second in found)


def test_the_transforms_of_one_seeded_compose_draw_apart(data):
    flips = A.Compose([A.HorizontalFlip(), A.VerticalFlip(), A.VerticalFlip()], seed=7)
    assert len({*draws(data.map(lambda _: {"x": corner(flips)}).batch(4))}) == 4


def test_albumentations_keeps_a_seed_that_the_function_sets_and_its_own_outside(data):
    augment = crop()

    def seeded(sample):
        augment.set_random_seed(5)
        return {"x": corner(augment)}

    expected = seeded({})["x"]
    following = corner(augment)
    seeded({})
    assert {*draws(data.map(lambda _: {"x": corner(augment)}).batch(4))} != {following}
    assert corner(augment) == following
    assert {*draws(data.map(seeded).batch(4))} == {expected}


def test_monai_is_seeded_also_where_the_function_itself_imports_it(folder):
    script = f"""
import numpy as np, wdsload
data = wdsload.open({str(folder)!r}).decode(n="cls")
def draws(fn, workers):
    drawn = data.map(lambda _: dict(x=np.asarray(fn(np.zeros((1, 1))))))
    loader = drawn.batch(4).load(workers=workers)
    return [x for _ in range(2) for batch in loader for x in batch["x"].flatten().tolist()]
def noise(x):
    from monai.transforms import RandGaussianNoise
    return RandGaussianNoise(prob=1)(x)
assert draws(noise, 0) == draws(noise, 2)
import monai.transforms as M
make = lambda: M.Compose([M.RandGaussianNoise(prob=1)])
for fn in noise, make(), lambda x: make()(x):
    found = draws(fn, 2)
    assert found == draws(fn, 0) and len(set(found)) == {2 * COUNT}
first, second = make().set_random_state(1), make().set_random_state(1)
assert not any(draws(lambda x: first(x) - second(x), 2))
"""
    subprocess.run([warm_python(), "-c", script], check=True)


@pytest.fixture
def crops(folder):
    chain = v2.Compose([v2.RandomResizedCrop(8), v2.PILToTensor()])
    return wdsload.open(folder).decode(x="png").transform("x", chain)


def test_a_sample_read_inside_map_is_augmented_afresh(data, crops):
    pairs = data.map(lambda _: {"x": torch.stack([crops[3]["x"], crops[3]["x"]])})
    assert all(first != second for first, second in check_seeded(pairs.batch(4)))
    assert torch.equal(crops[3]["x"], crops[3]["x"])


def test_a_nested_read_disturbs_no_generator_of_the_outer_code(data):
    rng, augment = np.random.default_rng(), crop()

    def everything(_):
        found = random.random(), np.random.rand(), torch.rand(1).item(), rng.random()
        return {"x": np.array([*found, corner(augment)])}

    partners = data.map(everything)

    def run(reads):
        return draws(data.map(lambda s: everything([partners[0] for _ in range(reads)])).batch(4))

    assert run(0) == run(2)


@pytest.mark.parametrize("size", [6, None])
def test_a_sample_that_a_sampler_repeats_is_augmented_afresh(crops, size):
    order = [1, 2, 1, 1, 2, 3]

    def run():
        torch.manual_seed(0)
        batches = list(DataLoader(crops, size, sampler=order))
        names = [key for batch in batches for key in np.atleast_1d(batch["__key__"])]
        assert names == [datasets.keys(COUNT)[at] for at in order]
        return torch.cat([batch["x"].reshape(-1, 3 * 8 * 8) for batch in batches])

    assert len(run().unique(dim=0)) == 6 and torch.equal(run(), run())

"""A library's transform is compiled while its code is known, whatever the version says."""

import functools
import inspect
import textwrap

import pytest
import torch
from open_clip import transform as clip
from PIL import Image
from timm.data import auto_augment, create_transform
from torchvision import transforms as v1
from torchvision.transforms import _functional_pil, v2
from torchvision.transforms.v2.functional import _color, _geometry
from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY

import wdsload
from scripts import accept_transforms
from tests.support import datasets
from tests.support.chains import explained
from tests.support.images import encode, picture
from wdsload.ops.vision.chains import known_code
from wdsload.ops.vision.deferred.functionals import noting_functionals

IMAGE = picture(45, 34)
DIFFERS = "differs from the code that wdsload knows"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    sample = {"__key__": "a", "png": encode(IMAGE, "PNG")}
    return wdsload.open(datasets.write(tmp_path_factory.mktemp("one"), [sample])).decode(x="png")


@pytest.fixture(autouse=True)
def nothing_said_yet():
    known_code._warn_once.cache_clear()


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Puts an edited copy of a function in its place, as a library's next release would."""

    def edit(holder, name, old, new):
        fn = inspect.getattr_static(holder, name)
        source = textwrap.dedent(inspect.getsource(fn))
        assert old in source
        path, made = tmp_path / f"{name}.py", {}
        path.write_text(source[source.index("def ") :].replace(old, new, 1))
        exec(compile(path.read_text(), path, "exec"), inspect.unwrap(fn).__globals__, made)
        (copy,) = made.values()
        monkeypatch.setattr(holder, name, staticmethod(copy) if type(fn) is staticmethod else copy)
        return copy

    return edit


def way_of(stored, transform):
    return explained(stored.transform("x", transform))


def timms(name):
    return auto_augment.RandAugment([auto_augment.AugmentOp(name, 1, hparams={"interpolation": 2})])


def test_unchanged_code_is_compiled_and_draws_alike_in_any_version(stored, monkeypatch, warned):
    recipes = [
        v2.Compose([v2.RandomResizedCrop(8), v2.RandAugment(), v2.ToImage()]),
        create_transform(16, True, auto_augment="rand-m9", re_prob=0.5),
        clip.image_transform(16, False, resize_mode="longest"),
    ]
    before = [stored.transform("x", recipe)[0]["x"] for recipe in recipes]
    for library in "torchvision", "timm", "open_clip":
        monkeypatch.setattr(f"{library}.__version__", "99.0.0")
    known_code._judged.cache_clear()
    for recipe, pixels in zip(recipes, before, strict=True):
        assert "Python" not in way_of(stored, recipe)
        assert torch.equal(stored.transform("x", recipe)[0]["x"], pixels)
    assert warned() == []


def test_all_code_of_the_installed_libraries_is_known(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["accept_transforms.py"])
    with noting_functionals:  # wdsload's own wrappers are no change
        accept_transforms.main()
    assert capsys.readouterr().out == "0 unknown\n"


@pytest.mark.parametrize(
    "new",
    [
        '\n    # Why.\n\n    """Another docstring.\n\nflush left\n    """\n    if not',
        '\n    warnings.warn("soon gone", DeprecationWarning)\n    if not',
        "\n    if   \\\n  not",
    ],
    ids=["comments", "warning", "layout"],
)
def test_what_changes_no_result_is_no_change(stored, release, new):
    release(_functional_pil, "invert", "\n    if not", new)
    assert "Python" not in way_of(stored, v1.RandomInvert(1))


def test_a_changed_transform_runs_as_written_and_says_so_once(stored, release, warned):
    transform = v2.RandomSolarize(100, p=1)
    assert "Python" not in way_of(stored, transform)
    release(v2.RandomSolarize, "transform", "self.threshold", "self.threshold / 2")
    assert f"RandomSolarize.transform {DIFFERS}" in way_of(stored, transform)
    found = stored.transform("x", transform)[0]["x"]
    assert found.tobytes() == v2.functional.solarize(IMAGE, 50).tobytes()
    (message,) = warned()
    assert message.startswith("RandomSolarize and the transforms after it run as Python")
    assert DIFFERS in message


@pytest.mark.parametrize(
    ("transform", "holder", "name", "old", "new"),
    [
        (v2.RandomResizedCrop(8), v2.RandomResizedCrop, "make_params", "range(10)", "range(3)"),
        (v1.RandomErasing(), v1.RandomErasing, "get_params", "range(10)", "range(3)"),
        (v2.ColorJitter(0.4), _color, "_blend", "1.0 - ratio", "1.0 + ratio"),
        (v1.RandAugment(), _functional_pil, "invert", "ImageOps.invert", "ImageOps.flip"),
        (timms("Rotate"), auto_augment, "_randomly_negate", "0.5", "0.25"),
        (timms("Invert"), auto_augment.AugmentOp, "__call__", "> self.prob", "< self.prob"),
    ],
)
def test_a_changed_helper_is_noticed(stored, release, transform, holder, name, old, new):
    recipe = v2.Compose([v2.PILToTensor(), transform]) if "Eras" in str(transform) else transform
    assert "Python" not in way_of(stored, recipe)
    release(holder, name, old, new)
    assert f"{name} {DIFFERS}" in way_of(stored, recipe)
    assert "Python" not in way_of(stored, v2.RandomHorizontalFlip())


def test_a_changed_table_is_noticed(stored, monkeypatch):
    assert "Python" not in way_of(stored, v2.RandAugment()) + way_of(stored, timms("Rotate"))
    space = v2.RandAugment._AUGMENTATION_SPACE
    monkeypatch.setitem(space, "Rotate", (space["Rotate"][0], False))
    assert f"_AUGMENTATION_SPACE {DIFFERS}" in way_of(stored, v2.RandAugment())
    monkeypatch.setitem(auto_augment.LEVEL_TO_ARG, "ShearX", auto_augment.LEVEL_TO_ARG["Rotate"])
    assert f"ShearX {DIFFERS}" in way_of(stored, timms("ShearX"))
    monkeypatch.setattr(auto_augment, "_LEVEL_DENOM", 30.0)
    assert f"_LEVEL_DENOM {DIFFERS}" in way_of(stored, timms("Rotate"))


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_a_monkeypatch_is_called_until_it_is_undone(stored, monkeypatch, version):
    original, sizes = version.functional.resize, []

    @functools.wraps(original)
    def resize(image, *args, **options):
        sizes.append(image.size)
        return original(image, *args, **options)

    assert "Python" not in way_of(stored, version.Resize(8))
    if version is v1:
        monkeypatch.setattr(v1.functional, "resize", resize)
    else:
        original = _KERNEL_REGISTRY[v2.functional.resize][Image.Image]
        monkeypatch.setitem(_KERNEL_REGISTRY[v2.functional.resize], Image.Image, resize)
    stored.transform("x", version.Resize(8))[0]
    assert sizes == [IMAGE.size]
    monkeypatch.undo()
    assert "Python" not in way_of(stored, version.Resize(8))


@pytest.mark.parametrize(
    ("new", "is_same"), [("list(size)", True), ("[s + 1 for s in size]", False)]
)
def test_a_release_may_change_how_resize_comes_to_its_results(stored, release, new, is_same):
    release(_geometry, "_compute_resized_output_size", "size=size", f"size={new}")
    assert ("Python" not in way_of(stored, v2.RandomResizedCrop(8))) == is_same


def test_accepted_code_is_compiled(stored, release, monkeypatch, tmp_path, capsys):
    release(auto_augment, "_randomly_negate", "0.5", "1 / 2")
    (listed := tmp_path / "known.txt").write_text(known_code.LIST.read_text())
    monkeypatch.setattr(known_code, "LIST", listed)
    monkeypatch.setattr("sys.argv", ["accept_transforms.py", "--accept"])
    accept_transforms.main()
    assert "1 / 2" in capsys.readouterr().out
    monkeypatch.setattr(known_code, "_known", functools.cache(known_code._known.__wrapped__))
    assert "Python" not in way_of(stored, timms("Rotate"))


def test_a_processor_is_judged_by_its_results(stored, monkeypatch, warned):
    import transformers

    processor = transformers.ViTImageProcessor(size=24)
    monkeypatch.setattr("transformers.__version__", "99.0.0")
    assert "'x' from png with" in way_of(stored, wdsload.compile(processor))
    original = v2.functional.resize
    monkeypatch.setattr(v2.functional, "resize", lambda *a, **k: original(*a, **k).flip(-1))
    compiled = wdsload.compile(processor)
    assert "its results differ from the kernel's" in way_of(stored, compiled)
    found = stored.transform("x", compiled)[0]["x"]
    assert torch.equal(found.pixel_values, processor(IMAGE, return_tensors="pt").pixel_values)
    assert len(warned()) == 1

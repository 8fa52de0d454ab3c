"""Masks keep their numbers, and stay on their images."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import transforms as v1
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import encode, exif, picture
from tests.support.packing import make_tree, run
from wdsload import decoders

IDS = np.zeros((8, 12), np.uint8)
IDS[:3, :5] = 3


def palette(ids=IDS):
    image = Image.fromarray(ids).convert("P")
    image.putpalette([level for n in range(256) for level in (n, 255 - n, 9)])
    return image


def written(folder, *samples):
    keyed = ({"__key__": f"{n:03d}", **sample} for n, sample in enumerate(samples))
    return datasets.write(folder, keyed)


PHOTO = encode(picture(12, 8))
DEEP = IDS.astype(np.uint16) * 20_000


@pytest.mark.parametrize("kind", ["gif", "png", "bmp", "tif"])
@pytest.mark.parametrize("mask", [palette(), IDS], ids=["palette", "grey"])
def test_a_mask_keeps_its_ids(tmp_path, kind, mask):
    data = wdsload.open(written(tmp_path, {kind: mask})).decode(ids=(kind, decoders.mask))
    assert data[0]["ids"].tolist() == IDS.tolist()


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize(
    ("field", "value", "beside"),
    [
        ("png", palette(), {"jpg": PHOTO}),
        ("a.png", palette(), {"jpg": PHOTO}),
        ("a.png", DEEP, {"png": palette()}),
        ("tif", DEEP, {"jpg": PHOTO}),
        ("pgm", IDS.astype(np.uint16), {}),
    ],
)
def test_numbers_are_not_taken_for_a_picture_unless_asked(tmp_path, index, field, value, beside):
    data = wdsload.open(written(tmp_path, *[{field: value, **beside}] * 3), index=index)
    unsaid = data.decode(x=field)
    for samples in unsaid, unsaid, unsaid.batch(1).load(workers=1):
        with pytest.raises(wdsload.UsageError, match=r"decoders\.mask.*decoders\.image\(\)"):
            list(samples)
    for decoder in decoders.mask, decoders.raw:
        assert next(iter(data.decode(x=(field, decoder))))["x"].tolist() == np.array(value).tolist()
    assert next(iter(data.decode(x=(field, decoders.image()))))["x"].mode == "RGB"


@pytest.mark.parametrize(
    ("samples", "names"),
    [
        ([{"png": palette()}] * 2, {"mask": "png"}),
        ([{"image.png": palette(), "cls": 1}] * 2, {"image": "image.png"}),
        ([{"png": DEEP, "mask.png": IDS}] * 2, {"image": "png"}),
        ([{"png": palette()}, {"jpg": PHOTO}], {"image": "jpg;png"}),
        ([{"jpg": PHOTO, "b.png": palette()}, {"jpg": PHOTO, "b.png": IDS}], {"image": "b.png"}),
        ([{"a.png": DEEP, "b.png": IDS}], {"image": "a.png", "ids": ("b.png", decoders.mask)}),
    ],
)
def test_palette_and_16_bit_pictures_are_pictures(tmp_path, warned, samples, names):
    data = wdsload.open(written(tmp_path, *samples)).decode(**names)
    assert {data[n][next(iter(names))].mode for n in range(len(data))} == {"RGB"}
    assert not warned()


def on_stored(orientation, size=(12, 8), kind="PNG"):
    """A photo's file that shows its mask, and that mask as stored and upright."""
    ids = Image.fromarray(IDS).crop((0, 0, *size))
    ids.info["exif"] = exif(orientation)
    upright, photo = ImageOps.exif_transpose(ids), ids.point(lambda level: 80 * level)
    masks = {"stored": np.array(ids), "upright": np.array(upright)}
    return encode(photo, kind, exif=exif(orientation)), masks


def fits(sample):
    return np.array_equal(np.array(sample["image"])[..., 0] > 127, np.asarray(sample["mask"]) == 3)


def pack_masks(root, photos, *flags):
    for number, (orientation, size, way) in enumerate(photos):
        photo, masks = on_stored(orientation, size)
        mask = palette(masks[way]) if number % 2 else Image.fromarray(masks[way].astype(np.uint16))
        make_tree(root, {f"images/{number}.png": photo, f"masks/{number}.png": encode(mask, "PNG")})
    paths = root / "images", root / "out", "--masks", root / "masks"
    return run("pack", "folder", *paths, "--workers", 1, *flags)


@pytest.mark.parametrize("way", ["stored", "upright"])
def test_packed_masks_fit_as_the_sideways_photos_show_and_decode_as_masks(tmp_path, way):
    photos = [(n, size, way) for size in [(12, 8), (8, 8)] for n in range(1, 9)]
    assert pack_masks(tmp_path, photos) == 0
    data = wdsload.open(tmp_path / "out")
    for mask in "mask.png", ("mask.png", decoders.raw):
        assert [*map(fits, data.decode(image="png", mask=mask))] == [True] * 16
    assert data.decode()[0]["mask.png"].unique().tolist() == [0, 3]
    with pytest.raises(wdsload.DataError, match="Leave out upright=False"):
        list(data.decode(image=("png", decoders.image(upright=False)), mask="mask.png"))


@pytest.mark.parametrize("way", ["stored", "upright"])
def test_a_pack_that_cannot_tell_needs_the_flag(tmp_path, capsys, way):
    photos = [(1, (12, 8), way), (3, (12, 8), way)]
    assert pack_masks(tmp_path, photos) == 1
    assert "1.png" in (said := capsys.readouterr().err) and "--drawn-on stored" in said
    assert pack_masks(tmp_path, photos, "--drawn-on", way) == 0
    assert all(map(fits, wdsload.open(tmp_path / "out").decode(image="png", mask="mask.png")))


@pytest.mark.parametrize("way", ["stored", "upright"])
@pytest.mark.parametrize(("field", "kind"), [("jpg", "JPEG"), ("png", "PNG"), ("webp", "WEBP")])
@pytest.mark.parametrize(("orientation", "size"), [(2, (12, 8)), (3, (12, 8)), (6, (8, 8))])
def test_other_shards_must_say_how_a_turned_photo_fits(
    tmp_path, way, field, kind, orientation, size
):
    photo, masks = on_stored(orientation, size, kind)
    data = wdsload.open(written(tmp_path, {field: photo, "mask.png": masks[way]}))
    mask = "mask.png", decoders.mask
    with pytest.raises(wdsload.DataError, match=r"'000'.*upright=False.*upright=True"):
        data.decode(image=field, mask=mask)[0]
    assert fits(data.decode(image=(field, decoders.image(upright=way == "upright")), mask=mask)[0])


def test_a_turned_photo_whose_mask_clearly_fits_needs_no_word(tmp_path):
    (sideways, masks), (upside_down, others) = on_stored(6), on_stored(3)
    tagged = encode(Image.fromarray(others["stored"]), "PNG", exif=exif(3))
    pairs = (sideways, masks["upright"]), (upside_down, tagged), (on_stored(1)[0], IDS)
    data = wdsload.open(written(tmp_path, *({"png": a, "mask.png": b} for a, b in pairs)))
    assert all(map(fits, data.decode(image="png", mask=("mask.png", decoders.mask))))


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    sample = {"png": on_stored(1)[0], "b.png": on_stored(1)[0], "mask.png": IDS, "npy": IDS}
    return wdsload.open(written(tmp_path_factory.mktemp("scenes"), *[sample] * 16))


FLIP, ALWAYS = v2.RandomHorizontalFlip(), v2.RandomHorizontalFlip(1)
MASK, BOTH = ("mask.png", decoders.mask), ("image", "mask")


@pytest.mark.parametrize(
    "calls",
    [
        [("image", FLIP), ("mask", FLIP)],
        [("mask", FLIP), ("image", v1.Compose([v1.RandomApply([v1.RandomCrop(4)])]))],
        [(name, wdsload.compile(FLIP)) for name in BOTH],
        [(name, torch.nn.Sequential(FLIP)) for name in BOTH],
        [(name, v2.RandomApply([ALWAYS])) for name in BOTH],
        [("image", FLIP)],
        [("mask", FLIP)],
        [("image", v2.Compose([v2.Resize(4), FLIP])), ("mask", v2.Resize(4))],
        [(BOTH, FLIP), ("mask", FLIP)],
        [(BOTH, FLIP), ("image", v2.RandAugment())],
    ],
)
@pytest.mark.parametrize("is_batched", [False, True])
def test_random_geometry_must_move_an_image_and_its_mask_together(stored, calls, is_batched):
    data = stored.decode(image="png", mask=MASK)
    data = data.batch(1) if is_batched else data
    for name, fn in calls:
        data = data.transform(name, fn)
    with pytest.raises(wdsload.UsageError, match=r"write transform\(\('image', 'mask'\), fn\)"):
        data.load() if is_batched else data[0]


def test_an_array_that_gets_the_image_s_own_transform_is_a_target(stored):
    data = stored.decode(image="png", depth="npy").transform("image", FLIP)
    with pytest.raises(wdsload.UsageError, match="move 'image' and 'depth' apart"):
        data.transform("depth", v2.Compose([v2.ToImage(), FLIP])).map(dict)[0]
    assert data[0]["depth"].shape == IDS.shape


def test_calls_that_part_no_mask_from_its_image_are_left_alone(stored, warned):
    scenes = stored.decode(image="png", view="png", other="b.png", mask=MASK)
    views = scenes.transform(BOTH, FLIP).transform("view", FLIP).transform("other", FLIP)
    samples = list(views)
    assert all(map(fits, samples))
    for name in "view", "other":
        assert {each["image"].tobytes() == each[name].tobytes() for each in samples} == {
            True,
            False,
        }
    pair = stored.decode(image="png", mask=MASK)
    assert all(map(fits, pair.transform("image", ALWAYS).transform("mask", ALWAYS)))
    assert not all(map(fits, pair.map(lambda each: each | {"mask": FLIP(each["mask"])})))
    flipped = pair.transform("image", FLIP)
    assert len(flipped.to_tuple("image")[0]) == 1
    assert flipped.transform("mask", lambda mask: int(mask.max()))[0]["mask"] == 3
    assert not warned()


def test_an_untouched_copy_of_the_image_is_no_mask(tmp_path):
    with wdsload.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "a", "png": Image.new("RGB", (12, 8))})
    data = wdsload.open(tmp_path).decode(image="png", clean=("png", decoders.raw))
    sample = data.transform("image", v2.RandomResizedCrop(4))[0]
    assert (sample["image"].size, sample["clean"].shape) == ((4, 4), (8, 12, 3))

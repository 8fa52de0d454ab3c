"""COCO, from the files to the batches."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pycocotools import mask as reference
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

import wdsload
from tests.support.images import exif
from tests.support.packing import read_metadata, read_samples, run
from tests.support.promises import check_promises
from tests.support.raw_sources import write
from tests.support.recipe_checks import batches
from wdsload import recipes
from wdsload.pack.sources.coco.annotations import mask_of

WIDTH, HEIGHT = 64, 48
BOXES = {3: (4, 8, 20, 16), 18: (40, 20, 16, 24)}  # category: left, top, width, height


def filled(box):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    pixels[box[1] : box[1] + box[3], box[0] : box[0] + box[2]] = 1
    return pixels


def run_lengths(pixels):
    encoded = reference.encode(pixels)
    return encoded | {"counts": encoded["counts"].decode()}


def make_coco(root, count=3):
    """Image n has the first n objects, drawn in red and in green, and the last also a crowd."""
    outlines = {3: [[4, 8, 24, 8, 24, 24, 4, 24]], 18: run_lengths(filled(BOXES[18]))}
    document = {"images": [], "annotations": [], "categories": []}
    document["categories"] = [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}]
    for number in range(count):
        pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for channel, (category, box) in enumerate(list(BOXES.items())[:number]):
            pixels[..., channel] = 255 * filled(box)
            own = {"category_id": category, "bbox": box, "segmentation": outlines[category]}
            document["annotations"].append({"id": category, "image_id": number} | own)
        Image.fromarray(pixels).save(write(root / "images" / f"{number}.png", ""))
        entry = {"id": number, "file_name": f"{number}.png", "width": WIDTH, "height": HEIGHT}
        document["images"].append(entry)
    everything = {"size": [HEIGHT, WIDTH], "counts": [0, WIDTH * HEIGHT]}
    crowd = {"image_id": count - 1, "category_id": 3, "iscrowd": 1, "segmentation": everything}
    document["annotations"].append(crowd)
    return json.loads(json.dumps(document))


def pack_coco(root, document, *flags, images="images"):
    path = write(root / "a.json", json.dumps(document))
    return run("pack", "coco", path, root / images, root / "out", "--workers", 1, *flags)


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    root = tmp_path_factory.mktemp("coco")
    assert pack_coco(root, make_coco(root)) == 0
    return root / "out"


def test_a_record_keeps_the_bytes_and_the_annotations(out):
    record = read_samples(out)["2"]
    assert record["png"] == (out.parent / "images" / "2.png").read_bytes()
    document = json.loads((out.parent / "a.json").read_text())
    expected = document["images"][2] | {"annotations": document["annotations"][1:]}
    assert json.loads(record["json"]) == expected
    classes = read_metadata(out)["classes"]
    assert (classes[3], classes[18], classes[4], len(classes)) == ("car", "dog", "N/A", 19)


def test_preview_runs_the_recipe(out, tmp_path, capsys):
    assert run("preview", out, "--recipe", "--option", "size=32", "-o", tmp_path / "a.png") == 0
    assert "Wrote 3 samples" in capsys.readouterr().out


def test_the_default_fits_the_image_into_a_square(out):
    [batch] = batches(recipes.coco(out, size=32, train=False).batch(3))
    assert (batch["image"].shape, batch["image"].max()) == ((3, 3, 32, 32), 1)
    empty, _, both = sorted(batch["target"], key=lambda target: target["image_id"])
    assert both["boxes"].tolist() == [[2, 4, 12, 12], [20, 10, 28, 22]]
    assert (both["labels"].tolist(), both["source_size"]) == ([3, 18], (HEIGHT, WIDTH))
    assert torch.equal(masks_to_boxes(both["masks"]) + torch.tensor([0, 0, 1, 1]), both["boxes"])
    assert (empty["boxes"].shape, empty["masks"].shape) == ((0, 4), (0, 32, 32))


@pytest.mark.parametrize("own", [False, True])
def test_boxes_labels_and_masks_follow_the_image(out, own):
    steps = [v2.RandomCrop(20), v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.ToImage()]
    data = recipes.coco(out, size=WIDTH, transform=v2.Compose(steps) if own else None)
    [batch] = batches(data.repeat(12).batch(36))
    assert len(batch["image"].unique(dim=0)) >= (12 if own else 5)
    for image, target in zip(batch["image"], batch["target"], strict=True):
        drawn = image[:2] > 0
        visible = drawn.flatten(1).any(1)
        assert torch.equal(target["labels"], torch.tensor([3, 18])[visible])
        assert torch.equal(target["masks"].bool(), drawn[visible])
        corners = masks_to_boxes(drawn[visible]) + torch.tensor([0, 0, 1, 1])
        assert torch.equal(target["boxes"], corners)


def comparable(sample):
    target = {name: np.asarray(value).tobytes() for name, value in sample["target"].items()}
    return sample | {"target": target}


def test_the_promises_hold(out):
    data = recipes.coco(out, size=16).repeat(7).map(comparable)
    check_promises(lambda size: data.batch(global_size=size), list("012") * 7)


def test_crowds_and_masks_are_optional(out):
    data = recipes.coco(out, size=WIDTH, crowd=True, masks=False, train=False)
    [target] = [sample["target"] for sample in data if sample["__key__"] == "2"]
    assert ("masks" in target, target["boxes"][2].tolist()) == (False, [0, 0, WIDTH, HEIGHT])


def test_masks_are_those_of_pycocotools():
    chance = np.random.default_rng(0)
    for density in 0.001, 0.5, 0.99:
        pixels = np.asfortranarray(chance.random((HEIGHT, WIDTH)) < density, np.uint8)
        assert (mask_of({"segmentation": run_lengths(pixels)}, WIDTH, HEIGHT) == pixels).all()


def pack_turned(root, photos, *flags):
    """Each photo is its orientation, what its box was drawn on, and what its entry's size is of."""
    document = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "patch"}]}
    for number, (orientation, drawn_on, sized) in enumerate(photos):
        stored = Image.fromarray(255 * filled((50, 4, 12, 10)))
        stored.save(path := write(root / "images" / f"{number}.png", ""), exif=exif(orientation))
        views = {"stored": stored, "upright": ImageOps.exif_transpose(Image.open(path))}
        left, top, right, bottom = views[drawn_on].getbbox()
        box = {"bbox": [left, top, right - left, bottom - top], "category_id": 1}
        document["annotations"].append(box | {"image_id": number})
        sides = zip(("width", "height"), views[sized].size, strict=True) if sized else ()
        document["images"].append({"id": number, "file_name": path.name, **dict(sides)})
    return pack_coco(root, document, *flags)


def boxes_fit(out):
    for sample in recipes.coco(out, size=WIDTH, train=False):
        corners = masks_to_boxes(sample["image"][:1] > 0) + torch.tensor([0, 0, 1, 1])
        yield torch.equal(sample["target"]["boxes"], corners)


@pytest.mark.parametrize("way", ["stored", "upright"])
@pytest.mark.parametrize("has_sizes", [True, False])
def test_sideways_photos_show_how_the_others_were_annotated(tmp_path, way, has_sizes):
    assert pack_turned(tmp_path, [(n, way, has_sizes and way) for n in range(1, 9)]) == 0
    assert list(boxes_fit(tmp_path / "out")) == [True] * 8


def test_boxes_outweigh_a_size_that_is_the_stored_one(tmp_path):
    assert pack_turned(tmp_path, [(n, "upright", "stored") for n in (3, 6, 8)]) == 0
    assert list(boxes_fit(tmp_path / "out")) == [True] * 3


@pytest.mark.parametrize("way", ["stored", "upright"])
@pytest.mark.parametrize("others", [[], [(6, "stored", "stored"), (6, "upright", "upright")]])
def test_an_upside_down_photo_that_nothing_explains_needs_the_flag(tmp_path, capsys, way, others):
    photos = [(3, way, way), *others]
    assert pack_turned(tmp_path, photos) == 1
    assert "--drawn-on upright" in capsys.readouterr().err
    assert pack_turned(tmp_path, photos, "--drawn-on", way) == 0
    assert all(boxes_fit(tmp_path / "out"))


def labels_of(out, **options):
    data = recipes.coco(out, **{"size": 16, "train": False} | options)
    return sorted(label for sample in data for label in sample["target"]["labels"].tolist())


def test_numbers_written_as_text_lose_no_object(tmp_path):
    document = make_coco(tmp_path)
    for entry in document["images"]:
        entry |= {"width": str(WIDTH), "height": float(HEIGHT)}
    for each in document["annotations"]:
        each |= {name: str(each.get(name, 0)) for name in ("image_id", "category_id", "iscrowd")}
    assert pack_coco(tmp_path, document) == 0
    assert labels_of(tmp_path / "out") == [3, 3, 18]


def test_small_objects_and_masks_with_an_empty_box_stay(tmp_path):
    document = make_coco(tmp_path)
    document["annotations"][0]["bbox"] = [0, 0, 0, 0]
    document["annotations"][1]["bbox"] = [5, 5, 2, 2]
    assert pack_coco(tmp_path, document) == 0
    assert labels_of(tmp_path / "out") == [3, 3, 18]


@pytest.mark.parametrize(
    ("plain", "meaning", "count"),
    [(0, None, 4), (0, "crowds", 0), (1, "objects", 4), (1, "crowds", 1)],
)
def test_marks_of_crowds_on_most_objects(tmp_path, capsys, plain, meaning, count):
    document = make_coco(tmp_path)
    for each in document["annotations"][plain:]:
        each["iscrowd"] = 1
    if plain:
        assert pack_coco(tmp_path, document) == 1
        assert "--iscrowd objects" in capsys.readouterr().err
    assert pack_coco(tmp_path, document, *(["--iscrowd", meaning] if meaning else [])) == 0
    assert len(labels_of(tmp_path / "out")) == count


def test_files_with_other_categories_are_not_mixed(out, tmp_path):
    document = make_coco(tmp_path)
    document["categories"][0]["name"] = "fox"
    assert pack_coco(tmp_path, document) == 0
    mixed = wdsload.mix([recipes.coco(each, size=16) for each in (out, tmp_path / "out")])
    for data in mixed, recipes.coco([out, tmp_path / "out"], size=16):
        with pytest.raises(wdsload.UsageError, match=r"class 18 is 'dog' .* but 'fox'"):
            data[0]
    assert len(list(mixed.map(dict))) == 6


def test_a_zip_of_images_and_a_val_split(tmp_path):
    document = make_coco(tmp_path)
    shutil.make_archive(tmp_path / "images", "zip", tmp_path, "images")
    flags = "--val", tmp_path / "a.json", tmp_path / "images"
    assert pack_coco(tmp_path, document, *flags, images="images.zip") == 0
    train, val = (read_samples(tmp_path / "out", split) for split in ("train", "val"))
    assert list(train.values()) == list(val.values()) and not train.keys() & val.keys()


@pytest.mark.parametrize(
    ("table", "change", "cause"),
    [
        ("images", {"width": 128}, "it is 64x48, but its annotations are for 128x48"),
        ("images", {"file_name": "gone.png"}, "gone.png: it is not in"),
        ("annotations", {"category_id": 4}, "no category has the id 4"),
        ("annotations", {"bbox": [70, 2, 3, 4]}, "lies wholly outside"),
        ("annotations", {"bbox": [1, 2, 3]}, "bbox must be"),
        ("annotations", {"bbox": [1, 2, float("nan"), 4]}, "bbox must be"),
        ("annotations", {"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, "polygons must be"),
        ("annotations", {"segmentation": {"size": [1, 1], "counts": [1]}}, "the size [48, 64]"),
        ("annotations", {"segmentation": {"size": [48, 64], "counts": "5"}}, "do not add up"),
    ],
)
def test_a_bad_sample_is_named_or_left_out(tmp_path, capsys, table, change, cause):
    document = make_coco(tmp_path)
    document[table][1] |= change
    assert pack_coco(tmp_path, document) == 1
    said = capsys.readouterr().err
    assert "gone" in cause or "does not list" not in said
    assert cause in said and not (tmp_path / "out").exists()
    assert pack_coco(tmp_path, document, "--on-error", "skip") == 0
    assert len(read_samples(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"annotations": [{"image_id": 1, "segments_info": []}]}, "is a panoptic file"),
        ({"annotations": [{"image_id": 1, "bbox": [0.1, 0.1, 0.5, 1]}]}, "shares of the image"),
        ({"categories": None}, "no COCO file of boxes or masks"),
        ({"images": [{"id": 1}, {"id": 1}]}, "two of its images have the id 1"),
        ({"images": [{"id": "x", "file_name": "1.png"}]}, "no image has the id of any annotation"),
        ({"images": [{"id": 1, "file_name": "a.png"}]}, "holds none of the images"),
    ],
)
def test_faulty_files(tmp_path, capsys, change, cause):
    assert pack_coco(tmp_path, make_coco(tmp_path) | change) == 1
    assert cause in capsys.readouterr().err

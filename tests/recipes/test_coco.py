"""COCO, from the files to the batches."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as reference
from torchvision.ops import masks_to_boxes
from torchvision.transforms import v2

from tests.support.packing import read_metadata, read_samples, run
from tests.support.promises import check_promises
from tests.support.raw_sources import write
from tests.support.recipe_checks import batches
from wdsload import recipes
from wdsload.pack.coco_annotations import mask_of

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


def test_annotations_of_a_photo_as_stored_ignore_its_orientation(tmp_path):
    document = make_coco(tmp_path, 2)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(tmp_path / "images" / "1.png").copy().save(tmp_path / "images" / "1.png", exif=exif)
    assert pack_coco(tmp_path, document) == 0
    data = recipes.coco(tmp_path / "out", size=WIDTH, train=False)
    [sample] = [sample for sample in data if sample["__key__"] == "1"]
    assert torch.equal(sample["target"]["masks"][0].bool(), sample["image"][0] > 0)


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
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert pack_coco(tmp_path, document, "--on-error", "skip") == 0
    assert len(read_samples(tmp_path / "out")) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"categories": None}, "no COCO file of boxes or masks"),
        ({"images": [{"id": 1}, {"id": 1}]}, "two of its images have the id 1"),
        ({"images": [{"id": "1", "file_name": "1.png"}]}, "no image has the id of any annotation"),
        ({"images": [{"id": 1, "file_name": "a.png"}]}, "holds none of the images"),
    ],
)
def test_faulty_files(tmp_path, capsys, change, cause):
    assert pack_coco(tmp_path, make_coco(tmp_path) | change) == 1
    assert cause in capsys.readouterr().err

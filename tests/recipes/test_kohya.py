from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.raw_sources import (
    GREY_STEP,
    captioned,
    pack,
    write,
    write_config,
    write_image,
    write_video,
)
from tests.support.recipe_checks import area_average, batches, column
from wdsload import recipes
from wdsload.errors import DataError
from wdsload.transforms import character_tokenizer

STILLS = {"image_directory": "stills"}
CLIPS = {"video_directory": "clips", "resolution": [32, 16]}


def packed(root, *datasets, flags=(), **general):
    return pack("kohya", write_config(root / "c.toml", *datasets, **general), root / "out", *flags)


def levels(image):
    return (image.permute(1, 2, 0).numpy() + 1) * 127.5


def frame_numbers(clip):
    return ((clip.mean((0, 2, 3)) + 1) * 127.5 / GREY_STEP).round().int().tolist()


@pytest.mark.parametrize(
    ("size", "options", "resized", "box", "resampling"),
    [
        ((640, 480), {"enable_bucket": True}, (299, 224), (5, 0, 293, 224), "area"),
        ((200, 150), {"enable_bucket": True}, (299, 224), (5, 0, 293, 224), "lanczos"),
        (
            (200, 150),
            {"enable_bucket": True, "bucket_no_upscale": True},
            *((192, 144), (0, 0, 192, 144), "area"),
        ),
        ((256, 100), {}, (655, 256), (199, 0, 455, 256), "lanczos"),
        ((512, 601), {}, (256, 301), (0, 22, 256, 278), "area"),
    ],
)
def test_resize_and_crop(tmp_path, size, options, resized, box, resampling):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    noise.save(captioned(write(tmp_path / "stills" / "a.png", ""), "A cat"))
    [batch] = batches(recipes.kohya(packed(tmp_path, STILLS, resolution=256, **options)))
    marks = {"__key__", "__valid__", "__bucket__"}
    assert batch.keys() == marks | {"image", "text", "original_size", "crop_top_left"}
    assert batch["original_size"].tolist() == [[size[1], size[0]]]
    assert batch["crop_top_left"].tolist() == [[box[1], box[0]]]
    assert (batch["text"], batch["image"].dtype) == (["A cat"], torch.float32)
    if resampling == "area":
        expected = area_average(noise, resized)
    else:
        expected = np.asarray(noise.resize(resized, Image.LANCZOS))
    left, top, right, bottom = box
    assert np.abs(levels(batch["image"][0]) - expected[top:bottom, left:right]).mean() < 1


def test_the_bucket_follows_the_upright_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (640, 480)).save(
        captioned(write(tmp_path / "stills" / "a.jpg", "")), exif=exif
    )
    out = packed(tmp_path, STILLS, resolution=256, enable_bucket=True)
    assert column(recipes.kohya(out), "image")[0].shape == (3, 288, 224)


@pytest.mark.parametrize(
    ("options", "starts", "length"),
    [
        ({}, [0], 9),
        ({"target_frames": [1]}, [0], 1),
        ({"frame_extraction": "chunk"}, [0, 9], 9),
        ({"frame_extraction": "slide", "frame_stride": 4}, [0, 4, 8], 9),
        ({"frame_extraction": "uniform", "frame_sample": 3}, [0, 5, 11], 9),
        ({"frame_extraction": "full"}, [0], 17),
        ({"frame_extraction": "full", "max_frames": 6}, [0], 5),
    ],
)
def test_windows(tmp_path, options, starts, length):
    captioned(write_video(tmp_path / "clips" / "v.mp4", 20))
    out = packed(tmp_path, CLIPS | {"target_frames": [10], "batch_size": 4} | options)
    [batch] = batches(recipes.kohya(out, train=False))
    assert batch.keys() == {"__key__", "__valid__", "__bucket__", "video", "frame_start", "text"}
    assert batch["video"].shape == (len(starts), 3, length, 16, 32)
    assert batch["video"].is_contiguous()
    assert (batch["frame_start"].dtype, batch["frame_start"].tolist()) == (torch.int64, starts)
    assert [frame_numbers(clip) for clip in batch["video"]] == [
        list(range(start, start + length)) for start in starts
    ]
    assert len(set(batch["__key__"])) == len(starts)
    assert batch["text"] == ["v"] * len(starts)


@pytest.mark.parametrize(
    ("flags", "windows"),
    [((), [[0, 2, 3, 4, 5], [4, 5, 7, 8, 9]]), (("--target-fps", 15), [[0, 2, 4, 6, 8]])],
)
def test_the_frame_rate_holds_for_video_and_control(tmp_path, flags, windows):
    captioned(write_video(tmp_path / "clips" / "v.mp4", 10))
    write_video(tmp_path / "guides" / "v.mkv", 30, (48, 64))
    options = {"source_fps": 30, "target_frames": [5], "control_directory": "guides"}
    slide = {"frame_extraction": "slide", "frame_stride": 3}
    data = recipes.kohya(packed(tmp_path, CLIPS | options | slide, flags=flags), train=False)
    for name in "video", "control":
        assert [frame_numbers(clip) for clip in column(data, name)] == windows


def test_a_short_control_repeats_its_last_frame(tmp_path):
    captioned(write_video(tmp_path / "clips" / "v.mp4", 5))
    for number in range(3):
        write_image(tmp_path / "guides" / "v" / f"{number}.png", color=(number * GREY_STEP,) * 3)
    out = packed(tmp_path, CLIPS | {"target_frames": [5], "control_directory": "guides"})
    [batch] = batches(recipes.kohya(out))
    assert batch["control"].shape == batch["video"].shape
    assert frame_numbers(batch["control"][0]) == [0, 1, 2, 2, 2]


def test_a_folder_of_frames_is_a_video_whatever_the_size_of_its_control(tmp_path):
    for number in range(5):
        write_image(tmp_path / "frames" / f"{number}.png", (64, 32), (number * GREY_STEP,) * 3)
    write_video(tmp_path / "guide.mp4", 1, (16, 64))
    line = '{"video_path": "frames", "caption": "a", "control_path": "guide.mp4"}'
    write(tmp_path / "v.jsonl", line)
    dataset = {"video_jsonl_file": "v.jsonl", "target_frames": [5], "resolution": 64}
    [clip] = column(recipes.kohya(packed(tmp_path, dataset, enable_bucket=True)), "video")
    assert (clip.shape, frame_numbers(clip)) == ((3, 5, 48, 80), [0, 1, 2, 3, 4])


def test_an_image_control_is_cut_from_its_own_size(tmp_path):
    captioned(write_image(tmp_path / "stills" / "a.png", (64, 64)))
    guide = write_image(tmp_path / "guides" / "a.bmp", (128, 64), seed=1)
    out = packed(tmp_path, STILLS | {"control_directory": "guides"}, STILLS, resolution=32)
    controlled, bare = sorted(batches(recipes.kohya(out)), key=lambda batch: batch["__key__"])
    expected = Image.open(guide).resize((64, 32), Image.BOX).crop((16, 0, 48, 32))
    assert np.abs(levels(controlled["control"][0]) - expected).mean() < 1
    assert "control" not in bare


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    for number in range(7):
        size = (90, 30) if number < 2 else (40, 40)
        captioned(write_image(root / "stills" / f"s{number}.png", size, seed=number))
    captioned(write_video(root / "clips" / "long.mp4", 11))
    captioned(write_video(root / "clips" / "short.mp4", 3))
    chunks = CLIPS | {"target_frames": [5, 9], "frame_extraction": "chunk", "batch_size": 2}
    unusable = CLIPS | {"target_frames": [13]}
    datasets = STILLS | {"num_repeats": 3}, unusable, STILLS, chunks
    return packed(root, *datasets, resolution=64, enable_bucket=True, batch_size=4)


def group(batch):
    [dataset] = {key.partition("_")[0] for key in batch["__key__"]}
    return dataset, tuple(batch["image" if "image" in batch else "video"].shape[2:])


def test_batches_hold_one_dataset_bucket_and_length(mixed):
    def sizes(**options):
        found = {}
        for batch in batches(recipes.kohya(mixed, **options)):
            found.setdefault(group(batch), []).append(len(batch["text"]))
        return {name: sorted(counts) for name, counts in found.items()}

    assert sizes() == {
        ("0", (64, 64)): [3, 4, 4, 4],
        ("0", (32, 128)): [2, 4],
        ("2", (64, 64)): [1, 4],
        ("2", (32, 128)): [2],
        ("3", (5, 16, 32)): [2],
        ("3", (9, 16, 32)): [1],
    }
    assert sizes(train=False)["0", (64, 64)] == [1, 4]
    assert sorted(n for counts in sizes(drop_last=True).values() for n in counts) == [2] + [4] * 5
    assert Counter(Counter(column(recipes.kohya(mixed), "__key__")).values()) == {3: 7, 1: 10}


def test_the_groups_are_shuffled_together_each_epoch(mixed):
    with recipes.kohya(mixed).load(workers=0) as loader:
        first, second = ([group(batch) for batch in loader] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second)
    assert [group(batch) for batch in batches(recipes.kohya(mixed, seed=1))] != first


@pytest.mark.parametrize("world_size", [2, 3])
def test_all_ranks_have_the_same_bucket_at_each_step(mixed, world_size):
    data = recipes.kohya(mixed)
    ranks = [batches(data, rank=rank, world_size=world_size) for rank in range(world_size)]
    assert len({tuple((group(b), len(b["text"])) for b in rank) for rank in ranks}) == 1
    rows = [
        pair
        for rank in ranks
        for b in rank
        for pair in zip(b["__key__"], b["__valid__"], strict=True)
    ]
    assert sorted(key for key, valid in rows if valid) == sorted(column(data, "__key__"))


def test_planning_reads_no_media(mixed, tmp_path):
    for path in mixed.iterdir():
        content = path.read_bytes()
        write(tmp_path / path.name, bytes(len(content)) if path.suffix == ".tar" else content)
    with recipes.kohya(tmp_path).load(workers=0) as loader:
        assert len(loader) == 11


def test_a_damaged_video_is_named_or_replaced_within_its_bucket(tmp_path):
    captioned(write_video(tmp_path / "clips" / "a.mp4", 5))
    video = captioned(write_video(tmp_path / "clips" / "b.mp4", 6)).read_bytes()
    captioned(write_image(tmp_path / "stills" / "c.png"))
    out = packed(tmp_path, CLIPS | {"target_frames": [5]}, STILLS, resolution=16)
    shard = out / "train-000000.tar"
    shard.write_bytes(shard.read_bytes().replace(video, bytes(len(video))))
    with pytest.raises(DataError, match="0_b"):
        batches(recipes.kohya(out))
    skipping = batches(recipes.kohya(out, on_error="skip"))
    [substitute] = [batch for batch in skipping if not batch["__valid__"].all()]
    assert (len(skipping), substitute["video"].shape) == (3, (1, 3, 5, 16, 32))


def test_tokens(mixed):
    tokenizer = character_tokenizer(
        ["?", "<s>", "</s>", *"slong"], start="<s>", end="</s>", unknown="?"
    )
    for batch in batches(recipes.kohya(mixed, tokenizer=tokenizer, max_length=5)):
        expected = [1, 3, 0, 2] if "image" in batch else [1, 4, 5, 6, 2]
        assert batch["tokens"].tolist() == [expected] * len(batch["text"])
        assert batch["lengths"].tolist() == [len(expected)] * len(batch["text"])


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, [(32, 32), (32, 32)]),
        ({"no_resize_control": True}, [(192, 96), (32, 48)]),
        ({"flux_kontext_no_resize_control": True}, [(192, 96), (32, 48)]),
        ({"control_resolution": [96, 96]}, [(128, 64), (80, 112)]),
        ({"qwen_image_edit_control_resolution": 96}, [(128, 64), (80, 112)]),
        ({"control_resolution": 96, "no_resize_control": True}, [(128, 64), (32, 48)]),
    ],
)
def test_controls_have_the_sizes_asked_for_and_decide_the_bucket(tmp_path, options, sizes):
    for name in "abc":
        captioned(write_image(tmp_path / "stills" / f"{name}.png"))
        write_image(tmp_path / "guides" / f"{name}_0.png", (200, 100))
    for name in "ab":
        second = write_image(tmp_path / "guides" / f"{name}_1.png", (40, 50), seed=1)
    dataset = STILLS | {"control_directory": "guides"} | options
    out = packed(tmp_path, dataset, resolution=32, batch_size=4)
    one, two = sorted(batches(recipes.kohya(out)), key=lambda batch: len(batch["text"]))
    assert (one["text"], sorted(two["text"]), "control_1" in one) == (["c"], ["a", "b"], False)
    assert [two[name].shape[:1:-1] for name in ("control", "control_1")] == sizes
    assert two["__bucket__"] == (0, (32, 32), 1, tuple(sizes))
    if options.get("no_resize_control"):
        cropped = Image.open(second).crop((4, 1, 36, 49))
        assert np.abs(levels(two["control_1"][0]) - cropped).max() < 0.01

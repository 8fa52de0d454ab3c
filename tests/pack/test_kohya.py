import json
import math
from fractions import Fraction

import pytest

from tests.support.packing import read_metadata, read_samples
from tests.support.raw_sources import (
    captioned,
    counts,
    pack,
    refusal,
    texts,
    write,
    write_config,
    write_image,
    write_video,
)
from wdsload.pack.sources.kohya.rules import Settings, buckets

STILLS = {"image_directory": "stills"}
CLIPS = {"video_directory": "clips"}


@pytest.fixture
def root(tmp_path):
    captioned(write_image(tmp_path / "stills" / "a.png"))
    (tmp_path / "clips").mkdir()
    return tmp_path


def jsonl(path, *entries):
    return write(path, "\n".join(e if isinstance(e, str) else json.dumps(e) for e in entries))


def test_buckets():
    assert (len(buckets(256**2)), buckets(256**2)[0], buckets(256**2)[-1]) == (
        *(17, (128, 512), (512, 128)),
    )
    square = {"kind": "image", "resolution": (256, 256)}
    assert Settings(**square).bucket_for(640, 480) == (256, 256)
    assert Settings(**square, bucket_no_upscale=True).bucket_for(200, 150) == (256, 256)
    assert Settings(**square, enable_bucket=True).bucket_for(640, 480) == (288, 224)
    no_upscale = Settings(**square, enable_bucket=True, bucket_no_upscale=True)
    assert no_upscale.bucket_for(200, 150) == (192, 144)
    assert no_upscale.bucket_for(640, 480) == (288, 224)


def test_a_tie_between_buckets_goes_to_the_smaller_width():
    settings = Settings("image", resolution=(256, 256), enable_bucket=True)
    assert settings.bucket_for(16, 15) == (256, 256)  # halfway to 272x240


def test_the_frame_rate_example():
    settings = Settings("video", source_fps=30)
    assert settings.frame_numbers(0, settings.kept_count(10), 10) == [0, 2, 3, 4, 5, 7, 8, 9]
    assert Settings("video").frame_numbers(0, 5, 3) == [0, 1, 2, 2, 2]


@pytest.mark.parametrize("source", [12, 24, 25, 29.97, 30.0, 60, 240])
@pytest.mark.parametrize("target", ["16", "24", "24000/1001"])
def test_frames_stay_by_exact_arithmetic_and_none_is_doubled(source, target):
    settings = Settings("video", source_fps=source, target_fps=target)
    rate = Fraction(target) / Fraction(str(source))
    for stored in 1, 2, 7, 1003:
        stay = [i for i in range(stored) if math.floor(i * rate) > math.floor((i - 1) * rate)]
        assert settings.frame_numbers(0, settings.kept_count(stored), stored) == stay


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(0, 9)]),
        ({"frame_extraction": "chunk"}, [(0, 9), (9, 9)]),
        ({"frame_extraction": "slide", "frame_stride": 4}, [(0, 9), (4, 9), (8, 9)]),
        ({"frame_extraction": "uniform", "frame_sample": 3}, [(0, 9), (5, 9), (11, 9)]),
        ({"frame_extraction": "uniform"}, [(0, 9)]),
        ({"frame_extraction": "uniform", "frame_sample": 99}, [(n, 9) for n in range(12)]),
        ({"frame_extraction": "full"}, [(0, 17)]),
        ({"frame_extraction": "full", "max_frames": 8}, [(0, 5)]),
    ],
)
def test_windows(options, expected):
    assert Settings("video", target_frames=[9, 21], **options).windows(20) == expected


@pytest.mark.parametrize("name", ["config.toml", "config.json"])
def test_a_value_comes_from_the_dataset_then_general_then_the_default(root, capsys, name):
    captioned(write_video(root / "clips" / "v.mp4", 9))
    video = CLIPS | {"batch_size": 3, "target_frames": [10, 9, 1], "cache_directory": "unused"}
    config = write_config(root / name, STILLS | {"resolution": 64}, video, batch_size=2)
    out = pack("kohya", config, root / "out", "--target-fps", "16")
    stills, clips = read_metadata(out)["datasets"]
    assert (stills["resolution"], stills["batch_size"], stills["num_repeats"]) == ([64, 64], 2, 1)
    assert (clips["resolution"], clips["batch_size"]) == ([960, 544], 3)
    assert (clips["target_frames"], clips["target_fps"]) == ([1, 9], "16")
    assert "[10, 9, 1] are rounded down to [9, 9, 1]" in capsys.readouterr().err
    assert counts(out) == {"train": 2}
    assert read_samples(out)["1_v"]["mp4"] == (root / "clips" / "v.mp4").read_bytes()


@pytest.mark.parametrize("name", ["config.toml", "config.json"])
def test_all_faults_of_a_config_come_together_with_their_lines(root, capsys, name):
    config = write_config(
        root / name,
        STILLS | {"batch_sise": 2, "target_frames": [1], "num_repeats": 0},
        CLIPS | {"num_repeats": True, "frame_extraction": "tail", "source_fps": "30"},
        STILLS | CLIPS,
        {"image_directory": "gone", "resolution": [64]},
        max_frames=9,
    )
    said = refusal(capsys, "kohya", config, root / "out")
    lines = config.read_text().splitlines()
    for table, key, nth, cause in [
        ("general", "max_frames", 0, "'max_frames' belongs in a dataset"),
        ("datasets[0]", "batch_sise", 0, "unknown key 'batch_sise'. Did you mean 'batch_size'?"),
        ("datasets[0]", "target_frames", 0, "'target_frames' is for video"),
        ("datasets[0]", "num_repeats", 0, "'num_repeats' must be"),
        ("datasets[1]", "num_repeats", 1, "'num_repeats' must be"),
        ("datasets[1]", "frame_extraction", 0, "'frame_extraction' must be one of"),
        ("datasets[1]", "source_fps", 0, "'source_fps' must be"),
        ("datasets[3]", "resolution", 0, "'resolution' must be"),
        ("datasets[3]", "image_directory", 2, "'image_directory': there is no folder 'gone'"),
    ]:
        line = [number for number, text in enumerate(lines, 1) if key in text][nth]
        assert f"{name}, line {line}, {table}: {cause}" in said
    assert "datasets[2]: it needs exactly one" in said


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("c.yaml", "", ".toml or .json"),
        ("c.toml", "", "'datasets' must be a list"),
        ("c.toml", "[[dataset]]", "Did you mean 'datasets'?"),
        ("c.toml", '[[datasets]]\nimage_directory = "D:\\data"', "line 2"),
        ("c.toml", "[[datasets]]\n[[datasets.subsets]]", "needs 'image_dir' or"),
        ("c.toml", "[[datasets]]\nflip_aug = true", "'flip_aug' is a key of sd-scripts"),
        ("c.toml", "[[datasets]]\nmask_resolution = 1", "'mask_resolution'. The keys are"),
        ("c.json", '{"datasets": [], "datasets": []}', "given twice"),
        ("c.json", "[]", "one object"),
        ("c.toml", '[[datasets]]\nvideo_directory = "clips"', "no samples"),
    ],
)
def test_faulty_configs(root, capsys, name, content, cause):
    assert cause in refusal(capsys, "kohya", write(root / name, content), root / "out")


def test_files_saved_on_windows(root):
    write(root / "stills" / "b.CAPTION", "\ufeff Two\r\nlines \r\n")
    (root / "stills" / "a.png").rename(root / "stills" / "b.PNG")
    text = (
        "\ufeff[[datasets]]\r\nimage_directory = '.\\stills'\r\ncaption_extension = 'caption'\r\n"
    )
    out = pack("kohya", write(root / "C.TOML", text), root / "out")
    assert texts(out) == {"b.PNG": "Two\nlines"}


def test_a_path_is_tried_beside_the_config_then_in_the_working_directory(root, monkeypatch):
    config = write_config(root / "configs" / "c.toml", STILLS)
    monkeypatch.chdir(root)
    assert list(texts(pack("kohya", config, root / "first"))) == ["a.png"]
    captioned(write_image(root / "configs" / "stills" / "near.png"))
    assert list(texts(pack("kohya", config, root / "second"))) == ["near.png"]


def test_files_with_one_stem_are_all_kept(root):
    for kind in "jpg", "jpeg", "webp", "bmp", "avif":
        write_image(root / "stills" / f"a.{kind}")
    out = pack("kohya", write_config(root / "c.toml", STILLS, STILLS), root / "out")
    assert counts(out) == {"train": 12}


def test_bad_samples_come_together_and_a_short_video_is_named(root, capsys):
    write_image(root / "stills" / "bare.png")
    captioned(write_image(root / "stills" / "thin.png", (15, 40)))
    captioned(write(root / "clips" / "junk.mp4", "junk"))
    captioned(write_video(root / "clips" / "short.mp4", 5))
    video = CLIPS | {"target_frames": [5], "source_fps": 48}
    config = write_config(
        root / "c.toml", STILLS, video, enable_bucket=True, bucket_no_upscale=True
    )
    said = refusal(capsys, "kohya", config, root / "out")
    for part in "3 bad samples", "bare.txt is missing", "thin.png: it is 15x40", "junk.mp4":
        assert part in said
    assert "short.mp4 is too short and gives no sample: it has 3 frames" in said
    out = pack("kohya", config, root / "out", "--on-error", "skip")
    assert sorted(texts(out)) == ["a.png", "short.mp4"]


def test_a_control_is_the_same_name_then_a_folder_then_the_same_stem(root, capsys):
    for name in "abc":
        captioned(write_video(root / "clips" / f"{name}.mp4", 1))
        write_video(root / "guides" / f"{name}.mkv", 1)
    for name in "ab":
        write_image(root / "guides" / name / "0.png")
    write_video(root / "guides" / "a.mp4", 1)
    config = write_config(root / "c.toml", CLIPS | {"control_directory": "guides"})
    found = read_samples(pack("kohya", config, root / "out"))
    controls = {key: field for key in found for field in found[key] if "." in field}
    assert controls == {"0_a": "control.mp4", "0_b": "control.zip", "0_c": "control.mkv"}
    (root / "guides" / "c.mkv").unlink()
    assert "no control named c" in refusal(capsys, "kohya", config, root / "again")


def test_jsonl_paths_are_relative_to_their_file_and_may_be_folders(root):
    write_image(root / "frames" / "0.png")
    write_video(root / "clips" / "v.mp4", 1)
    first = json.dumps(
        {"video_path": "../frames", "caption": "é", "control_path": "../clips/v.mp4"}
    )
    second = {"video_path": "../clips/v.mp4", "caption": "", "control_path": "../frames"}
    jsonl(root / "lists" / "v.jsonl", f"\ufeff{first}\r", " \r", second)
    config = write_config(root / "c.toml", {"video_jsonl_file": "lists/v.jsonl"})
    out = pack("kohya", config, root / "out")
    assert texts(out) == {"../frames": "é", "../clips/v.mp4": ""}
    assert sorted(sorted(record) for record in read_samples(out).values()) == [
        ["control.mp4", "json", "txt", "zip"],
        ["control.zip", "json", "mp4", "txt"],
    ]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_jsonl_file_may_be_one_list(root, indent):
    lines = [{"image_path": "stills/a.png", "caption": caption} for caption in "ab"]
    (root / "a.jsonl").write_text(json.dumps(lines, indent=indent))
    out = pack("kohya", write_config(root / "c.toml", {"image_jsonl_file": "a.jsonl"}), root / "o")
    assert sorted(record["txt"] for record in read_samples(out).values()) == [b"a", b"b"]


def test_bad_jsonl_lines_are_named_together(root, capsys):
    good = {"image_path": "stills/a.png", "caption": "a", "control_path": "stills/a.png"}
    jsonl(
        root / "i.jsonl",
        good,
        "{broken",
        good | {"image_path": "gone.png"},
        good | {"caption": 7},
        good | {"control_path": None},
        {"video_path": "stills/a.png", "caption": "a"},
        good | {"image_path": "stills/a.txt"},
    )
    config = write_config(root / "c.toml", {"image_jsonl_file": "i.jsonl"})
    said = refusal(capsys, "kohya", config, root / "out")
    causes = ["JSON", "gone.png", "'caption'", "all or none", "'image_path'", "no image file"]
    for line, cause in enumerate(causes, 2):
        assert cause in next(text for text in said.split("\n") if f"i.jsonl, line {line}:" in text)
    assert counts(pack("kohya", config, root / "out", "--on-error", "skip")) == {"train": 1}


def test_jsonl_keys_match_in_any_case_and_a_misnamed_control_is_refused(root, capsys):
    line = {"Image_Path": "stills/a.png", "CAPTION": "A cat", "control_paths": "stills/a.png"}
    jsonl(root / "a.jsonl", line)
    config = write_config(root / "c.toml", {"image_jsonl_file": "a.jsonl"})
    assert "line 1: the file under 'control_paths'" in refusal(
        capsys, "kohya", config, root / "out"
    )
    jsonl(root / "a.jsonl", line | {"control_paths": None, "control_type": "depth"})
    assert texts(pack("kohya", config, root / "out")) == {"stills/a.png": "A cat"}
    jsonl(root / "a.jsonl", line | {"caption": "A dog"})
    assert "differ only in letter case" in refusal(capsys, "kohya", config, root / "other")


def stored_controls(record):
    return {field.partition(".")[0]: data for field, data in record.items() if "." in field}


@pytest.mark.parametrize(
    "keys",
    [
        ("control_path_0", "control_path_1", "control_path_2"),
        ("control_path_0000", "control_path_0001", "control_path_0002"),
        ("control_path", "control_path_2", "Control_Path_10"),
    ],
)
def test_every_control_of_a_jsonl_line_is_stored_in_order(root, capsys, keys):
    files = [write_image(root / f"{n}.png", seed=n) for n in range(3)]
    controls = {key: file.name for key, file in reversed(list(zip(keys, files, strict=True)))}
    jsonl(root / "a.jsonl", {"image_path": "stills/a.png", "caption": "a", **controls})
    out = pack("kohya", write_config(root / "c.toml", {"image_jsonl_file": "a.jsonl"}), root / "o")
    [record] = read_samples(out).values()
    names = "control", "control_1", "control_2"
    assert stored_controls(record) == {n: f.read_bytes() for n, f in zip(names, files, strict=True)}
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "names", [("a_0", "a_2"), ("a_0000", "a_0002"), ("a", "a_0"), ("a_9", "a_10")]
)
def test_numbered_controls_of_a_directory_are_stored_in_order(root, capsys, names):
    captioned(write_image(root / "stills" / "a_1.png"))
    first, second, other, _ = (
        write_image(root / "guides" / f"{name}.jpg", seed=n).read_bytes()
        for n, name in enumerate((*names, "a_1", "stray"))
    )
    config = write_config(root / "c.toml", STILLS | {"control_directory": "guides"})
    found = read_samples(pack("kohya", config, root / "out"))
    assert stored_controls(found["0_a"]) == {"control": first, "control_1": second}
    assert stored_controls(found["0_a_1"]) == {"control": other}
    assert "1 control(s) that go with no image: stray.jpg" in capsys.readouterr().err


def test_framepack_keys_are_kept_and_layers_are_refused_by_name(root, capsys):
    kept = {"fp_1f_clean_indices": [0, 10], "fp_1f_target_index": 1, "fp_1f_no_post": True}
    out = pack("kohya", write_config(root / "c.toml", STILLS | kept, STILLS), root / "out")
    assert [dataset.get("kept") for dataset in read_metadata(out)["datasets"]] == [kept, None]
    config = write_config(root / "c.toml", STILLS | {"multiple_target": True})
    assert "cannot honour 'multiple_target'" in refusal(capsys, "kohya", config, root / "other")


def test_a_directory_with_images_only_in_subfolders_is_refused(root, capsys):
    captioned(write_image(root / "deep" / "10_cats" / "a.png"))
    config = write_config(root / "c.toml", STILLS, {"image_directory": "deep"})
    assert "deep/10_cats" in refusal(capsys, "kohya", config, root / "out")


def test_empty_captions_are_packed_with_a_warning(root, capsys):
    write(root / "stills" / "a.txt", " \n")
    jsonl(root / "a.jsonl", {"image_path": "stills/a.png", "caption": ""})
    config = write_config(root / "c.toml", STILLS, {"image_jsonl_file": "a.jsonl"})
    pack("kohya", config, root / "out")
    assert capsys.readouterr().err.count("an empty caption in") == 2

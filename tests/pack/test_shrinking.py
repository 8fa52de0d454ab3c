"""`pack --transcode` and `--short-side`."""

import io
import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

import wdsload
from tests.support.films import decibels, film, frames_of, pattern, samples_of
from tests.support.packing import contents, make_tree, read_samples, run
from tests.support.raw_sources import pack, refusal


def only_sample(out):
    (sample,) = read_samples(out).values()
    return sample


def encoded(pixels, kind="PNG", turn=1, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    if turn != 1:
        options["exif"] = exif = Image.Exif()
        exif[0x0112] = turn
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


def described(data):
    with av.open(io.BytesIO(data)) as container:
        stream = container.streams.video[0]
        frame = next(container.decode(stream))
        colours = frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc
        return frame.width, frame.height, frame.rotation, stream.sample_aspect_ratio, colours


def test_transcoding_keeps_times_turn_shape_colours_and_sound(tmp_path):
    colours = {"colorspace": 1, "color_range": 2, "color_primaries": 1, "color_trc": 13}
    times = np.cumsum([0, *[40, 170, 90] * 12]).tolist()
    more = {"sound": "aac", "turn": 90, "sample_aspect_ratio": av.AVRational(4, 3), **colours}
    old = film(tmp_path / "in" / "a.mp4", times=times, **more).read_bytes()
    new = only_sample(pack("folder", tmp_path / "in", tmp_path / "out", "--transcode"))["mp4"]
    assert new != old
    assert described(new) == described(old)
    np.testing.assert_array_equal(frames_of(new)[0], np.array(times) / 1000)
    assert decibels(frames_of(new)[1], frames_of(old)[1]) > 33
    np.testing.assert_array_equal(samples_of(new), samples_of(old))


@pytest.mark.parametrize(
    ("name", "codec", "more"),
    [
        ("a.avi", "libx264", {"sound": "pcm_s16le"}),
        ("a.webm", "libvpx", {"size": (63, 47), "sound": "libopus"}),
        ("a.mkv", "ffv1", {"pix_fmt": "bgr0"}),
        ("a.mkv", "ffv1", {"pix_fmt": "gray"}),
        ("a.mkv", "ffv1", {"pix_fmt": "yuv422p10le"}),
        ("a.avi", "mjpeg", {"pix_fmt": "yuvj420p"}),
    ],
)
def test_any_video_becomes_an_mp4_of_the_same_frames(tmp_path, name, codec, more):
    old = film(tmp_path / "in" / name, codec, {}, times=range(0, 1200, 100), **more).read_bytes()
    new = only_sample(pack("folder", tmp_path / "in", tmp_path / "out", "--transcode"))["mp4"]
    times, pixels = frames_of(new)
    np.testing.assert_allclose(times, np.arange(12) / 10, atol=1e-3)
    assert decibels(pixels, frames_of(old)[1]) > 33
    if "sound" in more:
        assert np.abs(samples_of(new)[:, :57600] - samples_of(old)[:, :57600]).max() < 1e-4


def test_a_real_video_keeps_its_size_and_quality(tmp_path, shared_data):
    old = (shared_data / "videos" / "wide_pixels.mp4").read_bytes()
    src = make_tree(tmp_path / "in", {"a.mp4": old})
    new = only_sample(pack("folder", src, tmp_path / "out", "--transcode"))["mp4"]
    assert len(new) <= 1.3 * len(old)
    assert decibels(frames_of(new)[1], frames_of(old)[1]) > 38


def test_only_larger_videos_shrink(tmp_path):
    film(tmp_path / "in" / "large.mp4", times=range(0, 500, 100), turn=90)
    small = film(tmp_path / "in" / "small.mp4", times=range(0, 500, 100), size=(64, 24))
    samples = read_samples(pack("folder", small.parent, tmp_path / "out", "--short-side", 24))
    assert samples["small"]["mp4"] == small.read_bytes()
    assert wdsload.Video(samples["large"]["mp4"])[:].shape == (5, 32, 24, 3)


@pytest.mark.parametrize(
    ("kind", "turn"),
    [*(("JPEG", turn) for turn in range(1, 9)), ("PNG", 6), ("WEBP", 8), ("TIFF", 6), ("BMP", 1)],
)
def test_a_photo_shrinks_as_in_pillow_and_stays_upright(tmp_path, kind, turn):
    old = encoded(pattern(0, (120, 80)), kind, turn)
    src = make_tree(tmp_path / "in", {f"a.{kind.lower()}": old})
    out = pack("folder", src, tmp_path / "out", "--short-side", 40)
    ((field, new),) = only_sample(out).items()
    size = (40, 60) if turn >= 5 else (60, 40)
    assert Image.open(io.BytesIO(new)).format == kind
    (sample,) = wdsload.open(out).decode(image=field).attach("width", "height")
    assert sample["image"].size == (sample["width"], sample["height"]) == size
    assert decibels(np.array(sample["image"]), np.array(upright(old).resize(size))) > 28


def test_small_photos_keep_their_bytes_and_large_ones_their_tiles(tmp_path):
    small, large = (encoded(pattern(0, size), "JPEG") for size in ((300, 40), (600, 80)))
    src = make_tree(tmp_path / "in", {"small.jpg": small, "large.jpg": large})
    assert (
        read_samples(pack("folder", src, tmp_path / "a", "--short-side", 40))["small"]["jpg"]
        == small
    )
    tiled = read_samples(pack("folder", src, tmp_path / "b", "--short-side", 40, "--tile-jpeg"))
    assert b"\xff\xdd" in tiled["large"]["jpg"]
    assert upright(tiled["large"]["jpg"]).size == (300, 40)


def test_masks_and_depth_take_the_nearest_pixel(tmp_path):
    random = np.random.default_rng(0)
    ids, depth = random.integers(0, 9, (90, 60), np.uint8), random.integers(0, 2**16, (90, 60))
    mask = Image.fromarray(ids)
    mask.putpalette(range(27))
    np.save(array := io.BytesIO(), depth / 7)
    files = {
        "in/a.jpg": encoded(pattern(0, (90, 60)), "JPEG", 6),
        "masks/a.png": encoded(mask),
        "depth/a.png": encoded(depth.astype(np.uint16)),
        "far/a.npy": array.getvalue(),
    }
    make_tree(tmp_path, files)
    flags = ["--masks", tmp_path / "masks", "--short-side", 20]
    flags += [f"--with={name}={tmp_path / name}" for name in ("depth", "far")]
    sample = only_sample(pack("folder", tmp_path / "in", tmp_path / "out", *flags))
    assert upright(sample["jpg"]).size == (20, 30)
    np.testing.assert_array_equal(upright(sample["mask.png"]), ids[1::3, 1::3])
    np.testing.assert_array_equal(upright(sample["depth.png"]), depth[1::3, 1::3])
    np.testing.assert_array_equal(np.load(io.BytesIO(sample["far.npy"])), depth[1::3, 1::3] / 7)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jpg", encoded(pattern(0, (30, 20)), "JPEG"), "it is 30x20, not 90x60"),
        ("a.png", encoded(pattern(0, (90, 60))), "a picture or labels"),
        ("a.xml", b"<box/>", "places in pixels"),
    ],
    ids=["size", "colours", "boxes"],
)
def test_a_paired_file_of_unknown_meaning_is_refused(tmp_path, capsys, name, data, cause):
    make_tree(tmp_path, {"in/a.jpg": encoded(pattern(0, (90, 60)), "JPEG"), f"x/{name}": data})
    flags = f"--with=x={tmp_path / 'x'}", "--short-side", 20, "--on-error", "skip"
    assert run("pack", "folder", tmp_path / "in", tmp_path / "out", *flags) == 2
    assert cause in capsys.readouterr().err


def test_a_second_camera_is_recoded_but_exact_values_are_not(tmp_path, capsys):
    times = range(0, 500, 100)
    film(tmp_path / "in/a.mp4", times=times)
    film(tmp_path / "wrist/a.webm", "libvpx", {}, times=times)
    depth = film(tmp_path / "depth/a.mkv", "ffv1", {}, times=times, pix_fmt="gray16le")
    wrist, deep = (f"--with={name}={tmp_path / name}" for name in ("wrist", "depth"))
    small = only_sample(pack("folder", tmp_path / "in", tmp_path / "a", wrist, "--short-side", 24))
    assert {wdsload.Video(small[name]).size for name in ("mp4", "wrist.mp4")} == {(32, 24)}
    quick = only_sample(pack("folder", tmp_path / "in", tmp_path / "b", wrist, deep, "--transcode"))
    assert ({*quick}, quick["depth.mkv"]) == ({"mp4", "wrist.mp4", "depth.mkv"}, depth.read_bytes())
    command = "folder", tmp_path / "in", tmp_path / "c", deep, "--short-side", 24
    assert run("pack", *command) == 2
    assert "its depth.mkv" in capsys.readouterr().err


@pytest.mark.parametrize("turn", [1, 6])
def test_cocos_objects_shrink_with_their_photo(tmp_path, turn):
    box = {"image_id": 1, "category_id": 1, "bbox": [30, 0, 30, 60], "area": 1800}
    outlines = [[30, 0, 60, 0, 60, 60, 30, 60]], {"size": [60, 90], "counts": [1800] * 3}
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 90, "height": 60}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [
            box | {"segmentation": each, "keypoints": [45, 30, 2]} for each in outlines
        ],
    }
    photo = encoded(pattern(0, (90, 60)), "JPEG", turn)
    make_tree(tmp_path, {"in/a.jpg": photo, "a.json": json.dumps(document)})
    paths = tmp_path / "a.json", tmp_path / "in", (out := tmp_path / "out")
    assert run("pack", "coco", *paths, "--short-side", 20) == 0
    first, _ = json.loads(only_sample(out)["json"])["annotations"]
    assert (first["area"], first["keypoints"]) == (200, [15, 10, 2])
    (sample,) = wdsload.recipes.coco(out, transform=lambda *both: both, train=False)
    assert sample["image"].size == (30, 20)
    assert sample["target"]["boxes"].tolist() == [[10, 0, 20, 20]] * 2
    assert sample["target"]["masks"].sum(1).tolist() == [[0] * 10 + [20] * 10 + [0] * 10] * 2
    assert sample["target"]["source_size"] == (60, 90)


def test_yolos_boxes_keep_their_share_of_the_photo(tmp_path):
    files = {
        "data.yaml": "train: images/train\nnames: [cat]\n",
        "images/train/a.jpg": encoded(pattern(0, (90, 60)), "JPEG"),
        "labels/train/a.txt": "0 0.5 0.5 0.2 0.5\n",
    }
    out = pack("folder", make_tree(tmp_path / "in", files), tmp_path / "out", "--short-side", 20)
    assert json.loads(only_sample(out)["json"])["annotations"][0]["bbox"] == [12, 5, 6, 10]


def test_what_cannot_be_shrunk_is_a_bad_sample(tmp_path, capsys):
    frames = [Image.fromarray(pattern(n, (90, 60))) for n in range(2)]
    files = {f"{n}.png": encoded(frames[0]) for n in range(5)}
    files["moving.gif"] = encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])
    src, out = make_tree(tmp_path / "in", files), tmp_path / "out"
    command = "pack", "folder", src, out, "--short-side", 20, "--max-count", 1, "--workers", 1
    assert run(*command) == 1
    assert "moving.gif: it has several frames" in capsys.readouterr().err
    for said in "continuing", "already holds this dataset":
        assert run(*command, "--on-error", "skip") == 0
        output = capsys.readouterr()
        assert said in output.err and "moving.gif" in output.err and "5 samples" in output.out
    rows = wdsload.open(out).table("key", "path").to_pylist()
    assert sorted(rows, key=str) == [{"key": str(n), "path": f"{n}.png"} for n in range(5)]
    assert sum(len(batch["png"]) for batch in wdsload.open(out).shuffle(0).batch(2).load()) == 5

    shutil.rmtree(out)
    assert run(*command) == 1
    other = "--short-side", 30, "--max-count", 1, "--on-error", "skip"
    assert contents(pack("folder", src, out, *other)) == contents(
        pack("folder", src, tmp_path / "b", *other)
    )


def test_a_flag_that_fits_nothing_is_refused(tmp_path, capsys):
    src = make_tree(tmp_path / "in", ["a.jpg"])
    assert "is for videos" in refusal(capsys, "folder", src, tmp_path / "out", "--transcode")

import gc
import io
import os
import zipfile
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import wdsload
from tests.ops.test_video import moving
from tests.support.chains import explained
from tests.support.images import encode
from tests.support.promises import check_promises
from tests.support.raw_sources import write_video
from wdsload import decoders, native
from wdsload.errors import DataError, StageError, UsageError

STEP = 6  # between the grey levels of frames
FLOATS = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4, 0.5, 0.6], [0.5] * 3)]


def numbered(milliseconds, kind="mp4", codec="libx264", size=(32, 24)):
    """Frame n appears at `milliseconds[n]`, and has the grey level n * STEP."""
    tick = Fraction(1, 25 if kind == "avi" else 1000)
    options = (
        {"x264-params": "keyint=8:bframes=3:b-adapt=0", "crf": "5"}
        if "264" in codec
        else {"qmax": "2"}
    )
    with av.open(file := io.BytesIO(), "w", kind) as out:
        stream = out.add_stream(codec, 25, options, width=size[0], height=size[1], time_base=tick)
        for number, time in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), number * STEP, np.uint8))
            frame.pts, frame.time_base = round(time / 1000 / tick), tick
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def zipped(count):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for n in range(count):
            archive.writestr(f"{n:02}.png", encode(Image.new("L", (32, 24), n * STEP), "PNG"))
    return file.getvalue()


def numbers_of(clip):
    return ((clip.float().mean((-3, -2, -1)) + 1) / STEP).round().int().tolist()


STEADY = numbered(range(0, 1600, 40))


@pytest.fixture
def opened(tmp_path_factory):
    def write(*videos, field="mp4"):
        with wdsload.ShardWriter(folder := tmp_path_factory.mktemp("shards")) as writer:
            for number, data in enumerate(videos):
                writer.write(
                    {"__key__": f"v{number}", "cls": number % 2} | ({field: data} if data else {})
                )
        return wdsload.open(folder)

    return write


def clips(data, *arguments, field="mp4", **options):
    return data.decode(video=(field, decoders.clip(*arguments, **options)), label="cls")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"fps": 5, "start": 0.1}, [2, 7, 12, 17]),
        ({"fps": 50, "start": 0}, [0, 0, 1, 1]),
        ({"fps": 5, "start": "center"}, [12, 17, 22, 27]),
        ({"fps": 1}, [0, 25, 39, 39]),
        ({"stride": 3, "start": 1}, [25, 28, 31, 34]),
        ({"stride": 3, "start": "center"}, [15, 18, 21, 24]),
        ({"stride": 15}, [0, 15, 30, 39]),
        ({}, [0, 13, 26, 39]),
        ({"start": 1.2}, [30, 33, 36, 39]),
    ],
)
@pytest.mark.parametrize(("kind", "codec"), [("mp4", "libx264"), ("avi", "mpeg4")])
def test_the_frames_of_a_clip(opened, options, expected, kind, codec):
    data = opened(numbered(range(0, 1600, 40), kind, codec))
    sample = clips(data, 4, times="at", **options)[0]
    assert type(sample["video"]) is tv_tensors.Video
    assert (sample["video"].dtype, sample["video"].shape) == (torch.uint8, (4, 3, 24, 32))
    assert numbers_of(sample["video"]) == expected
    assert sample["at"].tolist() == pytest.approx([number / 25 for number in expected])


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_times_are_right_at_a_variable_rate(opened, kind):
    stamps = [0, 10, 20, 30, 500, 510, 700, 1400, 1410, 1420, 1430, 1600]
    data = opened(numbered(stamps, kind))
    sample = clips(data, 7, fps=4, start=0, times="at")[0]
    assert numbers_of(sample["video"]) == [0, 3, 4, 6, 6, 6, 10]
    assert sample["at"].tolist() == pytest.approx([0, 0.03, 0.5, 0.7, 0.7, 0.7, 1.43])
    assert (data.decode(video="mp4")[0]["video"].times * 1000).tolist() == pytest.approx(stamps)


def test_times_that_the_container_rounded_lose_no_frame(opened):
    data = opened(numbered([round(n * 1000 / 30) for n in range(12)], "matroska"))
    assert numbers_of(clips(data, 12, fps=30, start=0)[0]["video"]) == [*range(12)]


@pytest.mark.parametrize("spacing", [{"stride": 12}, {"fps": 25 / 12}])
def test_a_random_clip_starts_wherever_it_fits_by_its_entrys_seed(opened, spacing):
    data = clips(opened(STEADY).repeat(32), 4, **spacing).shuffle(seed=1).batch(32)
    with data.load(workers=2) as loader, data.load(workers=0) as other:
        first, second = (numbers_of(batch["video"]) for _ in range(2) for batch in loader)
        assert first == numbers_of(other.batch_at(0)["video"]) != second
    assert {tuple(each) for each in first} == {tuple(range(n, 40, 12)) for n in range(4)}


def test_expand_gives_several_views(opened):
    views = opened(STEADY).expand(lambda _: [0, 0.5, 1])
    (batch,) = clips(views, 2, fps=5, start="variant", times="at").batch(3).load()
    assert numbers_of(batch["video"]) == [[0, 5], [12, 17], [25, 30]]
    assert batch["at"].shape == (3, 2)
    with pytest.raises(UsageError, match="variant to be seconds from 0, but one has none"):
        clips(opened(STEADY), 2, fps=5, start="variant")[0]


def test_a_fixed_start_past_the_end_gives_no_frozen_clip(opened):
    with pytest.raises(DataError, match="30, lies past its end"):
        clips(opened(STEADY), 2, fps=5, start=30)[0]


@pytest.mark.parametrize(
    ("variant", "error", "said"), [(-0.5, UsageError, "has -0.5"), (30, DataError, "past its end")]
)
def test_a_variant_outside_the_video_is_refused(opened, variant, error, said):
    with pytest.raises(error, match=said):
        clips(opened(STEADY).expand(lambda _: [variant]), 2, fps=5, start="variant")[0]


def test_two_cameras_start_together_and_two_views_of_one_do_not(tmp_path):
    with wdsload.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "a", "mp4": STEADY, "wrist.mp4": STEADY})
    clip, data = decoders.clip(2, stride=1), wdsload.open(tmp_path).repeat(8)
    named = {"top": ("mp4", clip), "again": ("mp4", clip), "wrist": ("wrist.mp4", clip)}
    (batch,) = data.decode(**named).batch(8).load()
    assert numbers_of(batch["wrist"]) == numbers_of(batch["top"]) != numbers_of(batch["again"])


def test_a_transform_of_a_video_without_a_clip_is_refused(opened):
    whole = opened(STEADY).decode(video="mp4")
    with pytest.raises(UsageError, match=r"would do nothing.*decoders\.clip"):
        whole.transform("video", v2.Resize(8))[0]
    first = whole.transform("video", lambda video: torch.from_numpy(video[0]).permute(2, 0, 1))
    assert first.transform("video", v2.Resize(6))[0]["video"].shape == (3, 6, 8)


def test_a_video_of_another_type_beside_the_named_one_is_told_with_its_cure(tmp_path):
    with wdsload.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "a", "mp4": STEADY, "mov": STEADY, "cls": 0})
        writer.write({"__key__": "b", "mov": STEADY, "cls": 0})
    with pytest.raises(DataError, match="write 'mp4;mov' in decode"):
        clips(wdsload.open(tmp_path), 2)[1]
    assert numbers_of(clips(wdsload.open(tmp_path), 2, field="mp4;mov")[1]["video"]) == [0, 39]


def test_a_zip_of_frames_has_clips_but_no_times(opened):
    data = opened(zipped(10), field="zip")
    assert numbers_of(clips(data, 4, field="zip")[0]["video"]) == [0, 3, 6, 9]
    centre = clips(data, 3, field="zip", stride=2, start="center").transform("video", v2.Resize(8))
    assert numbers_of(centre[0]["video"]) == [2, 4, 6]
    with pytest.raises(UsageError, match="Use stride"):
        clips(data, 3, field="zip", fps=2)[0]


def test_lists_optional_fields_and_late_decodes(opened):
    data, clip = opened(STEADY, None), decoders.clip(2, stride=9, start=0)
    assert numbers_of(data.decode(all=("*mp4", clip))[0]["all"][0]) == [0, 9]
    assert [each["v"] is None for each in data.decode(v=("mp4?", clip))] == [False, True]
    assert numbers_of(data.map(dict).decode(v=("mp4", clip))[0]["v"]) == [0, 9]


@pytest.mark.parametrize(
    "options",
    [
        {"frames": 0},
        {"frames": 2.5},
        {"fps": 0},
        {"stride": 1.5},
        {"fps": 2, "stride": 2},
        {"start": "middle"},
        {"start": -1},
        {"start": float("nan")},
        {"times": True},
        {"times": "label"},
    ],
)
def test_senseless_arguments_are_refused_at_once(opened, options):
    with pytest.raises(UsageError):
        clips(opened(STEADY), **{"frames": 4} | options)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """Their brightness changes, so that statistics of a frame are not those of the clip."""

    def wide(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    folder = tmp_path_factory.mktemp("scenes")
    frames = [frame // (n + 1) for n, frame in enumerate(moving(3, (96, 64)))]
    ways = [
        {},
        {"prepare": wide},
        {"prepare": lambda stream: stream.set_display_rotation(90)},
        {"options": {"pixel_format": "yuv420p10le"}},
        {"options": {"pixel_format": "yuv444p"}},
        {"options": {"pixel_format": "gray"}},
    ]
    with wdsload.ShardWriter(folder / "shards") as writer:
        for number, way in enumerate(ways):
            data = write_video(folder / "a.mp4", frames, **way).read_bytes()
            writer.write({"__key__": str(number), "mp4": data, "cls": number % 2})
    return clips(wdsload.open(folder / "shards"), 3)


@pytest.mark.parametrize(
    "steps",
    [
        [v2.Resize(40), v2.CenterCrop(33), v2.RandomHorizontalFlip(1), *FLOATS],
        [v2.CenterCrop((31, 45)), v2.RandomVerticalFlip(1), v2.Pad(2, {tv_tensors.Video: 9})],
        [v2.Resize((70, 110)), v2.ToImage(), v2.ToDtype({tv_tensors.Video: torch.float16})],
        [v2.ColorJitter(brightness=(1.3, 1.3))],
        [v2.ColorJitter(contrast=(0.5, 0.5))],
        [v2.ColorJitter(saturation=(1.4, 1.4))],
        [v2.ColorJitter(hue=(0.1, 0.1))],
        [v2.RandomAutocontrast(1)],
        [v2.RandomEqualize(1)],
        [v2.GaussianBlur(5, (1, 1))],
        [v2.RandomGrayscale(1), v2.Grayscale()],
        [v2.ToPureTensor(), v2.Grayscale()],
    ],
)
def test_a_compiled_chain_is_within_a_level_of_torchvisions(scenes, steps):
    compiled = scenes.transform("video", chain := v2.Compose(steps))
    assert "Python" not in explained(compiled)
    for plain, made in zip(scenes, compiled, strict=True):
        expected, made = chain(plain["video"]), made["video"]
        assert (type(made), made.dtype, made.shape) == (
            type(expected),
            expected.dtype,
            expected.shape,
        )
        level = 2 / 255 if made.dtype is torch.float32 else 1
        assert (made.float() - expected.float()).abs().max() <= 1.001 * level


def test_one_draw_serves_all_frames_and_threads_do_the_work(opened, tmp_path):
    still = write_video(tmp_path / "a.mp4", moving(1)).read_bytes()
    steps = [v2.RandomResizedCrop(24), v2.RandAugment(), v2.ColorJitter(0.4, 0.4, 0.4, 0.1)]
    steps += [*FLOATS, v2.RandomErasing(1, value="random")]
    data = clips(opened(still).repeat(8), 3).transform("video", v2.Compose(steps)).batch(8)
    with data.load(workers=2) as loader:
        assert "thread" in loader.explain()
        assert "process" not in loader.explain()
        (batch,) = loader
    assert (batch["video"] == batch["video"][:, :1]).all()
    assert len(batch["video"].flatten(1).unique(dim=0)) == 8


def test_without_the_kernel_a_clip_is_the_same(scenes, monkeypatch):
    data = scenes.transform("video", v2.CenterCrop(40))
    fast = [each["video"] for each in data]
    monkeypatch.setattr(native.extension, "why_missing", "a test says so")
    for made, slow in zip(fast, data, strict=True):
        assert (made.float() - slow["video"]).abs().mean() < 1.5


def test_your_code_gets_a_plain_video_and_mixers_take_the_batch(scenes):
    def own(clip):
        assert type(clip) is tv_tensors.Video
        return clip.transpose(0, 1)

    data = scenes.transform("video", v2.Compose([v2.Resize((8, 9)), *FLOATS, own]))
    data = data.batch(6).transform(("video", "label"), v2.MixUp(num_classes=2))
    (batch,) = data.load(workers=0)
    assert (batch["video"].shape, batch["label"].shape) == ((6, 3, 3, 8, 9), (6, 2))


def test_a_crop_that_is_too_large_names_the_way_out(scenes):
    with pytest.raises(StageError, match=r"96x64.*pad_if_needed"):
        scenes.transform("video", v2.RandomCrop(100))[0]


def test_sizes_and_counts_come_from_the_file_whatever_the_index_says(opened, monkeypatch):
    monkeypatch.setattr("wdsload.format.tar.ustar.probe", lambda *_: (20, 24, 50))
    data = opened(STEADY)
    assert data.table("frames")["frames"].to_pylist() == [50]
    clip = clips(data, 2).transform("video", v2.Resize(12))[0]["video"]
    assert (numbers_of(clip), clip.shape[2:]) == ([0, 39], (12, 16))


@pytest.mark.parametrize("damage", ["cut", "empty", "overwritten"])
def test_a_damaged_clip_is_a_bad_sample(tmp_path, damage):
    sound = write_video(tmp_path / "a.mp4", moving(20)).read_bytes()
    middle = len(sound) // 2
    overwritten = sound[:middle] + b"\xff" * 3000 + sound[middle + 3000 :]
    bad = {"cut": sound[:middle], "empty": b"", "overwritten": overwritten}[damage]
    with wdsload.ShardWriter(tmp_path / "shards") as writer:
        for key, data in zip("abcd", [sound, bad, sound, sound], strict=True):
            writer.write({"__key__": key, "mp4": data, "cls": 0})
    with pytest.raises(DataError, match="'b': field 'mp4' cannot be decoded"):
        list(clips(wdsload.open(tmp_path / "shards"), 20))
    skipping = wdsload.open(tmp_path / "shards", on_error="skip")
    (batch,) = clips(skipping, 20).batch(4).load()
    assert batch["__valid__"].tolist() == [True, False, True, True]


def test_clips_leave_no_thread_and_no_frame_behind(scenes):
    list(scenes)
    threads = psutil.Process(os.getpid()).num_threads()
    kinds = av.VideoFrame, av.Packet
    gc.disable()
    try:
        before = sum(type(each) in kinds for each in gc.get_objects())
        list(scenes)
        assert sum(type(each) in kinds for each in gc.get_objects()) <= before
    finally:
        gc.enable()
    assert psutil.Process(os.getpid()).num_threads() <= threads


def test_clips_keep_the_promises(opened):
    data = clips(opened(*[STEADY] * 14).shuffle(seed=0), 2, fps=10, times="at")
    data = data.transform("video", v2.RandomResizedCrop(8))
    check_promises(lambda size: data.batch(global_size=size), [f"v{n}" for n in range(14)])

"""`pack --segment`: nothing is lost, and a file's segments stay together."""

import gc
import io
import os
import shutil
import threading
import time

import av
import numpy as np
import pytest

import wdsload
from tests.support.films import (
    CLOSED_GOP,
    OPEN_GOP,
    decibels,
    film,
    frames_of,
    recording,
    samples_of,
)
from tests.support.packing import contents, make_photos, read_samples
from tests.support.raw_sources import pack, refusal

HEVC = {"x265-params": "keyint=10:bframes=3:b-adapt=0:scenecut=0:log-level=none:pools=none"}
MPEG = {"g": "10", "bf": "2"}
REFRESH = {"x264-params": "keyint=10:intra-refresh=1:bframes=0:scenecut=0"}
UNEVEN = np.cumsum([0, *[40, 170, 90] * 16]).tolist()


def segments(file, *flags, seconds=1):
    """The field, each segment's bytes in order, and the second at which each starts."""
    out = pack("folder", file.parent, file.parent.parent / "out", "--segment", seconds, *flags)
    samples = [sample for _, sample in sorted(read_samples(out).items())]
    (field,) = {name for sample in samples for name in sample}
    table = wdsload.open(out).table("key", "path", "start").sort_by("key").to_pydict()
    assert set(table["path"]) == {file.name}
    return field, [sample[field] for sample in samples], table["start"]


def joined(parts, starts):
    decoded = [frames_of(part) for part in parts]
    times = [own + start for (own, _), start in zip(decoded, starts, strict=True)]
    return np.concatenate(times), np.concatenate([pixels for _, pixels in decoded])


@pytest.mark.parametrize(
    ("name", "codec", "options", "more"),
    [
        ("a.mp4", "libx264", CLOSED_GOP, {"sound": "aac", "turn": 90}),
        ("a.mp4", "libx264", OPEN_GOP, {"times": UNEVEN}),
        ("a.mp4", "libx264", CLOSED_GOP, {"times": range(-300, 4700, 100)}),  # an edit list
        ("a.mp4", "libx264", OPEN_GOP, {"times": range(500, 5500, 100), "sound": "aac"}),
        ("a.mp4", "libx265", HEVC, {}),
        ("a.mov", "mpeg4", MPEG, {"sound": "pcm_s16le"}),
        ("a.mkv", "libx264", CLOSED_GOP, {"times": UNEVEN, "sound": "flac"}),
        ("a.webm", "libvpx", {"g": "10"}, {"sound": "libopus"}),
        ("a.avi", "mpeg4", {"g": "10"}, {"sound": "pcm_s16le"}),
        ("a.avi", "libx264", CLOSED_GOP, {}),
        ("a.flv", "libx264", CLOSED_GOP, {}),
    ],
)
def test_segments_show_each_frame_once_and_unchanged(tmp_path, name, codec, options, more):
    file = film(tmp_path / "in" / name, codec, options, **more)
    field, parts, starts = segments(file)
    assert field == name[2:]
    assert len(parts) >= 4
    (times, pixels), (all_times, all_pixels) = joined(parts, starts), frames_of(file.read_bytes())
    np.testing.assert_array_equal(pixels, all_pixels)
    if (field, codec) != ("avi", "libx264"):  # which has no times of its own
        np.testing.assert_allclose(times, all_times, atol=1e-3)
    videos = [wdsload.Video(part) for part in parts]
    assert sum(map(len, videos)) == len(all_pixels)
    assert {video.size for video in videos} == {wdsload.Video(file.read_bytes()).size}
    assert sum(wdsload.open(tmp_path / "out").table("frames")["frames"].to_pylist()) == len(pixels)
    if "sound" in more:
        lengths = [samples_of(part).shape[1] for part in parts]
        assert 0 <= sum(lengths) - samples_of(file.read_bytes()).shape[1] < 0.3 * 48000 * len(parts)


@pytest.mark.parametrize("flags", [(), ("--transcode",)])
def test_a_segment_of_an_mp4_has_the_sound_of_its_own_frames(tmp_path, flags):
    file = film(tmp_path / "in" / "a.mp4", sound="aac")
    whole = samples_of(file.read_bytes())
    _, parts, starts = segments(file, *flags)
    for part, start in zip(parts, starts, strict=True):
        own = whole[:, round(48000 * start) :][:, :48000]
        assert np.abs(samples_of(part)[:, :48000] - own).mean() < 0.02  # AAC's noise is random


@pytest.mark.parametrize("delay", [0, 500])
def test_sound_and_duration_go_by_the_picture_whole_and_in_segments(tmp_path, delay):
    file = film(tmp_path / "in" / "a.mkv", sound="flac", times=range(delay, 4000, 100))
    heard = samples_of(file.read_bytes())[0, 48 * delay :]
    _, parts, starts = segments(file)
    for part, start in zip([file.read_bytes(), *parts], [0, *starts], strict=True):
        own, at = wdsload.decoders.audio()(part)[0].numpy(), round(48000 * start)
        near = (heard[max(at + shift, 0) :][:2000] for shift in range(-48, 49))  # a millisecond
        assert any(np.allclose(own[:2000], each, atol=1e-4) for each in near)
    column = wdsload.open(tmp_path / "out").table("key", "duration").sort_by("key")["duration"]
    assert column.to_pylist() == pytest.approx([wdsload.Video(part).duration for part in parts])


def test_a_sound_that_starts_late_begins_with_silence(tmp_path):
    whole = film(tmp_path / "a.mkv", sound="pcm_s16le").read_bytes()
    with av.open(io.BytesIO(whole)) as source, av.open(tmp_path / "late.mkv", "w") as out:
        tracks = [*map(out.add_stream_from_template, source.streams)]
        for packet in source.demux():
            if packet.size:
                if packet.stream.type == "audio":
                    packet.pts = packet.dts = packet.pts + 1000
                packet.stream = tracks[packet.stream_index]
                out.mux(packet)
    late, plain = map(wdsload.decoders.audio(), [(tmp_path / "late.mkv").read_bytes(), whole])
    assert not late[:, :48000].any()
    assert late[:, 48000:].equal(plain)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mkv", "libx264", OPEN_GOP),
        ("a.mp4", "libx264", REFRESH),
        ("a.avi", "mpeg4", MPEG),
        ("a.mpg", "mpeg2video", MPEG),
    ],
)
def test_without_an_exact_cut_it_takes_transcode(tmp_path, capsys, name, codec, options):
    times = range(0, 5000, 40 if name == "a.mpg" else 100)
    file = film(tmp_path / "in" / name, codec, options, times=times)
    said = refusal(capsys, "folder", file.parent, tmp_path / "out", "--segment", 1)
    assert f"{name}: a cut at its key frames would lose" in said
    assert "Add --transcode" in said
    field, parts, starts = segments(file, "--transcode")
    (times, pixels), (all_times, all_pixels) = joined(parts, starts), frames_of(file.read_bytes())
    assert (field, len(pixels)) == ("mp4", len(all_pixels))
    assert len(parts) >= 4
    assert min(map(decibels, pixels, all_pixels)) > 31
    if name != "a.mpg":  # whose own times repeat
        np.testing.assert_allclose(times, all_times, atol=1e-3)


def test_rare_key_frames_give_long_segments_unless_transcoded(tmp_path, warned):
    file = film(tmp_path / "in" / "a.mp4", options={"x264-params": "scenecut=0"})
    assert segments(file)[1] == [file.read_bytes()]
    assert "--transcode can cut at any frame" in warned()[0]
    _, parts, starts = segments(file, "--transcode", "--short-side", 24, "--overwrite")
    assert starts == [0, 1, 2, 3, 4]
    assert joined(parts, starts)[1].shape == (50, 24, 32, 3)


@pytest.mark.parametrize(
    ("name", "codec", "options", "stored", "error"),
    [
        ("a.wav", "pcm_s16le", {}, "wav", 0),
        ("a.wav", "pcm_s24le", {"channels": 1}, "wav", 0),
        ("a.wav", "pcm_f32le", {"rate": 8000}, "wav", 0),
        ("a.aiff", "pcm_s16be", {}, "aiff", 0),
        ("a.flac", "flac", {}, "flac", 0),
        ("a.mp3", "libmp3lame", {"bit_rate": 96000}, "mp3", 0),  # PyAV fails to flush at more
        ("a.mp3", "libmp3lame", {"rate": 48000, "bit_rate": 32000, "write_xing": "0"}, "mp3", 0),
        ("a.mp3", "libmp3lame", {"rate": 16000, "channels": 1, "bit_rate": 16000}, "mp3", 0),
        ("a.mp3", "libmp3lame", {"rate": 8000, "channels": 1}, "mp3", 0),
        ("a.opus", "libopus", {"rate": 48000}, "flac", 1e-4),
        ("a.m4a", "aac", {"bit_rate": 256000}, "flac", 1e-2),  # AAC's noise is random
    ],
)
def test_segments_hold_each_sample_of_a_sound_once(tmp_path, name, codec, options, stored, error):
    file = recording(tmp_path / "in" / name, codec, **options)
    field, parts, starts = segments(file)
    assert (field, starts) == (stored, [0, 1, 2, 3])
    decoded, whole = [samples_of(part) for part in parts], samples_of(file.read_bytes())
    assert [part.shape[1] for part in decoded[:-1]] == [options.get("rate", 44100)] * 3
    assert np.abs(np.concatenate(decoded, axis=1) - whole).mean() <= error


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    folder = tmp_path_factory.mktemp("films")
    first = film(folder / "in" / "run" / "0.mp4")
    (folder / "in" / "swim").mkdir()
    for number in range(1, 8):
        shutil.copy(first, folder / "in" / ("run", "swim")[number % 2] / f"{number}.mp4")
    return pack("folder", folder / "in", folder / "out", "--segment", 1, "--max-count", 10)


def test_segments_keep_their_class_and_mix_across_shards(films):
    data = wdsload.open(films)
    rows = data.table("path", "start", "cls", "shard").to_pylist()
    assert len({(row["path"], row["start"]) for row in rows}) == len(rows) == 40
    assert all(row["path"].startswith(("run", "swim")[row["cls"]]) for row in rows)
    assert len({row["shard"] for row in rows if row["path"] == "run/0.mp4"}) > 1
    assert [s["start"] for s in data.where("start >= 4").decode(label="cls").attach("start")] == [
        4
    ] * 8


def test_any_number_of_workers_cuts_the_same_bytes(films, tmp_path):
    flags = "--segment", 1, "--max-count", 10, "--workers", 1
    assert contents(pack("folder", films.parent / "in", tmp_path, *flags)) == contents(films)


@pytest.mark.parametrize("stratify", [None, "cls"])
def test_split_keeps_a_files_segments_together(films, stratify):
    parts = wdsload.open(films).split(train=0.75, val=0.25, stratify=stratify)
    train, val = ({*parts[name].table("path")["path"].to_pylist()} for name in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (6, 2, 8)
    assert not stratify or {path[:3] for path in val} == {"run", "swi"}


def test_split_refuses_to_leave_a_part_without_a_file(films):
    one = wdsload.open(films).where("path = 'run/0.mp4'")
    with pytest.raises(wdsload.UsageError, match=r'too few.*by="key"'):
        one.split(train=0.6, val=0.4)
    assert sum(map(len, one.split(train=0.6, val=0.4, by="key").values())) == 5


def test_what_cannot_be_cut_is_refused(tmp_path, capsys):
    file = recording(tmp_path / "in" / "a.wav", "pcm_s16le")
    file.with_suffix(".txt").write_text("hello")
    said = refusal(capsys, "folder", file.parent, tmp_path / "out", "--segment", 1)
    assert "a.wav has a transcript" in said
    photos = make_photos(tmp_path / "photos")
    assert "is neither" in refusal(capsys, "folder", photos, tmp_path / "out", "--segment", 1)


def test_a_clip_from_s3_fetches_only_its_segment(tmp_path, s3, proxy):
    file = film(tmp_path / "in" / "a.mp4", times=range(0, 20_000, 100))
    url = s3.upload(pack("folder", file.parent, tmp_path / "out", "--segment", 1))
    data = wdsload.open(url, storage_options=proxy.options | {"stall_timeout": 60})
    (sample,) = data.where("path = 'a.mp4' AND start = 12")
    np.testing.assert_array_equal(
        frames_of(sample["mp4"])[1], frames_of(file.read_bytes())[1][120:130]
    )
    assert sum(request.bytes for request in proxy.reads()) <= len(sample["mp4"]) + 1024


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="threads are counted in /proc")
@pytest.mark.parametrize("name", ["a.mkv", "a.ogg"])
def test_recoding_leaves_no_thread_that_would_hang_a_fork(tmp_path, name):
    if name == "a.mkv":
        file, flags = film(tmp_path / "in" / name, sound="pcm_s16le"), ["--transcode"]
    else:
        file, flags = recording(tmp_path / "in" / name, "libopus", 48000), []
    before = set(os.listdir("/proc/self/task"))
    gc.disable()  # a collection would end them here, but hang in the child
    try:
        pack("folder", file.parent, tmp_path / "out", "--segment", 1, "--workers", 1, *flags)
        for _ in range(500):  # a thread that was joined is still listed for a moment
            pythons = {str(thread.native_id) for thread in threading.enumerate()}
            if not (others := set(os.listdir("/proc/self/task")) - before - pythons):
                break
            time.sleep(0.01)
        assert not others
    finally:
        gc.enable()

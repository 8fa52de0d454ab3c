import contextlib
import io
import os
import pickle
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.support.films import film
from tests.support.raw_sources import write, write_image, write_video
from wdsload.errors import DataError, UsageError
from wdsload.format.media_headers import probe
from wdsload.format.video.mp4 import sample_table
from wdsload.format.video.packets import demux
from wdsload.format.video.stream import VideoStream
from wdsload.ops.decode.video import Video, zip_frames
from wdsload.transforms import cover_and_crop

X264_OPEN_GOP = {"x264-params": "keyint=8:min-keyint=8:scenecut=0:open-gop=1:b-adapt=0:bframes=3"}
FINE = {"qmin": "1", "qmax": "1"}  # so that no frame is as short as a placeholder
ENCODINGS = [
    ("mp4", "libx264", {"x264-params": "keyint=8:b-adapt=0:bframes=3"}),
    ("mp4", "libx264", X264_OPEN_GOP),
    ("mp4", "libx264", {"x264-params": "keyint=8:intra-refresh=1"}),
    ("mkv", "libx264", {"x264-params": "keyint=8:intra-refresh=1:bframes=0:scenecut=0"}),
    ("mp4", "libx265", {"x265-params": "keyint=8:log-level=none:pools=none:temporal-layers=3"}),
    ("mp4", "libsvtav1", {"g": "8", "preset": "12", "svtav1-params": "lp=1"}),
    ("mp4", "libx265", {"x265-params": "keyint=8:log-level=none:pools=none"}),
    ("mov", "libx264", {"g": "8", "pixel_format": "yuv444p10le"}),
    ("mkv", "libx264", X264_OPEN_GOP),
    ("webm", "libvpx-vp9", {"g": "8", "deadline": "realtime"}),
    ("webm", "libvpx", {"g": "8"}),
    ("avi", "mpeg4", {"g": "8", "bf": "2"}),
    ("avi", "mpeg4", {"g": "8", "bf": "2", **FINE}),
    ("avi", "mjpeg", {"pixel_format": "yuvj420p"}),
    ("mp4", "libvpx-vp9", {"g": "8", "deadline": "realtime"}),
    ("mp4", "libsvtav1", {"preset": "12", "svtav1-params": "lp=1:scm=1"}),
    ("avi", "libx264", {"g": "8"}),
    ("flv", "flv", {"g": "8"}),
    ("wmv", "wmv2", {"g": "8"}),
    ("m4v", "mpeg4", {"g": "8"}),
    ("mpg", "mpeg2video", {"g": "8", "bf": "2"}),
]


def moving(count, size=(64, 48)):
    scene = np.random.default_rng(0).integers(0, 256, (12, 40, 3), np.uint8)
    scene = np.asarray(Image.fromarray(scene).resize((size[0] + 2 * count, size[1])))
    return [np.ascontiguousarray(scene[:, 2 * i :][:, : size[0]]) for i in range(count)]


def decode_in_order(data, wanted=None):
    with av.open(io.BytesIO(data)) as container:
        frames = enumerate(container.decode(video=0))
        return np.stack(
            [f.to_ndarray(format="rgb24") for i, f in frames if wanted is None or i in wanted]
        )


@pytest.fixture
def clip(tmp_path):
    return write_video(tmp_path / "clip.mp4", moving(30), options={"g": "8"}).read_bytes()


@pytest.mark.parametrize(("extension", "codec", "options"), ENCODINGS)
def test_any_frame_equals_that_of_decoding_from_the_start(tmp_path, extension, codec, options):
    data = write_video(tmp_path / f"a.{extension}", moving(30), codec=codec, options=options)
    data = data.read_bytes()
    expected = decode_in_order(data)
    video = Video(data)
    assert (len(video), video.size, video.check()) == (30, (64, 48), (64, 48, 30))
    assert probe(extension, data) == (64, 48, 30)
    assert video.times == pytest.approx(np.arange(30) / 25)
    assert (video.fps, video.duration) == pytest.approx((25, 1.2))
    for start in range(30):
        assert np.array_equal(Video(data)[start : start + 3], expected[start : start + 3]), start
    assert np.array_equal(video[[29, 3, 3, 17, -2]], expected[[29, 3, 3, 17, -2]])
    assert np.array_equal(list(video), expected)


@pytest.mark.parametrize(
    ("name", "size", "count", "wanted"),
    [
        ("cockatoo.mp4", (1280, 720), 280, [77, 146]),  # seeks wrongly without its first packet
        ("realshort.mp4", (320, 240), 36, [0, 29, 35]),
        ("test_video_66x50.mov", (66, 50), 82, [1, 40, 81]),  # its header says 87
    ],
)
def test_real_videos(shared_data, name, size, count, wanted):
    data = (shared_data / "kohya" / "videos" / name).read_bytes()
    video = Video(data)
    assert np.array_equal(video[wanted], decode_in_order(data, wanted))
    assert (video.size, len(video)) == (size, count)


@pytest.fixture
def decoded(monkeypatch):
    """The packets that decoders are given."""
    packets, decode = [], VideoStream._decode

    def spy(stream, packet, skip="DEFAULT"):
        packets.extend([packet] if packet is not None else [])
        return decode(stream, packet, skip)

    monkeypatch.setattr(VideoStream, "_decode", spy)
    return packets


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"g": "8"}),
        ("a.avi", "mpeg4", {"g": "8", **FINE}),
        ("a.avi", "mpeg4", {"g": "8", "bf": "2", **FINE}),
    ],
)
def test_a_late_frame_is_reached_without_the_early_ones(tmp_path, decoded, name, codec, options):
    video = Video(write_video(tmp_path / name, moving(30), (), codec, options).read_bytes())
    assert len(video) == 30
    assert not decoded
    video[26]
    assert len(decoded) < 14


@pytest.mark.parametrize(("slices", "is_spared"), [(1, True), (2, False)])
def test_h264_frames_that_nothing_refers_to_are_not_sent(tmp_path, decoded, slices, is_spared):
    options = {"x264-params": f"bframes=3:b-adapt=0:slices={slices}"}
    data = write_video(tmp_path / "a.mp4", moving(33), (), "libx264", options).read_bytes()
    data = data.replace(b"sdtp", b"free")  # as in most files, the header does not mark them
    wanted = [3, 10, 21, 32]
    some = Video(data)[wanted]
    assert (len(decoded) < 24) == is_spared
    assert np.array_equal(some, Video(data)[:][wanted])


def test_av1_passes_over_frames_that_nothing_refers_to(tmp_path, decoded):
    options = {"preset": "12", "svtav1-params": "lp=1"}
    data = write_video(tmp_path / "a.mp4", moving(33), (), "libsvtav1", options).read_bytes()
    wanted = [3, 10, 21, 32]
    assert np.array_equal(Video(data)[wanted], decode_in_order(data, wanted))
    assert len(decoded) < 30


def test_an_avi_with_placeholders_is_counted_by_decoding(tmp_path):
    data = write_video(tmp_path / "a.avi", moving(9), (), "mpeg4", FINE).read_bytes()
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", "avi") as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for at, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet = av.Packet(b"\0\0\1\xb6\x52\x4f") if at == 4 else packet  # not coded
            packet.stream, packet.pts, packet.dts = stream, at, at
            out.mux(packet)
    assert len(Video(file.getvalue())) == len(decode_in_order(file.getvalue())) == 8


@pytest.mark.parametrize(
    ("more", "is_listed"),
    [
        ({"sound": "aac"}, True),
        ({"times": [0, 30, 200, 210, 400, 450, 700]}, True),
        ({"times": range(500, 2500, 100), "sound": "aac"}, True),
        ({"times": range(-300, 1700, 100)}, False),
    ],
)
def test_an_mp4s_header_gives_the_packets_that_ffmpeg_reads(tmp_path, more, is_listed):
    data = film(tmp_path / "a.mp4", **more).read_bytes()
    with av.open(io.BytesIO(data)) as source:
        expected = [packet for packet in source.demux(video=0) if packet.size]
    stream, packets = demux(data)
    assert (sample_table(data, stream.id) is not None) == is_listed
    assert [*map(bytes, packets.each)] == [*map(bytes, expected)]
    assert np.ptp(np.subtract(packets.stamps, [packet.pts for packet in expected])) == 0
    last = np.argmax(packets.stamps)  # any other frame lasts until the next
    assert packets.durations[last] == expected[last].duration
    assert packets.keys == [at for at, packet in enumerate(expected) if packet.is_keyframe]


def test_damage_in_an_mp4s_tables_raises_nothing_but_data_errors(clip):
    start, random = clip.index(b"stts"), np.random.default_rng(0)
    for at in random.integers(start, clip.index(b"stco") + 16, 150):
        damaged = clip[:at] + bytes([random.choice([0, 1, 127, 255])]) + clip[at + 1 :]
        with contextlib.suppress(DataError):
            assert Video(damaged)[-1].shape == (48, 64, 3)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_is_applied(tmp_path, degrees):
    plain = write_video(tmp_path / "plain.mp4", moving(9)).read_bytes()
    turn = lambda stream: stream.set_display_rotation(degrees)  # noqa: E731
    video = Video(write_video(tmp_path / "turned.mp4", moving(9), prepare=turn).read_bytes())
    assert np.array_equal(video[7], np.rot90(Video(plain)[7], degrees // 90))
    assert video.size == ((64, 48) if degrees == 180 else (48, 64))


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("size", [(20, 12), (30, 50), (100, 100)])
def test_shrinking_before_the_colour_conversion_gives_the_same_picture(tmp_path, degrees, size):
    def prepare(stream):
        stream.set_display_rotation(degrees)
        stream.codec_context.colorspace = 1  # BT.709, which is not the default

    options = {"pixel_format": "yuv444p"}
    path = write_video(tmp_path / "a.mp4", moving(2), options=options, prepare=prepare)
    video = Video(path.read_bytes())
    [shrunk] = video.frames([1], cover=size)
    assert (shrunk.shape != video[1].shape) == (
        size != (100, 100) and (degrees, size) != (0, (30, 50))
    )
    difference = cover_and_crop(shrunk, size, scale=1) - cover_and_crop(video[1], size, scale=1)
    assert np.abs(difference).mean() < 1


@pytest.mark.parametrize(
    "layout", ["yuv420p", "yuvj420p", "yuv422p", "yuv444p", "yuv444p10le", "yuv420p10le", "gray"]
)
@pytest.mark.parametrize(("matrix", "levels"), [(2, 0), (1, 1), (1, 2), (9, 1), (7, 1)])
def test_colours_are_those_that_ffmpeg_gives(tmp_path, layout, matrix, levels):
    def prepare(stream):
        stream.codec_context.colorspace = matrix
        stream.codec_context.color_range = 2 if "j" in layout else levels

    options = {"pixel_format": layout, "preset": "ultrafast"}
    path = write_video(tmp_path / "a.mp4", moving(1, (74, 48)), options=options, prepare=prepare)
    difference = abs(Video(path.read_bytes())[:] - decode_in_order(path.read_bytes()).astype(int))
    if layout == "yuv420p10le":  # here FFmpeg takes a coarser way
        assert difference.max() <= 4
    else:
        assert difference.max() <= 1
        assert difference.mean() < 0.05


@pytest.mark.parametrize("layout", ["yuv420p", "gray"])
@pytest.mark.parametrize(("aspect", "degrees"), [(2, 0), (Fraction(3, 4), 0), (2, 90)])
def test_pixels_are_made_square(tmp_path, layout, aspect, degrees):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_rotation(degrees)

    path = write_video(
        tmp_path / "a.mp4", moving(2), (), "libx264", {"pixel_format": layout}, prepare
    )
    stored = Image.fromarray(decode_in_order(data := path.read_bytes())[1])
    expected = stored.resize((int(64 * aspect), 48), Image.BILINEAR).rotate(degrees, expand=True)
    assert probe("mp4", data) == Video(data).check() == (*expected.size, 2)
    assert abs(Video(data)[1] - np.asarray(expected, int)).max() <= 1


def remuxed(data, kind, first=0, shift=0):
    """From packet `first` on, and `shift` frames earlier."""
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", kind) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux(video=0) if packet.size][first:]:
            packet.pts -= shift * packet.duration
            packet.dts -= shift * packet.duration
            packet.stream = stream
            out.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["edit list", "open group"])
def test_packets_that_give_no_frame_are_not_counted(tmp_path, kind):
    options = {"x265-params": "keyint=8:bframes=3:b-adapt=0:scenecut=0:log-level=none:pools=none"}
    whole = write_video(tmp_path / "a.mp4", moving(24), codec="libx265", options=options)
    keys = [at for at, packet in enumerate(av.open(whole).demux(video=0)) if packet.is_keyframe]
    if kind == "edit list":
        data, lost = remuxed(whole.read_bytes(), "mp4", shift=3), 3
    else:
        data, lost = remuxed(whole.read_bytes(), "matroska", first=keys[1]), 8
    expected = decode_in_order(whole.read_bytes())[lost:]
    assert keys[1] < 8
    assert probe("mp4", data) == (64, 48, len(expected))
    assert Video(data).times == pytest.approx(np.arange(len(expected)) / 25)
    for number, frame in enumerate(expected):
        assert np.array_equal(Video(data)[number], frame)


@pytest.mark.parametrize("kind", ["mp4", "matroska"])
def test_b_frames_that_are_stamped_in_stored_order_come_as_they_are_shown(tmp_path, kind):
    path = write_video(tmp_path / "a.mp4", moving(12), options=ENCODINGS[0][2])
    with av.open(path) as source, av.open(file := io.BytesIO(), "w", kind) as out:
        stream = out.add_stream_from_template(source.streams.video[0])
        for at, packet in enumerate(packet for packet in source.demux() if packet.size):
            packet.stream, packet.pts, packet.dts = stream, *[at * packet.duration] * 2
            out.mux(packet)
    for number, frame in enumerate(decode_in_order(path.read_bytes())):
        assert np.array_equal(Video(file.getvalue())[number], frame)


def test_a_tag_that_is_not_utf8_is_no_damage(tmp_path):
    data = film(tmp_path / "a.mkv").read_bytes()
    assert VideoStream(data.replace(b"Lavf", b"L\xe4vf")).check() == 50


def test_an_old_pyav_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(av, "__version__", "18.1.1")
    with pytest.raises(UsageError, match=r"PyAV 18\.1\.1 is too old: pip install -U"):
        VideoStream(film(tmp_path / "a.mp4").read_bytes())


def test_a_stream_without_timestamps_has_times_by_its_rate(tmp_path):
    video = Video(write_video(tmp_path / "a.h264", moving(5)).read_bytes())
    assert video.times == pytest.approx(np.arange(5) / 25)


def test_mirroring_is_applied(tmp_path):
    plain = write_video(tmp_path / "plain.mp4", moving(3)).read_bytes()
    mirror = lambda stream: stream.set_display_rotation(0, hflip=True)  # noqa: E731
    video = Video(write_video(tmp_path / "mirror.mp4", moving(3), prepare=mirror).read_bytes())
    assert np.array_equal(video[1], Video(plain)[1][:, ::-1])


@pytest.mark.parametrize("extension", ["mp4", "mkv", "avi"])
def test_a_cut_file_is_refused_wherever_it_was_cut(tmp_path, extension):
    data = write_video(tmp_path / f"a.{extension}", moving(20)).read_bytes()
    for size in range(0, len(data), len(data) // 40):
        with pytest.raises(DataError):
            Video(data[:size]).check()


def test_damage_in_the_middle_is_reported(clip):
    middle = len(clip) * 3 // 4
    with pytest.raises(DataError, match=r"decode|damaged"):
        Video(clip[: middle - 400] + b"\xff" * 400 + clip[middle:]).check()


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    "template",
    [
        "ffconcat version 1.0\nfile other.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{folder}/other.mp4\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_cannot_open_another_file(tmp_path, monkeypatch, template):
    os.mkfifo(tmp_path / "other.mp4")  # opening it would block
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match="not a video"):
        len(Video(template.format(folder=tmp_path).encode()))


def test_numbers_out_of_range_or_order(clip):
    video = Video(clip)
    with pytest.raises(IndexError):
        video[30]
    with pytest.raises(DataError, match="has 30 frames"):
        list(video.frames([29, 30]))
    with pytest.raises(UsageError, match="rising"):
        list(video.frames([2, 1]))
    assert video[5:5].shape == (0, 48, 64, 3)


def test_two_passes_over_one_video_may_interleave(clip):
    video = Video(clip)
    expected = decode_in_order(clip)
    for number, frame in enumerate(video):
        assert np.array_equal(frame, expected[number])
        assert np.array_equal(video[29 - number], expected[29 - number])


def test_an_opened_video_can_be_pickled(clip):
    video = Video(clip)
    assert np.array_equal(video[3], pickle.loads(pickle.dumps(video))[3])


def test_a_folder_of_frames_is_one_value_in_name_order(tmp_path):
    for name, level in [("b.png", 20), ("a.png", 10), ("c.BMP", 30)]:
        write_image(tmp_path / name, (8, 6), (level,) * 3)
    write(tmp_path / "._a.png", "junk")
    write(tmp_path / "notes.txt", "junk")
    data = zip_frames(tmp_path)
    assert zipfile.ZipFile(io.BytesIO(data)).read("a.png") == (tmp_path / "a.png").read_bytes()
    os.utime(tmp_path / "a.png", (1e9, 1e9))
    assert zip_frames(tmp_path) == data
    assert Video(data).check() == (8, 6, 3)
    assert Video(data)[:][:, 0, 0, 0].tolist() == [10, 20, 30]


def test_faulty_folders_of_frames(tmp_path):
    with pytest.raises(DataError, match="no images"):
        Video(zip_frames(tmp_path)).check()
    write_image(tmp_path / "1.png", (8, 6))
    write_image(tmp_path / "2.png", (6, 8))
    with pytest.raises(DataError, match=r"2\.png is 6x8"):
        Video(zip_frames(tmp_path)).check()
    write(tmp_path / "2.png", "junk")
    with pytest.raises(DataError, match=r"frame 2\.png"):
        Video(zip_frames(tmp_path)).check()


@pytest.mark.timeout(20)
def test_one_video_is_counted_while_another_thread_counts_its_own(tmp_path, monkeypatch):
    data = write_video(tmp_path / "a.flv", moving(3), (), "flv").read_bytes()
    both, survey = threading.Barrier(2, timeout=10), VideoStream._survey
    monkeypatch.setattr(VideoStream, "_survey", lambda own: (both.wait(), survey(own))[1])
    with ThreadPoolExecutor(2) as pool:
        assert [*pool.map(len, [Video(data), Video(data)])] == [3, 3]

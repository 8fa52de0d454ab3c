"""Audio: decoding, damage, the duration column and `verify --decode`."""

import io
import wave

import av
import numpy as np
import pytest
import torch

import wdsload
from tests.support import datasets
from tests.support.packing import run
from wdsload import decoders

FORMATS = {
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "m4a": ("mp4", "aac"),
}
RATE = 48_000


def tones(seconds, rate=RATE):
    """440 Hz on the left, and 1,000 Hz on the right."""
    times = np.arange(round(seconds * rate)) / rate
    return 0.4 * np.sin(2 * np.pi * np.array([[440], [1000]]) * times)


def clip(field, seconds=0.5):
    file, (container_format, codec) = io.BytesIO(), FORMATS[field]
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream(codec, RATE)
        frame = av.AudioFrame.from_ndarray(tones(seconds).astype(np.float32), "fltp", "stereo")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def video(seconds):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", 10, width=16, height=16)
        for _ in range(round(10 * seconds)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), "u1"))))
        container.mux(stream.encode(None))
    return file.getvalue()


@pytest.mark.parametrize("field", FORMATS)
def test_each_format_gives_the_stored_sound_at_any_rate(field):
    data, error = clip(field), 1e-4 if field in ("flac", "wav") else 0.03
    stereo, mono = decoders.audio(mono=False)(data), decoders.audio(16_000)(data)
    assert (stereo.dtype, len(stereo), len(mono)) == (torch.float32, 2, 1)
    if field != "m4a":  # AAC comes in whole frames
        assert (stereo.shape[1], mono.shape[1]) == (24_000, 8_000)
    assert abs(stereo.numpy()[:, :24_000] - tones(0.5)).mean() < error
    assert abs(mono.numpy()[:, :8_000] - tones(0.5, 16_000).mean(0)).mean() < error + 1e-3


@pytest.mark.parametrize("field", FORMATS)
def test_a_clip_that_was_cut_is_bad(field):
    data = clip(field, 2)
    for size in 0, 30, len(data) // 3, len(data) * 9 // 10:
        with pytest.raises(wdsload.DataError):
            decoders.audio()(data[:size])


def test_a_changed_byte_of_a_flac_is_noticed():
    data = bytearray(clip("flac"))
    data[-len(data) // 4] ^= 4
    with pytest.raises(wdsload.DataError, match="damaged"):
        decoders.audio()(bytes(data))


@pytest.mark.parametrize(("width", "channels"), [(1, 1), (2, 12), (3, 2), (4, 1)])
def test_wav_files_of_any_width_also_with_sizes_left_open(width, channels):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, width, 8000, 0, "NONE", ""))
        half = b"\xc0" if width == 1 else bytes(width - 1) + b"\x40"
        writer.writeframes(half * channels * 800)
    data = file.getvalue()
    piped = data[:4] + b"\x24\xf0\xff\x7f" + data[8:40] + b"\x00\xf0\xff\x7f" + data[44:]
    for each in data, piped:
        assert torch.equal(decoders.audio(mono=False)(each), torch.full((channels, 800), 0.5))


def test_a_playlist_and_a_video_without_sound_are_not_audio(tmp_path):
    (tmp_path / "a.wav").write_bytes(clip("wav"))
    for data in f"ffconcat version 1.0\nfile {tmp_path / 'a.wav'}\n".encode(), video(0.5):
        with pytest.raises(wdsload.DataError, match="audio"):
            decoders.audio()(data)


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    samples = [{field: clip(field, 0.5 + at / 2)} for at, field in enumerate(FORMATS)]
    samples += [{"mp4": video(3)}, {"txt": "nothing"}, {"flac": clip("flac")[:30]}]
    keyed = ({"__key__": f"s{at}", **sample} for at, sample in enumerate(samples))
    return datasets.write(tmp_path_factory.mktemp("speech"), keyed)


def test_duration_is_a_column_of_audio_and_video(speech, s3, tmp_path):
    remote = wdsload.open(s3.upload(speech), storage_options=s3.options, cache_dir=tmp_path)
    for data in remote, wdsload.open(speech):
        seconds = data.table("duration")["duration"].to_pylist()
        assert seconds == pytest.approx([0.5, 1, 1.5, 2, 2.5, 3, 0, 0], abs=0.05)


def test_speech_is_batched_by_duration(speech):
    data = wdsload.open(speech).where("duration > 0 AND frames = 0")
    data = data.decode(audio=(";".join(FORMATS), decoders.audio(8000)))
    batches = data.bucket(lambda m: m.duration > 1.2, 4, collate=lambda samples: samples)
    lengths = [[round(s["audio"].shape[1] / 8000, 1) for s in batch] for batch in batches]
    assert lengths == [[0.5, 1], [1.5, 2, 2.5]]


def test_verify_finds_a_broken_clip(speech, capsys):
    assert run("verify", speech) == 0
    assert run("verify", speech, "--decode") == 1
    said = "".join(capsys.readouterr())
    assert "'s7'" in said and said.count("does not decode") == 1

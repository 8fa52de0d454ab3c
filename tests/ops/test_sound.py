"""Sound: the quick readers, pieces, odd files, and their durations."""

import gc
import io
import os
import struct

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch

import wdsload
from tests.support import datasets
from tests.support.promises import check_promises
from wdsload import decoders
from wdsload.ops.decode.audio import check_sound


def noise(seconds, rate, channels=1):
    samples = np.random.default_rng(0).uniform(-0.4, 0.4, (round(seconds * rate), channels))
    samples[: len(samples) // 5] = 0  # so that the first frames say nothing of the others' size
    return samples.astype(np.float32)


def saved(samples, rate, form, subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=form, **options)
    return file.getvalue()


class Pipe(io.BytesIO):
    def seekable(self):
        return False

    def __getattribute__(self, name):
        if name in ("seek", "tell"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def muxed(samples, rate, form, codec, file=None, **options):
    file, layout = file or io.BytesIO(), "stereo" if samples.shape[1] > 1 else "mono"
    with av.open(file, "w", form, options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    del container, stream
    gc.collect(0)  # the encoder's threads
    return file.getvalue()


def bare_mp3(seconds, rate, channels=1):
    """At a variable bit rate, with no first frame that states its length."""
    data = saved(noise(seconds, rate, channels), rate, "MP3")
    return data[data.index(data[:2], 150) :]


def by_ffmpeg(data):
    with av.open(io.BytesIO(data)) as container:
        return np.concatenate([frame.to_ndarray() for frame in container.decode(audio=0)], 1)


def opened(folder, field, files, **options):
    samples = ({"__key__": f"s{at}", field: data} for at, data in enumerate(files))
    return wdsload.open(datasets.write(folder, samples), **options)


@pytest.mark.parametrize(
    ("form", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 2),
        ("WAV", "PCM_16", 44100, 2),
        ("WAV", "PCM_24", 22050, 3),
        ("WAVEX", "PCM_32", 48000, 6),
        ("WAV", "FLOAT", 16000, 1),
        ("WAV", "DOUBLE", 11025, 2),
        ("WAV", "ULAW", 8000, 1),
        ("FLAC", "PCM_16", 44100, 2),
        ("FLAC", "PCM_24", 96000, 8),
        ("NIST", "PCM_16", 16000, 2),
        ("AIFF", "PCM_16", 44100, 2),
        ("AIFF", "PCM_24", 8000, 3),
        ("W64", "PCM_U8", 8000, 2),
        ("OGG", "VORBIS", 32000, 2),
        ("MP3", None, 24000, 1),
    ],
)
def test_a_sound_is_what_soundfile_and_soxr_give(form, subtype, rate, channels):
    data = saved(noise(1.3, rate, channels), rate, form, subtype)
    stored = soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]
    np.testing.assert_allclose(decoders.audio(mono=False)(data), stored.T, atol=1e-6)
    resampled = soxr.resample(stored, rate, 16000).T
    np.testing.assert_allclose(decoders.audio(16000, False)(data), resampled, atol=2e-6)
    np.testing.assert_allclose(decoders.audio(16000)(data)[0], resampled.mean(0), atol=2e-6)


@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (22050, 2), (44100, 2), (48000, 1)])
def test_an_mp3_is_what_ffmpeg_gives_whatever_follows_it(rate, channels, capfd):
    sound = noise(1, rate, channels)
    stating = saved(sound, rate, "MP3"), muxed(sound, rate, "mp3", "libmp3lame")
    for data in *stating, bare_mp3(1, rate, channels), 2 * bare_mp3(1, rate, channels):
        for extra in b"", bytes(600), b"TAG".ljust(128), np.random.default_rng(0).bytes(5000):
            decoded = decoders.audio(mono=False)(data + extra)
            np.testing.assert_allclose(decoded, by_ffmpeg(data), atol=1e-4)
            check_sound(data + extra, decode=True)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("channels", [7, 8, 9, 16])
def test_many_channels_of_a_planar_codec(channels):
    data = saved(noise(0.2, 16000, channels), 16000, "OGG")
    stored = soundfile.read(io.BytesIO(data), dtype="float32")[0]
    np.testing.assert_allclose(decoders.audio()(data)[0], stored.mean(1), atol=1e-5)


def test_an_mp3_with_a_hole_is_bad():
    for data in saved(noise(3, 44100), 44100, "MP3"), bare_mp3(3, 44100):
        with pytest.raises(wdsload.DataError, match="damaged"):
            decoders.audio()(data[:9000] + bytes(3000) + data[12000:])


@pytest.mark.parametrize("form", ["WAV", "FLAC", "MP3", "OGG"])
@pytest.mark.parametrize(("stored", "rate"), [(44100, 16000), (8000, 22050), (16000, 16000)])
def test_a_piece_is_that_part_of_the_whole_and_then_silence(form, stored, rate, capfd):
    data = saved(noise(3, stored, 2), stored, form)
    whole = torch.nn.functional.pad(decoders.audio(rate, False)(data), (0, 2 * rate))
    for start in [*np.random.default_rng(0).uniform(0, 3, 12), 0, 2.5, 3, 3.4, "center"]:
        first = round((1.25 if start == "center" else start) * rate)
        piece = decoders.audio(rate, False, seconds=0.5, start=start)(data)
        np.testing.assert_allclose(piece, whole[:, first : first + rate // 2], atol=2e-6)
    assert capfd.readouterr().err == ""


def test_damage_never_moves_a_piece_of_a_flac():
    data = saved(noise(6, 16000), 16000, "FLAC")
    damaged = bytearray(data)
    damaged[len(data) // 2] ^= 4
    outcomes = set()
    for start in np.arange(0, 6, 0.2):
        decoder = decoders.audio(seconds=1, start=start)
        try:
            outcomes.add(torch.equal(decoder(bytes(damaged)), decoder(data)))
        except wdsload.DataError:
            outcomes.add("bad")
        with pytest.raises(wdsload.DataError):
            decoder(data[:-100])
    assert outcomes == {True, "bad"}


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    """Each sample of these sounds is its own number."""
    ramp = saved(np.arange(4000, dtype=np.int16), 1000, "WAV")
    return opened(tmp_path_factory.mktemp("ramps"), "wav", [ramp] * 24)


def firsts(batches):
    found = torch.cat([batch["audio"][:, 0] for batch in batches]) * 2**15
    assert (found.diff() == 1).all()
    return found[:, 0].int().tolist()


@pytest.mark.parametrize("rate", [1000, None])
def test_random_pieces_follow_the_seed_and_the_epoch(ramps, rate):
    data = ramps.shuffle(seed=0).decode(audio=("wav", decoders.audio(rate, seconds=1)))
    with data.batch(8).load() as loader, data.batch(8).load(workers=1) as again:
        first, second = firsts(loader), firsts(loader)
        assert firsts(again) == first
    assert len({*first, *second}) > 40 and min(first + second) < 500 < 2500 < max(first + second)


def test_random_pieces_keep_the_promises(ramps):
    data = ramps.shuffle(seed=0).decode(audio=("wav", decoders.audio(500, seconds=0.1)))
    check_promises(lambda size: data.batch(global_size=size))


def test_variants_place_the_pieces(ramps):
    pieces = {"audio": ("wav", decoders.audio(1000, seconds=1, start="variant"))}
    data = ramps.expand(lambda m: [0, 2.5]).decode(**pieces)
    assert sorted(firsts(data.batch(8))) == [0] * 24 + [2500] * 24
    for wrong in ramps, ramps.expand(lambda m: ["left"]):
        with pytest.raises(wdsload.UsageError, match="variant to be seconds from 0"):
            wrong.decode(**pieces)[0]
    late = ramps.expand(lambda m: [4.1, 40]).decode(**pieces)
    assert not late[0]["audio"].any()
    with pytest.raises(wdsload.DataError, match=r"s0.*40, lies past its end at 4 seconds"):
        late[1]
    with pytest.raises(wdsload.DataError, match=r"s0.*40, lies past its end at 4 seconds"):
        ramps.decode(audio=("wav", decoders.audio(1000, seconds=1, start=40)))[0]


def test_two_sounds_of_a_sample_start_together_but_two_pieces_of_one_do_not(tmp_path):
    ramp = saved(np.arange(4000, dtype=np.int16), 1000, "WAV")
    samples = ({"__key__": f"s{n}", "wav": ramp, "clean.wav": ramp} for n in range(8))
    piece = decoders.audio(seconds=1)
    data = wdsload.open(datasets.write(tmp_path, samples))
    data = data.decode(noisy=("wav", piece), other=("wav", piece), clean=("clean.wav", piece))
    (batch,) = data.batch(8)
    assert torch.equal(batch["noisy"], batch["clean"])
    assert (batch["noisy"] != batch["other"]).all()


def test_a_list_of_pieces_keeps_each_sound(tmp_path):
    levels = {f"{n}.wav": saved(np.full(99, n / 4), 1000, "WAV") for n in (1, 2)}
    data = wdsload.open(datasets.write(tmp_path, [{"__key__": "a", **levels}]))
    data = data.decode(sounds=("*.wav", decoders.audio(1000, seconds=0.05)))
    assert [sound.mean() for sound in data[0]["sounds"]] == [0.25, 0.5]


@pytest.mark.parametrize(
    "options",
    [{"seconds": s} for s in (0, -1, np.nan, np.inf, 1e9, "1")]
    + [{"seconds": 1, "start": "end"}, {"seconds": 1, "start": -1}, {"start": 2}],
)
def test_wrong_pieces_are_refused(options):
    with pytest.raises(wdsload.UsageError, match=r"seconds|start"):
        decoders.audio(16000, **options)


def bad_files():
    wav, flac = (saved(noise(1, 8000), 8000, form) for form in ("WAV", "FLAC"))
    not_numbers = np.full(800, np.nan)
    yield b"", "empty"
    yield wav[:5000], "cut short"
    yield wav[:40] + struct.pack("<I", 10**9) + wav[44:], "cut short"
    yield saved(noise(1, 8000), 8000, "NIST")[:5000], "cut short"
    yield saved(np.zeros(0), 8000, "WAV"), "no sound"
    yield wav[:24] + struct.pack("<I", 2**31 - 1) + wav[28:], "too far from"
    yield flac[:22] + b"\x00\xff\xff\xff" + flac[26:], "cut short"
    yield flac[:21] + b"\xff" * 5 + flac[26:], "header says|cut short"
    yield saved(not_numbers, 8000, "WAV", "FLOAT"), "NaN"
    yield saved(not_numbers, 8000, "AIFF", "FLOAT"), "NaN"


@pytest.mark.parametrize("seconds", [None, 0.1])
def test_a_bad_file_is_a_bad_sample_with_its_cause(tmp_path, seconds):
    files, causes = zip(*bad_files(), strict=True)
    data = opened(tmp_path, "wav", files).decode(a=("wav", decoders.audio(16000, seconds=seconds)))
    for at, cause in enumerate(causes):
        with pytest.raises(wdsload.DataError, match=f"s{at}.*({cause})"):
            data[at]


@pytest.mark.parametrize("decode", [False, True])
def test_a_check_finds_files_that_were_cut(decode):
    for form in "WAV", "FLAC", "MP3", "OGG", "AIFF", "NIST":
        data = saved(noise(3, 16000), 16000, form)
        check_sound(data, decode=decode)
        for bad in data[: len(data) * 2 // 3], data[:20], b"words":
            with pytest.raises(wdsload.DataError):
                check_sound(bad, decode=decode)


def test_duration_is_the_length_of_the_decoded_sound(tmp_path):
    sound = noise(4, 16000)
    mp3 = saved(sound, 16000, "MP3")
    files = [saved(sound, 16000, form) for form in ("NIST", "W64", "RF64", "AIFF", "OGG")]
    files += [mp3 + bytes(9000), bare_mp3(4, 16000), bare_mp3(4, 16000) + bytes(9000)]
    files += [mp3 + bare_mp3(2, 16000), muxed(sound, 16000, "adts", "aac")]
    piped = {"wav": "pcm_s16le", "flac": "flac", "webm": "libopus", "mp3": "libmp3lame"}
    files += [muxed(sound, 16000, form, codec, Pipe()) for form, codec in piped.items()]
    lengths = [decoders.audio(1000)(data).shape[1] / 1000 for data in files]
    seconds = opened(tmp_path, "wav", files).table("duration")["duration"].to_pylist()
    assert min(lengths) >= 4 and seconds == pytest.approx(lengths, abs=0.04)


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it lists threads as Linux does")
def test_decoding_leaves_no_thread_that_a_forked_child_would_wait_for():
    files = [saved(noise(1, 8000), 8000, form) for form in ("WAV", "FLAC", "MP3", "OGG", "AIFF")]
    gc.disable()
    try:
        before = set(os.listdir("/proc/self/task"))
        for data in files:
            decoders.audio(16000)(data)
        assert set(os.listdir("/proc/self/task")) <= before
    finally:
        gc.enable()


def test_a_codec_that_pyav_lacks_is_no_damage():
    wav = saved(noise(1, 8000), 8000, "WAV")
    with pytest.raises(wdsload.DataError, match="codec PyAV lacks"):
        decoders.audio()(wav[:20] + b"\x34\x12" + wav[22:])


def test_files_of_one_size_may_differ_in_length(tmp_path):
    files = [saved(noise(8000 / rate, rate), rate, "WAV") for rate in (8000, 8000, 16000, 8000)]
    data = opened(tmp_path, "wav", files).decode(a=("wav", decoders.audio(16000)))
    for sample, file in zip(data, files, strict=True):
        assert torch.equal(sample["a"], decoders.audio(16000)(file))

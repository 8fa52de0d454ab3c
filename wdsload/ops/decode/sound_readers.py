"""Read a sound's samples with the quickest library for its format.

WAV, FLAC and MP3 are read in long blocks without the GIL, from any place. FFmpeg reads all other
files, from the start, and also has the last word on a file that a quick reader finds odd.
"""

import io
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from wdsload.errors import DataError
from wdsload.errors.no_decoder import NoDecoderError
from wdsload.format import flac, mp3, wav
from wdsload.format.containers import import_av, main_video, open_media

_BLOCK_VALUES = 2**18
_FULL_SCALES = {"u1": 2**7, "<i2": 2**15, "V3": 2**31, "<i4": 2**31}
_LOUDEST = 1e30  # more could add up to infinity
_MOST_SECONDS_APART = 3600  # beyond that, picture and sound go by different clocks
_MP3_SLACK = 4 * 1152  # samples that may be the encoder's own


class OddSound(Exception):
    """A quick reader cannot vouch for this file."""


class Sound(NamedTuple):
    rate: int
    channels: int
    length: int
    blocks: Callable[[int, int], Iterable[np.ndarray]]  # (start, stop) -> [time, channels] in parts
    full_scale: float = 1


def quick_sound(data: bytes | memoryview) -> Sound:
    """Raises OddSound, now or while it is read, for a file that is FFmpeg's."""
    if layout := wav.plain_layout(data):
        blocks, scale = partial(_wav_blocks, data, layout), _FULL_SCALES.get(layout.dtype, 1)
        return Sound(layout.rate, layout.channels, layout.length, blocks, scale)
    if file := flac.plain_file(data):
        return Sound(file.rate, file.channels, file.length, partial(_flac_blocks, file))
    if frames := mp3.plain_frames(bytes(data)):
        return Sound(frames.rate, frames.channels, frames.length, partial(_mp3_blocks, frames))
    raise OddSound


def _spans(start: int, stop: int, channels: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([*range(start, stop, _BLOCK_VALUES // channels), stop])


def _wav_blocks(
    data: bytes | memoryview, layout: wav.WavLayout, start: int, stop: int
) -> Iterator[np.ndarray]:
    _, channels, length, offset, dtype = layout
    if dtype == "V3":  # each is read with the byte before it, which is then cleared
        stored = np.ndarray((length, channels), "<i4", data, offset - 1, (3 * channels, 3))
    else:
        stored = np.ndarray((length, channels), dtype, data, offset)
    for first, last in _spans(start, stop, channels):
        block = stored[first:last]
        if dtype == "u1":
            block = (block ^ 128).view(np.int8)
        elif dtype == "V3":
            block = block & -256
        yield _checked(block) if block.dtype.kind == "f" else block


def _checked(floats: np.ndarray) -> np.ndarray:
    if not abs(floats).max() < _LOUDEST:
        raise DataError("the sound has samples that are NaN or infinite")
    return floats


def _flac_blocks(file: flac.FlacFile, start: int, stop: int) -> Iterator[np.ndarray]:
    """dr_flac drops a damaged frame quietly, also when it seeks, so it must give an exact count."""
    from miniaudio import ffi, lib

    excerpt, begin, end = file.excerpt(start, stop)
    if not (decoder := lib.ma_dr_flac_open_memory(excerpt, len(excerpt), ffi.NULL)):
        raise OddSound
    try:
        for first, last in _spans(begin, end, file.channels):
            block = np.empty((last - first + (last == end), file.channels), np.float32)
            memory = ffi.from_buffer("float[]", block)
            if lib.ma_dr_flac_read_pcm_frames_f32(decoder, len(block), memory) != last - first:
                raise OddSound
            if len(wanted := block[max(start - first, 0) : max(min(stop, last) - first, 0)]):
                yield wanted
    finally:
        lib.ma_dr_flac_close(decoder)
    if end < file.length:  # a file that was cut is bad, wherever the piece lies
        list(_flac_blocks(file, file.length - 1, file.length))


def _mp3_blocks(frames: mp3.Frames, start: int, stop: int) -> Iterator[np.ndarray]:
    """By libsndfile itself: SoundFile seeks after each read, which spoils an MP3's next frames."""
    from soundfile import _ffi as ffi
    from soundfile import _snd as lib

    stream, count, run_up = frames.excerpt(start, stop)
    with _memory_file() as file:  # a file object would be asked for each frame, under the GIL
        if os.pwrite(file.fileno(), stream, 0) < len(stream):
            raise OddSound
        file.truncate((count + 1) * mp3.LARGEST_FRAME)  # libsndfile guesses the length from this
        info = ffi.new("SF_INFO*")
        if not (reader := lib.sf_open_fd(file.fileno(), lib.SFM_READ, info, False)):
            raise OddSound
        try:
            if info.channels != frames.channels:
                raise OddSound
            for first, last in _spans(start - run_up, stop, frames.channels):
                block = np.empty((last - first, frames.channels), np.float32)
                memory = ffi.from_buffer("float[]", block)
                if lib.sf_readf_float(reader, memory, len(block)) != len(block):
                    raise OddSound
                yield block[max(start - first, 0) :]
        finally:
            lib.sf_close(reader)


def _memory_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("sound"), "w+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


def ffmpeg_blocks(data: bytes) -> Iterator[tuple[int, np.ndarray]]:
    """The rate, and float32 [time, channels], in parts. DataError may come after the last."""
    av, data = import_av(), mp3.without_padding(data)
    try:
        with open_media(io.BytesIO(data)) as container:
            stream = next(iter(container.streams.audio), None)
            if stream is None:
                raise DataError("the file has no audio")
            if stream.codec_context is None:
                raise NoDecoderError("a sound whose codec PyAV lacks", 'decode(a=("wav", read))')
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
            waiting, early = av.AudioFifo(), None
            for frame in itertools.chain(container.decode(stream), [None]):
                if frame is not None:
                    if early is None:
                        early = _samples_before_picture(container, frame)
                        yield from _silence(-early, frame)
                    frame.pts = None
                    waiting.write(frame)
                    if (dropped := min(early, waiting.samples)) > 0:
                        early -= waiting.read(dropped).samples
                if waiting.samples > (0 if frame is None else 2**15):
                    yield (part := waiting.read()).sample_rate, _floats(part)
            stated = _stated_samples(data, container.format.name, stream)
    except NoDecoderError:
        raise
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"it is not audio of a known format, or is damaged: {cause}") from error
    if (samples := waiting.samples_written) < stated:
        raise DataError(
            f"the sound was cut short or damaged: it has {samples:,} of {stated:,} samples"
        )


def _samples_before_picture(container: Any, first: Any) -> int:
    """A video's sound counts from its first frame, as its clips do. Negative if it starts later."""
    picture = main_video(container)
    if picture is None or picture.start_time is None or first.pts is None:
        return 0
    seconds = picture.start_time * picture.time_base - first.pts * first.time_base
    return round(seconds * first.rate) if abs(seconds) < _MOST_SECONDS_APART else 0


def _silence(samples: int, like: Any) -> Iterator[tuple[int, np.ndarray]]:
    for left in range(samples, 0, -(2**15)):
        yield like.rate, np.zeros((min(left, 2**15), like.layout.nb_channels), np.float32)


def _floats(frame: Any) -> np.ndarray:
    """Not by PyAV's resampler: a forked child that frees its threads would wait for ever."""
    stored = frame.to_ndarray()
    stored = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
    if stored.dtype.kind == "f":
        return _checked(stored).astype(np.float32, copy=False)
    signed = (stored ^ 128).view(np.int8) if stored.dtype.kind == "u" else stored
    return np.multiply(signed, 2.0 ** (1 - 8 * signed.itemsize), dtype=np.float32)


def _stated_samples(data: bytes, container: str, stream: Any) -> int:
    """The fewest that the header allows, where it is more than FFmpeg's guess."""
    rate = stream.codec_context.rate
    if container == "mp3":
        stated = mp3.statement(data)
        return stated.frames * (1152 if rate >= 32000 else 576) - _MP3_SLACK if stated else 0
    if container not in ("flac", "aiff", "nistsphere") or stream.duration is None:
        return 0
    return int(stream.duration * stream.time_base * rate)

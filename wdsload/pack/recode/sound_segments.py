"""Cut a sound into files that together hold each sample once.

WAV and AIFF stay what they are. So does MP3, in `mp3_segments`. Anything else becomes FLAC.
"""

import io
import itertools
from array import array
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from wdsload.errors import DataError
from wdsload.format.containers import import_av
from wdsload.pack.recode.mp3_segments import Mp3Segment, plan_mp3
from wdsload.pack.recode.packets import (
    PacketRange,
    create_media,
    packets_in,
    sample_bounds,
    time_of,
    timed_media,
)

_LEAD_IN_SECONDS = 1  # decoded and dropped, since a lossy codec's packets depend on earlier ones
_PLAIN_CONTAINERS = ("wav", "aiff")
_FRAME_SAMPLES = 2**16


class SoundSegment(NamedTuple):
    start: float  # seconds
    size: int  # about
    ranges: dict[int, PacketRange]
    lead_in: int  # packets
    skipped: int  # samples of the packet after those
    samples: int
    is_start: bool
    is_whole: bool
    is_plain: bool  # not compressed


def plan_sound(file: BinaryIO, seconds: float) -> list[SoundSegment] | list[Mp3Segment]:
    """Read the file once, and say what each segment needs."""
    with timed_media(file) as source:
        stream = _sound_stream(source)
        if source.format.name == "mp3" and stream.codec_context.codec.canonical_name == "mp3":
            return plan_mp3(source, stream, seconds)
        is_plain = source.format.name in _PLAIN_CONTAINERS and stream.name.startswith("pcm_")
        rows, forms = array("q"), set()
        for packet in source.demux(stream):
            if packet.size:
                frames = packet.decode()
                forms |= {(frame.rate, frame.layout.nb_channels) for frame in frames}
                rows.extend((time_of(packet), packet.size, sum(each.samples for each in frames)))
            else:
                rows[-1:] = array(
                    "q", [n + sum(f.samples for f in packet.decode()) for n in rows[-1:]]
                )
        number, is_lossless = stream.index, is_plain or stream.name == "flac"
    if len(forms) != 1:
        raise DataError("its rate or its channels change midway" if forms else "it has no sound")
    ((rate, channels),) = forms
    times, sizes, counts = np.frombuffer(rows, np.int64).reshape(-1, 3).T
    ends = np.cumsum(counts)
    bounds = sample_bounds(int(ends[-1]), seconds * rate)
    segments = []
    for low, high in itertools.pairwise(bounds):
        earliest = low if is_lossless else low - _LEAD_IN_SECONDS * rate
        begin, first, last = ends.searchsorted([earliest, low, high - 1], "right").tolist()
        begin = begin if earliest > 0 else 0
        wanted = PacketRange(int(times[begin]), int(sizes[begin]), last + 1 - begin)
        size = int(sizes[first : last + 1].sum()) if is_lossless else 3 * channels * (high - low)
        place = first - begin, low - int(ends[first] - counts[first]), high - low
        facts = begin == 0, len(bounds) == 2, is_plain
        segments.append(SoundSegment(low / rate, size, {number: wanted}, *place, *facts))
    return segments


def cut_sound(file: BinaryIO, segment: SoundSegment, kind: str) -> bytes:
    if segment.is_whole and (segment.is_plain or kind == "flac"):
        return file.read()
    av, made = import_av(), io.BytesIO()
    with packets_in(file, segment.ranges, is_start=segment.is_start) as (source, packets):
        stream = _sound_stream(source)
        container, codec = (source.format.name, stream.name) if segment.is_plain else ["flac"] * 2
        frames = list(_decoded(stream, packets, segment.lead_in))
        rate, layout, form = frames[0].rate, frames[0].layout, frames[0].format.packed
        if not segment.is_plain:
            form = av.AudioFormat("s16" if form.bits <= 16 else "s32")
        packer = av.AudioResampler(form, layout, rate, threads=1)  # more would hang a fork
        parts = [each.to_ndarray() for frame in frames for each in packer.resample(frame)]
        values = np.concatenate(parts, axis=1).reshape(-1, layout.nb_channels)
        values = values[segment.skipped :][: segment.samples]
        if len(values) != segment.samples:
            raise DataError("its sound decodes differently from the middle than from the start")
        with create_media(made, container, metadata_header_padding="0") as out:
            track = out.add_stream(codec, rate, layout=layout, format=form.name)
            track.codec_context.thread_count = 1  # also of the resampler that PyAV gives it
            for at in range(0, len(values), _FRAME_SAMPLES):
                part = values[at : at + _FRAME_SAMPLES].reshape(1, -1)
                frame = av.AudioFrame.from_ndarray(part, form.name, layout)
                frame.rate, frame.pts, frame.time_base = rate, at, Fraction(1, rate)
                out.mux(track.encode(frame))
            out.mux(track.encode(None))
    return made.getvalue()


def _sound_stream(source: Any) -> Any:
    if not source.streams.audio or source.streams.audio[0].codec_context is None:
        raise DataError("it has no sound that PyAV can decode")
    return source.streams.audio[0]


def _decoded(stream: Any, packets: Iterator[Any], lead_in: int) -> Iterator[Any]:
    for at, packet in enumerate(itertools.chain(packets, [None])):
        for frame in stream.codec_context.decode(packet):
            if at >= lead_in:
                frame.pts = None
                yield frame

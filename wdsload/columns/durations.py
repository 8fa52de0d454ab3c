"""The `duration` column: the seconds of each sample's audio or video, from the files' headers."""

import contextlib
import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from wdsload.columns.builtin import shard_cells, shard_index
from wdsload.columns.column import TableColumn
from wdsload.columns.fetching import BadValues, cached
from wdsload.common.piecewise_file import PiecewiseFile
from wdsload.dataset.dataset import Dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.errors import Error
from wdsload.format import mp3
from wdsload.format.containers import import_av, main_video, open_media
from wdsload.format.index import HEAD_BYTES
from wdsload.format.media_headers import AUDIO_TYPES, VIDEO_TYPES, field_type
from wdsload.storage import urls
from wdsload.storage.backend import Buffer
from wdsload.storage.parallel import map_threads

# Short clips share a window, and of a long one only the windows with its headers are read.
_LOCAL_WINDOW, _REMOTE_WINDOW = 64 * 2**10, 512 * 2**10
_REQUESTS_FOR_A_SHARD = 8
_BARE_STREAMS = frozenset({"aac", "h264", "hevc", "m4v", "mjpeg", "mpegvideo"})  # with no header
_ID3V1_SIZE = 128  # the tag after an MP3
_METHOD = 3  # of measuring; values that another one cached are not used


class DurationColumn(TableColumn):
    origin = "built in"

    def __init__(self, dataset: Dataset, damage: BadValues) -> None:
        super().__init__("duration", dataset, ("duration", dataset.fingerprint, damage.skips))
        self._damage = damage
        # "mp4" is the clip itself, "control.mp4" something that goes with it.
        fields = sorted(dataset.fields, key=lambda field: "." in field)
        kinds = AUDIO_TYPES | VIDEO_TYPES
        self._timed = [dataset.fields.index(f) for f in fields if field_type(f) in kinds]

    def of_shard(self, shard: int) -> pa.Array:
        dataset = self.dataset
        if not self._timed:
            return pa.array(np.zeros(dataset.starts[shard + 1] - dataset.starts[shard]))
        # A long clip is not read whole, so no checksum covers what is cached. It is kept for this
        # one version of the file.
        size, version = dataset.store.stat(dataset.shard_url(shard))
        name = f"the duration by method {_METHOD} {size} {version}"
        return cached(dataset, shard, name, lambda: self._probed(shard))

    def _probed(self, shard: int) -> tuple[pa.Array, bool]:
        """The column, and whether every clip opened: one that did not may yet be mended."""
        dataset, cells = self.dataset, shard_cells(self.dataset, shard)[:, self._timed]
        cells = cells[np.arange(len(cells)), (cells["size"] >= 0).argmax(1)]
        url = DatasetReader(dataset).shard(shard).url
        is_local = urls.local_path(url) is not None
        window = _LOCAL_WINDOW if is_local else _REMOTE_WINDOW
        head = dataset.store.read_range(url, 0, HEAD_BYTES).data
        is_same = xxhash.xxh64_intdigest(head) == shard_index(dataset, shard).header.head_checksum

        def probe(rows: np.ndarray) -> list[float]:
            @lru_cache(4)
            def read(start: int) -> Buffer:
                return dataset.store.read_range(url, start, start + window).data

            found = []
            places = cells[rows][["offset", "size", "checksum"]].tolist()
            for row, (offset, size, checksum) in zip(rows.tolist(), places, strict=True):
                member, is_good = _Member(read, window, offset, size), size > 0
                if is_good and (size <= window or not is_same) and member.checksum() != checksum:
                    cause = (
                        "its clip does not match its checksum, so the shard is damaged or changed"
                    )
                    self._damage.report(shard, row, cause, taken_as="0")
                    is_good = False
                found.append(_seconds(member) if is_good else 0)
            return found

        threads = 1 if is_local else _REQUESTS_FOR_A_SHARD
        shares = np.array_split(np.arange(len(cells)), threads)
        seconds = np.concatenate(map_threads(probe, shares, threads))
        return pa.array(seconds, pa.float64()), bool(seconds[cells["size"] > 0].all())


def _seconds(member: "_Member") -> float:
    av, seconds = import_av(), 0.0
    # Decoding reports a bad sample, when and if it is used.
    with contextlib.suppress(av.FFmpegError, OSError, ValueError, IndexError):
        seconds = _measured(member)
    if member.error is not None:
        raise member.error
    return max(seconds, 0.0)


def _measured(file: "_Member | io.BytesIO", *, is_trimmed: bool = False) -> float:
    """By the header, or by all the packets where FFmpeg could only guess from the first."""
    av = import_av()
    with open_media(file) as container:
        stream = main_video(container) or container.streams.audio[0]
        is_stated = container.format.name not in _BARE_STREAMS
        if container.format.name == "mp3":
            is_stated = _states_length(file)
            if not is_stated and not is_trimmed:
                file.seek(0)
                return _measured(io.BytesIO(mp3.without_padding(file.read())), is_trimmed=True)
        if is_stated and stream.duration is not None:
            return float(stream.duration * stream.time_base)
        if is_stated and container.duration is not None:
            is_shared = stream.type == "video" and container.streams.audio
            own = _seconds_by_last_packets(container, stream) if is_shared else 0
            return own or container.duration / av.time_base
        ticks = sum(packet.duration or 0 for packet in container.demux(stream))
        if container.format.name == "mp3":
            ticks -= stream.start_time or 0  # the encoder's delay
        return float(ticks * stream.time_base)


def _seconds_by_last_packets(container: Any, picture: Any) -> float:
    """Matroska states one length for the whole file, whose sound may outlast its picture."""
    with contextlib.suppress(import_av().FFmpegError):  # without a seek, all packets are read
        container.seek(container.duration + (container.start_time or 0))
    start = picture.start_time or 0
    ends = (p.pts + (p.duration or 0) for p in container.demux(picture) if p.pts is not None)
    return float((max(ends, default=start) - start) * picture.time_base)


def _states_length(file: "_Member | io.BytesIO") -> bool:
    """Whether an MP3's first frame speaks for the whole file, which may be several joined."""
    position, size = file.tell(), file.seek(0, io.SEEK_END)
    file.seek(0)
    size -= file.seek(mp3.tag_size(file.read(10)))
    stated = mp3.statement(file.read(4096))
    file.seek(position)
    return bool(stated and stated.frames and size <= (stated.size or size) + _ID3V1_SIZE)


class _Member(PiecewiseFile):
    """A file inside a tar. A fault of storage is kept, since FFmpeg would take it for the end."""

    def __init__(self, read: Callable[[int], Buffer], window: int, offset: int, size: int) -> None:
        super().__init__(size)
        self._read, self._window, self._offset = read, window, offset
        self.error: Error | None = None

    def checksum(self) -> int:
        digest = xxhash.xxh64()
        while data := self.read(self._window):
            digest.update(data)
        if self.error is not None:
            raise self.error
        self.seek(0)
        return digest.intdigest()

    def piece(self, start: int, stop: int) -> bytes:
        if self.error is not None:
            return b""
        within = (self._offset + start) % self._window
        try:
            window = self._read(self._offset + start - within)
        except Error as error:
            self.error = error
            return b""
        return bytes(window[within : within + stop - start])

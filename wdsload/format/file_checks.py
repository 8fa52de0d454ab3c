"""Tell whether a video, an array or a compressed file is whole. Errors give the cause alone."""

import functools
import gzip
import io
import json
import math
import tokenize
import zipfile
import zlib
from typing import Any, BinaryIO, cast

import numpy as np

from wdsload.common.text import decode_text
from wdsload.errors import DataError
from wdsload.format.media_headers import JSON_TYPES, TEXT_TYPES
from wdsload.format.video.packets import as_cause, open_video

_PIECE_BYTES = 1 << 20


def check_video(file: BinaryIO, size: int, *, decode: bool) -> None:
    """By its headers, or with `decode` by every frame. A codec that PyAV lacks is no fault."""
    with as_cause():
        stream = open_video(file, cast(bytes, _FileBytes(file, size)), headers_only=True)
        with stream.container:
            if decode and stream.codec_context is not None:
                _decode_all(stream)


def _decode_all(stream: Any) -> None:
    count = 0
    for packet in stream.container.demux(stream):
        frames = packet.decode()
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            raise DataError("the video is damaged or was cut short")
        count += len(frames)
    if not count:
        raise DataError("the video has no frames")


class _FileBytes:
    """As much of `bytes` as it takes to follow a container's headers, read on demand."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, where: int | slice) -> int | bytes:
        if isinstance(where, int):
            self._file.seek(where)
            return self._file.read(1)[0]
        start, stop, _ = where.indices(self._size)
        self._file.seek(start)
        return self._file.read(max(0, stop - start))

    def find(self, part: bytes, start: int, stop: int) -> int:
        return cast(bytes, self[:stop]).find(part, start)


def check_structure(kind: str, data: bytes, *, decode: bool) -> None:
    """A file of a kind that is not named here passes. Nothing is unpickled."""
    try:
        if kind in TEXT_TYPES:
            if not data.isascii() or b"\0" in data:
                decode_text(data)
        elif kind in JSON_TYPES:
            if decode or data[:1] + data[-16:].rstrip()[-1:] not in (b"{}", b"[]"):
                json.loads(data)
        elif kind == "npy":
            _check_array(data)
        elif kind == "npz" or data.startswith(b"PK\3\4"):  # as torch.save writes, too
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if decode and kind == "npz" and (member := archive.testzip()):
                    raise ValueError(f"{member} fails its checksum")
        elif kind == "gz" and decode:
            with gzip.GzipFile(fileobj=io.BytesIO(data)) as unpacked:
                while unpacked.read(_PIECE_BYTES):
                    pass
    except (
        *(OSError, ValueError, EOFError, NotImplementedError, RuntimeError),
        *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, SyntaxError),
    ) as error:
        raise DataError(f"it is cut short, or is no {kind} file ({str(error)[:200]})") from error


def _check_array(data: bytes) -> None:
    start = 10 + int.from_bytes(data[8:10], "little")
    is_usual = data[6:7] == b"\1"
    if not is_usual:
        start = 12 + int.from_bytes(data[8:12], "little")
    if (wanted := start + _array_bytes(data[:start], is_usual)) > len(data):
        raise DataError(f"the array was cut short: it has {len(data):,} of {wanted:,} bytes")


@functools.lru_cache(maxsize=256)  # numpy takes longer to parse a header than we to read a file
def _array_bytes(header: bytes, is_usual: bool) -> int:
    np.lib.format.read_magic(file := io.BytesIO(header))
    read = np.lib.format.read_array_header_1_0 if is_usual else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize

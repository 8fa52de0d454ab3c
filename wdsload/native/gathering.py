"""Copy many spans of files and buffers into one array, and verify each."""

import errno
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from wdsload.errors import UsageError
from wdsload.native import extension

OK, SHORT, BAD_CHECKSUM = 0, 1, 2


def gather(
    holders: Sequence[Any],
    holder: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    checksums: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
) -> np.ndarray:
    """Copy span i of `holders[holder[i]]`, a descriptor or a buffer, to `out[out_offsets[i]:]`.

    Returns an int32 status per span: 0 for success, 1 if the holder ends before the span does,
    2 if its XXH64 is not `checksums[i]`, or minus the errno. A span of size -1 is skipped.
    """
    status = np.empty(len(holder), np.int32)
    run = extension.kernel.gather if extension.available() else _gather_in_python
    try:
        run(
            holders,
            np.ascontiguousarray(holder, np.int64),
            np.ascontiguousarray(offsets, np.int64),
            np.ascontiguousarray(sizes, np.int64),
            np.ascontiguousarray(checksums, np.uint64),
            out,
            np.ascontiguousarray(out_offsets, np.int64),
            status,
        )
    except ValueError as error:
        raise UsageError(f"gather: {error}") from None
    return status


def _gather_in_python(
    holders: Sequence[Any],
    holder: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    checksums: np.ndarray,
    out: np.ndarray,
    out_offsets: np.ndarray,
    status: np.ndarray,
    /,
) -> None:
    target = out.data.cast("B")
    opened = [each if isinstance(each, int) else memoryview(each).cast("B") for each in holders]
    lists = (each.tolist() for each in (holder, offsets, sizes, checksums, out_offsets))
    for row, (number, offset, size, checksum, start) in enumerate(zip(*lists, strict=True)):
        if size < 0:
            status[row] = OK
        elif 0 <= number < len(opened) and 0 <= start <= len(target) - size:
            status[row] = _copy(opened[number], offset, checksum, target[start : start + size])
        else:
            raise ValueError(f"span {row} has no source or does not fit the output")


def _copy(holder: int | memoryview, offset: int, checksum: int, target: memoryview) -> int:
    if offset < 0:
        return -errno.EINVAL
    if isinstance(holder, int):
        done = 0
        while done < len(target):
            try:
                count = os.preadv(holder, [target[done:]], offset + done)
            except OSError as error:
                return -(error.errno or errno.EIO)
            if count == 0:
                return SHORT
            done += count
    elif len(target) > max(len(holder) - offset, 0):
        return SHORT
    else:
        target[:] = holder[offset : offset + len(target)]
    return OK if xxhash.xxh64_intdigest(target) == checksum else BAD_CHECKSUM

"""The file that holds a saved selection's bitmap. A rank fetches only the parts that it needs."""

import functools

import numpy as np
import xxhash

from wdsload.common.recent import Recent
from wdsload.errors import DataError
from wdsload.plan.bitmap import STRIP, BitmapBuilder, unpack_bits
from wdsload.storage import Store, urls
from wdsload.storage.parallel import map_threads

_HEAD = np.dtype([("count", "<u2"), ("size", "<u2")])  # for each strip
_STRIPS_IN_A_REQUEST = 16
_fetched: Recent[memoryview] = Recent(64 * 2**20)


def encode(bitmap: BitmapBuilder) -> tuple[bytes, str]:
    """The file, and the checksum of its head. Each strip has a checksum of its own."""
    head = np.empty(len(bitmap.counts), _HEAD)
    head["count"], head["size"] = bitmap.counts, [*map(len, bitmap.strips)]
    return b"".join([head.tobytes(), *bitmap.strips]), xxhash.xxh64_hexdigest(head.tobytes())


class StoredBitmap:
    def __init__(self, store: Store, url: str, limit: int, digest: str, checksum: str) -> None:
        self._store, self._url, self._limit, self.digest = store, url, limit, digest
        head = self._read(0, -(-limit // STRIP) * _HEAD.itemsize)
        if xxhash.xxh64_hexdigest(head) != checksum:
            raise self._damaged("its head fails its checksum")
        strips = np.frombuffer(head, _HEAD)
        self.counts = strips["count"]
        self._bounds = np.append(0, strips["size"].cumsum(dtype=np.int64)) + len(head)

    def fetch(self, strips: list[int]) -> None:
        requests = {strip // _STRIPS_IN_A_REQUEST for strip in strips}
        missing = [request for request in requests if (self._url, request) not in _fetched]
        if urls.local_path(self._url) is None:
            map_threads(self._requested, missing)

    def places(self, strip: int) -> np.ndarray:
        request = strip // _STRIPS_IN_A_REQUEST
        start, stop = self._bounds[strip : strip + 2] - self._bounds[request * _STRIPS_IN_A_REQUEST]
        try:
            places = unpack_bits(bytes(self._requested(request)[start:stop]))
        except ValueError as error:
            raise self._damaged(f"strip {strip} cannot be unpacked ({error})") from None
        if len(places) != self.counts[strip] or strip * STRIP + int(places[-1]) >= self._limit:
            raise self._damaged(f"strip {strip} is not the one that its head describes")
        return places

    def _requested(self, request: int) -> memoryview:
        bounds = self._bounds[request * _STRIPS_IN_A_REQUEST :][: _STRIPS_IN_A_REQUEST + 1]
        return _fetched.get(
            (self._url, request), functools.partial(self._read, bounds[0], bounds[-1])
        )

    def _read(self, start: int, stop: int) -> memoryview:
        return memoryview(self._store.read_range(self._url, start, stop).data)

    def _damaged(self, cause: str) -> DataError:
        return DataError(
            f"{urls.redact(self._url)} is damaged or cut short: {cause}. Copy it again, or save "
            "the selection again."
        )

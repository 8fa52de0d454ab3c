import errno
import os

import numpy as np
import pytest
from xxhash import xxh64_intdigest

from wdsload import native
from wdsload.errors import UsageError

DATA = np.random.default_rng(0).bytes(5000)


@pytest.fixture
def descriptor(tmp_path):
    (tmp_path / "data").write_bytes(DATA)
    with open(tmp_path / "data", "rb") as file:
        yield file.fileno()


def gather(sources, spans, out):
    """A span is source, offset, size, checksum and place in `out`."""
    source, offsets, sizes, checksums, places = zip(*spans, strict=True)
    checksums = np.array(checksums, np.uint64)
    return native.gather(sources, source, offsets, sizes, checksums, out, places).tolist()


def test_spans_of_every_length_arrive_verified(either_path, descriptor):
    sources = [descriptor, DATA, memoryview(DATA), np.frombuffer(DATA, np.uint8)]
    pieces = [DATA[size : 2 * size] for size in [*range(130), 2500]]
    places = np.cumsum([0, *map(len, pieces)])
    spans = [
        (number % 4, len(piece), len(piece), xxh64_intdigest(piece), places[number])
        for number, piece in enumerate(pieces)
    ]
    out = np.empty(places[-1], np.uint8)
    assert gather(sources, spans, out) == [0] * len(spans)
    assert out.tobytes() == b"".join(pieces)


@pytest.mark.parametrize("source", [0, 1])
def test_each_span_gets_its_own_status(either_path, descriptor, source):
    right = xxh64_intdigest(DATA[:10])
    spans = [
        (4995, 10, 0),
        (9000, 10, 0),
        (0, 10, right ^ 1),
        (0, -1, 0),
        (-1, 10, 0),
        (0, 10, right),
    ]
    status = gather([descriptor, DATA], [(source, *span, 0) for span in spans], np.empty(10, "u1"))
    assert status == [1, 1, 2, 0, -errno.EINVAL, 0]


def test_a_failed_read_gives_its_errno(either_path, tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    try:
        assert gather([folder], [(0, 0, 4, 0, 0)], np.empty(4, np.uint8)) == [-errno.EISDIR]
    finally:
        os.close(folder)


@pytest.mark.parametrize("source, place", [(1, 0), (-1, 0), (0, 1), (0, -1), (0, 2**63 - 1)])
def test_a_span_without_a_source_or_a_place_is_refused(either_path, source, place):
    with pytest.raises(UsageError, match="no source or does not fit"):
        gather([DATA], [(source, 0, 4, 0, place)], np.empty(4, np.uint8))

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


def test_neighbours_in_a_file_arrive_in_any_order_and_fail_alone(either_path, tmp_path):
    rng = np.random.default_rng(1)
    data = rng.bytes(100_000)
    (tmp_path / "long").write_bytes(data)
    offsets = np.cumsum(rng.integers(-1500, 3000, 400)) % 103_000
    sizes = rng.choice([-1, 0, 3, 700, 5000], 400)
    pieces = [data[at : at + max(size, 0)] for at, size in zip(offsets, sizes, strict=True)]
    checksums = [xxh64_intdigest(piece) for piece in pieces]
    spans = zip([0] * 400, offsets, sizes, checksums, np.arange(400) * 5000, strict=True)
    out = np.empty((400, 5000), np.uint8)
    with open(tmp_path / "long", "rb") as file:
        status = gather([file.fileno()], list(spans), out)
    assert set(status) == {0, 1}
    for row, piece in enumerate(pieces):
        assert status[row] == (len(piece) < sizes[row])
        assert status[row] or out[row, : len(piece)].tobytes() == piece


def test_a_failed_read_gives_its_errno(either_path, tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    try:
        assert gather([folder], [(0, 0, 4, 0, 0)] * 2, np.empty(4, "u1")) == [-errno.EISDIR] * 2
    finally:
        os.close(folder)


@pytest.mark.parametrize("source, place", [(1, 0), (-1, 0), (0, 1), (0, -1), (0, 2**63 - 1)])
def test_a_span_without_a_source_or_a_place_is_refused(either_path, source, place):
    with pytest.raises(UsageError, match="no source or does not fit"):
        gather([DATA], [(source, 0, 4, 0, place)], np.empty(4, np.uint8))

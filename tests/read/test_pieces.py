import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsload.dataset.ranges import cut_pieces
from wdsload.read.room import Room

SPANS = st.tuples(st.integers(0, 2), st.integers(0, 10**6), st.integers(0, 10**5))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    rows=st.lists(SPANS, min_size=1, max_size=40),
    limit=st.integers(1, 10**6),
    reach=st.none() | st.integers(1, 9),
)
def test_each_row_lies_inside_one_piece_of_bounded_size(rows, limit, reach):
    shards, starts, sizes = np.array(rows).T
    cut = cut_pieces(shards, starts, starts + sizes, limit, reach)
    assert sorted(cut.order) == list(range(len(rows)))
    for piece, own in enumerate(np.split(cut.order, cut.bounds[1:-1])):
        assert len(set(shards[own])) == 1
        assert cut.starts[piece] == starts[own].min()
        assert cut.stops[piece] == (starts + sizes)[own].max()
        assert cut.stops[piece] - cut.starts[piece] <= limit + sizes.max()


def piece_count(numbers, entries, size):
    starts = numbers * (size + 512)
    places = np.stack([entries, numbers], axis=1)
    return len(cut_pieces(0 * numbers, starts, starts + size, 10**9, places=places).starts)


def test_a_consumed_sample_between_long_stretches_is_not_fetched():
    numbers = np.delete(np.arange(100), [30, 60])
    assert piece_count(numbers, numbers, 40_000) == 3


def test_gaps_are_fetched_where_requests_would_be_tiny_or_a_selection_made_them():
    numbers = np.arange(0, 100, 2)
    assert piece_count(numbers, numbers, 1000) == 1
    numbers = np.delete(np.arange(100), [30, 60])
    assert piece_count(numbers, np.arange(98), 40_000) == 1


@settings(derandomize=True, max_examples=200, deadline=None)
@given(sizes=st.lists(st.integers(1, 40), max_size=50), draw=st.randoms(use_true_random=False))
def test_room_never_lends_a_byte_twice_and_gets_all_of_it_back(sizes, draw):
    room, lent = Room(100), []
    for size in sizes:
        if (start := room.take(size)) is not None:
            lent.append((start, size))
        taken = [byte for start, size in lent for byte in range(start, start + size)]
        assert len(taken) == len(set(taken) & set(range(100)))
        if lent and draw.random() < 0.5:
            room.give_back(*lent.pop(draw.randrange(len(lent))))
    for place in lent:
        room.give_back(*place)
    assert room.take(100) == 0

"""What loops, looks, `break`, `set_epoch` and states do to the position. No file is read."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wdsload.plan.cursor import Cursor
from wdsload.plan.position import Position

LENGTH, SIZES = 5, (4,)


def new(seed=0):
    return Cursor(Position("data", seed, 1))


def place(position):
    return position.epoch, position.steps_taken


def take(cursor, loop, count):
    """The epoch and number of each batch."""
    taken = []
    for _ in range(count):
        before = loop.position
        before = before.at_start(before.epoch + 1) if before.finished else before
        taken.append(place(before))
        cursor.advance(loop, before.advanced(SIZES, 1, before.steps_taken + 1 == LENGTH))
    return taken


def plain(cursor, count, leave=Cursor.abandon):
    loop = cursor.begin(cursor.plain_start(), is_plain=True)
    taken = take(cursor, loop, min(count, LENGTH - loop.position.steps_taken))
    leave(cursor, loop)
    return taken


def steps(cursor, count):
    cursor.forget_look()
    loop = cursor.begin(cursor.position, is_plain=False)
    taken = take(cursor, loop, count)
    cursor.end(loop)
    return taken


def hold(cursor, loop):
    """Python has not finalised the loop yet."""


@pytest.mark.parametrize("leave", [Cursor.abandon, hold])
def test_a_break_begins_a_new_epoch_whenever_its_loop_is_finalised(leave):
    cursor = new()
    assert [plain(cursor, 2, leave) for _ in range(3)] == [[(n, 0), (n, 1)] for n in range(3)]
    assert (place(cursor.position), cursor.position.step) == ((2, 2), 6)


def test_the_epoch_is_that_of_the_loop_and_after_a_break_the_next():
    cursor = new()
    take(cursor, loop := cursor.begin(cursor.plain_start(), is_plain=True), 3)
    assert cursor.epoch == 0
    cursor.abandon(loop)
    assert cursor.epoch == 1


def test_stored_order_stays_in_its_epoch():
    cursor = new(seed=None)
    assert plain(cursor, 2) == plain(cursor, 2) == [(0, 0), (0, 1)]


def test_steps_and_states_go_on_after_a_break_and_a_plain_loop_after_steps_does_not():
    cursor, resumed = new(), new()
    plain(cursor, 2)
    resumed.load(cursor.position)
    assert plain(resumed, 9) == [(0, 2), (0, 3), (0, 4)]
    assert steps(cursor, 4) == [(0, 2), (0, 3), (0, 4), (1, 0)]
    assert plain(cursor, 2) == [(2, 0), (2, 1)]


@pytest.mark.parametrize("leave", [Cursor.abandon, hold])
@pytest.mark.parametrize("chosen", [0, 1, 7])
def test_set_epoch_overrules_a_break(leave, chosen):
    cursor = new()
    plain(cursor, 3, leave)
    cursor.set_epoch(chosen)
    assert plain(cursor, 2) == [(chosen, 0), (chosen, 1)]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_an_error_skips_nothing(count):
    first, second = new(), new()
    for cursor in first, second:
        plain(cursor, LENGTH)
        plain(cursor, count, Cursor.fail)
    assert plain(first, 1) == [(1, 0)]
    assert steps(second, 1) == [(1, count)]


def test_a_loaded_state_outlasts_an_error_before_any_batch_and_another_set_epoch():
    cursor, resumed = new(), new()
    steps(cursor, 7)
    resumed.load(cursor.position)
    plain(resumed, 0, Cursor.fail)
    resumed.set_epoch(0)
    resumed.set_epoch(1)
    assert plain(resumed, 9) == [(1, 2), (1, 3), (1, 4)]


def test_a_look_after_a_break_leaves_the_state():
    cursor = new()
    plain(cursor, 3)
    stood = cursor.position
    assert plain(cursor, 1) == [(1, 0)]
    assert cursor.position == stood


ACTIONS = {
    "plain": lambda cursor, n: plain(cursor, n + 1),
    "error": lambda cursor, n: plain(cursor, n - 1, Cursor.fail),
    "steps": steps,
    "set_epoch": lambda cursor, n: cursor.set_epoch(n - 1),
    "load": lambda cursor, n: cursor.load(Position("data", 0, 1, n).advanced(SIZES, 2, False)),
}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.sampled_from([*ACTIONS]), st.integers(1, 5), st.booleans())))
def test_looks_change_no_later_batch(program):
    def run(may_look):
        cursor, taken = new(), []
        for name, number, looks in program:
            if looks and may_look and cursor.plain_start().steps_taken < LENGTH - 1:
                plain(cursor, 1)
            taken.append(ACTIONS[name](cursor, number))
        return taken

    assert run(True) == run(False)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(2, 7))))
def test_no_batch_comes_twice_in_any_mix_of_loops(program):
    cursor = new()
    taken = [each for is_plain, n in program for each in (plain if is_plain else steps)(cursor, n)]
    assert taken == sorted(set(taken)) and cursor.position.step == len(taken)

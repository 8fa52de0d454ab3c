"""Deal groups so that those of one value come in different batches, as far as they can."""

import functools

import numpy as np

from wdsload.plan.hashing import derive, scramble
from wdsload.plan.order import Deal, ListedOrder, Order
from wdsload.plan.packs import ranges


def value_by_value(first_groups: np.ndarray, key: int) -> Order:
    """The values in a random order, each with all its groups."""

    @functools.cache
    def table() -> np.ndarray:
        values = _shuffled(np.arange(len(first_groups) - 1), key)
        return ranges(first_groups.take(values), np.diff(first_groups).take(values))

    return ListedOrder(int(first_groups[-1]), table)


class ApartDeal(Deal):
    """Cuts an order of `value_by_value` into lanes, each of which takes its groups at random.

    A value that reaches into a second lane gets there the steps that it has not in the first.
    """

    def __init__(self, first_groups: np.ndarray, order: Order, size: int, _: int, key: int) -> None:
        places = functools.cache(functools.partial(_places, first_groups, order, size, key))
        groups = functools.cache(lambda: order.at(places()))
        super().__init__(ListedOrder(order.count, groups), size, lanes=False)
        self._by_value, self._places = order, places

    def after(self, steps: int) -> Order:
        rest = self._by_value.at(np.sort(self._places()[steps * self.size :]))
        return ListedOrder(len(rest), lambda: rest)


def _places(first_groups: np.ndarray, order: Order, size: int, key: int) -> np.ndarray:
    """Positions in the order, batch after batch."""
    places, (full, left) = np.empty(order.count, np.int32), divmod(order.count, size)
    first, busy, last_value = 0, np.arange(0), -1
    for lane in range(min(size, order.count)):
        own = np.arange(first, first + full + (lane < left))
        values = first_groups.searchsorted(order.at(own), "right")
        steps = _shuffled(own - first, derive(key, lane))
        if shared := np.count_nonzero(values == last_value):
            steps = steps[np.isin(steps, busy).argsort(kind="stable")]
            steps[shared:] = _shuffled(steps[shared:], derive(key, lane, "rest"))
        places[steps * size + lane] = own
        first, busy, last_value = first + len(own), steps[values == values[-1]], values[-1]
    return places


def _shuffled(numbers: np.ndarray, key: int) -> np.ndarray:
    return numbers[scramble(numbers, key).argsort()]

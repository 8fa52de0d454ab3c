"""What loops, looks, `break`, `set_epoch` and states do to a loader's position.

Python may finalise a loop long after its `break`, and at another time on each rank. So where the
next loop starts follows from the batches that were handed over, not from whether a loop was left.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from wdsload.plan.position import Position


class _Standing(NamedTuple):
    position: Position  # what a state says
    settled: Position  # the same, less a batch that may only have been looked at
    epoch: int
    loaded: Position | None = None  # a state from which no loop has gone on yet
    is_spent: bool = False  # whether the epoch's order is partly used, so not to be begun again


@dataclass(eq=False)
class Loop:
    """One `for` over the loader, or over its `steps`."""

    position: Position
    is_plain: bool
    before: _Standing
    taken: int = 0
    is_counted: bool = True  # until set_epoch chooses another epoch


class Cursor:
    """A loader's place. It follows the loop that last handed over a batch of the chosen epoch."""

    def __init__(self, start: Position) -> None:
        self._now, self._has_epochs = _Standing(start, start, start.epoch), start.has_epochs
        self._loops: list[Loop] = []

    @property
    def position(self) -> Position:
        return self._now.position

    @property
    def epoch(self) -> int:
        return self._now.epoch

    @property
    def is_in_a_loop(self) -> bool:
        return bool(self._loops)

    def plain_start(self) -> Position:
        """Where a plain loop would begin."""
        now = self._now
        if not self._has_epochs:
            return now.position
        if now.loaded is not None and now.loaded.epoch == now.epoch:
            return now.loaded
        return now.settled.at_start(now.epoch + now.is_spent)

    def forget_look(self) -> None:
        """`steps` begins with a batch that was only looked at."""
        self._now = self._now._replace(position=self._now.settled)

    def set_epoch(self, epoch: int) -> None:
        if not self._has_epochs:  # frameworks call this regardless
            return
        for loop in self._loops:
            loop.is_counted = loop.position.epoch == epoch and not loop.position.finished
        position, settled, _, loaded, _ = self._now
        if position.epoch != epoch or not any(loop.is_counted for loop in self._loops):
            counted = settled if position.epoch == epoch else position
            is_loaded = loaded is not None and loaded.epoch == epoch
            position = settled = loaded if loaded and is_loaded else counted.at_start(epoch)
        self._now = _Standing(position, settled, epoch, loaded)

    def load(self, position: Position) -> None:
        self.drop_loops()
        self._now = _Standing(position, position, position.epoch + position.finished, position)

    def drop_loops(self) -> None:
        """Those that are under way move nothing any more."""
        for loop in self._loops[::-1]:
            self.end(loop)

    def begin(self, start: Position, is_plain: bool) -> Loop:
        self._loops.append(loop := Loop(start, is_plain, self._now))
        return loop

    def advance(self, loop: Loop, position: Position) -> None:
        """The loop hands over a batch, or has found that its epoch has no more."""
        now, last = self._now, loop.position
        loop.position, loop.taken = position, loop.taken + position.step - last.step
        if loop not in self._loops:
            return
        if not loop.is_counted:
            step = now.position.step + position.step - last.step
            counted = replace(now.position, step=step, origin=None)
            self._now = now._replace(position=counted, settled=counted)
        elif loop.is_plain and loop.taken == 1 and not position.finished:
            settled = now.settled if self._has_epochs else last
            self._now = now._replace(position=position, settled=settled)
        else:
            is_spent = self._has_epochs and position.seed is not None and not position.finished
            epoch = position.epoch + position.finished
            self._now = _Standing(position, position, epoch, None, is_spent)

    def abandon(self, loop: Loop) -> None:
        """The caller has left the loop. At its first batch, that was only a look."""
        if self._follows(loop) and loop.is_plain and loop.taken == 1:
            # A state counts the batch, as after any `break`, unless it would then forget a place.
            stood = loop.before.settled
            has_jumped = stood.history and not stood.finished and loop.before.loaded is None
            if has_jumped or any(each.is_counted for each in self._loops if each is not loop):
                self._now = loop.before
        self.end(loop)

    def fail(self, loop: Loop) -> None:
        """The loop has raised. The next plain one tries the same epoch."""
        if self._follows(loop) and loop.taken:
            position = loop.position
            self._now = _Standing(position, position, position.epoch + position.finished)
        self.end(loop)

    def end(self, loop: Loop) -> None:
        """The loop gives no more."""
        if self._follows(loop) and loop.is_plain and loop.taken > 1 and self._now.is_spent:
            self._now = self._now._replace(epoch=self._now.epoch + 1, is_spent=False)
        if loop in self._loops:
            self._loops.remove(loop)

    def _follows(self, loop: Loop) -> bool:
        return loop in self._loops and self._now.position is loop.position

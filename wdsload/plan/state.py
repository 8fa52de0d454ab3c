"""A loader's position, and its saved form."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from wdsload.common.arguments import whole
from wdsload.errors import StateError
from wdsload.plan.schedule import Stretch

STATE_VERSION = 2
WAY_OUT = "Pass what loader.state_dict() returned, unchanged."
_READABLE_VERSIONS = 1, 2
_UNSAID = {"order": "runs", "step": "0", "since": "null"}
_ORDERS = "runs", "permuted", "shared"
_LARGEST = 2**62
_STREAMED_WORLD = "streamed_world_size"
_BUILD_AS_IT_WAS = "Build the loader as it was, or leave the state out and call set_epoch."


class Outset(NamedTuple):
    """The place from which a run has gone straight on, at the same global batch sizes."""

    step: int
    epoch: int
    history: tuple[Stretch, ...]
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class Position:
    """The batches that were handed over: those of the epoch, and how many in all."""

    fingerprint: str
    seed: int | None  # None: stored order
    run: int
    epoch: int = 0
    history: tuple[Stretch, ...] = ()
    finished: bool = False
    streamed_world: int | None = None  # with index=False, steps hold only at this world size
    is_permuted: bool = False  # whether a run's samples are permuted among themselves
    is_shared: bool = False  # whether scattered buckets share their permuted runs
    step: int = 0
    origin: Outset | None = None  # None: here

    @property
    def steps_taken(self) -> int:
        return sum(stretch.steps for stretch in self.history)

    def at_start(self, epoch: int) -> Self:
        is_next = epoch == self.epoch + self.finished and (self.finished or not self.history)
        origin = self.origin if is_next else None
        return replace(self, epoch=epoch, history=(), finished=False, origin=origin)

    def advanced(self, sizes: tuple[int, ...], steps: int, finished: bool) -> Self:
        history = self.history
        if steps and history and history[-1].sizes == sizes:
            history = (*history[:-1], Stretch(sizes, history[-1].steps + steps))
        elif steps:
            history = (*history, Stretch(sizes, steps))
        origin = self._origin(sizes) if steps else self.origin
        step = self.step + steps
        return replace(self, history=history, finished=finished, step=step, origin=origin)

    def at_origin(self, sizes: tuple[int, ...]) -> Self:
        """The earliest position from which steps of these sizes lead here."""
        step, epoch, history, _ = origin = self._origin(sizes)
        return replace(self, epoch=epoch, history=history, finished=False, step=step, origin=origin)

    def _origin(self, sizes: tuple[int, ...]) -> Outset:
        if self.origin is not None and self.origin.sizes == sizes:
            return self.origin
        history = () if self.finished else self.history
        return Outset(self.step, self.epoch + self.finished, history, sizes)

    def to_state(self) -> dict[str, Any]:
        # torch.distributed.checkpoint asks a saved state for exactly the keys of a fresh one. So
        # every version has the same keys, and what version 2 adds follows the fingerprint.
        since = json.dumps(self.origin, separators=(",", ":"))
        marks = {"order": self.order, "step": str(self.step), "since": since}
        said = (f"{name}={value}" for name, value in marks.items() if value != _UNSAID[name])
        return {
            "version": STATE_VERSION,
            "fingerprint": " ".join([self.fingerprint, *said]),
            "seed": self.seed,
            "run": self.run,
            "epoch": self.epoch,
            "history": [[list(sizes), steps] for sizes, steps in self.history],
            "finished": self.finished,
        } | ({_STREAMED_WORLD: self.streamed_world} if self.streamed_world else {})

    @property
    def order(self) -> str:
        return _ORDERS[self.is_permuted + self.is_shared]

    def restored(self, state: Any, sizes: tuple[int, ...], length: int | None) -> "Position":
        """The position in `state`, if it belongs to this loader. Its order is adopted.

        `length` is the steps of an epoch, by which a version 1 state is given its step.
        """
        if marks_of(state).get("order") == "blend":
            raise StateError(
                "This state was saved from a blend, but this loader is not one. Build it with "
                "wdsload.blend, or leave the state out."
            )
        with reading_state():
            saved = _parsed(state, sizes, length or 0)
        if (saved.streamed_world is None) != (self.streamed_world is None):
            kinds = "index=False", "an index"
            was, now = kinds if self.streamed_world is None else kinds[::-1]
            raise StateError(
                f"This state was saved with {was}, but this loader was opened with {now}, which "
                f"gives another order. {_BUILD_AS_IT_WAS}"
            )
        if saved.fingerprint != self.fingerprint:
            raise StateError(
                f"This state was saved from other data or another selection (its fingerprint is "
                f"{saved.fingerprint}, this loader's is {self.fingerprint}). Open the same shards "
                "with the same choice of samples (joined tables included) and buckets, or leave "
                "the state out and call set_epoch, which repeats what that epoch has given. To "
                "change weights or add shards within a run, start the run with wdsload.blend."
            )
        if (saved.seed is None) != (self.seed is None):
            was, now = ("without", "with") if saved.seed is None else ("with", "without")
            raise StateError(
                f"This state was saved {was} shuffle(), but this loader was built {now} it. "
                f"{_BUILD_AS_IT_WAS}"
            )
        for stretch in saved.history:
            if len(stretch.sizes) != len(sizes):
                raise StateError(f"This state's history does not fit the buckets. {WAY_OUT}")
            is_same = (saved.streamed_world, stretch.sizes) == (self.streamed_world, sizes)
            if self.streamed_world and not (is_same or saved.finished):
                raise StateError(
                    f"This state was saved within an epoch at world size {saved.streamed_world} "
                    f"and global batch size {stretch.sizes[0]}, but this loader has "
                    f"{self.streamed_world} and {sizes[0]}. With index=False these can change "
                    "only between epochs; with an index (`wdsload index`), at any step. "
                    f"{_BUILD_AS_IT_WAS}"
                )
        return replace(saved, streamed_world=self.streamed_world)


@contextlib.contextmanager
def reading_state() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"This loader state is damaged ({error!r}). {WAY_OUT}") from error


def marks_of(state: Any) -> dict[str, str]:
    """The fingerprint of a state that can be read, and the named values that follow it."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"This is not a wdsload loader state: it has no 'version'. {WAY_OUT}")
    if state["version"] not in _READABLE_VERSIONS:
        raise StateError(
            f"This state has format version {state['version']!r}, but this wdsload reads up to "
            f"version {STATE_VERSION}. Upgrade wdsload."
        )
    with reading_state():
        fingerprint, *pairs = str(state["fingerprint"]).split(" ")
        return dict(pair.split("=", 1) for pair in pairs) | {"fingerprint": fingerprint}


def counted(what: str, value: Any, least: int = 0) -> int:
    """A number of a state, small enough for the plan's arithmetic."""
    return whole(what, value, least, _LARGEST)


def _sizes(saved: Any) -> tuple[int, ...]:
    return tuple(counted("A size", size, 1) for size in saved)


def _history(saved: Any) -> tuple[Stretch, ...]:
    return tuple(Stretch(_sizes(sizes), counted("Steps", steps)) for sizes, steps in saved)


def _parsed(state: Mapping[str, Any], sizes: tuple[int, ...], length: int) -> Position:
    marks = marks_of(state)
    saved = Position(
        marks["fingerprint"],
        None if state["seed"] is None else whole("seed", state["seed"]),
        whole("run", state["run"], 1),
        whole("epoch", state["epoch"], 0),
        _history(state["history"]),
        bool(state["finished"]),
        whole("world", state[_STREAMED_WORLD], 1) if _STREAMED_WORLD in state else None,
    )
    if state["version"] == 1:
        return _with_step(saved, sizes, length)
    origin, marks = None, _UNSAID | marks
    taken = counted("step", int(marks["step"]))
    if (since := json.loads(marks["since"])) is not None:
        step, epoch, history, old = since
        origin = Outset(
            whole("since", step, 0), whole("since", epoch, 0), _history(history), _sizes(old)
        )
    order = _ORDERS.index(marks["order"])
    return replace(saved, is_permuted=order > 0, is_shared=order > 1, step=taken, origin=origin)


def _with_step(saved: Position, sizes: tuple[int, ...], length: int) -> Position:
    """Version 1 counts no steps, so its earlier epochs are taken to have been whole."""
    step = saved.epoch * length + saved.steps_taken
    origin = Outset(0, 0, (), saved.history[0].sizes if saved.history else sizes)
    if len(saved.history) > 1:
        last = saved.history[-1]
        origin = Outset(step - last.steps, saved.epoch, saved.history[:-1], last.sizes)
    return replace(saved, step=step, origin=origin)

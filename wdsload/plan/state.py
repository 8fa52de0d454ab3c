"""A loader's position, and its saved form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from wdsload.errors import StateError
from wdsload.plan.schedule import Stretch

STATE_VERSION = 1
STREAMED_WORLD = "streamed_world_size"  # only in the state of a loader with index=False
_WAY_OUT = "Pass what loader.state_dict() returned, unchanged."


@dataclass(frozen=True)
class Position:
    """The batches of an epoch that were handed over."""

    fingerprint: str
    seed: int | None  # None: stored order
    run: int
    epoch: int = 0
    history: tuple[Stretch, ...] = ()
    finished: bool = False

    def at_start(self, epoch: int) -> "Position":
        return replace(self, epoch=epoch, history=(), finished=False)

    def advanced(self, sizes: tuple[int, ...], steps: int, finished: bool) -> "Position":
        history = self.history
        if steps and history and history[-1].sizes == sizes:
            history = (*history[:-1], Stretch(sizes, history[-1].steps + steps))
        elif steps:
            history = (*history, Stretch(sizes, steps))
        return replace(self, history=history, finished=finished)

    def to_state(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "fingerprint": self.fingerprint,
            "seed": self.seed,
            "run": self.run,
            "epoch": self.epoch,
            "history": [[list(sizes), steps] for sizes, steps in self.history],
            "finished": self.finished,
        }

    def restored(self, state: Any, group_count: int) -> "Position":
        """The position in `state`, if it belongs to this loader. Its seed and run are adopted."""
        saved = parse_state(state)
        if STREAMED_WORLD in state:
            raise StateError(
                "This state was saved with index=False, but this loader has an index, which gives "
                "another order. Build the loader as it was, or leave the state out and call "
                "set_epoch."
            )
        if saved.fingerprint != self.fingerprint:
            raise StateError(
                f"This state was saved from other data or another selection (its fingerprint is "
                f"{saved.fingerprint}, this loader's is {self.fingerprint}). Open the same shards "
                "with the same select, filter, split, repeat, mix and bucket, or leave "
                "the state out and call set_epoch."
            )
        self.check_shuffle(saved)
        if any(len(stretch.sizes) != group_count for stretch in saved.history):
            raise StateError(f"This state's history does not fit the loader's buckets. {_WAY_OUT}")
        return saved

    def check_shuffle(self, saved: "Position") -> None:
        if (saved.seed is None) != (self.seed is None):
            was, now = ("without", "with") if saved.seed is None else ("with", "without")
            raise StateError(
                f"This state was saved {was} shuffle(), but this loader was built {now} it. "
                "Build the loader as it was, or leave the state out and call set_epoch."
            )


def parse_state(state: Any) -> Position:
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"This is not a wdsload loader state: it has no 'version'. {_WAY_OUT}")
    if state["version"] != STATE_VERSION:
        raise StateError(
            f"This state has format version {state['version']!r}, but this wdsload reads version "
            f"{STATE_VERSION}. Upgrade wdsload."
        )
    try:
        return Position(
            str(state["fingerprint"]),
            None if state["seed"] is None else _whole(state["seed"], None),
            _whole(state["run"], 1),
            _whole(state["epoch"], 0),
            tuple(
                Stretch(tuple(_whole(size, 1) for size in sizes), _whole(steps, 0))
                for sizes, steps in state["history"]
            ),
            bool(state["finished"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"This loader state is damaged ({error!r}). {_WAY_OUT}") from error


def _whole(value: Any, least: int | None) -> int:
    if not isinstance(value, int) or (least is not None and value < least):
        raise ValueError(f"{value!r} is not a valid count")
    return value

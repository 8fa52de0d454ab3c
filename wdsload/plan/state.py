"""A loader's position, and its saved form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from wdsload.common.arguments import whole
from wdsload.errors import StateError
from wdsload.plan.schedule import Stretch

STATE_VERSION = 1
_STREAMED_WORLD = "streamed_world_size"
_BUILD_AS_IT_WAS = "Build the loader as it was, or leave the state out and call set_epoch."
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
    streamed_world: int | None = None  # with index=False, steps hold only at this world size

    @property
    def steps_taken(self) -> int:
        return sum(stretch.steps for stretch in self.history)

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
        } | ({_STREAMED_WORLD: self.streamed_world} if self.streamed_world else {})

    def restored(self, state: Any, sizes: tuple[int, ...]) -> "Position":
        """The position in `state`, if it belongs to this loader. Its seed and run are adopted."""
        saved = _parsed(state)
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
                "with the same select, filter, split, repeat, mix and bucket, or leave "
                "the state out and call set_epoch."
            )
        if (saved.seed is None) != (self.seed is None):
            was, now = ("without", "with") if saved.seed is None else ("with", "without")
            raise StateError(
                f"This state was saved {was} shuffle(), but this loader was built {now} it. "
                f"{_BUILD_AS_IT_WAS}"
            )
        for stretch in saved.history:
            if len(stretch.sizes) != len(sizes):
                raise StateError(f"This state's history does not fit the buckets. {_WAY_OUT}")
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


def _parsed(state: Any) -> Position:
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
            None if state["seed"] is None else whole("seed", state["seed"]),
            whole("run", state["run"], 1),
            whole("epoch", state["epoch"], 0),
            tuple(
                Stretch(tuple(whole("A size", size, 1) for size in sizes), whole("Steps", steps, 0))
                for sizes, steps in state["history"]
            ),
            bool(state["finished"]),
            whole("world", state[_STREAMED_WORLD], 1) if _STREAMED_WORLD in state else None,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise StateError(f"This loader state is damaged ({error!r}). {_WAY_OUT}") from error

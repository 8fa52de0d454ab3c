"""A loader's position among its steps. `format/state.py` saves it."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from wdsload.errors import StateError
from wdsload.plan.schedule import Stretch

# What a state calls each order: whether it is permuted, shared, sticky and by sample.
ORDERS = {
    "runs": (False, False, False, False),
    "permuted": (True, False, False, False),
    "shared": (True, True, False, False),
    "sticky-runs": (False, False, True, False),
    "sticky-permuted": (True, False, True, False),
    "windows": (True, False, False, True),
}
_ORDER_NAMES = {kind: name for name, kind in ORDERS.items()}
WAY_OUT = "Pass what loader.state_dict() returned, unchanged."
TAKE_OUT = "To take samples out of a run, keep its data and pipeline, and use load(exclude=keys)."
BUILD_AS_IT_WAS = "Build the loader as it was, or leave the state out and call set_epoch."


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
    world: int | None = None  # if the steps hold only at this world size
    is_permuted: bool = False  # whether a run's samples are permuted among themselves
    is_shared: bool = False  # whether scattered buckets share their permuted runs
    is_sticky: bool = False  # whether each row keeps its entries in every epoch
    is_by_sample: bool = False  # whether a lane mixes the windows of a few whole samples
    step: int = 0
    origin: Outset | None = None  # None: here
    has_epochs: ClassVar[bool] = True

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

    @property
    def order(self) -> str:
        return _ORDER_NAMES[self.is_permuted, self.is_shared, self.is_sticky, self.is_by_sample]

    def in_order(self, name: str) -> Self:
        permuted, shared, sticky, by_sample = ORDERS[name]
        return replace(
            self, is_permuted=permuted, is_shared=shared, is_sticky=sticky, is_by_sample=by_sample
        )

    def check_belongs_to(self, start: "Position", sizes: tuple[int, ...]) -> None:
        """Refuse a saved position that a loader with this start and these sizes cannot have."""
        if self.fingerprint != start.fingerprint:
            raise StateError(
                f"This state was saved from other data or another selection (its fingerprint is "
                f"{self.fingerprint}, this loader's is {start.fingerprint}). Open the same shards "
                "with the same choice of samples (joined tables included), and the same bucket, "
                "pack_sequences or together. Or leave the state out and call set_epoch, which "
                "repeats what that epoch has given. To change weights or add shards within a run, "
                f"start the run with wdsload.blend. {TAKE_OUT}"
            )
        if (self.seed is None) != (start.seed is None):
            was, now = ("without", "with") if self.seed is None else ("with", "without")
            raise StateError(
                f"This state was saved {was} shuffle(), but this loader was built {now} it. "
                f"{BUILD_AS_IT_WAS}"
            )
        if any(len(stretch.sizes) != len(sizes) for stretch in self.history):
            raise StateError(f"This state's history does not fit the buckets. {WAY_OUT}")

    def past_the_end(self) -> StateError:
        return StateError(
            f"This loader state is damaged: it counts {self.steps_taken:,} steps of an epoch "
            f"that has fewer. {WAY_OUT}"
        )

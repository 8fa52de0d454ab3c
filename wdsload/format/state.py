"""A loader's saved state: a position, written as plain data and read back.

torch.distributed.checkpoint asks a saved state for exactly the keys of a fresh one. So every
version has the same keys, and all else follows the fingerprint as marks: `name=value`.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, get_args

from wdsload.common.arguments import whole
from wdsload.errors import StateError
from wdsload.format.upgrade import keeps_debts, state_marks
from wdsload.plan.blend.draws import Ticks
from wdsload.plan.blend.position import BatchKind, BlendPosition, BlendSetting
from wdsload.plan.blend.rounds import Added, Drawn, Leg, PoolRecord
from wdsload.plan.blend.steps import MOST_STEPS, Contents, SourceRecord
from wdsload.plan.hashing import derive
from wdsload.plan.position import BUILD_AS_IT_WAS, WAY_OUT, Outset, Position
from wdsload.plan.schedule import Stretch

VERSION = 2
_READABLE_VERSIONS = 1, 2
_UNSAID = {"order": "runs", "step": "0", "since": "null"}
_WORLD = "streamed_world_size"
_LARGEST = 2**62  # that the plan's arithmetic takes


def state_of(position: Position) -> dict[str, Any]:
    history: list[Any]
    if isinstance(position, BlendPosition):
        setting = position.setting
        fingerprint, history = _listed_blend(setting)
        marks = {"order": "blend", "step": str(position.step), "since": str(setting.origin)}
        marks |= {"batches": setting.kind} | ({} if setting.kind == "rows" else {"debts": "1"})
    else:
        fingerprint = position.fingerprint
        history = [[list(sizes), steps] for sizes, steps in position.history]
        since = json.dumps(position.origin, separators=(",", ":"))
        marks = {"order": position.order, "step": str(position.step), "since": since}
        marks = {name: value for name, value in marks.items() if value != _UNSAID[name]}
    return {
        "version": VERSION,
        "fingerprint": " ".join([fingerprint, *map("=".join, marks.items())]),
        "seed": position.seed,
        "run": position.run,
        "epoch": position.epoch,
        "history": history,
        "finished": position.finished,
    } | ({_WORLD: position.world} if position.world else {})


def position_in(state: Any, like: Position, sizes: tuple[int, ...], length: int | None) -> Position:
    """The saved position, if it is of the same kind as `like`.

    `sizes` and `length` are the loader's global batch sizes and the steps of its epoch.
    """
    marks, is_blend = _marks(state), isinstance(like, BlendPosition)
    if (marks.get("order") == "blend") != is_blend:
        raise StateError(
            "This state was not saved from a blend, and a blend cannot tell from it which samples "
            "have come. Finish the epoch with the loader as it was, or leave the state out."
            if is_blend
            else "This state was saved from a blend, but this loader is not one. Build it with "
            "wdsload.blend, or leave the state out."
        )
    with _reading():
        saved = _blend(state, marks) if is_blend else _epoch(state, marks, sizes, length or 0)
    if (saved.world is None) != (like.world is None):
        was, now = ("index=False", "an index") if saved.world else ("an index", "index=False")
        raise StateError(
            f"This state was saved with {was}, but this loader was opened with {now}, which "
            f"gives another order. {BUILD_AS_IT_WAS}"
        )
    return saved


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise StateError(f"This loader state is damaged ({error!r}). {WAY_OUT}") from error


def _marks(state: Any) -> dict[str, str]:
    """The fingerprint of a state that can be read, and the named values that follow it."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateError(f"This is not a wdsload loader state: it has no 'version'. {WAY_OUT}")
    if state["version"] not in _READABLE_VERSIONS:
        raise StateError(
            f"This state has format version {state['version']!r}, but this wdsload reads up to "
            f"version {VERSION}. Upgrade wdsload."
        )
    with _reading():
        fingerprint, *pairs = str(state["fingerprint"]).split(" ")
        return dict(pair.split("=", 1) for pair in pairs) | {"fingerprint": fingerprint}


def _epoch(
    state: Mapping[str, Any], marks: dict[str, str], sizes: tuple[int, ...], length: int
) -> Position:
    saved = Position(
        marks["fingerprint"],
        None if state["seed"] is None else whole("seed", state["seed"]),
        whole("run", state["run"], 1),
        whole("epoch", state["epoch"], 0),
        _history(state["history"]),
        bool(state["finished"]),
        whole("world", state[_WORLD], 1) if _WORLD in state else None,
    )
    marks = _UNSAID | marks | state_marks(state, sizes, length)
    step, since = whole("step", int(marks["step"]), 0, _LARGEST), json.loads(marks["since"])
    origin = None if since is None else _outset(*since)
    return replace(saved.in_order(marks["order"]), step=step, origin=origin)


def _outset(step: Any, epoch: Any, history: Any, sizes: Any) -> Outset:
    step, epoch = whole("since", step, 0), whole("since", epoch, 0)
    return Outset(step, epoch, _history(history), _sizes(sizes))


def _sizes(saved: Any) -> tuple[int, ...]:
    return tuple(whole("A size", size, 1, _LARGEST) for size in saved)


def _history(saved: Any) -> tuple[Stretch, ...]:
    return tuple(Stretch(_sizes(own), whole("Steps", steps, 0, _LARGEST)) for own, steps in saved)


def _blend(state: Mapping[str, Any], marks: dict[str, str]) -> BlendPosition:
    sources, origin = tuple(_source(*each) for each in state["history"]), int(marks["since"])
    kind = {each: each for each in get_args(BatchKind)}[marks["batches"]]
    setting = BlendSetting(sources, whole("seed", state["seed"]), kind, origin)
    position = setting.position(whole("step", int(marks["step"]), origin, MOST_STEPS))
    if _listed_blend(setting)[0] != marks["fingerprint"]:
        raise ValueError("its history does not match its fingerprint")
    return replace(position, keeps_debts=keeps_debts(marks))


def _listed_blend(setting: BlendSetting) -> tuple[str, list[Any]]:
    """A checksum of the setting, and its sources.

    They are lists alone: torch.distributed.checkpoint would make keys of what is inside a dict.
    """
    text = json.dumps([*map(_listed_source, setting.sources)])
    return f"{derive(text, setting.seed, setting.kind, setting.origin):016x}", json.loads(text)


def _listed_source(source: SourceRecord) -> list[object]:
    pools = [*map(_listed_pool, source.pools)]
    listed = [source.name, str(source.share), *source[2:4], source.contents, source.round, pools]
    return [*listed, source.owed] if source.owed else listed


def _listed_pool(pool: PoolRecord) -> list[object]:
    legs = [[*leg.ticks, *leg[1:]] if isinstance(leg, Drawn) else leg for leg in pool.legs]
    return [pool.members, pool.size, legs, *([pool.owed] if pool.owed else [])]


def _source(
    name: str,
    share: str,
    run: int,
    is_permuted: bool,
    contents: Any,
    number: int,
    pools: Any,
    owed: int = 0,
) -> SourceRecord:
    identity, digest, shards, counts = contents
    numerator, _, denominator = str(share).partition("/")
    return SourceRecord(
        name,
        Fraction(int(numerator), whole("A share", int(denominator or 1), 1)),
        run,
        is_permuted,
        Contents(identity, digest, tuple(shards), tuple(counts)),
        tuple(_pool(*each) for each in pools),
        number,
        owed,
    )


def _pool(members: int, size: int, legs: Any, owed: int = 0) -> PoolRecord:
    return PoolRecord(members, size, tuple(map(_leg, legs)), owed)


def _leg(numbers: Sequence[int]) -> Leg:
    return Added(*numbers) if len(numbers) == 2 else Drawn(Ticks(*numbers[:3]), *numbers[3:])

"""`define`: new columns, from SQL expressions or functions of the metadata."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import random
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from wdsload.columns import arrays, json_values
from wdsload.columns.builtin import BUILT_IN_NAMES
from wdsload.columns.column import sample_place
from wdsload.columns.entries import ENTRIES_AT_ONCE, in_stretches
from wdsload.columns.metadata import Metadata, apply_to_metadata
from wdsload.common.processes import in_processes
from wdsload.errors import UsageError
from wdsload.job.job import Job
from wdsload.ops.user_code.held_objects import held_by
from wdsload.ops.user_code.snapshots import Snapshot
from wdsload.plan.selection import Picked
from wdsload.select.counts import check_listable
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Defined, Definition
from wdsload.spec.stages import describe

Rule = str | Callable[[Metadata], Any]

_TIMED_CALLS = 64
_WORTH_FORKING = 0.5  # seconds
_TASKS_A_CORE = 4


def defined(definition: Definition, columns: Mapping[str, Rule]) -> Definition:
    """Each column may use those before it."""
    check_order("define", definition)
    check_listable("define", definition.selection)
    if not columns:
        raise UsageError('define needs columns, as in define(area="width * height").')
    for name, rule in columns.items():
        if name.lower() in (*BUILT_IN_NAMES, "variant"):
            raise UsageError(f"define({name}=...): that name is built in. Choose another.")
        if not (isinstance(rule, str) or callable(rule)):
            raise UsageError(
                f'define({name}=...) takes an SQL expression, such as "width * height", or a '
                f"function of the metadata, not {arrays.shown(rule)}."
            )
    branches = [*definition.branches]
    for at, numbers in enumerate(_samples_in_use(definition)):
        for name, rule in columns.items():
            branch = branches[at]
            own = Definition.of(branch)
            if numbers is not None:
                own = replace(own, selection=Picked(own.selection, numbers))
            found = (_values(own, name, rule), numbers) if own.count else (pa.nulls(0), None)
            added = Defined(name, *found, len(branch.joins))
            branches[at] = branch._replace(defined=(*branch.defined, added))
    shown = (
        f"{n}={r!r}" if isinstance(r, str) else f"{n}={describe(r)}" for n, r in columns.items()
    )
    return definition.after(f"define({', '.join(shown)})", branches=tuple(branches))


def _samples_in_use(definition: Definition) -> Iterator[np.ndarray | None]:
    """Each branch's, once each and in stored order. None stands for all."""
    parts: list[list[np.ndarray]] = [[np.arange(0)] for _ in definition.branches]
    for entries in in_stretches(definition.selection.count):
        found = definition.selection.resolve(entries, 0)
        for at in np.flatnonzero(np.bincount(found.branch)).tolist():
            parts[at].append(found.number[found.branch == at])
    for branch, numbers in zip(definition.branches, map(np.concatenate, parts), strict=True):
        if (numbers[1:] <= numbers[:-1]).any():
            numbers = np.unique(numbers)
        yield None if len(numbers) == branch.dataset.count else numbers


def _values(samples: Definition, name: str, rule: Rule) -> pa.Array:
    if isinstance(rule, str):
        from wdsload.columns.sql.expression import Expression  # which needs DuckDB

        expression = Expression(samples, rule, f"define({name}={arrays.shown(rule)})", False)
        parts = [*map(expression.values, in_stretches(samples.selection.count))]
    else:
        parts = _FunctionCalls(samples, name, rule).parts()
    values = arrays.concat(name, parts, lambda row: _place(samples, row))
    if values.type == arrays.LONG_WHOLE:  # as DuckDB's sums are
        with contextlib.suppress(pa.ArrowInvalid):
            return values.cast(pa.int64())
    return values


def _place(samples: Definition, row: int) -> str:
    number = int(samples.selection.resolve(np.array([row]), 0).number[0])
    return sample_place(samples.branches[0].indexed(), number)


def _generator_states(fn: object) -> bytes:
    """Each fork would draw the same numbers from these."""
    kinds = random.Random, np.random.Generator, np.random.RandomState
    states = [random.getstate(), np.random.get_state()]
    held = [*held_by(fn)]
    if torch := sys.modules.get("torch"):
        own: list[Any] = [each for each in held if type(each) is torch.Generator]
        states += [each.get_state().numpy() for each in (torch.default_generator, *own)]
    return pickle.dumps([*states, *(each for each in held if type(each) in kinds)])


class _FunctionCalls:
    """A function's values. Forks share the work, if there is much and the function keeps no state.

    One that does, as to number what it meets, must see all samples in turn.
    """

    of_this_fork: "_FunctionCalls"

    def __init__(self, samples: Definition, name: str, fn: Callable[[Metadata], Any]) -> None:
        self._samples, self._name, self._fn = samples, name, fn

    def parts(self) -> list[pa.Array]:
        count, cores = self._samples.selection.count, Job.cores()
        results = self._results(range(count))
        head = [next(results)]  # which also reads the columns
        began = time.process_time()
        head += itertools.islice(results, _TIMED_CALLS)
        seconds = (time.process_time() - began) * count / len(head)
        parts, rest = [self._array(head, 0)], range(len(head), count)
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if len(rest) > 1 and seconds > _WORTH_FORKING and cores > 1 and can_fork:
            # An error comes again below, where it is raised with its own traceback.
            with contextlib.suppress(Exception):
                return parts + self._in_forks(rest, cores)
        return parts + self._arrays(results, rest)

    def _in_forks(self, rows: range, cores: int) -> list[pa.Array]:
        size = min(-(-len(rows) // (cores * _TASKS_A_CORE)), ENTRIES_AT_ONCE)
        tasks = [rows[at : at + size] for at in range(0, len(rows), size)]
        done = in_processes(self._task, iter(tasks), cores, self._begin_fork)
        return [part for parts in done for part in parts]

    def _begin_fork(self) -> None:
        _FunctionCalls.of_this_fork = self
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        if torch := sys.modules.get("torch"):  # its threads are gone, and would be waited for
            torch.set_num_threads(1)

    @staticmethod
    def _task(rows: range) -> list[pa.Array]:
        calls = _FunctionCalls.of_this_fork
        held, draws = Snapshot(calls._fn), _generator_states(calls._fn)
        first = next(results := calls._results(rows))
        parts = calls._arrays(itertools.chain([first], results), rows)
        is_repeated = repr(first) == repr(next(calls._results(rows[:1])))  # not with a counter
        if held.has_changed() or draws != _generator_states(calls._fn) or not is_repeated:
            raise RuntimeError("the function keeps state")
        return parts

    def _results(self, rows: range) -> Iterator[Any]:
        own = replace(self._samples, selection=Picked(self._samples.selection, rows))
        return apply_to_metadata(own, self._fn, has_variant=False)

    def _arrays(self, results: Iterator[Any], rows: range) -> list[pa.Array]:
        firsts = rows[::ENTRIES_AT_ONCE]
        return [self._array([*itertools.islice(results, ENTRIES_AT_ONCE)], at) for at in firsts]

    def _array(self, values: list[Any], first: int) -> pa.Array:
        if any(hasattr(kind, "tolist") for kind in set(map(type, values))):  # numpy's and torch's
            values = [each.tolist() if hasattr(each, "tolist") else each for each in values]
        for kind, row in {type(value): row for row, value in enumerate(values)}.items():
            try:
                pa.scalar(values[row])
            except (pa.ArrowException, OverflowError, UnicodeError):
                if not issubclass(kind, int | str | list | dict):
                    raise UsageError(
                        f"{_place(self._samples, first + row)}: define({self._name}=...) gave "
                        f"{arrays.shown(values[row])}, which no column can hold. Return a number, "
                        "text, or a list or dict of those."
                    ) from None
        return json_values.from_values(
            self._name, values, lambda r: _place(self._samples, first + r)
        )

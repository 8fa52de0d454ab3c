"""`filter`: keep the samples that a function of their metadata accepts."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from wdsload.columns.metadata import Metadata, apply_to_metadata
from wdsload.common import arguments
from wdsload.errors import UsageError
from wdsload.plan.bitmap import BitmapBuilder, Kept
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.stages import (
    describe,
)

_VERDICTS_AT_ONCE = 2**14
_MAX_FILTERED = 2**36  # about a day of calls


def filtered(definition: Definition, fn: Callable[[Metadata], Any]) -> Definition:
    check_order("filter", definition)
    arguments.function("The argument of filter", fn)
    if (parent := definition.selection).count > _MAX_FILTERED:
        raise UsageError(
            f"filter calls its function for each entry, and {parent.count:,} are more than its "
            f"limit of {_MAX_FILTERED:,}. Call it before repeat or mix."
        )
    verdicts, kept = map(bool, apply_to_metadata(definition, fn)), BitmapBuilder(parent.count)
    for first in itertools.count(0, _VERDICTS_AT_ONCE):
        flags = np.fromiter(itertools.islice(verdicts, _VERDICTS_AT_ONCE), bool)
        kept.add(first + np.flatnonzero(flags))
        if len(flags) < _VERDICTS_AT_ONCE:  # so the verdicts have ended, and given their warnings
            break
    return definition.after(f"filter({describe(fn)})", selection=Kept(parent, kept.finish()))

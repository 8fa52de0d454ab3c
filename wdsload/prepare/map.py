"""`map`: apply a function to a whole sample, pack or batch."""

from collections.abc import Callable
from typing import Any

from wdsload.common import arguments
from wdsload.ops.decode.handlers import is_decoder, without_pickles
from wdsload.spec.call_order import check_order
from wdsload.spec.definition import Definition
from wdsload.spec.stages import Apply, describe


def mapped(definition: Definition, fn: Callable[[Any], Any], threads: bool) -> Definition:
    check_order("map", definition)
    arguments.function("The function of map", fn)
    fn = without_pickles(fn) if is_decoder(fn) else fn
    return definition.with_stage(f"map({describe(fn)})", Apply(None, fn, threads))

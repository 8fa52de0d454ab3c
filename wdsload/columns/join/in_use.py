"""The joins that this process has put to work. A matcher lives as long as its join."""

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from wdsload.errors import UsageError
from wdsload.spec.definition import Definition, Join

if TYPE_CHECKING:
    from wdsload.columns.join.matching import Matcher

matchers: "WeakKeyDictionary[Join, Matcher]" = WeakKeyDictionary()


def refuse_idle_lists(definition: Definition) -> None:
    """A list of ids drops no sample until a condition uses it."""
    for join in (join for branch in definition.branches for join in branch.joins):
        if (matcher := matchers.get(join)) and matcher.idle_refusal and not matcher.is_used:
            raise UsageError(matcher.idle_refusal)

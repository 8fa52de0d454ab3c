"""Recently used values, within a budget of bytes for the process."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, Protocol, TypeVar


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)
_OVERHEAD_BYTES = 1024


class Recent(Generic[Value]):
    """Drops what was used longest ago. The newest value stays, whatever its size."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # another thread may have held the lock

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._values: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._held = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def peek(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def get(self, key: Hashable, load: Callable[[], Value], keep: bool = True) -> Value:
        if (held := self.peek(key)) is not None:
            return held
        value = load()
        if keep:
            size = value.nbytes + _OVERHEAD_BYTES
            with self._lock:
                self._held += size - self._values.pop(key, (None, 0))[1]
                self._values[key] = value, size
                while self._held > self._budget and len(self._values) > 1:
                    self._held -= self._values.popitem(last=False)[1][1]
        return value

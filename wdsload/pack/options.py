"""The options that every source shares."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wdsload.common.arguments import whole
from wdsload.errors import UsageError


class Recoding(NamedTuple):
    """How to change images, videos and sounds on their way into the shards."""

    segment: float | None = None  # seconds
    transcode: bool = False
    short_side: int | None = None


@dataclass(frozen=True)
class PackOptions:
    """How to pack. Only `seed`, `recoding` and the two limits change the bytes that are written.

    `workers=None` uses every core. `ray` is a cluster's address, or "" for RAY_ADDRESS or else
    a new one on this machine. Without `max_count` and `max_bytes`, the size of a shard follows
    from the size of its split.
    """

    seed: int = 0
    on_error: str = "raise"
    overwrite: bool = False
    workers: int | None = None
    ray: str | None = None
    max_count: int | None = None
    max_bytes: int | None = None
    recoding: Recoding = field(default_factory=Recoding)
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    reads_urls: bool = False  # then a task works on many samples at once, as each mostly waits

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise UsageError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}.")
        for name, least in ("seed", 0), ("workers", 0), ("max_count", 1), ("max_bytes", 1):
            if (value := getattr(self, name)) is not None:
                whole(name, value, least)

"""Hold indexed tars to the counts that other programs stored beside them."""

from collections.abc import Container, Mapping

from wdsload.errors import Advice, DataError
from wdsload.format import sidecars
from wdsload.format.shard_list import ShardEntry
from wdsload.format.sidecars import Count
from wdsload.storage import Store, urls

_COUNT_ADVICE = Advice(
    "Copy the shard again, correct the count, or use {} to take the samples that are there.",
    *("on_error", "skip"),
)


def compare(
    store: Store,
    entries: Mapping[str, ShardEntry],
    counts: Mapping[str, Count],
    on_error: str = "raise",
    listed: Container[str] = (),
) -> None:
    """Refuse a shard with fewer samples than its sidecar says. With "skip", note it as a loss."""
    counts = counts or sidecars.read_counts(store, list(entries), foreign_only=True, listed=listed)
    for url, entry in entries.items():
        # Other programs count each run of files up to a first dot, and so find more in these.
        is_comparable = url in counts and not (entry.group or entry.scattered or entry.loss)
        if is_comparable and entry.count < counts[url].samples:
            loss = (
                f"{urls.redact(url)}, which has {entry.count:,} samples where "
                f"{urls.redact(counts[url].file)} says {counts[url].samples:,}"
            )
            if on_error != "skip":
                raise DataError(f"Samples are missing from {loss}.", _COUNT_ADVICE)
            entry.loss = loss

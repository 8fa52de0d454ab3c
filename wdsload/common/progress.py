"""Progress bars, drawn on standard error and only when that is a terminal."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm


def progress_bar(description: str, total: int | None, unit: str) -> "tqdm":
    """Return a tqdm bar, to be used in a `with` block. `unit="B"` counts bytes."""
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # tqdm's monitor thread would outlive the bar

    return Bar(desc=description, total=total, unit=unit, unit_scale=unit == "B", disable=None)

"""Turn what earlier releases stored into today's form, as plain data.

No other module knows how older data differs.
"""

from typing import Any

Document = dict[str, Any]

_SCATTERED_LOSS = ": its fields lie apart"


def split(stored: Document) -> Document:
    """A split of a manifest, or of a list in an `index_dir`.

    The first release left out samples whose fields lie apart, and said so only in a loss's text.
    """
    lacks_scattered = any(_SCATTERED_LOSS in loss for loss in stored.get("losses", []))
    return {"lacks_scattered": lacks_scattered} | stored

"""The class that video fields decode to."""

from wdsload.ops.video import Video

__all__ = ["Video"]

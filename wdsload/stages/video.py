"""The class that video fields decode to."""

from wdsload.ops.decode.video import Video

__all__ = ["Video"]

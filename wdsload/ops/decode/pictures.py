"""A video's decoded frames, in the form that the kernel renders most cheaply."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from wdsload import native
from wdsload.errors import DataError
from wdsload.format.containers import import_av
from wdsload.format.video.stream import Display, VideoStream

Size = tuple[int, int]

# The pixel formats that the kernel reads: their depth, and whether chroma is halved each way.
_LAYOUTS = {
    name: (depth, halved)
    for chroma, halved in {"420": (True, True), "422": (True, False), "444": (False, False)}.items()
    for name, depth in {
        f"yuv{chroma}p": 8,
        f"yuvj{chroma}p": 8,
        f"yuv{chroma}p10le": 10,
        f"yuv{chroma}p12le": 12,
    }.items()
}
_BT601, _BT709, _BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)
# By FFmpeg's numbers. A video that names no matrix, 2, has that of BT.601.
_SHARES_OF_LUMA = {1: _BT709, 2: _BT601, 5: _BT601, 6: _BT601, 9: _BT2020}
_FULL_RANGE = 2


class Picture(NamedTuple):
    """One frame, upright and with square pixels."""

    size: Size
    source: native.Planes | np.ndarray  # an array is [height, width, 3]

    def render(self, wanted: native.Rendition) -> None:
        if isinstance(self.source, np.ndarray):
            native.render_arrays(self.source[None], wanted)
        else:
            native.render_planes(self.source, wanted)

    def pixels(self, size: Size | None = None, filter: str = "bilinear") -> np.ndarray:
        """uint8 [height, width, 3], resized to `size`."""
        size = size or self.size
        if isinstance(self.source, np.ndarray) and size == self.size:
            return np.ascontiguousarray(self.source)
        out, view = np.empty((size[1], size[0], 3), np.uint8), native.resized_view(self.size, size)
        self.render(native.rendition(view, out, [0], planar=False, filter=filter))
        return out


def pictures_of(stream: VideoStream, numbers: Sequence[int]) -> Iterator[Picture]:
    converter = import_av().video.reformatter.VideoReformatter()
    display, stored = None, None
    for frame in stream.decode(numbers):
        if display is None or stored != (frame.width, frame.height):
            display, stored = stream.display_of(frame), (frame.width, frame.height)
        if planes := _planes(frame, display):
            picture = Picture(display.stretched, planes)
        else:
            rgb = Picture(stored, _converted(frame, converter))
            picture = Picture(display.stretched, rgb.pixels(display.stretched))
        if display.is_turned:
            pixels = picture.pixels().swapaxes(0, int(display.is_sideways))
            picture = Picture(display.size, pixels[:: display.down, :: display.across])
        yield picture


def _planes(frame: Any, display: Display) -> native.Planes | None:
    name, size = frame.format.name, (frame.width, frame.height)
    if name not in _LAYOUTS or frame.colorspace not in _SHARES_OF_LUMA or not native.available():
        return None
    (depth, halved), planes = _LAYOUTS[name], frame.planes
    strides = planes[0].line_size, planes[1].line_size, planes[2].line_size
    if size[0] & halved[0] or size[1] & halved[1] or min(strides) < 0:
        return None
    is_full_range = frame.color_range == _FULL_RANGE or name.startswith("yuvj")
    matrix = native.yuv_matrix(*_SHARES_OF_LUMA[frame.colorspace], is_full_range)
    return native.Planes(planes, strides, size, display.stretched[0], depth, halved, matrix)


def _converted(frame: Any, converter: Any) -> np.ndarray:
    try:
        return converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
    except import_av().FFmpegError as error:
        raise DataError(f"cannot convert the video to RGB: {error.strerror}") from error

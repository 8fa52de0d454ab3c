"""Tell what a file is whose name may not say so."""

import re

from wdsload.format.media_headers import RECORDED_TYPES
from wdsload.pack.checking import image_type
from wdsload.pack.files import media_field

UNKNOWN_TYPE = "bin"

_STARTS = re.compile(
    rb"(?P<wav>(?:RIFF|RF64)....WAVE)|(?P<flac>fLaC)|(?P<aiff>FORM....AIF)|(?P<ogg>OggS)"
    rb"|(?P<mp3>ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb])|(?P<aac>\xff[\xf1\xf9])|(?P<m4a>....ftypM4A)"
    rb"|(?P<mp4>....ftyp(?:iso|mp4|avc|dash|M4V|qt|3g))|(?P<avi>RIFF....AVI )"
    rb"|(?P<webm>\x1aE\xdf\xa3.{0,40}webm)|(?P<mkv>\x1aE\xdf\xa3)|(?P<npy>\x93NUMPY)",
    re.DOTALL,
)


def content_type(data: bytes, named: str) -> str:
    """The extension for these bytes, whose name gives `named`.

    Hugging Face keeps the name of a file that it has encoded again, as an image, WAV or FLAC.
    """
    found = match.lastgroup if (match := _STARTS.match(data)) else image_type(data)
    is_sure = not match or found in ("wav", "flac") or named == UNKNOWN_TYPE
    return found if found and is_sure else named


def names_recording(cell: object) -> bool:
    """Whether a cell is the path of an image, a video or a sound, or a list with one."""
    if isinstance(cell, list):
        return any(map(names_recording, cell))
    return isinstance(cell, str) and media_field(cell.strip(" '\"]")) in RECORDED_TYPES

"""Open video and audio files, without letting FFmpeg open anything else."""

import io
from typing import Any

from wdsload import native
from wdsload.errors import DataError, UsageError

# Playlists, concat scripts and other formats that name further files are not on this list.
VIDEO_FORMATS = "mov,matroska,avi,flv,asf,mpeg,mpegts,mpegvideo,ogg,h264,hevc,m4v,mjpeg,gif"
_AUDIO_FORMATS = "flac,wav,w64,mp3,aac,aiff,nistsphere"
OPEN_ENDED = 0x7F000000  # the least that programs which write to a pipe put for a WAV file's size
_SIZE_SLACK = 16  # bytes by which some programs overstate a WAV file
_MATROSKA_START, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


def import_av() -> Any:
    try:
        import av
    except ImportError as error:
        raise UsageError("Video and audio need PyAV: pip install 'wdsload[video]'.") from error
    if int(av.__version__.partition(".")[0]) < 19:  # it takes a tag that is not UTF-8 for damage
        raise UsageError(f"PyAV {av.__version__} is too old: pip install -U 'wdsload[video]'.")
    return av


def open_media(file: io.IOBase) -> Any:
    """A container of audio or video. Raises PyAV's errors."""
    allowed = {
        "format_whitelist": f"{_AUDIO_FORMATS},{VIDEO_FORMATS}",
        "protocol_whitelist": "none",
    }
    limits = {"max_pixels": str(native.MAX_PIXELS)}
    container = import_av().open(file, "r", options=limits, container_options=allowed)
    for stream in (*container.streams.video, *container.streams.audio):
        # The loader has a thread for each core, and a forked child would wait for ever to end
        # a decoder's own threads, which it lacks.
        if stream.codec_context is not None:
            stream.codec_context.thread_count = 1
    return container


def main_video(container: Any) -> Any:
    """The first video stream that is not a cover, or None."""
    cover = import_av().stream.Disposition.attached_pic
    return next((each for each in container.streams.video if not each.disposition & cover), None)


def check_sound_size(data: bytes | memoryview) -> None:
    if not data:
        raise DataError("the file is empty")
    if data[:4] == b"RIFF":
        declared = declared_size(bytes(data[:8]))
        declared = 0 if declared >= OPEN_ENDED else declared - _SIZE_SLACK
    elif data[:4] == b"fLaC" or data[:3] == b"ID3" or data[0] == 0xFF:
        return  # these state no size, and need not be copied
    else:
        data = bytes(data)
        declared = _ogg_size(data) or declared_size(data)
    if declared > len(data):
        raise cut_short(len(data), declared)


def cut_short(size: int, declared: int) -> DataError:
    return DataError(f"the sound was cut short: it has {size:,} of {declared:,} bytes or more")


def _ogg_size(data: bytes) -> int:
    at = 0
    while at < len(data) and data.startswith(b"OggS"[: len(data) - at], at):
        segments = sum(data[at + 26 : at + 27])
        at += 27 + segments + sum(data[at + 27 : at + 27 + segments])
    return at


def declared_size(data: bytes) -> int:
    """The least size that the outermost structure claims. FFmpeg ends a cut file quietly."""
    if data[:4] == b"RIFF":
        size = int.from_bytes(data[4:8], "little")
        return 0 if size == 0xFFFFFFFF else size + 8
    if data[:4] == _MATROSKA_START:
        at = data.find(_MATROSKA_SEGMENT, 0, 256) + 4
        if not 4 <= at < len(data):
            return 0
        width = 9 - data[at].bit_length()
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(data[at : at + width]) & unknown
        return 0 if size == unknown else at + width + size
    at = 0
    while data[4:8] == b"ftyp" and at + 8 <= len(data):
        size, kind = int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if size == 1:
            size = int.from_bytes(data[at + 8 : at + 16])
        if size < 8:
            break
        at += size
        if at > len(data) and kind in (b"mdat", b"moov", b"moof"):
            return at
    return 0

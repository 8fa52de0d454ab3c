"""Read a caption file as editors save it."""

import codecs

from wdsload.errors import DataError

# UTF-32 comes first, since its little-endian mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)


def clean_caption(data: bytes) -> bytes:
    """The caption in UTF-8, with LF line ends, and with no BOM or white space around it."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "UTF-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DataError(
            f"line {line} is not {encoding} (byte 0x{data[error.start]:02x}). "
            "Save the file as UTF-8"
        ) from error
    if "\0" in text:
        raise DataError("it holds NUL bytes, as UTF-16 without a BOM does. Save the file as UTF-8")
    text = text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z
    return text.replace("\r\n", "\n").replace("\r", "\n").strip().encode()

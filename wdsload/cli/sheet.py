"""Lay pictures and their words out as one image, or as one self-contained web page."""

import base64
import html
import io
import math
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from wdsload.cli.terminal import printable, shortened

_MARGIN = 10
_LINE_HEIGHT = 16
_CAPTION_LINES = 3
_SHEET_WIDTH = 1640
_PAPER, _MAT, _INK, _FAINT, _ALARM = "white", "#e8e8e8", "#111111", "#666666", "#b00020"
_LONGEST_CAPTION = 4000


class Tile(NamedTuple):
    key: str
    picture: Image.Image | None
    label: str = ""
    caption: str = ""
    problem: str = ""
    shard: str = ""


def fit(picture: Image.Image, side: int) -> Image.Image:
    """Scale to `side`, or up to three times that across for a strip such as a line of text."""
    stretch = min(max(picture.width / picture.height / 2, 1), 3)
    scale = min(side * stretch / picture.width, side / picture.height)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    # A tiny image shows its real pixels, not a blur.
    return picture.resize(size, Image.Resampling.NEAREST if scale > 2 else Image.Resampling.LANCZOS)


def as_image(title: str, tiles: list[Tile], side: int) -> Image.Image:
    sizes = [tile.picture.size for tile in tiles if tile.picture]
    width = max([side, *(size[0] for size in sizes)])
    height = max((size[1] for size in sizes), default=0)
    font = _font()
    texts = [_lines(tile, font, width) for tile in tiles]
    step_x = width + _MARGIN
    step_y = height + 4 + _LINE_HEIGHT * max(map(len, texts)) + _MARGIN
    columns = max(1, min(len(tiles), _SHEET_WIDTH // step_x))
    top = 2 * _MARGIN + _LINE_HEIGHT
    size = _MARGIN + columns * step_x, top + math.ceil(len(tiles) / columns) * step_y
    sheet = Image.new("RGB", size, _PAPER)
    draw = ImageDraw.Draw(sheet)
    draw.text((_MARGIN, _MARGIN), _wrap(title, font, size[0] - 2 * _MARGIN, 1)[0], _INK, font)
    for number, (tile, lines) in enumerate(zip(tiles, texts, strict=True)):
        x, y = _MARGIN + number % columns * step_x, top + number // columns * step_y
        sheet.paste(_MAT, (x, y, x + width, y + height))
        if picture := tile.picture:
            corner = x + (width - picture.width) // 2, y + (height - picture.height) // 2
            sheet.paste(picture, corner)
        for row, (line, colour) in enumerate(lines):
            draw.text((x, y + height + 4 + row * _LINE_HEIGHT), line, colour, font)
    return sheet


def _font() -> Any:
    for name in "DejaVuSans.ttf", "Arial Unicode.ttf":  # these know more scripts than Pillow's own
        try:
            return ImageFont.truetype(name, 12)
        except OSError:
            continue
    return ImageFont.load_default(13)


def _lines(tile: Tile, font: Any, width: int) -> list[tuple[str, str]]:
    parts = (
        (tile.key, _FAINT, 1),
        (tile.shard.rpartition("/")[2], _FAINT, 1),
        (tile.label, _INK, 1),
        (tile.caption, _INK, _CAPTION_LINES),
        (tile.problem, _ALARM, _CAPTION_LINES),
    )
    return [(line, ink) for text, ink, most in parts for line in _wrap(text, font, width, most)]


def _wrap(text: str, font: Any, width: int, most: int) -> list[str]:
    rest = printable(" ".join(text[:_LONGEST_CAPTION].split()))
    lines: list[str] = []
    while rest and len(lines) < most:
        end = 1
        while end < min(len(rest), width) and font.getlength(rest[: end + 1]) <= width:
            end += 1
        if end < len(rest) and len(lines) == most - 1:
            return [*lines, rest[: max(end - 2, 0)] + "..."]
        if end < len(rest) and (space := rest.rfind(" ", 0, end + 1)) > 0:
            end = space
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return lines


def as_page(title: str, tiles: list[Tile], side: int) -> str:
    width = max([side, *(tile.picture.width for tile in tiles if tile.picture)])
    figures = "\n".join(map(_figure, tiles))
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>{_text(title)}</title>
<style>
body {{ font: 13px system-ui, sans-serif; margin: 16px; color: {_INK}; background: {_PAPER} }}
h1 {{ font-size: 16px; overflow-wrap: anywhere }}
main {{ display: grid; grid-template-columns: repeat(auto-fill, {width}px); gap: 16px }}
figure {{ margin: 0 }}
img {{ display: block; margin: auto; outline: 1px solid {_MAT} }}
p {{ margin: 3px 0; white-space: pre-wrap; overflow-wrap: anywhere }}
.key, .shard {{ color: {_FAINT} }} .label {{ font-weight: bold }} .problem {{ color: {_ALARM} }}
</style>
</head>
<body>
<h1>{_text(title)}</h1>
<main>
{figures}
</main>
</body>
</html>
"""


def _figure(tile: Tile) -> str:
    picture = ""
    if tile.picture:
        file = io.BytesIO()
        # Saved from pixels alone, so that nothing else from the shard reaches the browser.
        Image.frombytes("RGB", tile.picture.size, tile.picture.tobytes()).save(file, "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        picture = f'<img alt="" src="data:image/png;base64,{data}">'
    words = "".join(
        f'<p class="{part}" dir="auto">{_text(getattr(tile, part))}</p>'
        for part in ("key", "shard", "label", "caption", "problem")
        if getattr(tile, part)
    )
    return f"<figure>{picture}<figcaption>{words}</figcaption></figure>"


def _text(text: str) -> str:
    return html.escape(printable(shortened(text, _LONGEST_CAPTION), keep_lines=True))

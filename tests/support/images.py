"""Generated images of every kind that the kernel decodes."""

import functools
import io
import itertools
import struct
import zlib

import numpy as np
from PIL import Image

GREY, RGB, PALETTE, GREY_ALPHA, RGBA = 0, 2, 3, 4, 6
PNG_DEPTHS = {
    GREY: (1, 2, 4, 8, 16),
    RGB: (8, 16),
    PALETTE: (1, 2, 4, 8),
    GREY_ALPHA: (8, 16),
    RGBA: (8, 16),
}
PNG_SAMPLES = {GREY: 1, RGB: 3, PALETTE: 1, GREY_ALPHA: 2, RGBA: 4}
# Left, top and the two steps of each pass.
ADAM7 = [
    *[(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4)],
    *[(0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)],
]


def picture(width, height, mode="RGB", seed=0):
    """Waves, sharp edges and noise, so that a shift of one pixel or a swapped channel shows."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    bands = []
    for _ in range(Image.getmodebands(mode)):
        across, down, phase = rng.uniform(0.03, 0.3, 3)
        wave = 110 + 70 * np.sin(x * across + 20 * phase) * np.cos(y * down)
        levels = wave + 50 * ((x // 11 + y // 7) % 2) + rng.normal(0, 8, x.shape)
        bands.append(Image.fromarray(levels.clip(0, 255).astype(np.uint8)))
    return Image.merge(mode, bands)


def encode(image, format="JPEG", **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def exif(orientation, byte_order=">"):
    start = b"MM\0*" if byte_order == ">" else b"II*\0"
    entry = struct.pack(byte_order + "IHHHIHHI", 8, 1, 0x112, 3, 1, orientation, 0, 0)
    return b"Exif\0\0" + start + entry


def with_frame(jpeg, width, height, sampling=None):
    """A JPEG that claims another size and, if given, other sampling factors for its luma."""
    at = jpeg.index(b"\xff\xc0")
    patched = bytearray(jpeg)
    patched[at + 5 : at + 9] = struct.pack(">HH", height, width)
    if sampling:
        patched[at + 11] = sampling[0] << 4 | sampling[1]
    return bytes(patched)


def chunk(kind, body=b""):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png_file(width, height, colour, depth, compressed, *, interlace=False, chunks=b""):
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace)
    half = len(compressed) // 2
    pixels = chunk(b"IDAT", compressed[:half]) + chunk(b"IDAT", compressed[half:])
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunks + pixels + chunk(b"IEND")


def png(samples, colour, depth, *, interlace=False, chunks=b"", first_filter=0):
    """A PNG of (height, width, samples) values, whose rows take the five filters in turn."""
    passes = ADAM7 if interlace else [(0, 0, 1, 1)]
    parts = [samples[top::down, left::across] for left, top, across, down in passes]
    raw = b"".join(_filtered(part, depth, first_filter) for part in parts if part.size)
    height, width, _ = samples.shape
    compressed = zlib.compress(raw)
    return png_file(width, height, colour, depth, compressed, interlace=interlace, chunks=chunks)


def _filtered(samples, depth, first_filter):
    height, _, count = samples.shape
    bits = samples[..., None] >> np.arange(depth)[::-1] & 1
    rows = np.packbits(bits.reshape(height, -1).astype(np.uint8), axis=1).astype(int)
    step = max(count * depth // 8, 1)
    padded = np.pad(rows, ((1, 0), (step, 0)))
    left, up, corner = neighbours = padded[1:, :-step], padded[:-1, step:], padded[:-1, :-step]
    paeth = np.choose(np.abs(left + up - corner - np.stack(neighbours)).argmin(0), neighbours)
    filters = (np.arange(height)[:, None] + first_filter) % 5
    guesses = np.choose(filters, [0 * rows, left, up, (left + up) // 2, paeth])
    return np.hstack([filters, (rows - guesses) % 256]).astype(np.uint8).tobytes()


@functools.cache
def png_cases():
    """Name -> (file, the RGB levels that it must decode to)."""
    kinds = [(colour, depth) for colour, depths in PNG_DEPTHS.items() for depth in depths]
    cases = {}
    for seed, ((colour, depth), keyed, interlace) in enumerate(
        itertools.product(kinds, (False, True), (False, True))
    ):
        if not (keyed and colour in (GREY_ALPHA, RGBA)):
            name = f"png-type{colour}-{depth}bit{'-trns' * keyed}{'-interlaced' * interlace}"
            cases[name] = png_case(37, 23, colour, depth, keyed, interlace, seed)
    for width, height in (1, 1), (1, 9), (9, 1), (2, 3):
        cases[f"png-{width}x{height}"] = png_case(width, height, RGB, 8, False, True, width)
    return cases


def png_case(width, height, colour, depth, keyed, interlace, seed):
    rng = np.random.default_rng(seed)
    top = (1 << depth) - 1
    samples = rng.integers(0, top + 1, (height, width, PNG_SAMPLES[colour]))
    levels = np.rint(samples * 255 / top)
    alpha, chunks = np.full((height, width, 1), 255), b""
    if colour == PALETTE:
        palette = rng.integers(0, 256, (top + 1, 3))
        alphas = np.where(keyed & (np.arange(top + 1) < top), rng.integers(0, 256, top + 1), 255)
        levels, alpha = palette[samples[..., 0]], alphas[samples]
        chunks = chunk(b"PLTE", palette.astype(np.uint8).tobytes())
        chunks += chunk(b"tRNS", alphas[:top].astype(np.uint8).tobytes()) if keyed else b""
    elif colour in (GREY_ALPHA, RGBA):
        levels, alpha = levels[..., :-1], levels[..., -1:]
    elif keyed:
        samples[::3, ::2] = samples[0, 0]
        levels = np.rint(samples * 255 / top)
        alpha = 255 * (samples != samples[0, 0]).any(axis=2, keepdims=True)
        chunks = chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes())
    on_white = np.rint(255 - (255 - levels) * alpha / 255).astype(np.uint8)
    file = png(samples, colour, depth, interlace=interlace, chunks=chunks, first_filter=seed)
    return file, np.broadcast_to(on_white, (height, width, 3))


@functools.cache
def jpeg_cases():
    """Name -> file."""
    photo, cmyk = picture(93, 75), encode(picture(45, 40, "CMYK"))
    cases = {
        "grey": encode(picture(70, 51, "L")),
        "grey-progressive": encode(picture(70, 51, "L"), progressive=True),
        "grey-2x2": with_frame(encode(picture(70, 51, "L")), 70, 51, (2, 2)),
        "cmyk": cmyk,
        "ycck": cmyk.replace(b"Adobe\0d\0\0\0\0\0", b"Adobe\0d\0\0\0\0\2"),
        "rgb": encode(photo, keep_rgb=True),
        "best": encode(photo, quality=100, subsampling=0),
        "best-optimised": encode(photo, quality=100, optimize=True),
        "worst-optimised": encode(photo, quality=1, optimize=True),
        "restart-rows": encode(photo, restart_marker_rows=1),
        "restart-blocks": encode(photo, restart_marker_blocks=1, subsampling=0),
        "restart-progressive": encode(photo, restart_marker_blocks=5, progressive=True),
        # Pillow cannot write these. The same blocks, arranged otherwise, are a valid file.
        "440": with_frame(encode(photo, subsampling=1), 75, 93, (1, 2)),
        "411": with_frame(encode(photo, subsampling=2), 93 * 2, 38, (4, 1)),
    }
    for name, subsampling in ("444", 0), ("422", 1), ("420", 2):
        cases[name] = encode(photo, subsampling=subsampling, quality=90)
        cases[f"{name}-progressive"] = encode(photo, subsampling=subsampling, progressive=True)
    for width, height in (1, 1), (1, 40), (40, 1), (2, 2), (17, 17), (34, 18):
        cases[f"{width}x{height}"] = encode(picture(width, height))
    for orientation in range(2, 9):
        order = "<>"[orientation % 2]
        cases[f"turned-{orientation}"] = encode(photo, exif=exif(orientation, order))
    cases["grey-turned"] = encode(picture(70, 51, "L"), exif=exif(6))
    return {f"jpeg-{name}": file for name, file in cases.items()}


@functools.cache
def all_cases():
    """Name -> file, of every format."""
    return {
        **jpeg_cases(),
        **{name: file for name, (file, _) in png_cases().items()},
        "png-turned": encode(picture(60, 41), "PNG", exif=exif(7)),
        "png-photo": encode(picture(93, 75, "RGBA"), "PNG"),
        "webp": encode(picture(60, 41), "WEBP"),
        "webp-lossless": encode(picture(60, 41), "WEBP", lossless=True),
        "webp-turned": encode(picture(60, 41), "WEBP", exif=exif(5)),
        "webp-alpha-turned": encode(picture(60, 41, "RGBA"), "WEBP", exif=exif(8)),
        "gif": encode(picture(60, 41).quantize(16), "GIF", transparency=3),
        "bmp": encode(picture(60, 41), "BMP"),
    }


def whole_view(width, height, resized=None):
    resized = resized or (width, height)
    return [width, height, 0, 0, width, height, *resized, 0, 0, *resized, 0, 0]


def random_box(rng, width, height):
    left, right = sorted(rng.choice(width + 1, 2, replace=False).tolist())
    top, bottom = sorted(rng.choice(height + 1, 2, replace=False).tolist())
    return [left, top, right - left, bottom - top]


def random_view(rng, width, height):
    """Any crop, size and flips, with a window that half of the time cuts or sticks out."""
    box = random_box(rng, width, height)
    resized = [side if rng.random() < 0.2 else int(rng.integers(1, 70)) for side in box[2:]]
    window = [0, 0, *resized]
    if rng.random() < 0.5:
        window = [*rng.integers(-12, 12, 2).tolist(), *rng.integers(1, 70, 2).tolist()]
    return [width, height, *box, *resized, *window, *rng.integers(0, 4, 2).tolist()]

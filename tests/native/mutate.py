"""Feed sound and damaged images to the kernel at the path given. Run by test_memory_safety.py."""

import importlib.util
import math
import struct
import sys
import tempfile
import zlib

import numpy as np

from tests.support import images
from tests.support.rendering import random_edits
from wdsload import native
from wdsload.errors import DataError, UsageError
from wdsload.native import extension
from wdsload.native.patches import Patches
from wdsload.native.reference_edits import size_after
from wdsload.native.rendering import render_each
from wdsload.native.view import FILTERS


def damage(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        # Headers and tables are at the front, and have the most ways to be wrong.
        at = int(rng.integers(min(len(data), rng.choice([40, 700, len(data)])) + 1))
        size = int(rng.integers(1, 40))
        match rng.integers(7):
            case 0:
                del data[at : at + size]
            case 1:
                data[at:at] = rng.bytes(size)
            case 2:
                data[at : at + 2] = 0xFF, rng.integers(0xC0, 0xE2)
            case 3:
                data[at : at + size] = bytes([rng.choice([0, 0xFE, 0xFF])]) * size
            case 4:
                data[at : at + 1] = bytes([rng.integers(18)])
            case _:
                data[at : at + 1] = rng.bytes(1)
    return bytes(data)


def damage_png(rng, data):
    """Keeps the checksums right, or little would get past them."""
    chunks, at = {}, 8
    while at < len(data):
        size, kind = struct.unpack_from(">I4s", data, at)
        chunks[kind] = chunks.get(kind, b"") + data[at + 8 : at + 8 + size]
        at += size + 12
    kind = [*chunks, b"IDAT", b"IDAT"][rng.integers(len(chunks) + 2)]
    if kind == b"IHDR":
        header = bytearray(chunks[kind])
        header[rng.choice([3, 7, 8, 9, 12])] = rng.choice([0, 1, 2, 3, 4, 6, 8, 16, 40])
        chunks[kind] = bytes(header)
    elif kind == b"IDAT" and rng.random() < 0.3:
        chunks[kind] = zlib.compress(damage(rng, zlib.decompress(chunks[kind])), rng.integers(3))
    else:
        chunks[kind] = damage(rng, chunks[kind])
    return data[:8] + b"".join(images.chunk(*each) for each in chunks.items())


def exercise(rng, file):
    """Returns whether the image was accepted."""
    data = np.frombuffer(file, np.uint8).copy()  # No spare byte after it, unlike bytes.
    kernel = extension.kernel
    try:
        size = kernel.check(data, False)
        if size is None or size[0] * size[1] > 1 << 20:
            return False
        view = images.random_view(rng, *size)
        channels = int(rng.choice([1, 3]))
        edits = random_edits(rng, rng.choice([0, 4]))
        area = math.prod(size_after(*view[10:12], edits[0]))
        out = np.empty(area * channels, rng.choice(["u1", "f4", "f2", "u2"]))
        options = {"filter": rng.choice(FILTERS), "channels": channels, "edits": edits}
        options |= {"planar": rng.random() < 0.5, "fast_scale": rng.random() < 0.3}
        native.render(data, [0], [len(data)], [view], out, [0], **options)
        second = images.random_view(rng, *size)
        other = native.rendition(second, np.empty(3 * second[10] * second[11], "u1"), [0])
        both = [other, native.rendition(view, out, [0], **options)]
        native.render_many(data, [0], [len(data)], both)
        mask = np.empty(view[10] * view[11], rng.choice(["u1", "i4", "i8"]))
        native.render_masks(data, [0], [len(data)], [view], mask, [0])
        kernel.decode(data, rng.integers(3))
        pixels = (
            native.open_pixels(data) if rng.random() < 0.5 else np.array(native.open_image(data))
        )
        native.render_pixels(pixels, view, out, **options)
        kernel.check(native.tile_jpeg(data), True)
    except (DataError, kernel.BadImage):
        return False
    return True


def edit_at_random(rng):
    """Small images have the most edges. Absurd values must be refused or be harmless."""
    for _ in range(4000):
        size = rng.integers(1, rng.choice([4, 40]), 2).tolist()
        pixels = rng.integers(0, 256, (*size[::-1], rng.choice([1, 3])), np.uint8)
        edits, is_sound = random_edits(rng), rng.random() < 0.6
        area = math.prod(size_after(*size, edits[0]))
        if edits.size and not is_sound:
            absurd = [np.nan, np.inf, -1, 0, 0.5, 1e-320, 3, 1023, 2**22, -(2**22), 2**31, 1e300]
            edits[0, rng.integers(edits.shape[1]), rng.integers(13)] = rng.choice(absurd)
        out = np.empty(3 * area, rng.choice(["u1", "f4", "f2"]))
        try:
            native.render_pixels(pixels, images.whole_view(*size), out, edits=edits)
        except UsageError:
            assert not is_sound


def cut_at_random(rng):
    for _ in range(1000):
        patches = Patches(*rng.integers(1, [20, 20, 3, 3]).tolist())
        size = (rng.integers(1, 3, 2) * patches[:2] * patches.merge).tolist()
        pixels = rng.integers(0, 256, (*size[::-1], rng.choice([1, 3])), np.uint8)
        edits = native.Edits(2)
        edits.add(native.Edit.ERASE, *rng.integers(0, 50, 7))
        out = np.empty(3 * math.prod(size) * patches.copies, rng.choice(["u1", "f4", "f2"]))
        style = {"edits": edits.table, "planar": rng.random() < 0.5, "patches": patches}
        wanted = native.rendition([images.whole_view(*size)] * 2, out, [0, 0], **style)
        render_each([pixels.transpose(2, 0, 1)] * 2, wanted)


def render_planes_at_random(rng):
    """Each plane is exactly as large as it must be. A false description must be refused."""
    best = extension.kernel.isa()
    for _ in range(1500):
        extension.kernel.use_isa(best if rng.random() < 0.7 else "scalar")
        halved, depth = rng.integers(0, 2, 2).tolist(), int(rng.choice([8, 8, 10, 12]))
        size = (rng.integers(1, rng.choice([4, 70]), 2) << halved).tolist()
        shapes = [size, *[[side >> half for side, half in zip(size, halved, strict=True)]] * 2]
        strides = [width * (1 + (depth > 8)) + int(rng.choice([0, 0, 3])) for width, _ in shapes]
        lengths = [stride * height for stride, (_, height) in zip(strides, shapes, strict=True)]
        buffers = [rng.integers(0, 256, length, np.uint8) for length in lengths]
        shown = int(rng.choice([size[0], rng.integers(1, 200)]))
        view, edits = images.random_view(rng, shown, size[1]), random_edits(rng, rng.choice([0, 2]))
        out = np.empty(3 * math.prod(size_after(*view[10:12], edits[0])), rng.choice(["u1", "f4"]))
        numbers = [*strides, *size, shown, depth, *native.yuv_matrix(0.2627, 0.0593, False)]
        if not (is_sound := rng.random() < 0.7):
            numbers[rng.integers(len(numbers))] = int(
                rng.choice([-32768, -1, 0, 1, 9, 19999, 32767])
            )
        planes = buffers, numbers[:3], numbers[3:5], *numbers[5:7], halved, numbers[7:]
        wanted = native.rendition(view, out, [0], filter=rng.choice(FILTERS), edits=edits)
        try:
            native.render_planes(native.Planes(*planes), wanted)
        except UsageError:
            assert not is_sound
    extension.kernel.use_isa(best)


def gather_at_random(rng):
    data = np.frombuffer(rng.bytes(100_000), np.uint8).copy()
    offsets = np.cumsum(rng.integers(-1500, 4000, 2000)) % 103_000 - 500
    sizes = rng.choice([-1, 0, 3, 700, 4096, 4097], 2000)
    out = np.empty(4097, np.uint8)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        for source in file.fileno(), data:
            native.gather([source], 0 * sizes, offsets, sizes, 0 * sizes, out, len(out) - sizes)


def main(path, rounds, seed=0):
    spec = importlib.util.spec_from_file_location("_kernel", path)
    extension.kernel, extension.why_missing = importlib.util.module_from_spec(spec), None
    extension._borrow_libraries()
    rng = np.random.default_rng(int(seed))
    gather_at_random(rng)
    edit_at_random(rng)
    cut_at_random(rng)
    render_planes_at_random(rng)
    files = [file for file in images.all_cases().values() if extension.kernel.check(file, False)]
    best, accepted = extension.kernel.isa(), []
    for _ in range(int(rounds)):
        for file in files:
            extension.kernel.use_isa(best if rng.random() < 0.7 else "scalar")
            if rng.random() < 0.15:
                assert exercise(rng, file)
                continue
            by_chunk = file.startswith(b"\x89PNG") and rng.random() < 0.9
            damaged = (damage_png if by_chunk else damage)(rng, file)
            cut = rng.integers(len(damaged)) if rng.random() < 0.05 else None
            accepted.append(exercise(rng, damaged[:cut]))
    print(sum(accepted), len(accepted))


if __name__ == "__main__":
    main(*sys.argv[1:])

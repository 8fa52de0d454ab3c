"""Pillow stretches shallow grey and wraps indices past a palette. A mask's ids survive both."""

import io
import struct

import numpy as np
import PIL
import pytest
from packaging.version import Version
from PIL import Image

import wdsload
from tests.support.packing import run
from wdsload import decoders

IDS = np.arange(4, dtype=np.uint8).repeat(4)[None].repeat(16, axis=0)
WITH_IGNORED = np.where(IDS == 3, 255, IDS).astype(np.uint8)


def short_palette():
    mask = Image.fromarray(WITH_IGNORED)
    mask.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    return mask


def bmp_with_a_short_palette():
    short_palette().save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def bmp_of_4_bits():
    palette = b"".join(bytes([level] * 3 + [0]) for level in range(16))
    pixels = (IDS[:, ::2] << 4 | IDS[:, 1::2]).tobytes()
    header = struct.pack("<IiiHHIIiiII", 40, 16, 16, 1, 4, 0, len(pixels), 0, 0, 16, 0)
    return b"BM" + struct.pack("<IHHI", 118 + len(pixels), 0, 0, 118) + header + palette + pixels


def gif():
    mask = Image.fromarray(IDS * 5)
    mask.putpalette(bytes(range(48)))
    mask.save(file := io.BytesIO(), "GIF", optimize=False)
    return file.getvalue()


needs_4_bits = pytest.mark.skipif(
    Version(PIL.__version__) < Version("13.1"), reason="older Pillows do not read it"
)


def test_a_written_mask_keeps_ids_past_its_palette(tmp_path):
    with wdsload.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "a", "png": short_palette()})
    mask = wdsload.open(tmp_path).decode(mask=("png", decoders.mask))[0]["mask"]
    assert np.array_equal(np.squeeze(mask), WITH_IGNORED)


ONE_CHANNEL = [
    pytest.param("bmp", bmp_with_a_short_palette(), WITH_IGNORED, id="palette"),
    pytest.param("bmp", bmp_of_4_bits(), IDS, id="4 bits", marks=needs_4_bits),
    pytest.param("pgm", b"P5 16 16 3\n" + IDS.tobytes(), IDS, id="up to 3"),
    pytest.param("pbm", b"P4 16 16\n" + np.packbits(IDS % 2).tobytes(), IDS % 2, id="1 bit"),
    pytest.param("gif", gif(), IDS * 5, id="sparse palette"),
]
DEEP = pytest.param("pgm", b"P5 16 16 999\n" + IDS.astype(">u2").tobytes(), IDS, id="up to 999")
THREE_CHANNELS = pytest.param("ppm", b"P6 16 16 3\n" + IDS.repeat(3).tobytes(), IDS, id="colour")


@pytest.mark.parametrize("ending, data, ids", [*ONE_CHANNEL, DEEP])
def test_a_shrunk_shard_keeps_its_masks_ids(tmp_path, ending, data, ids):
    with wdsload.ShardWriter(tmp_path / "in") as writer:
        writer.write({"__key__": "a", "jpg": Image.new("RGB", (16, 16)), f"mask.{ending}": data})
    assert run("pack", "shards", tmp_path / "in", tmp_path / "out", "--short-side", 8) == 0
    shrunk = wdsload.open(tmp_path / "out").decode(mask=(f"mask.{ending}", decoders.mask))
    assert np.array_equal(np.squeeze(shrunk[0]["mask"]), ids[::2, ::2])


@pytest.mark.parametrize("ending, data, ids", [*ONE_CHANNEL, THREE_CHANNELS])
@pytest.mark.parametrize("step", [1, 2])
def test_a_packed_mask_keeps_its_ids(tmp_path, ending, data, ids, step):
    photos, masks, out = (tmp_path / name for name in ("photos", "masks", "out"))
    photos.mkdir()
    masks.mkdir()
    Image.new("RGB", (16, 16), "olive").save(photos / "a.jpg")
    (masks / f"a.{ending}").write_bytes(data)
    assert run("pack", "folder", photos, out, "--masks", masks, "--short-side", 16 // step) == 0
    mask = wdsload.open(out).decode(mask=("mask.png", decoders.mask))[0]["mask"]
    assert np.array_equal(np.squeeze(mask), ids[::step, ::step])

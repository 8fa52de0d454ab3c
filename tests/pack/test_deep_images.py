"""Images of many bands, pages or bits come out as they are, or are refused with a way out."""

import io
import itertools
import random
import re

import numpy as np
import pytest
import tifffile
from PIL import Image
from torchvision.transforms import v2

import wdsload
from tests.support.datasets import write
from tests.support.images import encode, picture
from tests.support.packing import make_tree, read_samples, run
from tests.support.raw_sources import pack
from wdsload import decoders

GREY, RGB = {"photometric": "minisblack"}, {"photometric": "rgb"}
PLANAR = {"planarconfig": "separate"}
PHOTO = picture(24, 20)


def numbers(kind, *shape, top=9000):
    return (np.random.default_rng(0).random(shape) * top).astype(kind)


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def dataset(folder, data, field="tif"):
    return wdsload.open(write(folder, [{"__key__": "a", field: data}]))


MEASUREMENTS = {
    "pages": (numbers("u2", 13, 20, 24), GREY),
    "bands": (numbers("u2", 20, 24, 13), GREY | {"planarconfig": "contig"}),
    "planes": (numbers("u2", 4, 20, 24), GREY | PLANAR),
    "packed planes": (numbers("u1", 3, 20, 24, top=255), GREY | PLANAR | {"compression": "zlib"}),
    "float planes": (numbers("f4", 2, 20, 24), GREY | PLANAR),
    "colour planes": (numbers("u2", 3, 20, 24, top=65535), RGB | PLANAR),
    "infrared": (numbers("u1", 20, 24, 4, top=255), RGB | {"extrasamples": [0]}),
    "infrared as alpha": (numbers("u2", 20, 24, 4), RGB),
    "dark colours": (numbers("u2", 20, 24, 3), RGB),
    "dark band": (numbers("u2", 20, 24), {}),
    "floats": (numbers("f4", 20, 24, top=1), {}),
    "doubles": (numbers("f8", 20, 24), {}),
    "heights": (numbers("i2", 20, 24, top=32000) - 400, {}),
}


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurements_pack_and_the_line_that_decode_names_reads_them(tmp_path, caplog, name):
    values, options = MEASUREMENTS[name]
    src = make_tree(tmp_path / "in", {"a.tif": tiff(values, **options)})
    out = pack("folder", src, tmp_path / "out", "--decode")
    assert run("verify", out, "--decode") == run("preview", out, "-o", tmp_path / "a.png") == 0
    data = wdsload.open(out)
    plain = data.decode(image="tif")
    for pipeline in plain, plain.transform("image", v2.Resize((4, 4))):
        with pytest.raises(wdsload.Error) as error:
            list(pipeline)
        assert not re.search("corrupt|Mend", str(error.value))
    line = re.search(r"image=\(.tif., (lambda.*?\)\)|[\w.]+)\)", str(error.value))[1]
    assert np.array_equal(data.decode(image=("tif", eval(line)))[0]["image"], values)
    assert not [record for record in caplog.records if record.name.startswith("PIL")]


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_shrinking_keeps_bands_and_depth_or_refuses(tmp_path, capsys, name):
    values, options = MEASUREMENTS[name]
    src = make_tree(tmp_path / "in", {"a.tif": tiff(values, **options)})
    command = "folder", src, tmp_path / "out", "--short-side", 10
    if name in ("dark band", "floats"):
        small = tifffile.imread(io.BytesIO(read_samples(pack(*command))["a"]["tif"]))
        assert (small.shape, small.dtype) == ((10, 12), values.dtype)
        assert small.mean() == pytest.approx(values.mean(), rel=0.02)
    else:
        assert run("pack", *command) != 0
        said = capsys.readouterr().err
        assert "a.tif" in said and "Pack without --short-side" in said and "Mend" not in said
        assert read_samples(pack(*command[:3]))["a"]["tif"] == tiff(values, **options)


def test_colours_of_16_bits_are_not_shrunk_to_8(tmp_path, capsys):
    src = make_tree(tmp_path / "in", {"a.ppm": b"P6 24 20 65535\n" + bytes(24 * 20 * 6)})
    assert run("pack", "folder", src, tmp_path / "out", "--short-side", 10) != 0
    assert "more than 8 bits" in capsys.readouterr().err


def test_no_layout_gives_other_numbers():
    kinds = ["u1", "i1", "u2", "i2", "u4", "f4"]
    layouts = [((), GREY), ((2,), GREY | PLANAR | {"extrasamples": [2]}), ((3,), RGB | PLANAR)]
    read = 0
    for kind, (bands, options), order, packing in itertools.product(
        kinds, layouts, "<>", [None, "zlib"]
    ):
        values = numbers(kind, *bands, 5, 6, top=120)
        try:
            found = decoders.raw(tiff(values, byteorder=order, compression=packing, **options))
        except wdsload.DataError as error:
            assert "intact" in str(error)
        else:
            assert np.array_equal(found, np.moveaxis(values, 0, 2) if bands else values)
            read += 1
    assert read >= 20


DEEP = np.asarray(PHOTO).astype(np.uint16) * 257
PICTURES = {
    "thumbnail": encode(PHOTO, "TIFF", save_all=True, append_images=[picture(6, 5)]),
    "padded": encode(PHOTO.convert("RGBX"), "TIFF"),
    "alpha": encode(PHOTO.convert("RGBA"), "TIFF", compression="tiff_lzw"),
    "planes": tiff(np.moveaxis(np.asarray(PHOTO), 2, 0), **RGB, **PLANAR),
    "16 bits": tiff(DEEP, **RGB),
    "16-bit planes": tiff(np.moveaxis(DEEP, 2, 0), compression="zlib", **RGB, **PLANAR),
}
SCANS = {
    "16 bits": tiff(DEEP[..., 0]),
    "white is zero": tiff(~DEEP[..., 0], photometric="miniswhite"),
    "one plane": encode(Image.fromarray(DEEP[..., 0]), "TIFF", tiffinfo={284: 2}),
    "levels as floats": tiff(np.asarray(PHOTO, np.float32)[..., 0]),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_photo_is_a_picture(tmp_path, name):
    assert dataset(tmp_path, PICTURES[name]).decode(x="tif")[0]["x"].tobytes() == PHOTO.tobytes()


@pytest.mark.parametrize("name", SCANS)
def test_a_scan_is_a_picture(tmp_path, name):
    found = dataset(tmp_path, SCANS[name]).decode(x="tif")[0]["x"]
    assert found.tobytes() == PHOTO.getchannel(0).convert("RGB").tobytes()


def test_a_dark_photo_is_a_picture_on_request(tmp_path):
    data = dataset(tmp_path, tiff(DEEP // 257 * 32, **RGB)).decode(x=("tif", decoders.image()))
    assert np.array_equal(data[0]["x"], np.asarray(PHOTO) // 8)


def test_a_cut_stack_is_not_its_first_page():
    with pytest.raises(wdsload.DataError, match="truncated"):
        decoders.image()(tiff(numbers("u2", 13, 20, 24))[:5000])


def paired_crop(hr, lr, side=4, scale=4):
    x, y = random.randint(0, lr.width - side), random.randint(0, lr.height - side)
    box = x, y, x + side, y + side
    return hr.crop([scale * edge for edge in box]), lr.crop(box)


def test_a_super_resolution_pair_is_cropped_as_its_refusal_says(tmp_path):
    pair = {"png": PHOTO.resize((96, 80), Image.Resampling.NEAREST), "lr.png": PHOTO}
    folder = write(tmp_path, [{"__key__": f"s{n}", **pair} for n in range(4)])
    data = wdsload.open(folder).decode(hr="png", lr="lr.png")
    with pytest.raises(wdsload.DataError, match=r"4 times the other.*\(4 \* x, 4 \* y\)") as error:
        data.transform(("hr", "lr"), v2.RandomCrop(8))[0]
    assert "Mend" not in str(error.value)
    crops = data.transform(("hr", "lr"), paired_crop)
    first, again = ([(s["hr"].reduce(4).tobytes(), s["lr"].tobytes()) for s in crops] for _ in "ab")
    assert all(large == small for large, small in first) and len(set(first)) > 1
    assert first == again

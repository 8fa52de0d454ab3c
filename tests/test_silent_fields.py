"""Stored numbers and names survive, or the user is told how to keep them."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

import wdsload
from wdsload import decoders
from wdsload.shards import encoding

IDS = np.array([[0, 1, 15, 255]] * 8, np.uint8)


def written(folder, field, value):
    with wdsload.ShardWriter(folder) as writer:
        writer.write({"__key__": "a", field: value})
    return wdsload.open(folder)


def tar_of(path, names):
    with tarfile.open(path, "w") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(b"7"))
    return path


def palette():
    image = Image.fromarray(IDS).convert("P")
    image.putpalette([level for n in range(256) for level in (n, 255 - n, 9)])
    return image


@pytest.mark.parametrize("kind", ["gif", "png", "bmp", "tif"])
@pytest.mark.parametrize("mask", [palette(), IDS], ids=["palette", "grey"])
def test_a_mask_keeps_its_ids(tmp_path, warned, kind, mask):
    data = written(tmp_path, kind, mask).decode(ids=(kind, decoders.mask))
    assert data[0]["ids"].tolist() == IDS.tolist()
    assert not warned()


def test_a_format_without_palettes_warns(tmp_path, warned):
    encoding._warn_of_palette.cache_clear()
    written(tmp_path / "picture", "webp", palette().convert("RGB"))
    assert not warned()
    written(tmp_path / "mask", "webp", palette())
    (message,) = warned()
    assert "not its indices" in message


@pytest.mark.parametrize("kind", ["tif", "pgm"])
def test_16_bits_warn_in_any_format(tmp_path, warned, kind):
    written(tmp_path / "8", kind, IDS).decode(x=kind)[0]
    deep = written(tmp_path / "16", kind, IDS.astype(np.uint16))
    assert deep.decode(x=(kind, decoders.mask))[0]["x"].tolist() == IDS.tolist()
    assert not warned()
    deep.decode(x=kind)[0]
    (message,) = warned()
    assert "decoders.mask" in message


@pytest.mark.parametrize("index", [True, False])
def test_dotted_names_are_sent_to_last_dot(tmp_path, index):
    path = tar_of(tmp_path / "a.tar", ["take 2.0 final.txt"])
    with pytest.raises(wdsload.Error, match=r'0 final.txt.*first dot.*group="last_dot"'):
        list(wdsload.open(path, index=index).decode(text="txt"))
    (sample,) = wdsload.open(path, index=index, group="last_dot").decode(text="txt")
    assert sample == {"__key__": "take 2.0 final", "text": "7"}


def test_a_stream_with_appended_labels_is_sent_to_the_index(tmp_path):
    names = [f"{n}.{field}" for field in ("txt", "cls") for n in range(30)]
    path = tar_of(tmp_path / "a.tar", names)
    with pytest.raises(wdsload.DataError, match="index=True"):
        list(wdsload.open(path, index=False).decode(text="txt", label="cls"))
    assert len(list(wdsload.open(path).decode(text="txt", label="cls"))) == 30


def test_webdatasets_options_are_named_whatever_their_value(tmp_path):
    data = written(tmp_path, "cls", 1)
    with pytest.raises(wdsload.UsageError, match=r"wds.Decoder\(handlers, only="):
        data.decode(only=["cls"])


def test_a_map_of_batches_keeps_their_sources(tmp_path):
    blend = wdsload.blend({"own": written(tmp_path, "cls", 1)}, {"own": 1})
    with blend.batch(2).map(lambda batch: {"x": 1}).load(workers=0) as loader:
        assert next(iter(loader))["__source__"] == ["own", "own"]

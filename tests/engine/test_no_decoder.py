"""An intact file that we cannot decode is a bad sample when loading."""

import pytest
from torchvision.transforms import v2

import wdsload
from tests.pack.test_folder_kinds import tiff, video
from tests.support.datasets import train_chain, write
from tests.support.images import encode, picture


def small(image):
    return v2.functional.resize(image, [4, 4])


def images(data):
    return data.decode(value="tif")


WAYS = {
    "decoded": images,
    "compiled": lambda data: images(data).transform("value", train_chain()),
    "own code": lambda data: images(data).transform("value", small),
    "video": lambda data: data.decode(value="avi").transform("value", len, threads=True),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    good = {"tif": encode(picture(8, 8), "TIFF"), "avi": video("avi")}
    odd = {"tif": tiff(13), "avi": good["avi"].replace(b"FMP4", b"ABCD")}
    samples = ({"__key__": f"s{n}", **(odd if n == 2 else good)} for n in range(6))
    return write(tmp_path_factory.mktemp("odd"), samples)


@pytest.mark.parametrize("way", WAYS)
def test_it_raises_with_the_true_cause_or_is_skipped(folder, way):
    cause = r"train-000000.tar, sample 's2'.*(Pillow cannot decode|PyAV lacks).*Give decode a func"
    with pytest.raises(wdsload.DataError, match=cause) as error:
        list(WAYS[way](wdsload.open(folder)))
    assert "corrupt" not in str(error.value) and "damaged" not in str(error.value)
    with WAYS[way](wdsload.open(folder, on_error="skip")).batch(6).load(workers=1) as loader:
        assert [batch["__valid__"].tolist() for batch in loader] == [[n != 2 for n in range(6)]]
        assert [each["key"] for each in loader.stats()["skipped"]] == ["s2"]

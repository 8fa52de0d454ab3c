"""An 8-bit grey mask is told from a grey picture by its levels."""

import numpy as np
import pytest
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.images import encode, picture
from wdsload import decoders

PHOTO = encode(picture(12, 8))
RESIZE = v2.Resize((16, 24))


def grey(*levels):
    return np.resize(np.array(levels, np.uint8), (8, 12))


def opened(folder, files, index=True, **beside):
    samples = ({"__key__": f"{n:03d}", "a.png": file, **beside} for n, file in enumerate(files))
    return wdsload.open(datasets.write(folder, samples), index=index)


@pytest.mark.parametrize("index", [True, False])
def test_a_transformed_grey_mask_is_refused_and_both_ways_out_work(tmp_path, index):
    data = opened(tmp_path, [grey(0), grey(0, 7, 20), grey(3, 255), grey(5)], index, jpg=PHOTO)
    with pytest.raises(wdsload.UsageError, match=r"small grey levels.*decoders\.mask.*image\(\)"):
        list(data.decode(image="jpg", ids="a.png").transform(("image", "ids"), RESIZE))

    def second(decoder):
        decoded = data.decode(image="jpg", ids=("a.png", decoder))
        return list(decoded.transform(("image", "ids"), RESIZE))[1]["ids"]

    assert second(decoders.mask).unique().tolist() == [0, 7, 20]
    assert second(decoders.image()).mode == "RGB"


@pytest.mark.parametrize(
    ("files", "beside"),
    [
        ([grey(0, 255)] * 2, {"jpg": PHOTO}),
        ([grey(9), grey(0)], {"jpg": PHOTO}),
        ([grey(*range(0, 256, 17))] * 2, {"jpg": PHOTO}),
        ([grey(0, 7), grey(*range(96))], {"jpg": PHOTO}),
        ([grey(0, 7)] * 2, {}),
    ],
    ids=["black and white", "blank", "posterised", "one picture", "the only image"],
)
def test_grey_pictures_stay_pictures(tmp_path, files, beside):
    resized = opened(tmp_path, files, **beside).decode(x="a.png").transform("x", RESIZE)
    assert [sample["x"].mode for sample in resized] == ["RGB", "RGB"]


def test_a_grey_mask_that_no_transform_names_keeps_its_ids_in_each_channel(tmp_path):
    data = opened(tmp_path, [grey(0, 7)] * 2, jpg=PHOTO).decode(ids="a.png")
    assert np.array_equal(np.array(data[0]["ids"])[..., 0], grey(0, 7))

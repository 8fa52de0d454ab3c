import numpy as np
import torch

from tests.support.raw_sources import pack, write_matlab
from tests.support.recipe_checks import batches
from wdsload import recipes


def test_the_batch(tmp_path):
    dataset = write_matlab(tmp_path / "a.mat", [0, 1], [10, 61, 0])
    out = pack("emnist", tmp_path / "a.mat", tmp_path / "out", "--no-balance")
    [batch] = batches(recipes.emnist(out, "test").batch(3))
    assert batch.keys() == {"__key__", "__valid__", "image", "label", "text"}
    assert (batch["image"].dtype, batch["image"].shape) == (torch.float32, (3, 1, 28, 28))
    assert batch["image"].is_contiguous()
    rows = np.argsort(batch["__key__"])
    assert (batch["label"].dtype, batch["label"][rows].tolist()) == (torch.int64, [14, 65, 4])
    assert [batch["text"][row] for row in rows] == ["A", "z", "0"]
    upright = dataset["test"]["images"].reshape(3, 1, 28, 28).swapaxes(2, 3)
    assert np.allclose(batch["image"][rows], upright / 255)

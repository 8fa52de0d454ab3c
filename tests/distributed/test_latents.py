"""Two torchrun ranks precompute latents, and train on them in the buckets of their images."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torchvision.transforms import v2

import wdsload
from tests.support.datasets import write, write_pictures
from tests.support.ranks import HOST, ROOT, LoopbackStore, kill_trees


def test_ranks_precompute_and_train_without_an_image_and_a_death_loses_nothing(tmp_path):
    write_pictures(tmp_path / "images")
    no_tars = shutil.ignore_patterns("*.tar")
    shutil.copytree(tmp_path / "images", tmp_path / "indexes-only", ignore=no_tars)
    with LoopbackStore() as store, open(tmp_path / "log", "w") as log:
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        launch += [f"--master-addr={HOST}", f"--master-port={store.port}"]
        launch.append(ROOT / "tests/distributed/jobs/latents.py")
        env = os.environ | store.env | {"PYTHONPATH": str(ROOT)}
        agent = subprocess.Popen(launch, cwd=tmp_path, env=env, stderr=log)
        try:
            agent.wait(400)
        finally:
            kill_trees([agent])
    assert "SIGKILL" in (said := (tmp_path / "log").read_text()), said

    images = wdsload.open(tmp_path / "images").decode(image="jpg;png")
    expected = [v2.PILToTensor()(sample["image"])[:, ::8, ::8] for sample in images]
    ranks = [json.loads((tmp_path / f"steps-{rank}.json").read_text()) for rank in range(2)]
    assert [step[0] for step in ranks[0]] == [step[0] for step in ranks[1]]
    seen = []
    for (height, width), dtype, numbers, latents in ranks[0] + ranks[1]:
        assert dtype == "torch.bfloat16"
        for number, latent in zip(numbers, latents, strict=True):
            assert latent == expected[number].tolist()
            assert expected[number].shape == (3, height // 8, width // 8)
        seen += numbers
    assert sorted(seen) == list(range(20))

    with pytest.raises(wdsload.Error):
        wdsload.open(tmp_path / "lost")
    shards = wdsload.open(tmp_path / "latents").table("shard")[0].to_pylist()
    assert len(shards) == 20
    old = {name: (tmp_path / "latents" / name).read_bytes() for name in shards}
    rest = ({"__key__": f"s{n:04d}", "latent.npy": expected[n].bfloat16()} for n in range(20, 23))
    write(tmp_path / "latents", rest, append=True)
    assert old == {name: (tmp_path / "latents" / name).read_bytes() for name in shards}
    joined = wdsload.open(tmp_path / "indexes-only").join(wdsload.open(tmp_path / "latents"))
    for sample, latent in zip(joined.decode(latent="latent.npy"), expected, strict=True):
        assert torch.equal(sample["latent"], latent.bfloat16())

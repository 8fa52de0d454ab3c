import os
import subprocess
import sys

import torch

import wdsload
from tests.support.ranks import HOST, ROOT, LoopbackStore, kill_trees
from tests.support.shards import write_tars


def test_torchrun_ranks_write_bfloat16_latents_into_one_split(s3, tmp_path):
    samples = write_tars(tmp_path, [3, 4, 4])
    source, out = s3.upload(tmp_path), s3.url()
    with LoopbackStore() as store:
        launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        launch += [f"--master-addr={HOST}", f"--master-port={store.port}"]
        job = [ROOT / "tests/distributed/jobs/precompute.py", source, s3.url(), out]
        agent = subprocess.Popen([*launch, *job], env=os.environ | s3.env | store.env)
        try:
            assert agent.wait(300) == 0
        finally:
            kill_trees([agent])

    grid = torch.arange(6.0).reshape(2, 3) / 7
    expected = {key: (grid + int(fields["cls"])).bfloat16() for key, fields in samples}
    latents = wdsload.open(out, storage_options=s3.options).decode()
    assert sorted(sample["__key__"] for sample in latents) == sorted(expected)
    assert torch.equal(latents[0]["npz"]["mean"], expected[latents[0]["__key__"]])
    for pipeline, workers in ((latents, 0), (latents.map(lambda sample: sample), 1)):
        with pipeline.batch(11).load(workers=workers) as loader:
            [batch] = loader
        assert batch["npy"].dtype == torch.bfloat16
        assert torch.equal(batch["npy"], torch.stack([expected[key] for key in batch["__key__"]]))

"""A blend changes between two torchrun jobs against the S3 server."""

import json
import os
import subprocess
import sys
from collections import Counter

import wdsload
from tests.support import datasets
from tests.support.promises import rounds_of
from tests.support.ranks import ROOT, LoopbackStore, kill_trees, results


def torchrun(folder, s3, ranks, bucket, weights, total):
    """Each step's rows, joined in rank order."""
    with LoopbackStore() as store, (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += [f"--master-addr={store.env['MASTER_ADDR']}", f"--master-port={store.port}"]
        command += ["-m", "tests.distributed.jobs.blend", bucket, json.dumps(weights), str(total)]
        env = os.environ | store.env | s3.env | {"PYTHONPATH": str(ROOT)}
        agent = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
        try:
            agent.wait(540)
        finally:
            kill_trees([agent])
    assert agent.returncode == 0, (folder / "log").read_text()[-6000:]
    return [
        [{"__source__": source, "__key__": key} for own in step for source, key in own]
        for step in zip(*results(folder, f"until{total}"), strict=True)
    ]


def test_weights_sources_shards_and_ranks_change_and_every_round_stays_whole(s3, tmp_path):
    bucket, counts = s3.url(), {"web": 100, "books": 30, "code": 60, "wiki": 25}
    for name, count in counts.items():
        s3.upload(datasets.write_numbers(tmp_path / name, count, 20, name), f"{bucket}/{name}")
    before = torchrun(tmp_path, s3, 2, bucket, {"web": 2, "books": 1, "code": 1}, 10)
    with wdsload.ShardWriter(f"{bucket}/web", append=True, storage_options=s3.options) as writer:
        for number in range(100, 130):
            writer.write({"__key__": f"web{number:04d}", "cls": number})
    after = torchrun(tmp_path, s3, 3, bucket, {"web": 1, "code": 1, "wiki": 1}, 40)

    assert (len(before), len(after)) == (10, 30)
    for step in after:
        assert Counter(row["__source__"] for row in step) == {"web": 4, "code": 4, "wiki": 4}
    keys = {name: datasets.keys(count, name) for name, count in (counts | {"web": 130}).items()}
    assert rounds_of(before + after, keys) == {"web": 1, "books": 0, "code": 2, "wiki": 4}

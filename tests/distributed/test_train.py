import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import wdsload
from scripts import train
from tests.support.images import encode, picture
from tests.support.ranks import ROOT, LoopbackStore, kill_trees
from tests.support.warm import warm_python
from wdsload.storage import Store

PHOTOS = 103  # 93 to train on and 10 to hold out, so that 2, 3 and 4 ranks all need padding
STEPS = 8  # of an epoch, at a global batch size of 12
EPOCHS = 7


@pytest.fixture(autouse=True)
def one_thread():
    """Several spin uselessly when the machine is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def on_s3(s3, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return s3


class Job:
    """A torchrun agent for each node, started as docker/compose.yaml starts them."""

    def __init__(self, folder, ranks_per_node, *arguments):
        self.folder, self.ranks_per_node, self.arguments = folder, ranks_per_node, arguments
        self.store, self.agents = LoopbackStore(), []

    def __enter__(self):
        self.folder.mkdir()
        self.store.__enter__()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        for node, ranks in enumerate(self.ranks_per_node):
            place = {"NODES": len(self.ranks_per_node), "NODE_RANK": node, "RANKS_PER_NODE": ranks}
            env = os.environ | self.store.env | {name: str(n) for name, n in place.items()}
            command = [ROOT / "docker" / "node.sh", *self.arguments, f"--log-keys={self.folder}"]
            with (self.folder / f"node-{node}.log").open("w") as log:
                agent = subprocess.Popen(command, env=env | {"PATH": path}, stdout=log, stderr=log)
            self.agents.append(agent)
        return self

    def __exit__(self, *exception):
        kill_trees(self.agents)
        self.store.__exit__()

    def output(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("node-*.log")))

    def run_until(self, condition):
        while not condition():
            assert all(agent.poll() is None for agent in self.agents), self.output()
            time.sleep(0.005)

    def report(self):
        while None in (codes := [agent.poll() for agent in self.agents]) and not any(codes):
            time.sleep(0.1)
        assert not any(codes), self.output()
        return json.loads(next(s for s in self.output().splitlines() if s.startswith('{"steps"')))


def logged(folder):
    """{step: (epoch, the valid keys of all ranks)}"""
    steps = {}
    for path in sorted(folder.glob("rank-*.jsonl")):
        for line in path.read_text().split("\n")[:-1]:
            record = json.loads(line)
            steps.setdefault(record["step"], (record["epoch"], []))[1].extend(record["keys"])
    return steps


def checkpoint(url):
    return torch.load(io.BytesIO(Store().read(str(url))))


def test_two_nodes_killed_mid_epoch_resume_on_three_ranks(on_s3, tmp_path):
    with wdsload.ShardWriter(
        tmp_path / "data", max_count=20, metadata={"classes": ["a", "b"]}
    ) as w:
        for n in range(PHOTOS):
            image = picture(64, 48, "L" if n % 2 else "RGB", n)
            label = (n + (n % 3 == 0)) % 2  # a third are wrong, so that the metric is not just 1
            w.write({"__key__": f"p{n:03d}", "jpg": encode(image, "JPEG"), "cls": label})
    url, saved_at = on_s3.upload(tmp_path / "data"), on_s3.url("run.pt")
    # No multiple of 7 below the last step is an epoch's end.
    common = ["folder", url, f"--epochs={EPOCHS}", "--global-size=12", "--checkpoint-every=7"]
    common += ["--device=cpu"]

    with Job(tmp_path / "killed", [2, 2], *common, f"--checkpoint={saved_at}") as killed:
        killed.run_until(lambda: len(logged(killed.folder)) >= STEPS + 2)
    assert [agent.returncode for agent in killed.agents] == [-9, -9]
    assert len(list(killed.folder.glob("rank-*.jsonl"))) == 4
    saved = checkpoint(saved_at)
    assert saved["step"] % STEPS and not saved["loader"]["finished"]

    with Job(tmp_path / "resumed", [3], *common, f"--checkpoint={saved_at}") as resumed:
        report = resumed.report()
    before = {step: each for step, each in logged(killed.folder).items() if step <= saved["step"]}
    after = logged(resumed.folder)
    assert [*before, *after] == list(range(1, STEPS * EPOCHS + 1))
    steps = before | after
    held_in = wdsload.open(url).split(train=0.9, val=0.1)["train"]
    for epoch in range(EPOCHS):
        seen = [key for at, keys in steps.values() if at == epoch for key in keys]
        assert sorted(seen) == sorted(sample["__key__"] for sample in held_in)

    whole = tmp_path / "whole"
    train.main([*common, f"--checkpoint={whole}/run.pt", f"--log-keys={whole}"])
    assert steps == logged(whole)
    final, uninterrupted = checkpoint(saved_at)["model"], checkpoint(whole / "run.pt")["model"]
    torch.testing.assert_close(final, uninterrupted, rtol=1e-4, atol=1e-5)
    assert max((final[name] - saved["model"][name]).abs().max() for name in final) > 1e-2

    alone = train.main([*common, f"--checkpoint={saved_at}"])  # has only to evaluate
    assert report == alone | {"loss": pytest.approx(alone["loss"], rel=1e-5)}
    assert report["samples"] == PHOTOS - len(held_in)
    assert 0 < report["accuracy"] < 1


def test_the_compose_steps_pack_and_train(on_s3):
    url = on_s3.url("shapes")
    for said in "train: 2,400 samples", "already packed":
        command = [warm_python(), ROOT / "docker" / "prepare.py", url]
        env = os.environ | {"PYTHONPATH": str(ROOT)}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0 and said in result.stdout, result.stdout + result.stderr
    report = train.main(["folder", url, "--steps=2"])
    assert (report["steps"], report["evaluated_on"], report["samples"]) == (2, "val", 400)


@pytest.mark.parametrize("source", ["folder", "captcha", "formulas", "kohya", "prompts"])
def test_each_real_sample_trains(shared_data, source):
    report = train.main([source, f"--samples={shared_data}", "--steps=2", "--global-size=4"])
    assert report["steps"] == 2 and report["samples"] > 0
    assert 0 < report["loss"] < 10


def test_the_real_digits_are_learnt(shared_data):
    report = train.main(["emnist", f"--samples={shared_data}"])
    assert (report["evaluated_on"], report["samples"]) == ("val", 204)
    assert report["accuracy"] > 0.7


def test_a_missing_sample_asks_for_a_url(tmp_path):
    with pytest.raises(wdsload.UsageError, match="Give the URL of a packed dataset"):
        train.main(["emnist", f"--samples={tmp_path}"])

"""The manual's vision-language job under torchrun, killed and resumed."""

import os
import subprocess

from tests.support import tiny_qwen
from tests.support.ranks import HOST, ROOT, LoopbackStore, kill_trees
from tests.support.warm import warm_python
from tests.test_docs import examples_of, write_photos


def weights_by_step(name, killed_at=0):
    with LoopbackStore() as store:
        command = [warm_python(), "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += [f"--master-addr={HOST}", f"--master-port={store.port}", "--no-python"]
        command += [warm_python(), "-m", "tests.distributed.jobs.vision_language"]
        env = os.environ | store.env | {"PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
        agent = subprocess.Popen([*command, name, str(killed_at)], env=env)
        try:
            assert bool(agent.wait(300)) == bool(killed_at)
        finally:
            kill_trees([agent])
    with open(f"{name}-0.txt") as first, open(f"{name}-1.txt") as second:
        steps = first.readlines()
        assert steps == second.readlines()
    return steps


def test_two_ranks_resume_with_the_very_same_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos")
    tiny_qwen.write_model(tmp_path / tiny_qwen.NAME)
    data, program = examples_of(ROOT / "docs/jobs/vision-language.md")
    exec(data.code, {})
    (tmp_path / "program.py").write_text(program.code)

    killed = weights_by_step("killed", 6)
    os.remove("run/checkpoint-4/trainer_state.json")  # as if the kill had cut that one short
    assert len(set(killed)) == 6 and weights_by_step("resumed") == killed[2:]

"""What can be checked without a Docker engine. test_train.py runs the scripts."""

import json
import os
import re
import shutil
import subprocess

import pytest

from scripts import train
from tests.support.ranks import ROOT
from tests.support.s3 import find_weed

DOCKERFILE = (ROOT / "docker" / "Dockerfile").read_text()


@pytest.fixture(scope="module")
def services():
    bundled = shutil.which("docker-compose", path=ROOT / ".tools" / "compose" / "bin")
    program = bundled or shutil.which("docker-compose")
    command = [program] if program else ["docker", "compose"]
    if not program and not (
        shutil.which("docker")
        and subprocess.run([*command, "version"], capture_output=True).returncode == 0
    ):
        pytest.skip("Run: micromamba create -y -p .tools/compose -c conda-forge docker-compose")
    arguments = ["-f", ROOT / "docker" / "compose.yaml", "config", "--format=json"]
    result = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def test_two_nodes_train_on_what_was_packed(services):
    for number in 0, 1:
        node = services[f"node-{number}"]
        script, *arguments = node["command"]
        path = ROOT / script.removeprefix("/app/")
        assert os.access(path, os.X_OK)
        assert set(re.findall(r"\$([A-Z_]+)", path.read_text())) <= node["environment"].keys()
        assert node["environment"]["NODE_RANK"] == str(number)
        assert train.parse(arguments).url == services["pack"]["command"][-1]
        assert node["depends_on"]["pack"]["condition"] == "service_completed_successfully"


def test_the_server_is_private_and_knows_the_keys(services):
    assert not any("ports" in service for service in services.values())
    [identity] = json.loads((ROOT / "docker" / "s3.json").read_text())["identities"]
    env = services["pack"]["environment"]
    keys = {"accessKey": env["AWS_ACCESS_KEY_ID"], "secretKey": env["AWS_SECRET_ACCESS_KEY"]}
    assert identity["credentials"] == [keys]


@pytest.mark.skipif(find_weed() is None, reason="SeaweedFS is not installed")
def test_the_server_has_the_flags_that_it_is_given(services):
    command, *flags = services["s3"]["command"]
    usage = subprocess.run([find_weed(), command, "-h"], capture_output=True, text=True)
    known = re.findall(r"^\s+(-\S+)", usage.stdout + usage.stderr, re.MULTILINE)
    assert {flag.partition("=")[0] for flag in flags} <= set(known)


def test_the_image_copies_only_what_is_in_its_context():
    allowed = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", DOCKERFILE, re.MULTILINE)
    assert {name for line in copies for name in line.split()} == allowed
    assert all((ROOT / name).exists() for name in allowed)


def test_the_image_needs_the_kernel_and_does_not_run_as_root():
    assert "WDSLOAD_REQUIRE_KERNEL=1 pip install" in DOCKERFILE
    assert re.findall(r"^USER (.+)", DOCKERFILE.rpartition("\nFROM ")[2], re.MULTILINE) == ["1000"]

"""The package builds, installs and runs away from the checkout, with or without the kernel."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support.rendering import needs_kernel
from tests.support.warm import warm_python

ROOT = Path(__file__).resolve().parents[1]
NO_COMPILER = {"CC": "/nonexistent/cc", "WDSLOAD_REQUIRE_KERNEL": "0"}
WITH_KERNEL = {"WDSLOAD_REQUIRE_KERNEL": "1"}

USER_SCRIPT = """
import io, json
from PIL import Image
from torchvision.transforms import v2
import wdsload
from wdsload import native

stream = io.BytesIO()
Image.new("RGB", (40, 30), (200, 200, 200)).save(stream, "JPEG")
with wdsload.ShardWriter("shards") as writer:
    for number in range(4):
        writer.write({"__key__": str(number), "jpg": stream.getvalue()})
chain = v2.Compose([v2.RandomResizedCrop(8), v2.ToImage()])
pipeline = wdsload.open("shards").decode(image="jpg").transform("image", chain).batch(2)
levels = [batch["image"].unique().item() for _ in range(2) for batch in pipeline.load(workers=0)]
print(json.dumps({"file": wdsload.__file__, "kernel": native.available(), "levels": levels}))
"""


def run(*command, cwd, env=None, check=True):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=inherited | (env or {}), capture_output=True, text=True
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def install(requirement, folder, env=None, check=True):
    pip = [sys.executable, "-m", "pip", "install", "--target", "site"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]
    return run(*pip, *offline, requirement, cwd=folder, env=env, check=check)


def use_installed(folder):
    """Load batches as a user would. Returns whether the kernel ran, and what was logged."""
    site = str(folder / "site")
    result = run(warm_python(), "-c", USER_SCRIPT, cwd=folder, env={"PYTHONPATH": site})
    report = json.loads(result.stdout)
    assert report["file"].startswith(site)
    assert report["levels"] == [200] * 4
    assert (
        "pack" in run(f"{site}/bin/wdsload", "--help", cwd=folder, env={"PYTHONPATH": site}).stdout
    )
    return report["kernel"], result.stderr


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the package as it is now, so that builds leave the checkout alone."""
    folder = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "wdsload", folder / "wdsload", ignore=built)
    for name in "pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE":
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]:
        run(*git, *step, cwd=folder)
    return folder


@needs_kernel
def test_a_wheel_built_from_the_sdist_passes_twine_and_runs(source, tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source]
    run(*build, cwd=tmp_path, env=WITH_KERNEL)
    (sdist,), (wheel,) = tmp_path.glob("dist/*.tar.gz"), tmp_path.glob("dist/*-cp311-abi3-*.whl")
    run(sys.executable, "-m", "twine", "check", "--strict", sdist, wheel, cwd=tmp_path)
    names = zipfile.ZipFile(wheel).namelist()
    assert {"wdsload/py.typed", "wdsload/native/_kernel.pyi"} <= set(names)
    assert "wdsload/ops/vision/chains/known_code.txt" in names
    assert not [name for name in names if "csrc" in name]
    [metadata] = [name for name in names if name.endswith("/METADATA")]
    assert b"Requires-Dist: duckdb" in zipfile.ZipFile(wheel).read(metadata)

    install(wheel, tmp_path)
    has_kernel, log = use_installed(tmp_path)
    assert has_kernel and "Pillow" not in log


@needs_kernel
def test_a_git_url_installs_with_the_kernel(source, tmp_path):
    install(f"git+{source.as_uri()}", tmp_path, WITH_KERNEL)
    has_kernel, log = use_installed(tmp_path)
    assert has_kernel and "Pillow" not in log


def test_without_a_compiler_it_runs_through_pillow_and_says_so_once(source, tmp_path):
    install(f"git+{source.as_uri()}", tmp_path, NO_COMPILER)
    has_kernel, log = use_installed(tmp_path)
    assert not has_kernel
    assert log.count("For the fast path, install a C compiler") == 1


def test_without_libjpeg_turbo_it_installs_unless_the_kernel_is_required(source, tmp_path):
    (tmp_path / "jpeglib.h").write_text('#error "no libjpeg-turbo here"\n')
    env = {"CFLAGS": f"-I{tmp_path}", "WDSLOAD_REQUIRE_KERNEL": "1"}
    refused = install(f"git+{source.as_uri()}", tmp_path, env, check=False)
    assert refused.returncode != 0 and "no libjpeg-turbo here" in refused.stderr

    install(f"git+{source.as_uri()}", tmp_path, env | {"WDSLOAD_REQUIRE_KERNEL": "0"})
    assert (tmp_path / "site/wdsload/native/reference.py").exists()
    assert not list(tmp_path.glob("site/**/*.so"))


@pytest.mark.parametrize("is_free_threaded", [0, 1])
def test_duckdb_is_required_wherever_it_has_wheels(is_free_threaded, monkeypatch):
    given = {}
    monkeypatch.setattr("setuptools.setup", given.update)
    monkeypatch.setitem(sysconfig.get_config_vars(), "Py_GIL_DISABLED", is_free_threaded)
    runpy.run_path(str(ROOT / "setup.py"))
    assert ("duckdb>=1.5" in given["install_requires"]) != is_free_threaded

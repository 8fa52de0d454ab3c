import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.rendering import needs_kernel

ROOT = Path(__file__).resolve().parents[2]


def sanitizer_runtime():
    if shutil.which("gcc"):
        path = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
        if os.path.isabs(path):
            return path
    pytest.skip("needs gcc with AddressSanitizer")


@needs_kernel
def test_damaged_images_and_any_edits_never_touch_memory_that_is_not_theirs(tmp_path):
    runtime, kernel = sanitizer_runtime(), tmp_path / "_kernel.so"
    flags = "-shared -fPIC -O1 -g -Wall -Wextra -Werror -fvisibility=hidden"
    flags += " -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    sources = sorted((ROOT / "wdsload/native/csrc").glob("*.c"))
    include = f"-I{sysconfig.get_path('include')}"
    subprocess.run(
        ["gcc", *flags.split(), include, *sources, "-ljpeg", "-lm", "-ldl", "-o", kernel],
        check=True,
    )
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("mutate.py"), kernel, "70"],
        env=os.environ
        | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    accepted, tried = map(int, result.stdout.split())
    assert 0.1 < accepted / tried < 0.9, "the damage should get past the first checks, but not all"

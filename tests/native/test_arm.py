import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parents[1] / "wdsload/native/csrc"
TOOLS = ["gcc", "aarch64-linux-gnu-gcc", "qemu-aarch64"]


def build(compiler, program, *flags):
    names = "common rows taps resize output job edits look_ups canvas blur warp"
    files = [SOURCES / f"{name}.c" for name in names.split()]
    files += [*SOURCES.glob("isa*.c"), HERE / "resize_digest.c"]
    flags = [
        *flags,
        "-ffp-contract=off",
        "-fno-trapping-math",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{SOURCES}",
    ]
    subprocess.run([compiler, *flags, *files, "-lm", "-pthread", "-o", program], check=True)
    return program


@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {', '.join(TOOLS)}")
def test_neon_gives_the_same_pixels_as_this_machine(tmp_path):
    here = build("gcc", tmp_path / "here", "-O1")
    arm = build("aarch64-linux-gnu-gcc", tmp_path / "arm", "-O3", "-static")
    expected = subprocess.check_output([here, "scalar"])
    assert subprocess.check_output(["qemu-aarch64", arm, "neon"]) == expected

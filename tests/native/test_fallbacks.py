"""The kernel leans on other libraries' private parts, and must do without each."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.rendering import needs_kernel
from wdsload import native

HERE = Path(__file__).resolve().parent
pytestmark = needs_kernel

PRELUDE = """
import io, json, sys
import numpy as np
from PIL import Image, ImageOps
from tests.support import images
from tests.support.rendering import crop_view, render_one
from wdsload import DataError, native
from wdsload.cli import doctor
"""
REPORT = """
native.warn_if_missing()
print(json.dumps([native.describe(), doctor._kernel()._asdict()]))
"""
CHECK_JPEGS = """
rng = np.random.default_rng(0)
for name, data in images.jpeg_cases().items():
    whole = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))
    for _ in range(10):
        x, y, w, h = box = images.random_box(rng, *native.check_image(data))
        cropped = render_one(data, crop_view(*native.check_image(data), box))
        assert np.array_equal(cropped, whole[y : y + h, x : x + w]), (name, box)

data, corner = images.jpeg_cases()["jpeg-420"], crop_view(93, 75, [0, 0, 9, 9])
assert np.array_equal(render_one(data[:-2], corner), render_one(data, corner))
for damaged in data[:-60], data[:-60] + data[-2:]:
    try:
        render_one(damaged, corner)
    except DataError:
        continue
    raise AssertionError("damage below the crop went unnoticed")
"""
CHECK_PNGS = """
for name, (data, levels) in images.png_cases().items():
    assert np.array_equal(native.open_image(data), levels), name
"""


def run(script, **env):
    result = subprocess.run(
        [sys.executable, "-c", script + REPORT],
        env=os.environ | env,
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return *json.loads(result.stdout), result.stderr


def test_this_machine_needs_no_fallback():
    kernel = native.describe()
    assert (kernel["jpeg_huffman"], kernel["why_slower"]) == ("wdsload", None)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux, gcc")
@pytest.mark.parametrize("change", ["order", "layout"])
def test_a_libjpeg_that_fails_the_self_test_decodes_by_itself(tmp_path, change):
    library = tmp_path / "other.so"
    build = ["gcc", "-shared", "-fPIC", HERE / "other_libjpeg.c", "-o", library]
    subprocess.run([*build, "-Wl,--no-as-needed", "-ljpeg", "-ldl"], check=True)
    kernel, finding, log = run(PRELUDE + CHECK_JPEGS, LD_PRELOAD=str(library), CHANGE=change)
    assert kernel["available"] and kernel["jpeg_huffman"] == "libjpeg"
    assert finding["status"] == "warn" and "self-test" in finding["detail"]
    assert "libjpeg-turbo" in finding["fix"] and "self-test" in log


def test_without_libdeflate_pngs_go_through_pillow():
    kernel, finding, log = run("import sys; sys.modules['deflate'] = None" + PRELUDE + CHECK_PNGS)
    assert kernel["formats"] == ["jpeg", "webp"]
    assert finding["status"] == "warn" and "deflate" in finding["fix"]
    assert "PNGs go through Pillow" in log

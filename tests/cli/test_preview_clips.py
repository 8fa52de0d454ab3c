import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import wdsload
from tests.support.raw_sources import GREY_STEP, write_video
from wdsload.cli import main

PIPELINES = """
import torch, wdsload
from torchvision.transforms import v2

def videos(url):
    return wdsload.open(url).decode(video="mp4")

def clips(url):
    data = wdsload.open(url).decode(video=("mp4", wdsload.decoders.clip(7)))
    return data.transform("video", v2.ToDtype(torch.float32, scale=True))

def colours_first(url):
    return clips(url).transform("video", lambda clip: clip.transpose(0, 1))
"""


@pytest.mark.parametrize("pipeline", [None, "videos", "clips", "colours_first"])
def test_a_clip_shows_four_frames_from_first_to_last(tmp_path, monkeypatch, pipeline):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shown.py").write_text(PIPELINES)
    with wdsload.ShardWriter("shards") as writer:
        writer.write({"__key__": "a", "mp4": write_video(tmp_path / "a.mp4", 7).read_bytes()})
    chosen = ["--pipeline", f"shown.py:{pipeline}"] if pipeline else []
    assert main(["preview", "shards", "-o", "page.html", *chosen]) == 0
    (png,) = re.findall('base64,([^"]+)', (tmp_path / "page.html").read_text())
    tile = np.asarray(Image.open(io.BytesIO(base64.b64decode(png))).convert("L"))
    corners = tile[[0, 0, -1, -1], [0, -1, 0, -1]].tolist()
    assert corners == pytest.approx([n * GREY_STEP for n in (0, 2, 4, 6)], abs=3)

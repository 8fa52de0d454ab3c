"""Make image folders, run the command, and read shards back without our own reader."""

import io
import json
import os
import random
import subprocess
import sys
import tarfile
from pathlib import Path

from PIL import Image

from wdsload.cli import main

REPOSITORY = Path(__file__).resolve().parents[2]


def picture(seed=0, kind="JPEG", size=(24, 16), **options):
    pixels = random.Random(seed).randbytes(3 * size[0] * size[1])
    file = io.BytesIO()
    Image.frombytes("RGB", size, pixels).save(file, kind, **options)
    return file.getvalue()


def make_tree(root, files):
    """Write `files`: names, which get a picture each, or a dict from name to bytes or text."""
    if not isinstance(files, dict):
        files = dict.fromkeys(files)
    for number, (name, data) in enumerate(files.items()):
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if data is None:
            data = picture(number, "PNG" if name.lower().endswith(".png") else "JPEG")
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return root


def make_photos(root, count=12):
    names = [f"{('cat', 'dog', 'eel')[n % 3]}/{n:03d}" for n in range(count)]
    images = {f"{name}.jpg": None for name in names}
    return make_tree(root, images | {f"{name}.txt": f"a photo of {name}" for name in names})


def run(*argv):
    return main([str(word) for word in argv])


def run_python(*argv, env=None, python=sys.executable, **options):
    """Run Python in a process of its own, with this checkout on its path."""
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY), **(env or {})}
    command = [python, *map(str, argv)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=240, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def stored_contents(store, folder):
    return {url.rpartition("/")[2]: store.read(url) for url in store.list(str(folder))}


def read_samples(folder, split="train"):
    """Key -> field -> bytes, in stored order."""
    samples = {}
    for shard in sorted(Path(folder).glob(f"{split}-*.tar")):
        with tarfile.open(shard) as tar:
            for member in tar:
                key, _, field = member.name.partition(".")
                assert field not in samples.setdefault(key, {})
                samples[key][field] = tar.extractfile(member).read()
    return samples


def read_metadata(folder):
    return json.loads((Path(folder) / "shardindex.json").read_text())["metadata"]

"""A pack may be killed at any moment."""

import signal
import sys

import pytest

from tests.pack.test_table_files import chat_zip
from tests.support.packing import (
    contents,
    make_photos,
    run,
    run_python,
    stored_contents,
)
from wdsload.dataset.open import open_dataset
from wdsload.errors import Error
from wdsload.storage import Store


@pytest.fixture
def photos(tmp_path):
    return make_photos(tmp_path / "photos", 6)


def pack_command(photos, out, *flags):
    return ["pack", "folder", photos, out, "--max-count", 3, *flags]


def packed(photos, out, *flags):
    assert run(*pack_command(photos, out, *flags)) == 0
    return contents(out)


def killed_at(change, command):
    """Whether the pack was killed. Returns only once every worker has closed its output."""
    result = run_python("-m", "tests.support.dying_pack", change, *command)
    assert result.returncode in (0, -signal.SIGKILL), result.stderr
    return result.returncode != 0


def fingerprint(url):
    try:
        return open_dataset(str(url), store=Store()).fingerprint
    except Error:
        return None


@pytest.mark.skipif(sys.platform != "linux", reason="only forked workers count their changes")
@pytest.mark.parametrize("change", [3, 9])
def test_no_worker_outlives_a_killed_pack(photos, tmp_path, change):
    assert killed_at(change, pack_command(photos, tmp_path / "out", "--workers", 2))
    assert fingerprint(tmp_path / "out") is None
    assert packed(photos, tmp_path / "out") == packed(photos, tmp_path / "fresh")


@pytest.mark.parametrize("change", [None, "source", "seed", "fewer shards", "cut shard", "receipt"])
def test_finished_shards_are_kept_unless_something_changed(photos, tmp_path, change):
    out, witness = tmp_path / "out", tmp_path / "witness"
    assert killed_at(7, pack_command(photos, out, "--workers", 0))
    first = out / "train-000000.tar"
    witness.hardlink_to(first)
    flags = {"seed": ["--seed", 1], "fewer shards": ["--max-count", 9]}.get(change, [])
    if change == "source":
        for caption in photos.glob("*/*.txt"):
            caption.write_text(caption.read_text().upper())
    if change == "cut shard":
        first.write_bytes(first.read_bytes()[:512])
    for path in out.iterdir() if change == "receipt" else ():
        path.write_bytes(path.read_bytes().replace(b'"entry"', b'"entsy"'))
    if change in ("cut shard", "receipt"):  # no receipt vouches for it, so it may be another's
        assert run(*pack_command(photos, out)) == 2
        assert first.samefile(witness)
        for shard in out.glob("*.tar"):
            shard.unlink()
    assert packed(photos, out, *flags) == packed(photos, tmp_path / "fresh", *flags)
    assert first.samefile(witness) == (change is None)


def test_a_table_of_lists_in_a_zip_continues(tmp_path):
    source, out, fresh = chat_zip(tmp_path / "chat.zip"), tmp_path / "out", tmp_path / "fresh"
    flags = "--max-count", 3, "--workers", 0
    assert killed_at(7, ["pack", "table", source, out, *flags])
    (witness := tmp_path / "witness").hardlink_to(out / "train-000000.tar")
    assert run("pack", "table", source, out, *flags) == 0
    assert run("pack", "table", source, fresh, *flags) == 0
    assert contents(out) == contents(fresh) and witness.samefile(out / "train-000000.tar")


@pytest.mark.parametrize("change", [3, 9])
def test_a_pack_to_s3_continues_after_a_kill(photos, tmp_path, s3, monkeypatch, change):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    url = s3.url()
    command = pack_command(photos, url, "--workers", 2)
    assert killed_at(change, command)
    assert fingerprint(url) is None
    assert run(*command) == 0
    assert stored_contents(Store(), url) == packed(photos, tmp_path / "local")

import io
import json
import tarfile

import pytest

from tests.support.packing import make_photos, run


@pytest.fixture
def packed(tmp_path, capsys):
    """Twelve captioned photos of three classes, in three shards."""
    out = tmp_path / "packed"
    assert run("pack", "folder", make_photos(tmp_path / "photos"), out, "--max-count", 4) == 0
    capsys.readouterr()
    return out


@pytest.fixture
def write_tar(tmp_path):
    """Write members with Python's tarfile, as other programs do."""

    def write(name, members):
        path = tmp_path / "foreign" / name
        path.parent.mkdir(exist_ok=True)
        with tarfile.open(path, "w:gz" if name.endswith("gz") else "w") as tar:
            for member, data in members.items():
                info = tarfile.TarInfo(member)
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))
        return path

    return write


@pytest.fixture
def report(capsys):
    """Run a command with --json, check its exit code, and parse what it printed."""

    def run_json(*argv, code=0):
        capsys.readouterr()
        assert run(*argv, "--json") == code
        return json.loads(capsys.readouterr().out)

    return run_json


@pytest.fixture
def s3_flags(s3):
    return [f"--storage-option={key}={value}" for key, value in s3.options.items()]

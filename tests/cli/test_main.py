"""What all commands have in common."""

import argparse
import json
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
import termios

import pytest

from tests.support.packing import REPOSITORY, make_photos, make_tree, run, run_python
from wdsload import cli, native
from wdsload.cli import arguments, doctor, pack

COMMANDS = [[name] for name in cli.COMMANDS] + [["pack", source] for source in pack.SOURCES]


def start(*argv, **options):
    command = [sys.executable, "-m", "wdsload", *map(str, argv)]
    return subprocess.Popen(command, cwd=REPOSITORY, stderr=options.pop("stderr", -1), **options)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_help_has_examples_that_parse(command, capsys):
    assert run(*command, "--help") == 0
    examples = capsys.readouterr().out.partition("examples:\n")[2]
    lines = re.findall(r"wdsload ([^&\n]*)", examples)
    assert lines
    for line in lines:
        if "--help" not in line:
            cli.build_parser().parse_args(shlex.split(line, comments=True))


def test_light_commands_never_import_torch(tmp_path):
    make_photos(tmp_path / "photos")
    script = """
import sys
from wdsload.cli import main
for line in "--help", "pack folder photos out", "index out", "inspect out", "preview out":
    assert main(line.split()) == 0
assert main("verify out --decode --workers 0".split()) == 0
assert not {"torch", "webdataset", "ray"} & set(sys.modules)
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("argv", "code"),
    [
        ([], 2),
        (["pack"], 2),
        (["inspect", "x", "--storage-option", "hunter2"], 2),
        (["pack", "folder", "a", "b", "--max-bytes", "big"], 2),
        (["inspect", "x", "--extract", "y"], 2),
        (["preview", "x", "-o", "a.pdf"], 2),
        (["preview", "x", "--count", "100000"], 2),
        *(([name, "missing"], 1) for name in ("index", "inspect", "verify", "preview")),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(argv, code, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(*argv) == code
    out, err = capsys.readouterr()
    assert not out and err.count("error:") == 1 and "hunter2" not in err


def test_storage_options_are_typed_and_nested_but_secrets_stay_text():
    parser = argparse.ArgumentParser()
    arguments.add_storage_options(parser)
    pairs = ["anon=True", "secret=12e3", "a.b=2", 'a.c={"d": null}', "url=http://h/?x=1"]
    args = parser.parse_args([f"--storage-option={pair}" for pair in pairs])
    assert args.storage_options == {
        "anon": True,
        "secret": "12e3",
        "a": {"b": 2, "c": {"d": None}},
        "url": "http://h/?x=1",
    }


def test_a_closed_pipe_ends_the_command_quietly(tmp_path):
    assert run("pack", "folder", make_photos(tmp_path / "photos"), tmp_path / "out") == 0
    reader, writer = os.pipe()
    os.close(reader)
    process = start("inspect", tmp_path / "out", stdout=writer)
    os.close(writer)
    assert process.communicate()[1] == b""
    assert process.returncode == 141


def test_ctrl_c_exits_with_130_and_leaves_no_worker(tmp_path):
    never_ending = [tmp_path / "0.tar", tmp_path / "1.tar"]
    for path in never_ending:
        os.mkfifo(path)
    process = start("verify", *never_ending, "--workers", 2, start_new_session=True)
    with open(never_ending[0], "wb"), open(never_ending[1], "wb"):
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=50)[1] == b"wdsload: interrupted\n"
    assert process.returncode == 130


def test_progress_is_drawn_on_a_terminal_only(tmp_path):
    photos = make_photos(tmp_path / "photos")
    assert start("pack", "folder", photos, tmp_path / "a").communicate()[1] == b""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    start("pack", "folder", photos, tmp_path / "b", stderr=terminal).wait()
    assert re.search(rb"(?s)checking.*packing", os.read(screen, 4096))
    os.close(screen)
    os.close(terminal)


def test_file_names_cannot_write_terminal_escapes(tmp_path, capsys):
    src = make_tree(
        tmp_path / "src", {"\x1b[2J.jpg": "text", "\x9b\u202e.pdf": "", "\udcff.jpg": ""}
    )
    assert run("pack", "folder", src, tmp_path / "out") == 1
    message = capsys.readouterr().err
    assert message.replace("\n", "").isprintable() and r"\x1b[2J.jpg" in message


def test_the_thin_script_packs(tmp_path):
    script = REPOSITORY / "scripts/pack_folder.py"
    result = run_python(script, make_photos(tmp_path / "photos"), tmp_path / "out", "--json")
    assert json.loads(result.stdout)["splits"] == {"train": 12}


def test_doctor_gives_a_fix_for_each_lack(monkeypatch, capsys):
    monkeypatch.setattr(native.extension, "why_missing", "it is off. For the fast path, build it")
    monkeypatch.setitem(doctor._EXTRAS, "s3", ("no-such-package", "s3"))
    assert run("doctor", "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert {"cores", "shared memory", "gpu"} < report.keys()
    assert report["kernel"]["fix"] == "build it"
    assert report["extra s3"]["fix"] == "pip install 'wdsload[s3]'"
    assert all((entry["status"] == "ok") == (entry["fix"] is None) for entry in report.values())
    assert run("doctor") == 0
    assert "fix: build it" in capsys.readouterr().out


def test_verify_reads_standard_input(packed):
    with open(packed / "train-000000.tar", "rb") as tar:
        result = run_python("-m", "wdsload", "verify", "-", stdin=tar)
    assert result.stdout.startswith("OK: 4 samples"), result.stderr

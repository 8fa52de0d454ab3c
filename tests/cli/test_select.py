"""`wdsload select`, and the flags that it shares with inspect and preview."""

import re
import signal
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsload
from tests.support.datasets import keys, write, write_numbers
from tests.support.packing import run
from wdsload.common.recent import Recent
from wdsload.select.where import Condition

DIES_IN_THE_FOURTH_SHARD = """
import os, signal, sys
from wdsload.cli import main
from wdsload.select.where import Condition

holds = Condition.holds
def dying(self, entries):
    if entries[0] == 30:
        os.kill(os.getpid(), signal.SIGKILL)
    return holds(self, entries)

Condition.holds = dying
main(sys.argv[1:])
"""
FLAGS = ["--join", "{shard}.parquet", "--where", "score >= 5"]


def write_scores(folder, shard, scores):
    table = pa.table({"key": keys(50)[10 * shard :][: len(scores)], "score": scores})
    pq.write_table(table, folder / f"train-{shard:06d}.parquet")


@pytest.fixture
def pool(tmp_path):
    write_numbers(tmp_path / "pool", 50, 10)
    for shard in range(5):
        write_scores(tmp_path / "pool", shard, range(10))
    return tmp_path / "pool"


def numbers(url, **options):
    return wdsload.open(url, **options).table("cls")[0].to_pylist()


def test_the_command_saves_what_the_methods_would(pool, tmp_path, report):
    found = report("select", pool, tmp_path / "command", *FLAGS, "--workers", 2)
    assert (found["samples"], found["of"]) == (25, 50)
    wdsload.open(pool).join("{shard}.parquet").where("score >= 5").save(tmp_path / "methods")
    files = [
        {p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in ("command", "methods")
    ]
    assert files[0] == files[1]
    assert run("select", tmp_path / "command", tmp_path / "less", "--where", "score = 9") == 0
    assert numbers(tmp_path / "less") == [9, 19, 29, 39, 49]


def test_after_a_kill_only_what_is_missing_or_changed_is_done(pool, tmp_path, monkeypatch):
    argv = ["select", str(pool), str(tmp_path / "out"), *FLAGS, "--workers", "1"]
    killed = subprocess.run([sys.executable, "-c", DIES_IN_THE_FOURTH_SHARD, *argv])
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(FileNotFoundError, match="unfinished selection"):
        wdsload.open(tmp_path / "out")
    write_scores(pool, 1, [9] + [0] * 9)
    holds, asked = Condition.holds, []
    monkeypatch.setattr(Condition, "holds", lambda c, e: asked.append(e[0]) or holds(c, e))
    assert run(*argv) == 0
    assert asked == [10, 30, 40]
    assert numbers(tmp_path / "out") == [
        n for n in range(50) if (n % 10 >= 5 and n // 10 != 1) or n == 10
    ]
    assert not (tmp_path / "out" / "selection.parts").exists()


def test_a_bucket_is_joined_to_one_table_with_the_checks_of_join(s3, s3_flags, tmp_path, capsys):
    write(tmp_path / "pool", ({"__key__": k, "cls": n} for n, k in enumerate("abcdb")), max_count=3)
    (tmp_path / "ids.csv").write_text("id\na\nc\nd\n")
    out, join = s3.url(), ["--join", tmp_path / "ids.csv", "--on", "key=id"]
    where = ["--where", "id IS NOT NULL", "--where", "cls > 0"]
    assert run("select", s3.upload(tmp_path / "pool"), out, *join, *where, *s3_flags) == 0
    assert "no match" not in capsys.readouterr().err
    assert numbers(out, storage_options=s3.options) == [2, 3]
    assert run("select", tmp_path / "pool", tmp_path / "all", *join) == 2
    assert "2 of 5 samples have no match" in capsys.readouterr().err
    (tmp_path / "ids.csv").write_text("id\nb\n")
    assert run("select", tmp_path / "pool", tmp_path / "twice", *join, *where) == 1
    assert "same row" in capsys.readouterr().err


@pytest.mark.parametrize("given", ["latents", "latents/*.tar", "latents/val-000000.tar", "saved"])
def test_other_shards_are_joined_too(pool, tmp_path, report, given):
    write(tmp_path / "latents", ({"__key__": k, "z.txt": k} for k in keys(50)[7:10]), split="val")
    wdsload.open(tmp_path / "latents").join(pa.table({"key": keys(50)})).save(tmp_path / "saved")
    flags = "--join", tmp_path / given, "--where", "'z.txt' IN fields"
    assert run("select", pool, tmp_path / "out", *flags, "--workers", 1) == 0
    assert [sample["z.txt"] for sample in wdsload.open(tmp_path / "out").decode()] == keys(10)[7:]
    assert report("inspect", pool, *flags)["splits"]["train"]["samples"] == 3


def test_a_folder_with_parquet_files_is_still_a_table(pool, report):
    assert report("inspect", pool, "--join", pool, *FLAGS[2:])["splits"]["train"]["samples"] == 25


def test_mistakes_are_refused_before_anything_is_written(pool, tmp_path, capsys):
    for flags, expected in [
        (["--join", "{shard}.parquet", "--where", "scor > 1"], "Did you mean 'score'"),
        (["--where", "txt > 1"], "'txt' is text"),
        (["--on", "key"], "must follow the --join"),
        ([], "needs --where"),
    ]:
        assert run("select", pool, tmp_path / "out", *flags) == 2
        assert expected in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_inspect_lists_columns_with_types_and_ranges(tmp_path, report, capsys):
    documents = [{"p": 1, "in": {"x": "b"}}, {"p": 0.25, "odd": 1}, {"p": None, "odd": "x"}]
    samples = ({"__key__": k, "cls": 3, "json": d} for k, d in zip("abc", documents, strict=True))
    write(tmp_path / "pool", samples, max_count=2)
    (tmp_path / "t.csv").write_text("key,score\na,7\nb,-2\nc,\n")
    argv = "inspect", tmp_path / "pool", "--join", tmp_path / "t.csv"
    columns = report(*argv)["splits"]["train"]["columns"]
    facts = {name: tuple(each.values())[:4] for name, each in columns.items()}
    assert facts["shard"] == ("text", "train-000000.tar", "train-000001.tar", 0)
    assert (facts["cls"], facts["score"]) == (("int", 3, 3, 0), ("int", -2, 7, 1))
    assert (facts["json.p"], facts["json.in.x"]) == (("float", 0.25, 1, 1), ("text", "b", "b", 2))
    assert facts["json.odd"][0] == "int or text"
    assert run(*argv) == 0
    assert re.search(r"json.p +float +0.25 to 1 +1 +stored", capsys.readouterr().out)


def test_inspect_describes_only_the_chosen_samples(pool, tmp_path, report):
    chosen = report("inspect", pool, *FLAGS)["splits"]["train"]
    assert (chosen["samples"], chosen["chosen_from"], chosen["first_keys"][0]) == (25, 50, "s0005")
    assert chosen["columns"]["score"]["min"] == 5 and chosen["fields"]["txt"]["samples"] == 25
    assert run("select", pool, tmp_path / "out", *FLAGS) == 0
    assert report("inspect", tmp_path / "out")["splits"]["train"] == chosen
    assert run("inspect", pool, "--where", "false") == 0


@pytest.mark.parametrize("flags", [[], ["--recipe"]])
def test_preview_draws_only_the_chosen_samples(packed, tmp_path, flags):
    assert run("preview", packed, "-o", tmp_path / "p.html", "--where", "cls = 1", *flags) == 0
    page, table = (tmp_path / "p.html").read_text(), wdsload.open(packed).table("key", "cls")
    assert [row["key"] in page for row in table.to_pylist()] == [
        c == 1 for c in table[1].to_pylist()
    ]


def test_verify_and_bench_open_a_saved_selection(pool, tmp_path, report, capsys):
    extra = write(tmp_path / "extra", ({"__key__": k, "txt": "x"} for k in keys(50)), split="val")
    wdsload.open(pool).join(wdsload.open(extra)).where("cls % 5 = 0").save(out := tmp_path / "out")
    found = report("verify", out, "--workers", 0)
    assert (found["ok"], found["samples"], found["shared_keys"]) == (True, 100, [])
    assert run("bench", out, "--seconds", 0.01, "--workers", 0) == 0
    assert f"{out}: 10 samples" in capsys.readouterr().out

    (shard := pool / "train-000001.tar").write_bytes(shard.read_bytes()[:2000])
    assert run("verify", out, "--workers", 0) == 1
    assert "train-000001.tar" in "".join(capsys.readouterr())


def test_verify_reads_the_whole_bitmap(pool, tmp_path, capsys, monkeypatch):
    wdsload.open(pool).where("cls % 7 = 3").save(out := tmp_path / "out")
    (bits,) = out.glob("*.bits")
    bits.write_bytes(bits.read_bytes()[:-1] + b"?")
    monkeypatch.setattr("wdsload.plan.bitmap._unpacked", Recent(2**20))  # as in a new process
    assert run("verify", out, "--workers", 0) == 1
    assert "is damaged" in capsys.readouterr().err


def test_another_programs_selection_json_is_not_taken_for_ours(tmp_path):
    (tmp_path / "selection.json").write_text("[1, 2]")
    write_numbers(tmp_path, 5, 5)
    assert run("inspect", tmp_path) == run("verify", tmp_path, "--workers", 0) == 0

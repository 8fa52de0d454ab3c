import pytest

from tests.support.packing import make_tree, run
from wdsload.cli.bench import limiting_part

QUICK = ("--seconds", 0.05, "--batch-size", 4)


@pytest.mark.parametrize(
    ("rates", "limit"),
    [
        ([100, 95], "storage"),
        ([9000, 1000], "decode"),
        ([100, 105, 90], "storage"),
        ([9000, 1000, 900], "decode"),
        ([9000, 1000, 3000], "decode"),
        ([9000, 1000, 200], "user code"),
    ],
)
def test_the_limit_is_the_first_part_that_the_whole_keeps_up_with(rates, limit):
    assert (
        limiting_part(dict(zip(("storage", "decode", "user code"), rates, strict=False))) == limit
    )


def test_bench_gives_a_rate_a_limit_and_advice(packed, capsys):
    assert run("bench", packed, *QUICK) == 0
    text = capsys.readouterr().out
    assert "samples/s" in text and "The limit is " in text and "\n  - " in text


def test_slow_user_code_is_named_as_the_limit(packed, report, tmp_path):
    code = "import time\n\ndef slow(image):\n    time.sleep(0.2)\n    return 0\n"
    script = make_tree(tmp_path, {"mine.py": code}) / "mine.py"
    found = report("bench", packed, *QUICK, "--workers", 0, "--transform", f"{script}:slow")
    assert found["limit"] == "user code"
    assert 0 < found["samples_per_second"] <= 5


def test_remote_foreign_shards_without_images(write_tar, report, s3, s3_flags):
    tar = write_tar("0.tar", {f"{n}.txt": b"text" for n in range(9)})
    found = report("bench", s3.upload(tar.parent), *QUICK, *s3_flags)
    assert list(found["parts"]) == ["storage", "decode"]
    assert found["parts"]["storage"]["stats"]["requests"] > 0

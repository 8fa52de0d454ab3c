import json

from tests.support.packing import make_tree, run, run_python
from tests.support.warm import warm_python


def test_the_demo_learns_and_leaves_nothing_behind(tmp_path):
    result = run_python(
        "-m",
        "wdsload",
        "demo",
        "--json",
        cwd=tmp_path,
        env={"TMPDIR": tmp_path},
        python=warm_python(),
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["accuracy"] > 0.85 and report["loader_images_per_second"] > 0
    assert not list(tmp_path.glob("*wdsload*"))


def test_the_demo_does_not_write_into_a_used_folder(tmp_path):
    assert run("demo", "--keep", make_tree(tmp_path, {"mine.txt": ""})) == 2

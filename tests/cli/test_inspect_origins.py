"""`inspect` lists the columns that `pack` stores."""

from tests.pack.test_folder_kinds import sound
from tests.support.datasets import write_numbers
from tests.support.packing import make_tree
from tests.support.raw_sources import pack


def test_path_and_start_are_listed_where_they_exist(tmp_path, report):
    def columns(folder):
        return report("inspect", folder)["splits"]["train"]["columns"]

    src = make_tree(tmp_path / "in", {"A b.wav": sound(), "z.wav": sound()})
    whole = columns(pack("folder", src, tmp_path / "whole"))
    assert (whole["path"]["min"], whole["path"]["max"]) == ("A b.wav", "z.wav")
    assert "start" not in whole
    assert columns(pack("folder", src, tmp_path / "cut", "--segment", "1"))["start"]["min"] == 0
    assert not {"path", "start"} & set(columns(write_numbers(tmp_path / "written", 3)))

"""`"*.png"` lists fields, and `"txt?"` may be absent."""

import pytest

import wdsload
from tests.support.images import encode, picture
from tests.support.promises import check_promises
from tests.support.shards import write_tar

PAGES = [["b", "a", "10", "9"], [], ["a", "b"], ["z"]] * 3


@pytest.fixture(scope="module")
def tar(tmp_path_factory):
    samples = []
    for number, names in enumerate(PAGES):
        fields = {f"{n}.png": encode(picture(at + 1, 2), "PNG") for at, n in enumerate(names)}
        note = {"txt": b"note"} if number % 3 else {}
        samples.append((f"s{number}", {"cls": b"1", **fields, **note}))
    return write_tar(tmp_path_factory.mktemp("pages") / "pages.tar", samples)


@pytest.mark.parametrize("way", ["indexed", "streamed", "late"])
def test_lists_keep_the_stored_order_and_absent_fields_are_none(tar, way):
    data = wdsload.open(tar, index=way != "streamed")
    data = data.map(dict, threads=True) if way == "late" else data
    samples = list(data.decode(pages="*.png", note="txt?", sizes=("*.jpg;*.png", len)))
    for number, (sample, names) in enumerate(zip(samples, PAGES, strict=True)):
        assert [page.width for page in sample["pages"]] == [*range(1, len(names) + 1)]
        assert len(sample["sizes"]) == len(names)
        assert sample["note"] == ("note" if number % 3 else None)


def test_the_promises_hold(tar):
    data = wdsload.open(tar).shuffle(1).decode(pages=("*.png", bytes), note="txt?")
    check_promises(lambda size: data.batch(global_size=size))


def test_a_field_of_exactly_that_name_wins(tmp_path):
    fields = {"*.txt": b"star", "a.txt": b"a", "txt?": b"mark", "txt": b"plain"}
    for index in True, False:
        data = wdsload.open(write_tar(tmp_path / "a.tar", [("s", fields)]), index=index)
        (sample,) = data.decode(star="*.txt", mark="txt?")
        assert (sample["star"], sample["mark"]) == ("star", b"mark")


def test_a_pattern_that_matches_nothing_is_not_silent(tar, caplog):
    with pytest.raises(wdsload.UsageError, match="no such field"):
        wdsload.open(tar).decode(pages="*.jpg")
    assert wdsload.open(tar).decode(note="text?")[0]["note"] is None
    assert "Did you mean 'txt'? So it is always None" in caplog.text

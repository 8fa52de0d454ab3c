"""A field that is missing because of a dot in its file's name, or its place in the tar."""

import pytest

import wdsload
from tests.support.shards import tar_bytes, write_tar

DOTTED = "take 2.0 final", {"txt": b"b"}


@pytest.mark.parametrize("index", [True, False])
def test_dotted_names_are_sent_to_last_dot(tmp_path, index):
    path = write_tar(tmp_path / "a.tar", [DOTTED])
    with pytest.raises(wdsload.Error, match=r'0 final.txt.*first dot.*group="last_dot"'):
        list(wdsload.open(path, index=index).decode(text="txt"))
    (sample,) = wdsload.open(path, index=index, group="last_dot").decode(text="txt")
    assert sample == {"__key__": "take 2.0 final", "text": "b"}


@pytest.mark.parametrize("index", [True, False])
def test_one_dotted_sample_is_shown_its_fields_and_may_be_named(tmp_path, index):
    path = write_tar(tmp_path / "a.tar", [("one", {"txt": b"a"}), DOTTED])
    data = wdsload.open(path, index=index)
    with pytest.raises(wdsload.DataError, match=r"only \['0 final.txt'\].*first dot"):
        list(data.decode(text="txt"))
    assert [sample["text"] for sample in data.decode(text="txt;0 final.txt")] == ["a", "b"]


def test_an_uncounted_stream_with_appended_labels_is_sent_to_the_index(tmp_path):
    path = tmp_path / "a.tar"
    path.write_bytes(tar_bytes([(f"{n}.{f}", b"7") for f in ("txt", "cls") for n in range(30)]))
    with pytest.raises(wdsload.DataError, match="index=True"):
        list(wdsload.open(path, index=False).decode(text="txt", label="cls"))
    assert len(list(wdsload.open(path).decode(text="txt", label="cls"))) == 30

"""A label means one class, however many datasets it comes from."""

import pytest

import wdsload


def write(folder, classes):
    with wdsload.ShardWriter(folder, metadata={"classes": classes}) as writer:
        for number, name in enumerate(classes):
            writer.write({"__key__": str(number), "cls": number, "txt": name})
    return str(folder)


WAYS = {
    "mix": lambda urls: wdsload.mix([*map(wdsload.open, urls)]),
    "blend": lambda urls: wdsload.blend({u: wdsload.open(u) for u in urls}, dict.fromkeys(urls, 1)),
    "open": wdsload.open,
    "streams": lambda urls: wdsload.open(urls, index=False),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("other", [["dog", "fox"], ["N/A", "N/A", "cat"]])
def test_clashing_labels_are_refused_unless_unused_or_asked_for(tmp_path, way, other):
    data = way([write(tmp_path / "a", ["cat", "dog"]), write(tmp_path / "b", other)])
    for use in iter, lambda labelled: labelled.batch(2).load():
        for labelled in data.decode(label="cls"), data.decode():
            with pytest.raises(wdsload.UsageError, match="number their classes differently"):
                use(labelled)
    assert next(iter(data.decode(text="txt")))["text"]
    kept = data.decode(label="cls").transform("label", int, threads=True)
    assert next(iter(kept))["label"] in (0, 1, 2)


def test_attached_labels_clash_too(tmp_path):
    data = WAYS["mix"]([write(tmp_path / "a", ["cat"]), write(tmp_path / "b", ["dog"])])
    with pytest.raises(wdsload.UsageError, match=r"class 0 is 'cat' in .*a, but 'dog' in .*b"):
        data.attach(label="cls")[0]


def test_the_advised_transform_gives_one_numbering(tmp_path):
    urls = write(tmp_path / "a", ["cat", "dog"]), write(tmp_path / "b", ["dog", "fox"])
    names = ["cat", "dog", "fox"]
    parts = [
        part.transform("label", lambda n, own=part.metadata["classes"]: names.index(own[n]))
        for part in (wdsload.open(url).decode(label="cls", text="txt") for url in urls)
    ]
    assert [names[each["label"]] == each["text"] for each in wdsload.mix(parts)] == [True] * 4


def test_lists_that_agree_where_they_overlap_are_one_list(tmp_path, warned):
    lists = {"a": ["crane", "N/A", "crane"], "b": ["crane", "dog", "crane", "fox"]}
    urls = [write(tmp_path / name, classes) for name, classes in lists.items()]
    assert wdsload.open(urls).metadata["classes"] == lists["b"]
    assert len(list(WAYS["mix"](urls).decode(label="cls"))) == 7 and not warned()


def test_labels_that_are_left_out_or_renumbered_later_do_not_clash(tmp_path):
    data = WAYS["mix"]([write(tmp_path / "a", ["cat"]), write(tmp_path / "b", ["dog"])])
    data, numbers = data.decode(label="cls", text="txt"), {"cat": 0, "dog": 1}
    assert list(data.to_tuple("text")) == [("cat",), ("dog",)]
    jointly = data.transform(("text", "label"), lambda text, _: (text, numbers[text]))
    assert [each["label"] for each in jointly] == [0, 1]
    mapped = data.batch(2).map(lambda batch: {"label": [*map(numbers.get, batch["text"])]})
    assert mapped[0]["label"] == [0, 1]
    assert data.batch(2, collate=lambda some: [numbers[each["text"]] for each in some])[0] == [0, 1]
    with pytest.raises(wdsload.UsageError, match="number their classes differently"):
        data.to_tuple("text", "label")[0]

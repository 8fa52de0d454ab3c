"""webdataset's calls give here what they give there, with an index and without."""

import gzip
import io
import os
import pickle

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image
from webdataset import autodecode, tenbin

import wdsload
from tests.support.images import encode, picture
from tests.support.shards import write_tar

pytestmark = pytest.mark.parametrize("index", [True, False], ids=["indexed", "streamed"])

REAL = [
    "webdataset/compressed.tar",
    "webdataset/mpdata.tar",
    "webdataset/tendata.tar",
    "webdataset/sample.tgz",
    "img2dataset/{00000..00001}.tar",
    "clip_retrieval/image{1..4}.tar",
]
HANDLERS = {
    "pil": ["pil"],
    "torchrgb": ["torchrgb"],
    "l8": ["l8"],
    "handlers": [wds.handle_extension("txt", bytes.upper), wds.imagehandler("rgb8")],
    "basic": [wds.imagehandler("pil"), autodecode.gzfilter, autodecode.basichandlers],
}


def theirs(urls):
    return wds.WebDataset(str(urls), shardshuffle=False)


def plain(value):
    """A value in a form that == compares exactly, type included."""
    if isinstance(value, dict):
        return {k: plain(v) for k, v in value.items() if k not in ("__url__", "__local_path__")}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, np.ndarray | torch.Tensor):
        return type(value), value.dtype, tuple(value.shape), np.asarray(value).tobytes()
    return type(value), value


def assert_same(ours, expected):
    ours, expected = plain(list(ours)), plain(list(expected))
    assert len(ours) == len(expected) > 0
    assert not [at for at in range(len(ours)) if ours[at] != expected[at]]


def saved(save, value):
    file = io.BytesIO()
    save(file, value)
    return file.getvalue()


@pytest.fixture(params=["made", *REAL])
def shards(request, made):
    if request.param == "made":
        return made
    return f"{request.getfixturevalue('shared_data')}/tars/{request.param}"


@pytest.fixture
def made(tmp_path):
    import msgpack

    samples = []
    for number in range(6):
        field, kind = ("png", "PNG") if number in (1, 4, 5) else ("jpg", "JPEG")
        array = np.full((2, 3), number, np.float32)
        fields = {
            field: encode(picture(16, 12, "RGB", number), kind),
            "cls": b" %d\n" % number,
            "txt": "é\n".encode(),
            "meta.json.gz": gzip.compress(b'{"n": [%d]}' % number),
            "mp": msgpack.packb({"n": number}),
            "ten": bytes(tenbin.encode_buffer([array])),
            "npy": saved(np.save, array),
            "npz": saved(np.savez, array),
            "other": b"\xff",
        }
        samples.append((f"d/{number}", fields))
    return write_tar(tmp_path / "made.tar", samples)


def test_undecoded_samples_are_webdatasets(shards, index):
    assert_same(wdsload.open(shards, index=index), theirs(shards))


def test_decode_is_webdatasets_with_images_opened_too(shards, index):
    assert_same(wdsload.open(shards, index=index).decode(), theirs(shards).decode("pil"))


@pytest.mark.parametrize("handlers", HANDLERS.values(), ids=HANDLERS)
def test_handlers_give_what_they_give_in_webdataset(shards, index, handlers):
    expected = theirs(shards).decode(*handlers)
    assert_same(wdsload.open(shards, index=index).decode(*handlers), expected)


@pytest.mark.parametrize("only", [None, "png txt.gz meta.json.gz"])
def test_a_decoder_object_works_in_decode_and_in_map(shards, index, only):
    decoder = wds.Decoder([wds.imagehandler("torchrgb8")], only=only)
    pipeline, expected = wdsload.open(shards, index=index), list(theirs(shards).map(decoder))
    assert_same(pipeline.decode(decoder), expected)
    assert_same(pipeline.map(decoder), expected)


def test_tuples_of_real_samples_are_webdatasets(shared_data, index):
    shard = shared_data / "tars/webdataset/sample.tgz"
    expected = theirs(shard).decode("pil").to_tuple("jpg;png", "cls")
    ours = wdsload.open(shard, index=index).decode("pil").to_tuple("jpg;png", "cls")
    assert_same(ours, expected)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("place", ["before batch", "after batch", "after a map of batches"])
def test_tuple_batches_are_webdatasets(made, index, place, workers):
    names = "jpg;png", "cls", "txt", "ten", "__key__"
    pipeline = wdsload.open(made, index=index).decode("torchrgb")
    if place == "before batch":
        pipeline = pipeline.to_tuple(*names).batch(4)
    elif place == "after batch":
        pipeline = pipeline.batch(4).to_tuple(*names)
    else:
        pipeline = pipeline.batch(4).map(dict).to_tuple(*names)
    expected = [
        (images, torch.from_numpy(labels), *rest)  # numbers are arrays there, tensors here
        for images, labels, *rest in theirs(made).decode("torchrgb").to_tuple(*names).batched(4)
    ]
    batches = list(pipeline.load(workers=workers))
    assert all(type(batch) is tuple for batch in batches)
    assert_same(batches, expected)


def test_asking_for_the_url_is_answered_clearly(made, index):
    with pytest.raises(wdsload.UsageError, match="do not carry their shard's URL"):
        wdsload.open(made, index=index).to_tuple("cls", "__url__")
    tagged = wdsload.open(made, index=index).map(lambda sample: sample | {"__url__": "mine"})
    assert set(tagged.to_tuple("__url__")) == {("mine",)}


def test_a_damaged_image_is_a_bad_sample_for_webdatasets_handlers_too(tmp_path, index):
    image = encode(picture(16, 12, "RGB", 0), "PNG")
    shard = write_tar(tmp_path / "a.tar", [("a", {"png": image[:60]}), ("b", {"png": image})])
    for handler in "pil", wds.Decoder([wds.imagehandler("pil")]):
        samples = wdsload.open(shard, index=index, on_error="skip").decode(handler)
        assert [(s["__key__"], s["__valid__"]) for s in samples] == [("b", False), ("b", True)]


class MakesFolder:
    """Unpickling it leaves a trace."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o700, True)


def pickled_as(field, value):
    if field.endswith(".gz"):
        return gzip.compress(pickled_as(field.removesuffix(".gz"), value))
    if field == "pth":
        return saved(lambda file, each: torch.save(each, file), value)
    if field in ("npy", "npz"):
        return saved(np.save if field == "npy" else np.savez, np.array([value], object))
    return pickle.dumps(value)


def renaming(key, data):
    return autodecode.Continue(".pkl", data) if key == ".bin" else None


WAYS = {
    "plain": lambda p, field, **o: p.decode(**o),
    "named": lambda p, field, **o: p.decode(value=field, **o),
    "late": lambda p, field, **o: p.map(dict).decode(**o),
    "spec": lambda p, field, **o: p.decode("pil", **o),
    "handlers": lambda p, field, **o: p.decode(autodecode.gzfilter, autodecode.basichandlers, **o),
    "decoder": lambda p, field, **o: p.decode(wds.Decoder([]), **o),
    "second decoder": lambda p, field, **o: p.decode("pil", autodecode.default_decoder, **o),
}


@pytest.mark.parametrize(
    "field", ["pkl", "x.pickle", "pyd", "pkl.gz", "pth", "pth.gz", "npy", "npz"]
)
def test_pickles_are_decoded_only_on_request(tmp_path, index, field):
    trace = tmp_path / "trace"
    fields = {field: pickled_as(field, MakesFolder(trace))}
    pipeline = wdsload.open(write_tar(tmp_path / "a.tar", [("a", fields)]), index=index)
    for way in [*WAYS.values(), lambda p, field: p.map(wds.Decoder([]))]:
        try:
            (sample,) = way(pipeline, field)
        except wdsload.Error as error:
            assert (
                "allow_pickle" in f"{error} {error.__cause__.__cause__ if error.__cause__ else ''}"
            )
        else:
            assert type(sample[field]) is bytes
        assert not trace.exists()
    # webdataset's own readers of arrays never unpickle.
    for name in list(WAYS)[:4] if field in ("npy", "npz") else WAYS:
        list(WAYS[name](pipeline, field, allow_pickle=True))
        assert trace.exists(), name
        trace.rmdir()


def test_handlers_cannot_unpickle_under_another_name(tmp_path, index):
    trace = tmp_path / "trace"
    data = pickle.dumps(MakesFolder(trace))
    pipeline = wdsload.open(write_tar(tmp_path / "a.tar", [("a", {"bin": data})]), index=index)
    for decoded in (
        pipeline.decode(renaming, autodecode.basichandlers),
        pipeline.decode(wds.Decoder([renaming])),
        pipeline.map(wds.Decoder([renaming])),
    ):
        assert [sample["bin"] for sample in decoded] == [data]
    handler = wds.handle_extension("bin", autodecode.unpickle_loads)
    for refused in (
        lambda: pipeline.decode(handler),
        lambda: pipeline.decode(value=("bin", autodecode.torch_loads)),
        lambda: pipeline.map(wds.Decoder([handler])),
    ):
        with pytest.raises(wdsload.UsageError, match="allow_pickle=True"):
            refused()
    assert not trace.exists()
    list(pipeline.decode(handler, allow_pickle=True))
    assert trace.exists()


def test_the_option_only_is_not_taken_for_a_name(tmp_path, index):
    with wdsload.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "a", "cls": 3, "txt": "three"})
    data = wdsload.open(tmp_path, index=index)
    for handlers, only in (["pil"], "cls"), ([], ["cls"]):
        with pytest.raises(wdsload.UsageError, match=r"wds.Decoder\(handlers, only="):
            data.decode(*handlers, only=only)
    (sample,) = data.decode(wds.Decoder([], only="cls"))
    assert (sample["cls"], sample["txt"]) == (3, b"three")
    assert [*data.decode(pre="cls", post="txt")] == [{"__key__": "a", "pre": 3, "post": "three"}]

import gzip
import io
import string
import zipfile

import h5py
import numpy as np
import pytest

from tests.support.packing import read_metadata, read_samples
from tests.support.raw_sources import counts, pack, refusal, write, write_matlab
from wdsload.pack.sources.emnist.files import read_mapping

TWENTY = [0] * 16 + [1] * 4
KEEP_ALL = ("--no-balance", "--train-fraction", 1)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 28, 28), np.uint8)


def image(record):
    return np.load(io.BytesIO(record["npy"]))


def write_idx(folder, stem, labels, images=PIXELS, ending=""):
    for name, array in ("images-idx3", images), ("labels-idx1", np.array(labels, np.uint8)):
        data = (
            bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
        )
        write(folder / f"{stem}-{name}-ubyte{ending}", gzip.compress(data) if ending else data)
    return folder


def test_a_record_is_the_same_bytes_read_upright(tmp_path):
    dataset = write_matlab(tmp_path / "any.mat", [10])
    out = pack("emnist", tmp_path / "any.mat", tmp_path / "out", *KEEP_ALL)
    row, record = dataset["train"]["images"][0], read_samples(out)["train_000000"]
    assert record.keys() == {"cls", "npy"}
    assert record["npy"][-784:] == row.tobytes()
    assert image(record)[2, 1] == row[30]
    assert np.array_equal(image(record), row.reshape(28, 28).T)
    vocabulary = read_metadata(out)["vocabulary"]
    assert (record["cls"], vocabulary[14], len(vocabulary)) == (b"14", "A", 83)
    assert vocabulary[:5] == ["<b>", "<s>", "</s>", "<p>", "0"]
    assert "".join(vocabulary[-17:]) == " !\"#&'()*+,-./:;?"


def test_balancing_picks_the_known_rows_in_each_part(tmp_path):
    write_matlab(tmp_path / "a.mat", TWENTY, TWENTY)
    before = np.random.get_state()[1].copy()
    out = pack("emnist", tmp_path / "a.mat", tmp_path / "out")
    kept = [4, 7, 14, 17, 19]
    keys = [*read_samples(out), *read_samples(out, "val")]
    assert sorted(keys) == [f"train_{n:06d}" for n in kept]
    assert sorted(read_samples(out, "test")) == [f"test_{n:06d}" for n in kept]
    assert np.array_equal(np.random.get_state()[1], before)
    other = pack("emnist", tmp_path / "a.mat", tmp_path / "other", "--seed", 1)
    assert read_samples(other, "test").keys() != read_samples(out, "test").keys()


def test_too_few_rows_to_balance(tmp_path, capsys):
    write_matlab(tmp_path / "a.mat", TWENTY, [61])
    assert "--no-balance" in refusal(capsys, "emnist", tmp_path / "a.mat", tmp_path / "out")


@pytest.mark.parametrize(
    ("rows", "flags", "train"), [(11, [], 8), (100, ["--train-fraction", "0.29"], 29)]
)
def test_split_counts(tmp_path, rows, flags, train):
    write_matlab(tmp_path / "a.mat", [0] * rows)
    out = pack("emnist", tmp_path / "a.mat", tmp_path / "out", "--no-balance", *flags)
    assert counts(out) == {"train": train, "val": rows - train, "test": 1}
    assert len(read_samples(out) | read_samples(out, "val")) == rows


@pytest.mark.parametrize("given", ["zipped/matlab.zip", "zipped", "loose", "loose/matlab"])
def test_byclass_is_found_among_the_sets_of_a_zip_or_folder(tmp_path, given):
    write_matlab(tmp_path / "loose" / "matlab" / "emnist-byclass.mat", [0, 1, 2])
    write_matlab(tmp_path / "loose" / "matlab" / "emnist-digits.mat", [0])
    (tmp_path / "zipped").mkdir()
    with zipfile.ZipFile(tmp_path / "zipped" / "matlab.zip", "w") as archive:
        for path in (tmp_path / "loose" / "matlab").iterdir():
            archive.write(path, f"matlab/{path.name}")
    assert counts(pack("emnist", tmp_path / given, tmp_path / "a", *KEEP_ALL))["train"] == 3
    out = pack("emnist", tmp_path / given, tmp_path / "b", "--subset", "digits", *KEEP_ALL)
    assert counts(out)["train"] == 1
    assert len(list((tmp_path / "zipped").iterdir())) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"test": None}, "dataset.test.images is missing"),
        (
            {"train": {"images": np.zeros((3, 784), np.uint8), "labels": [[0], [1]]}},
            "3 images but 2",
        ),
        ({"train": {"images": np.zeros((1, 700), np.uint8), "labels": [[0]]}}, "[1, 700]"),
        ({"train_labels": [0, 62]}, "62 in row 1"),
        ({"train_labels": [0.5]}, "whole numbers"),
        ({"mapping": [[0, 48], [0, 49]]}, "label 0 is given twice"),
    ],
)
def test_faulty_matlab_files(tmp_path, capsys, changes, cause):
    write_matlab(tmp_path / "a.mat", **{"train_labels": [0], **changes})
    assert cause in refusal(capsys, "emnist", tmp_path / "a.mat", tmp_path / "out", *KEEP_ALL)


@pytest.mark.parametrize("name", ["a.mat", "a.zip", "a.h5"])
def test_damaged_files_are_named(tmp_path, capsys, name):
    assert name in refusal(capsys, "emnist", write(tmp_path / name, "junk" * 99), tmp_path / "out")


def test_mnist_is_already_upright_and_a_lone_pair_is_train(tmp_path):
    source = write_idx(tmp_path / "in", "t10k", [7, 0, 9], ending=".gz")
    out = pack("emnist", source, tmp_path / "out", *KEEP_ALL)
    assert counts(out) == {"train": 3}
    assert np.array_equal(image(read_samples(out)["train_000002"]), PIXELS[2])
    assert read_samples(out)["train_000002"]["cls"] == b"13"
    assert "".join(read_metadata(out)["vocabulary"][4:15]) == string.digits + " "


def test_emnist_idx_sets_are_picked_by_subset_and_turned_upright(tmp_path, capsys):
    source = tmp_path / "in"
    for stem in "letters-train", "letters-test", "digits-train":
        write_idx(source, f"emnist-{stem}", [1, 2, 2])
    write(source / "emnist-letters-mapping.txt", "1 65 97\r\n2 66 98\r\n")
    assert "--subset" in refusal(capsys, "emnist", source, tmp_path / "out")
    assert "emnist-letters" in refusal(capsys, "emnist", source, tmp_path / "out", "--subset", "x")
    out = pack("emnist", source, tmp_path / "out", "--subset", "letters", *KEEP_ALL)
    record = read_samples(out, "test")["test_000000"]
    assert np.array_equal(image(record), PIXELS[0].T)
    assert read_metadata(out)["vocabulary"][int(record["cls"])] == "A"

    digits = ("--subset", "digits", *KEEP_ALL)
    assert "--mapping" in refusal(capsys, "emnist", source, tmp_path / "digits", *digits)
    mapping = write(tmp_path / "map.txt", "0 48\n1 49\n2 50\n")
    out = pack("emnist", source, tmp_path / "digits", *digits, "--mapping", mapping)
    assert read_samples(out)["train_000001"]["cls"] == b"6"


def test_faulty_idx_files(tmp_path, capsys):
    source = write_idx(tmp_path / "in", "train", [1, 2])
    assert "3 images but 2 labels" in refusal(capsys, "emnist", source, tmp_path / "out")
    images = source / "train-images-idx3-ubyte"
    write(images, images.read_bytes()[:-1])
    assert "promises 3 records" in refusal(capsys, "emnist", source, tmp_path / "out")
    images.unlink()
    assert "no images file" in refusal(capsys, "emnist", source, tmp_path / "out")


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff1 66\r\n\r\n0  65\r\n",
        "My classes\nlabel\tcode\n0\t65\n1\t66",
        "0,65,97\n1;66;98 # B\n",
        "0 65\n1 66\n".encode("utf-16"),
    ],
)
def test_mappings_as_people_save_them(tmp_path, content):
    assert list(read_mapping(write(tmp_path / "m.txt", content)).items()) == [(0, "A"), (1, "B")]


def test_mapping_faults_are_named_by_line_together(tmp_path, capsys):
    mapping = write(tmp_path / "m.txt", "0 A\n1 66\n1 67\n2\n3 3\n")
    source = write_idx(tmp_path / "in", "train", [1, 1, 1])
    said = refusal(capsys, "emnist", source, tmp_path / "out", "--mapping", mapping)
    assert all(f"line {line}:" in said for line in (1, 3, 4, 5))


def test_the_real_mappings(shared_data):
    folder = shared_data / "emnist" / "mappings"
    assert len(read_mapping(folder / "emnist-byclass-mapping.txt")) == 62
    letters = read_mapping(folder / "emnist-letters-mapping.txt")
    assert letters == dict(enumerate(string.ascii_uppercase, 1))


def test_hdf5_is_neither_turned_balanced_nor_shifted_again(tmp_path):
    with h5py.File(tmp_path / "byclass.h5", "w") as file:
        for part in "train", "test":
            file[f"x_{part}"], file[f"y_{part}"] = PIXELS, np.array([[4], [14], [65]], np.uint8)
    out = pack("emnist", tmp_path / "byclass.h5", tmp_path / "out")
    assert counts(out) == {"train": 2, "val": 1, "test": 3}
    record = read_samples(out, "test")["test_000001"]
    assert np.array_equal(image(record), PIXELS[1])
    assert (record["cls"], len(read_metadata(out)["vocabulary"])) == (b"14", 83)

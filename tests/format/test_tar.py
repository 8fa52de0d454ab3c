import bz2
import gzip
import lzma
import os
import random
import subprocess
import tarfile
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.shards import (
    members_of,
    mutate,
    numbered,
    opened,
    read_all,
    read_with_webdataset,
    tar_bytes,
)
from wdsload.errors import DataError
from wdsload.format import index
from wdsload.format.tar import unpacking, ustar
from wdsload.format.tar.scan import scan, stream_samples
from wdsload.storage import Store

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
SAMPLES = numbered(6)
PLAIN = tar_bytes(members_of(SAMPLES), tarfile.USTAR_FORMAT)


@pytest.fixture
def shard(tmp_path):
    def write(data):
        (tmp_path / "shard.tar").write_bytes(data)
        return str(tmp_path / "shard.tar")

    return write


def scanned(path, on_error="raise"):
    """The samples by the index alone, without the cache."""
    fields, keys, cells = index.read_index(scan(Store(), path, on_error=on_error)[1])
    data = Store().read(path)
    return [
        (
            index.decode_name(key),
            {f: data[c[0] : c[0] + c[1]] for f, c in zip(fields, row, strict=True) if c[1] >= 0},
        )
        for key, row in zip(keys.tolist(), cells.tolist(), strict=True)
    ]


def both_ways(path):
    samples = read_all(path)
    assert list(stream_samples(Store(), str(path))) == samples
    return samples


def header_offset(data, name):
    return data.index(name.encode()) // 512 * 512


def with_field(data, header, start, value):
    """Change a header's field and mend its checksum."""
    block = bytearray(data[header : header + 512])
    block[start : start + len(value)] = value
    block[148:156] = b" " * 8
    block[148:156] = b"%06o\0 " % sum(block)
    return data[:header] + bytes(block) + data[header + 512 :]


def test_real_shards_give_the_samples_that_webdataset_gives(shared_data):
    paths = [p for p in sorted((shared_data / "tars").glob("*/*")) if p.suffix in (".tar", ".tgz")]
    assert len(paths) == 10
    for path in paths:
        assert both_ways(path) == read_with_webdataset([path]), path


@pytest.mark.parametrize("tar_format", FORMATS)
def test_names_are_grouped_as_webdataset_groups_them(shard, tar_format):
    names = ["d/a.b.JPG", "d/a.cls", "d.v1/a.jpg", "./a.jpg", "a.", "README", ".DS_Store"]
    names += ["._a.jpg", "./._a.jpg", "__x__", "__a.b__", "__x__/a.jpg", "d/__x__/a.jpg"]
    names += ["__x__.jpg", "猫 x.txt", "long/" * 25 + "a.txt", "../up.txt", "/root.txt"]
    members = [("d", tarfile.DIRTYPE, ""), ("pipe.cls", tarfile.FIFOTYPE, "")]
    path = shard(tar_bytes(members + [(name, name.encode()) for name in names], tar_format))
    assert both_ways(path) == read_with_webdataset([path])


@pytest.mark.parametrize("tar_format", ["gnu", "oldgnu", "posix"])
def test_gnu_tar_with_long_names_and_hard_links(tmp_path, tar_format):
    source, long = tmp_path / "source", "n" * 150
    source.mkdir()
    (source / "README").write_bytes(b"read me")
    (source / f"{long}.cls").write_bytes(b"1")
    os.link(source / "README", source / f"{long}.txt")
    os.link(source / f"{long}.cls", source / "z.cls")
    command = ["tar", f"--format={tar_format}", "--sort=name", "-cf", "../gnu.tar", "."]
    subprocess.run(command, cwd=source, check=True)
    expected = [(f"./{long}", {"cls": b"1", "txt": b"read me"}), ("./z", {"cls": b"1"})]
    assert both_ways(tmp_path / "gnu.tar") == expected


@pytest.mark.parametrize("tar_format", ["gnu", "posix"])
def test_a_sparse_file_is_named_or_skipped(tmp_path, tar_format):
    with open(tmp_path / "a.bin", "wb") as file:
        for number in range(30):
            file.seek(number * 2**16)
            file.write(b"x")
    if (tmp_path / "a.bin").stat().st_blocks * 512 > 2**20:
        pytest.skip("this file system stores no holes")
    (tmp_path / "b.cls").write_bytes(b"1")
    command = ["tar", f"--format={tar_format}", "--sparse", "-cf", "s.tar", "a.bin", "b.cls"]
    subprocess.run(command, cwd=tmp_path, check=True)
    with pytest.raises(DataError, match=r"a\.bin' is a sparse file"):
        opened(tmp_path / "s.tar")
    assert read_all(tmp_path / "s.tar", on_error="skip") == [("b", {"cls": b"1"})]


def test_the_extra_files_of_macos_do_not_split_a_sample(shard):
    names = ["d/.DS_Store", "d/._a.jpg", "d/a.jpg", "d/._a.cls", "d/a.cls", "__MACOSX/d/._a.jpg"]
    path = shard(tar_bytes([(name, b"x") for name in names]))
    assert both_ways(path) == [("d/a", {"jpg": b"x", "cls": b"x"})]


def test_base_256_sizes_signed_checksums_and_pax_sizes_are_read(shard):
    data = tar_bytes([("é.txt", b"abc")], tarfile.GNU_FORMAT)
    assert scanned(shard(with_field(data, 0, 124, b"\x80" + (3).to_bytes(11)))) == scanned(
        shard(data)
    )
    signed = sum(b - 256 * (b > 127) for b in data[:148] + b" " * 8 + data[156:512])
    assert scanned(shard(data[:148] + b"%06o\0 " % signed + data[156:])) == [("é", {"txt": b"abc"})]
    info = tarfile.TarInfo("a.txt")
    info.pax_headers = {"size": "3"}
    start = tarfile.TarInfo.create_pax_global_header({"comment": "git"}) + info.tobuf()
    assert scanned(shard(start + b"abc".ljust(1536, b"\0"))) == [("a", {"txt": b"abc"})]


@pytest.mark.parametrize("size", ["0" * 30 + "3", " 3 ", "+3"])
@pytest.mark.parametrize("width", [2, 20])
def test_padded_pax_numbers_are_read_as_tarfile_reads_them(shard, size, width):
    body = f" size={size}\n".encode()
    record = b"%0*d%s" % (width, width + len(body), body)
    extended = with_field(ustar.member_header(b"x", len(record)), 0, 156, b"x")
    start = extended + record.ljust(512, b"\0") + ustar.member_header(b"a.txt", 0)
    path = shard(start + b"abc".ljust(1536, b"\0"))
    with tarfile.open(path) as tar:
        assert scanned(path) == [("a", {"txt": tar.extractfile("a.txt").read()})]
        assert tar.getmember("a.txt").size == 3


def test_half_an_end_marker_shows_that_no_file_is_lost(shard, caplog):
    assert both_ways(shard(PLAIN[: header_offset(PLAIN, "s00005.txt") + 1536])) == SAMPLES
    assert "inside its end marker" in caplog.text


@pytest.mark.parametrize(
    ("blocks", "data"),
    [(blocks, b"x" * 700) for blocks in (1, 8, 20, 40, 60, 64, 100, 126, 128, 512, 2048)]
    + [(blocks, bytes(700)) for blocks in (1, 20, 126, 128)],
    ids=lambda value: value if isinstance(value, int) else str(value[0]),
)
def test_the_padding_of_any_usual_record_size_is_no_damage(tmp_path, caplog, blocks, data):
    (tmp_path / "a.bin").write_bytes(data)
    subprocess.run(["tar", f"-b{blocks}", "-cf", "a.tar", "a.bin"], cwd=tmp_path, check=True)
    assert both_ways(tmp_path / "a.tar") == [("a", {"bin": data})]
    assert not caplog.records


LONG = [(f"{n:03d}", {"txt": b"x" * 3000}) for n in range(60)]
LONG_TAR = tar_bytes(members_of(LONG), tarfile.USTAR_FORMAT)


def test_an_end_of_zeros_is_refused_and_skipping_keeps_only_whole_samples(shard):
    for cut in [*range(0, 53 * 3584, 3584), *range(1024, 53 * 3584, 3584), 9999]:
        path = shard(LONG_TAR[:cut].ljust(len(LONG_TAR), b"\0"))
        for read in (scanned, lambda path: list(stream_samples(Store(), path))):
            with pytest.raises(DataError, match=r"shard\.tar.*zero bytes.*skip"):
                read(path)
        if (whole := cut // 3584) != 1:  # a first sample has none before it to be compared with
            assert scanned(path, "skip") == LONG[:whole]


@pytest.mark.parametrize("start", [3584, 3584 + 1024, 8 * 3584 - 4096])
def test_zeros_up_to_a_later_header_are_not_taken_for_joined_tars(shard, start):
    stop = 8 * 3584
    path = shard(LONG_TAR[:start].ljust(stop, b"\0") + LONG_TAR[stop:])
    with pytest.raises(DataError, match="zero bytes"):
        scanned(path)
    kept = scanned(path, "skip")
    assert kept[-50:] == LONG[-50:] and all(sample in LONG for sample in kept)


def test_concatenated_tars_are_read_whole(shard, caplog):
    last = tar_bytes(members_of(SAMPLES[-1:]))
    path = shard(PLAIN + last + PLAIN)
    assert both_ways(path) == SAMPLES + SAMPLES[-1:] + SAMPLES
    assert both_ways(shard(gzip.compress(PLAIN) * 2)) == SAMPLES * 2
    assert not caplog.records


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_told_by_content(shard, compress):
    assert both_ways(shard(compress(PLAIN))) == SAMPLES
    with pytest.raises(DataError, match="cut short"):
        opened(shard(compress(PLAIN)[:-3]))


def test_a_name_that_starts_like_compressed_data_is_still_a_name(shard):
    assert scanned(shard(tar_bytes([("BZh9.txt", b"")], tarfile.GNU_FORMAT))) == [
        ("BZh9", {"txt": b""})
    ]


def test_a_wrong_gzip_checksum_spoils_every_sample(shard):
    data = gzip.compress(PLAIN)
    path = shard(data[:-8] + bytes(4) + data[-4:])
    with pytest.raises(DataError, match="corrupt"):
        opened(path)
    assert read_all(path, on_error="skip") == []


def test_unpacking_stops_at_its_limit(shard, monkeypatch):
    monkeypatch.setattr(unpacking, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(DataError, match="unpacks to more than"):
        opened(shard(gzip.compress(PLAIN + bytes(2**23))), on_error="skip")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"<html>" * 200, "not a tar"),
        (b"\x28\xb5\x2f\xfd" + bytes(600), "zstd"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (PLAIN + b"trailing junk", "follows the end"),
        (PLAIN[:2048] + bytes(2**21), "zero bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_content_is_named(shard, data, cause):
    with pytest.raises(DataError, match=rf"shard\.tar.*{cause}"):
        opened(shard(data))


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("a.jpg", b""), ("a.JPG", b""), ("b.jpg", b"")], "duplicate"),
        ([("a.cls", b""), ("a.jpg", tarfile.SYMTYPE, "x.jpg"), ("b.jpg", b"")], "symbolic link"),
        ([("b.jpg", b""), ("a.jpg", tarfile.LNKTYPE, "x.jpg"), ("a.cls", b"")], "hard link"),
    ],
)
def test_a_sample_that_would_lose_a_field_is_named_or_left_out_whole(shard, members, cause):
    path = shard(tar_bytes(members))
    for read in (opened, lambda path: list(stream_samples(Store(), path))):
        with pytest.raises(DataError, match=rf"shard\.tar, at sample 'a'.*{cause}"):
            read(path)
    dataset = opened(path, on_error="skip")
    assert (dataset.field_counts, read_all(path, on_error="skip")) == (
        {"jpg": 1},
        [("b", {"jpg": b""})],
    )


def test_repeated_keys_that_are_whole_samples_are_kept(shard):
    assert both_ways(shard(tar_bytes(members_of(SAMPLES * 2)))) == SAMPLES * 2


def test_every_cut_is_noticed_and_skipping_keeps_only_whole_samples(shard):
    end = header_offset(PLAIN, "s00005.txt") + 1536
    for cut in [*range(0, end, 256), *range(1, end, 509)]:
        path = shard(PLAIN[:cut])
        with pytest.raises(DataError, match=r"cut short|empty"):
            scanned(path)
        kept = scanned(path, "skip")
        assert kept == SAMPLES[: len(kept)]
        assert len(kept) >= sum(f"{key}.cls".encode() in PLAIN[:cut] for key, _ in SAMPLES) - 2


@pytest.mark.parametrize("name", ["s00003.cls", "s00003.txt"])
@pytest.mark.parametrize("damage", [bytes(512), b"\xff" * 512])
def test_skipping_goes_on_after_a_damaged_header(shard, name, damage):
    at = header_offset(PLAIN, name)
    path = shard(PLAIN[:at] + damage + PLAIN[at + 512 :])
    with pytest.raises(DataError, match=rf"at sample 's0000[23]'.* byte {at:,}"):
        scanned(path)
    assert scanned(path, "skip") == SAMPLES[:3] + SAMPLES[4:]


def test_a_sample_whose_data_has_shifted_is_not_kept(shard):
    assert scanned(shard(PLAIN.replace(b"text 3 ", b"text  3 ", 1)), "skip") == SAMPLES[:3]


@pytest.mark.parametrize("kind", [b"0", b"x", b"L", b"g", b"S", b"V"])
@pytest.mark.parametrize("size", [b"\x80" + b"\xff" * 11, b"\xff" * 12, b"%011o\0" % 2**30])
def test_a_claimed_size_costs_no_memory(shard, kind, size):
    path = shard(with_field(with_field(PLAIN, 0, 124, size), 0, 156, kind))
    tracemalloc.start()
    try:
        for read in (scanned, lambda path: list(stream_samples(Store(), path))):
            with pytest.raises(DataError):
                read(path)
        assert tracemalloc.get_traced_memory()[1] < 64 * 2**20
    finally:
        tracemalloc.stop()


def test_keys_past_the_limit_are_refused(shard):
    with pytest.raises(DataError, match="1,024 bytes"):
        opened(shard(ustar.member_header(b"k" * 2000 + b".cls", 0) + bytes(1024)))


keys = st.text("ab/é -", min_size=1, max_size=130).filter(lambda key: not key.endswith("/"))
fields = st.dictionaries(st.sampled_from(["a", "b.c", "txt"]), st.binary(max_size=1100), min_size=1)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(samples=st.dictionaries(keys, fields, max_size=6), tar_format=st.sampled_from(FORMATS[1:]))
def test_whatever_tarfile_writes_is_read_back(tmp_path_factory, samples, tar_format):
    path = tmp_path_factory.getbasetemp() / "property.tar"
    path.write_bytes(tar_bytes(members_of(samples.items()), tar_format))
    assert scanned(str(path)) == list(stream_samples(Store(), str(path))) == list(samples.items())


@pytest.mark.parametrize("tar_format", FORMATS)
def test_a_mutated_tar_gives_an_error_or_the_right_keys_and_fields(shard, tar_format):
    rng, data = random.Random(tar_format), tar_bytes(members_of(SAMPLES), tar_format)
    shapes = [(key, {f: len(v) for f, v in fields.items()}) for key, fields in SAMPLES]
    for _ in range(250):
        path = shard(mutate(data, rng))
        kept = [(k, {f: len(v) for f, v in fs.items()}) for k, fs in scanned(path, "skip")]
        assert [shape for shape in kept if shape not in shapes] == []
        if kept != shapes:
            with pytest.raises(DataError):
                scanned(path)


def test_mutated_headers_with_good_checksums_never_crash(shard):
    rng, data = random.Random(0), tar_bytes(members_of(SAMPLES))
    headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
    refused = 0
    for _ in range(400):
        start = rng.choice([0, 124, 130, 134, 156, 157, 257, 345, 482])
        value = bytes([rng.choice(b"\0\x80\xff 0127LKxgSM/.")])
        path = shard(with_field(data, rng.choice(headers), start, value))
        assert len(scanned(path, "skip")) <= len(headers)
        try:
            list(stream_samples(Store(), path))
        except DataError:
            refused += 1
    assert refused > 20


def test_mutated_compressed_data_gives_an_error_or_the_right_samples(shard):
    rng = random.Random(0)
    for compress in (gzip.compress, bz2.compress, lzma.compress):
        data = compress(PLAIN)
        for _ in range(60):
            try:
                samples = list(stream_samples(Store(), shard(mutate(data, rng))))
            except DataError:
                continue
            assert samples == SAMPLES

"""Make tars as other programs do, and read them back through wdsload and through webdataset."""

import io
import tarfile

import numpy as np
import xxhash

from wdsload.dataset.open import open_dataset
from wdsload.dataset.reader import DatasetReader
from wdsload.storage import Store
from wdsload.write.writer import ShardWriter


def tar_bytes(members, tar_format=tarfile.PAX_FORMAT, mtime=1.5):
    """A member is (name, data), or (name, type, link name)."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=tar_format) as tar:
        for name, *rest in members:
            info = tarfile.TarInfo(name)
            info.mtime = mtime if tar_format == tarfile.PAX_FORMAT else int(mtime)
            if len(rest) == 2:
                info.type, info.linkname = rest
                tar.addfile(info)
            else:
                info.size = len(rest[0])
                tar.addfile(info, io.BytesIO(rest[0]))
    return file.getvalue()


def numbered(count, start=0):
    return [
        (f"s{n:05d}", {"cls": b"%d" % (n % 10), "txt": b"text %d " % n * (n % 7)})
        for n in range(start, start + count)
    ]


def members_of(samples):
    return [(f"{key}.{field}", data) for key, fields in samples for field, data in fields.items()]


def write_tar(path, samples, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members_of(samples), **options))
    return path


def write_tars(folder, counts, name="part-{:03d}.tar"):
    """Foreign shards with these numbers of samples. Returns all the samples."""
    samples = []
    for number, count in enumerate(counts):
        own = numbered(count, len(samples))
        write_tar(folder / name.format(number), own)
        samples += own
    return samples


def write_packed(folder, samples, **options):
    with ShardWriter(folder, **options) as writer:
        for key, fields in samples:
            writer.write({"__key__": key, **fields})
    return samples


def opened(urls, store=None, **options):
    return open_dataset(urls, store=store or Store(), **options)


def samples_of(dataset):
    """Every sample, read at the places that the index gives and verified by its checksums."""
    rows = DatasetReader(dataset).rows(np.arange(dataset.count))
    tars = {
        n: dataset.store.read(DatasetReader(dataset).shard(n).url) for n in set(rows.shard.tolist())
    }
    samples = []
    for key, shard, cells in zip(rows.key_list(), rows.shard, rows.cells.tolist(), strict=True):
        fields = {}
        for field, (offset, size, checksum, *_) in zip(rows.fields, cells, strict=True):
            if size >= 0:
                fields[field] = tars[shard][offset : offset + size]
                assert xxhash.xxh64_intdigest(fields[field]) == checksum
        samples.append((key, fields))
    return samples


def read_all(urls, store=None, **options):
    return samples_of(opened(urls, store, **options))


def read_with_webdataset(paths):
    import webdataset

    dataset = webdataset.WebDataset([str(p) for p in paths], shardshuffle=False, empty_check=False)
    return [
        (sample["__key__"], {k: v for k, v in sample.items() if not k.startswith("__")})
        for sample in dataset
    ]


def mutate(data, rng):
    """Flip, overwrite, cut, insert or remove some bytes."""
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(6):
        case 0 | 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at : at + 8] = rng.choice([b"\xff" * 8, bytes(8), rng.randbytes(8)])
        case 3:
            del data[at:]
        case 4:
            data[at:at] = rng.randbytes(rng.choice([1, 512]))
        case 5:
            del data[at : at + rng.choice([1, 100])]
    return bytes(data)

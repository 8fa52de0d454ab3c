"""wdsload and its peers, each set up as its own documentation advises.

litData and Mosaic Streaming cannot read tars, so they get the same bytes in their own formats.
"""

import contextlib
import io
import itertools
import mmap
import os
import random
import shutil
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

import wdsload
from benchmarks import jobs, recipe_peers, tensor_chains
from benchmarks.data import CORES
from benchmarks.jobs import MEAN, SIDE, STD, Feed, Job
from benchmarks.recipes import RECIPES

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for its version


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from loader


def our_loader(job: Job, workers: int | None = None, decoder: str = "exact") -> Any:
    from torch.utils.data import default_collate
    from torchvision import transforms

    if job.endpoint:
        from tests.support.s3 import KEY, SECRET

        options = {"endpoint_url": job.endpoint, "key": KEY, "secret": SECRET}
        pipeline = wdsload.open(f"s3://{job.remote_folder}", storage_options=options)
    else:
        pipeline = wdsload.open(job.shards.folder)
    chain = jobs.pillow_chain(job.chain)
    if job.chain == "tiny":
        chain = transforms.Compose([transforms.Grayscale(), chain])
    is_dense = job.target != "cls"
    label = (job.target, wdsload.decoders.mask) if is_dense else "cls"
    names = {"image": job.shards.field, "label": label}
    pipeline = pipeline.select(slice(job.limit)) if job.limit else pipeline
    pipeline = pipeline.shuffle() if job.shuffle else pipeline
    pipeline = pipeline.decode(**names, **({"text": "txt"} if job.has_captions else {}))
    pipeline = pipeline.transform(("image", "label") if is_dense else "image", chain)
    if job.has_captions:
        tokenizer = jobs.caption_tokenizer()
        pipeline = pipeline.tokenize("text", tokenizer, max_length=jobs.MAX_TOKENS, pad_to_max=True)
    pipeline = pipeline.batch(job.batch, collate=default_collate if "dino" in job.chain else None)
    pipeline = pipeline.to_tuple(*names, *["tokens"] * job.has_captions)
    return pipeline.load(workers=workers, device=job.device, decoder=decoder)


@contextlib.contextmanager
def ours(job: Job, workers: int, decoder: str = "exact") -> Iterator[Feed]:
    with our_loader(job, workers, decoder) as loader:
        yield Feed(endless(loader), ahead=2 + 3 * workers * 16 // job.batch)


def webdataset_loader(job: Job, workers: int, *, repeat: bool = True, prepare: Any = None) -> Any:
    """For a device it sends uint8 and normalises there, as wdsload does.

    `prepare` makes a sample of its stored bytes, in place of Pillow and torchvision.
    """
    import torch
    import webdataset as wds
    from torchvision.tv_tensors import Mask

    def with_mask(sample: Any) -> Any:
        image, mask = (Image.open(io.BytesIO(data)) for data in sample)
        return functions[0](image.convert("RGB"), Mask(mask)[0].as_subclass(Mask))

    urls = job.shards.tars
    if job.endpoint:
        urls = [f"{job.endpoint}/{job.remote_folder}/{Path(tar).name}" for tar in urls]
    functions = [jobs.pillow_chain(job.peers_chain, as_bytes=job.device is not None), None]
    if job.has_captions:
        functions.append(jobs.caption_tokens())
    dataset = wds.WebDataset(urls, shardshuffle=len(urls) if job.shuffle else False)
    dataset = dataset.shuffle(job.shuffle_buffer if job.shuffle else 0)
    if prepare or job.target != "cls":
        dataset = dataset.to_tuple(*job.fields).map(prepare or with_mask)
    else:
        dataset = dataset.decode("pill" if job.chain == "tiny" else "pil")
        dataset = dataset.to_tuple(*job.fields).map_tuple(*functions)
    # torch's collate stacks straight into shared memory, which saves a copy of each batch.
    dataset = dataset.batched(job.batch, collation_fn=torch.utils.data.default_collate)
    return torch.utils.data.DataLoader(
        dataset.repeat() if repeat else dataset,
        batch_size=None,
        num_workers=workers,
        pin_memory=str(job.device).startswith("cuda"),
    )


@contextlib.contextmanager
def webdataset(job: Job, workers: int) -> Iterator[Feed]:
    def on_device(batch: Any) -> Any:
        images, labels = (each.to(job.device, non_blocking=True) for each in batch)
        return jobs.normalized(images), labels

    with from_dataloader(webdataset_loader(job, workers), workers) as feed:
        yield feed._replace(batches=map(on_device, feed.batches)) if job.device else feed


def albumentations(job: Job, workers: int) -> contextlib.AbstractContextManager[Feed]:
    """webdataset's reading, with OpenCV's decoder and operations."""
    prepare = recipe_peers.albumentations_chain(job.peers_chain)
    return from_dataloader(webdataset_loader(job, workers, prepare=prepare), workers)


@contextlib.contextmanager
def from_dataloader(loader: Any, workers: int) -> Iterator[Feed]:
    with contextlib.closing(endless(loader)) as batches:
        yield Feed(batches, ahead=2 * workers, burst=max(workers, 1))


@cache
def mapped_samples(fields: tuple[str, ...], *tars: str) -> list[list[memoryview]]:
    """Each sample's fields in a map of its tar, so that a peer pays next to nothing to read."""
    samples: dict[str, dict[str, memoryview]] = {}
    for tar in tars:
        with open(tar, "rb") as file, tarfile.open(fileobj=file) as members:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            for member in members:
                key, _, field = member.name.partition(".")
                samples.setdefault(key, {})[field] = mapped[member.offset_data :][: member.size]
    return [[each[field] for field in fields] for each in samples.values() if fields[0] in each]


def endless_samples(job: Job) -> Iterator[list[memoryview]]:
    samples = mapped_samples(job.fields, *job.shards.tars)
    return itertools.cycle(random.sample(samples, len(samples)) if job.shuffle else samples)


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Idle ones spin, which takes the cores from a loader's workers."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def torchvision(job: Job, workers: int) -> Iterator[Feed]:
    """A plain DataLoader with decode_image and v2 transforms, whose workers send uint8."""
    from torch.utils.data import DataLoader, Dataset

    class Images(Dataset):
        def __getitem__(self, number: int) -> Any:
            return make(*samples[number])

    samples, make = mapped_samples(job.fields, *job.shards.tars), tensor_chains.sample_maker(job)
    order = random.sample(range(len(samples)), len(samples)) if job.shuffle else range(len(samples))
    loader = DataLoader(Images(), job.batch, sampler=itertools.cycle(order), num_workers=workers)
    with torch_threads(1 if workers else CORES), from_dataloader(loader, workers) as feed:
        yield feed._replace(batches=map(tensor_chains.batch_finisher(job.chain), feed.batches))


@contextlib.contextmanager
def dali(job: Job, workers: int) -> Iterator[Feed]:
    import torch
    from nvidia.dali import fn, pipeline_def, types

    on_gpu = str(job.device).startswith("cuda")
    decoding = {"device": "mixed" if on_gpu else "cpu", "output_type": types.RGB}
    if on_gpu:  # the hints of DALI's ResNet-50 example
        decoding |= {"preallocate_width_hint": 5980, "preallocate_height_hint": 6430}
        decoding |= {"device_memory_padding": 211025920, "host_memory_padding": 140544512}

    def graph() -> Any:
        data, digit = fn.readers.webdataset(
            paths=job.shards.tars,
            ext=[job.shards.field, job.target],
            missing_component_behavior="error",
            random_shuffle=job.shuffle,
            initial_fill=job.shuffle_buffer,
        )
        labels = fn.cast(digit[0], dtype=types.INT64) - ord("0")
        if job.chain in RECIPES:
            outputs = recipe_peers.dali_graph(job.peers_chain, data, digit)
            return tuple(outputs) if job.target != "cls" else (*outputs, labels)
        if job.chain == "train":
            images = fn.decoders.image_random_crop(data, **decoding)
            size, mirror = {"size": [SIDE, SIDE]}, fn.random.coin_flip()
        else:
            images, size, mirror = fn.decoders.image(data, **decoding), {"resize_shorter": 256}, 0
        images = fn.crop_mirror_normalize(
            fn.resize(images, interp_type=types.INTERP_LINEAR, antialias=True, **size),
            dtype=types.FLOAT,
            output_layout="CHW",
            crop=(SIDE, SIDE),
            mean=[255 * each for each in MEAN],
            std=[255 * each for each in STD],
            mirror=mirror,
        )
        return images, labels.gpu() if on_gpu else labels

    device_id = (torch.device(job.device).index or 0) if on_gpu else None
    options = {"batch_size": job.batch, "num_threads": workers, "device_id": device_id}
    options["enable_conditionals"] = job.chain in RECIPES
    pipeline = pipeline_def(graph, exec_dynamic=True, **options)()
    pipeline.build()

    def batches() -> Iterator[Any]:
        while True:  # without the copy that DALI's own iterator may make
            *views, labels = (torch.from_dlpack(each.as_tensor()) for each in pipeline.run())
            yield [views if len(views) > 1 else views[0], labels]

    yield Feed(batches(), ahead=3)


def converted(job: Job, name: str, write: Callable[[str, Iterator[Any]], None]) -> str:
    """The folder in which `write` has put each sample's (image bytes, label)."""
    folder = job.shards.folder.with_name(f"{job.shards.folder.name}-{name}")
    if not (folder / "index.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        samples = wdsload.open(job.shards.folder)
        write(str(folder), ((each[job.shards.field], int(each["cls"])) for each in samples))
    return str(folder)


@contextlib.contextmanager
def litdata(job: Job, workers: int) -> Iterator[Feed]:
    """Decodes to tensors with torchvision and transforms those, as its own benchmark does."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import torch
    from litdata import StreamingDataLoader, StreamingDataset
    from litdata.streaming import Cache
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    def write(folder: str, samples: Iterator[Any]) -> None:
        cache = Cache(folder, chunk_bytes="64MB")
        for number, sample in enumerate(samples):
            cache[number] = sample
        cache.done()
        cache.merge()

    crops = {
        "train": [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()],
        "eval": [v2.Resize(256), v2.CenterCrop(SIDE)],
    }
    finish = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    crop, finish = v2.Compose(crops[job.chain]), v2.Compose(finish)

    def prepare(sample: Any) -> Any:
        image = decode_image(torch.frombuffer(sample[0], dtype=torch.uint8), "RGB")
        return finish(crop(image).contiguous()), sample[1]

    folder = converted(job, "litdata", write)
    dataset = StreamingDataset(folder, shuffle=job.shuffle, transform=prepare)
    loader = StreamingDataLoader(
        dataset, batch_size=job.batch, num_workers=workers, persistent_workers=workers > 0
    )
    with from_dataloader(loader, workers) as feed:
        yield feed


@contextlib.contextmanager
def mosaic(job: Job, workers: int) -> Iterator[Feed]:
    from streaming import MDSWriter, StreamingDataset
    from torch.utils.data import DataLoader

    def write(folder: str, samples: Iterator[Any]) -> None:
        with MDSWriter(out=folder, columns={"image": "bytes", "label": "int"}) as writer:
            for image, label in samples:
                writer.write({"image": image, "label": label})

    class Images(StreamingDataset):
        def __getitem__(self, number: int) -> Any:
            sample = super().__getitem__(number)
            return chain(Image.open(io.BytesIO(sample["image"])).convert("RGB")), sample["label"]

    chain, folder = jobs.pillow_chain(job.chain), converted(job, "mosaic", write)
    dataset = Images(local=folder, shuffle=job.shuffle, batch_size=job.batch)
    loader = DataLoader(dataset, job.batch, num_workers=workers, persistent_workers=workers > 0)
    with from_dataloader(loader, workers) as feed:
        yield feed


@contextlib.contextmanager
def spdl_threads(
    job: Job, workers: int, make: Callable[..., Any], collate: Callable[..., Any]
) -> Iterator[Feed]:
    from spdl.pipeline import PipelineBuilder

    finish, collators = tensor_chains.batch_finisher(job.chain), max(workers // 4, 1)
    order = "completion" if job.shuffle else "input"
    pipeline = (
        PipelineBuilder()
        .add_source(endless_samples(job))
        .pipe(lambda fields: make(*fields), concurrency=workers, output_order=order)
        .aggregate(job.batch)
        .pipe(lambda samples: finish(collate(samples)), concurrency=collators)
        .add_sink(2)
        .build(num_threads=workers + collators)
    )
    with torch_threads(1), pipeline.auto_stop():
        yield Feed(iter(pipeline), ahead=6)


def spdl(job: Job, workers: int) -> contextlib.AbstractContextManager[Feed]:
    """Threads around its FFmpeg decoder and filters, whose scaling is antialiased."""
    import spdl.io
    import torch

    filters = recipe_peers.ffmpeg_filters(job.chain)
    # Naming the format halves the cost of opening an image.
    known = spdl.io.demux_config(format=job.shards.field.replace("jpg", "jpeg") + "_pipe")

    def decode(data: Any, label: Any) -> Any:
        packets = spdl.io.demux_image(data, demux_config=known)
        description = filters(packets.width, packets.height)
        return spdl.io.decode_packets(packets, filter_desc=description), int(bytes(label))

    def collate(decoded: list[Any]) -> Any:
        frames, labels = zip(*decoded, strict=True)
        levels = spdl.io.to_torch(spdl.io.convert_frames(list(frames)))
        return levels.permute(0, 3, 1, 2), torch.tensor(labels)

    return spdl_threads(job, workers, decode, collate)


def spdl_torchvision(job: Job, workers: int) -> contextlib.AbstractContextManager[Feed]:
    """The work of `torchvision` in SPDL's threads, which send nothing between processes."""
    from torch.utils.data import default_collate

    return spdl_threads(job, workers, tensor_chains.sample_maker(job), default_collate)


class Contender(NamedTuple):
    module: str
    start: Callable[[Job, int], contextlib.AbstractContextManager[Feed]]
    worker_counts: list[int]


_AROUND_CORES = sorted({max(CORES // 2, 1), CORES, CORES + max(CORES // 2, 1)})
_PROCESSES = [0, *_AROUND_CORES] if CORES <= 2 else _AROUND_CORES

# Peers run at the best of several worker counts, and wdsload at its default.
CONTENDERS = {
    "wdsload": Contender("wdsload", ours, [CORES]),
    "wdsload scaled (inexact)": Contender("wdsload", partial(ours, decoder="scaled"), [CORES]),
    "wdsload nvjpeg": Contender("wdsload", partial(ours, decoder="nvjpeg"), [CORES]),
    "webdataset": Contender("webdataset", webdataset, _PROCESSES),
    "torchvision": Contender("torchvision", torchvision, [0, *_AROUND_CORES]),
    "dali": Contender("nvidia.dali", dali, _AROUND_CORES),
    "albumentations": Contender("albumentations", albumentations, _PROCESSES),
    "litdata": Contender("litdata", litdata, _PROCESSES),
    "mosaic": Contender("streaming", mosaic, _PROCESSES),
    "spdl": Contender("spdl", spdl, _AROUND_CORES),
    "spdl+torchvision": Contender("spdl", spdl_torchvision, _AROUND_CORES),
}
PEERS = [name for name in CONTENDERS if not name.startswith("wdsload")]

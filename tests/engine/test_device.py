"""The device path. All but its streams and pinned memory also runs on the CPU."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.datasets import STD, open_pictures, train_chain
from tests.support.images import encode, exif, jpeg_cases, picture, with_frame
from wdsload import native
from wdsload.engine.device import DeviceSender, pinned_buffer
from wdsload.ops.vision import nvjpeg
from wdsload.ops.vision.resampling import render_views

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def load_on(batched, device, decoder="exact", workers=2):
    """`load` takes the CPU for no device at all; here it is sent batches, as a GPU is."""
    with mock.patch("wdsload.engine.device.resolve_device", return_value=torch.device(device, 0)):
        return batched.load(workers=workers, device=device, decoder=decoder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = datasets.write_pictures(tmp_path_factory.mktemp("pictures"))
    return open_pictures(folder).shuffle().transform("image", train_chain(160))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "more, as_uint8",
    [
        (lambda data: data.batch(8), True),
        (lambda data: data.transform("label", lambda n: n + 1).batch(8), True),
        (lambda data: data.transform("image", lambda image: -image).batch(8), False),
        (lambda data: data.batch(8).map(lambda b: b | {"pair": (b["label"], "x")}), False),
    ],
)
def test_the_device_gets_the_batches_that_the_cpu_does(data, device, workers, more, as_uint8):
    loader = load_on(more(data), device, workers=workers)
    assert ("travels as uint8" in loader.explain()) == as_uint8
    for found, expected in zip(list(loader), more(data).load(), strict=True):
        assert found["__key__"] == expected["__key__"] and found["text"] == expected["text"]
        for name in "image", "label", "__valid__":
            assert found[name].device.type == device
            torch.testing.assert_close(found[name].cpu(), expected[name])
        assert "pair" not in found or found["pair"][0].device.type == device


@pytest.mark.parametrize("device", DEVICES)
def test_device_decoding_is_close_to_the_kernel_for_any_file(tmp_path, device, monkeypatch):
    monkeypatch.setattr("wdsload.ops.vision.nvjpeg._DEVICE_SHARE", 1)
    photo = picture(40, 30).resize((200, 150))
    files = [
        encode(photo, subsampling=0),
        encode(photo),
        encode(photo.convert("L")),
        encode(photo.convert("CMYK")),
        encode(photo, progressive=True),
        encode(photo, exif=b"Exif\0\0" + exif(6)),
        encode(photo, "PNG"),
        encode(photo)[:-500],
    ]
    samples = [{"__key__": str(at), "jpg": file} for at, file in enumerate(files)]
    data = wdsload.open(datasets.write(tmp_path, samples), on_error="skip").decode(image="jpg")
    finish = train_chain().transforms[2:]
    padded, cut = (v2.Compose([v2.Resize(side), v2.CenterCrop(90), *finish]) for side in (80, 99))
    for chain in train_chain(64), padded, cut:
        batched = data.repeat(3).transform("image", chain).batch(12)
        for found, expected in zip(load_on(batched, device, "nvjpeg"), batched.load(), strict=True):
            assert torch.equal(found["__valid__"].cpu(), expected["__valid__"])
            error = (found["image"].cpu() - expected["image"]).abs() * max(STD) * 255
            assert error.mean((1, 2, 3)).max() < (1 if device == "cpu" else 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_the_batched_resize_is_the_kernels_in_a_fixed_number_of_operations(device, mode):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += not operation.is_view
            return operation(*args, **(kwargs or {}))

    rng, counts = np.random.default_rng(0), set()
    for count in 3, 40:
        views = []
        for width, height in rng.integers(8, 200, (count, 2)):
            crop = rng.integers(1, [width + 1, height + 1])
            corner = rng.integers(0, [width, height] - crop + 1)
            window, flips = rng.integers(0, 5, 2), rng.integers(0, 4, 2)
            views.append([width, height, *corner, *crop, 36, 28, *window, 32, 24, *flips])
        pixels = [np.array(picture(*view[:2], seed=at)) for at, view in enumerate(views)]
        images = [
            torch.from_numpy(each).permute(2, 0, 1).contiguous().to(device) for each in pixels
        ]
        with Counting() as counting:
            found = render_views(images, np.array(views), mode)
        counts.add(counting.count)
        for each, view, ours in zip(pixels, views, found.cpu(), strict=True):
            expected = np.empty((3, 24, 32), np.uint8)
            native.render_pixels(each, view, expected, filter=mode)
            assert abs(ours.numpy().astype(int) - expected).max() <= 2
    assert len(counts) == 1


def test_the_cpu_and_the_device_share_the_decoding_whatever_the_batch_size(data):
    def run(size):
        with mock.patch("wdsload.ops.vision.nvjpeg.render_views", side_effect=render_views) as spy:
            loader = load_on(data.repeat(8).batch(size), "cpu", "nvjpeg")
            images = torch.cat([batch["image"] for batch in loader])
        return images.mean((1, 2, 3)).sort().values, sum(
            len(call.args[0]) for call in spy.call_args_list
        )

    (images, shared), (again, shared_again) = run(46), run(23)
    assert 0.3 < shared / len(images) < 0.6  # a quarter are PNGs
    assert shared == shared_again and (images - again).abs().mean() < 1e-4


@pytest.mark.parametrize("device", DEVICES)
def test_device_decoding_that_cannot_apply_says_so(data, device):
    with pytest.raises(wdsload.UsageError, match="no image to decode"):
        load_on(data.map(lambda sample: sample).batch(2), device, "nvjpeg")


@pytest.fixture
def decoder(monkeypatch):
    """torchcodec's decoder, given every file that suits. Like nvJPEG, it fails a whole call."""
    real, stand_in = nvjpeg.find_decoder(), mock.Mock(seen=set(), refused=set())

    def decode(encoded, **options):
        stand_in.seen |= (files := {each.numpy().tobytes() for each in encoded})
        if files & stand_in.refused:
            raise RuntimeError("Failed to decode batch: 4")
        return real(encoded, **options)

    stand_in.side_effect = decode
    monkeypatch.setattr(nvjpeg, "_DEVICE_SHARE", 1)
    monkeypatch.setattr(nvjpeg, "find_decoder", lambda: stand_in)
    return stand_in


def cropped(folder, files, **options):
    samples = [{"__key__": str(at), "jpg": file, "cls": at} for at, file in enumerate(files)]
    data = wdsload.open(datasets.write(folder, samples), **options)
    return data.decode(image="jpg", label="cls").transform("image", train_chain(32))


def photos(count):
    return [encode(picture(20, 15, seed=at).resize((80, 60))) for at in range(count)]


def hollowed(jpeg):
    """Its markers are all there, so only decoding shows the damage."""
    return jpeg[:-300] + jpeg[-2:]


def assert_close_to_exact(batched, device, workers=2):
    loader, most = load_on(batched, device, "nvjpeg", workers), 1 if device == "cpu" else 4
    for found, expected in zip(loader, batched.load(workers=0), strict=True):
        assert found["__key__"] == expected["__key__"]
        for name in "label", "__valid__":
            assert torch.equal(found[name].cpu(), expected[name])
        error = (found["image"].cpu() - expected["image"]).abs() * max(STD) * 255
        assert error.mean((1, 2, 3)).max() < most
    return loader


@pytest.mark.parametrize("device", DEVICES)
def test_only_usual_jpegs_go_to_the_device(tmp_path, device, decoder):
    cases, photo = jpeg_cases(), encode(picture(96, 64))
    usual = [cases[f"jpeg-{name}"] for name in ("grey", "444", "422", "440", "420", "restart-rows")]
    usual.append(encode(picture(96, 64), exif=exif(1)))
    kinds = "411", "grey-2x2", "rgb", "cmyk", "ycck", "420-progressive", "turned-3"
    rgb, tables, scan = cases["jpeg-rgb"], photo.index(b"\xff\xc4"), photo.index(b"\xff\xda")
    turn = b"\xff\xe1" + (len(exif(3)) + 2).to_bytes(2) + exif(3)
    unusual = (
        [cases[f"jpeg-{name}"] for name in kinds]
        + [
            with_frame(photo, 48, 128, (1, 4)),
            photo[:tables] + photo[scan:],  # as in Motion JPEG, which implies its Huffman tables
            photo[:scan] + turn + photo[scan:],
            rgb.replace(b"Adobe", b"Other").replace(b"\xff\xee", b"\xff\xed", 1),
            rgb.replace(b"R\x11", b"\1\x11", 1).replace(b"\3R", b"\3\1", 1),
        ]
    )
    assert_close_to_exact(cropped(tmp_path, usual + unusual).batch(8), device)
    assert decoder.seen == set(usual)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("refused", [[3], range(12)])
def test_the_cpu_decodes_what_the_device_refuses(tmp_path, device, decoder, refused):
    files = photos(12)
    decoder.refused = {files[at] for at in refused}
    assert_close_to_exact(cropped(tmp_path, files).batch(6), device)
    assert decoder.seen >= set(files)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size, workers, has_code", [(2, 0, False), (40, 2, False), (8, 2, True)])
def test_a_damaged_file_is_skipped_as_on_the_cpu(
    tmp_path, device, decoder, size, workers, has_code
):
    files = photos(40)
    files[1::3] = map(hollowed, files[1::3])  # so many that some substitutes are bad too
    decoder.refused = set(files[1::3])
    data = cropped(tmp_path, files, on_error="skip", max_bad_share=0.5).shuffle()
    data = data.transform("label", lambda n: n + 1) if has_code else data
    loader = assert_close_to_exact(data.batch(size), device, workers)
    assert loader.stats()["bad_samples"] == 13 and decoder.seen >= decoder.refused


@pytest.mark.parametrize("device", DEVICES)
def test_a_damaged_file_is_named_in_its_turn(tmp_path, device, decoder):
    files = photos(12)
    decoder.refused = {damaged := hollowed(files[7])}
    batched = cropped(tmp_path, [*files[:7], damaged, *files[8:]]).batch(2)
    keys = []
    with pytest.raises(wdsload.DataError, match=r"\.tar, sample '7': field 'jpg'") as found:
        for batch in load_on(batched, device, "nvjpeg", workers=0):
            keys += batch["__key__"]
    with pytest.raises(wdsload.DataError) as expected:
        list(batched)
    assert keys == list("012345") and damaged in decoder.seen
    assert str(found.value) == str(expected.value)


def test_files_found_damaged_on_the_device_count_towards_the_limit(tmp_path, decoder):
    files = photos(30)
    files[::2] = map(hollowed, files[::2])
    decoder.refused = set(files[::2])
    batched = cropped(tmp_path, files, on_error="skip", max_bad_share=0.1).batch(6)
    with pytest.raises(wdsload.DataError, match="15 of 30 samples"):
        list(load_on(batched, "cpu", "nvjpeg"))


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory."),
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 MiB. (originally from ...)"),
        RuntimeError('torch_call_dispatcher("aten::empty", "memory_format") API call failed'),
        RuntimeError("Failed to decode batch: 5"),
    ],
)
def test_a_decoder_out_of_memory_raises_torchs_error(tmp_path, decoder, error):
    decoder.side_effect = error
    loader = load_on(cropped(tmp_path, photos(4), on_error="skip").batch(4), "cpu", "nvjpeg")
    with pytest.raises(torch.OutOfMemoryError):
        list(loader)
    assert loader.stats()["bad_samples"] == 0


def test_mixing_out_of_memory_raises_torchs_error(data):
    loader = load_on(data.batch(4).transform(("image", "label"), v2.MixUp(num_classes=23)), "cpu")
    full = mock.patch.object(v2.MixUp, "forward", side_effect=torch.OutOfMemoryError)
    with full, pytest.raises(torch.OutOfMemoryError):
        list(loader)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_full_gpu_raises_torchs_error(data, device):
    loader = load_on(data.batch(8), device, "nvjpeg")
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            list(loader)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_decoder_that_takes_no_file_blames_none(tmp_path, decoder):
    decoder.side_effect = RuntimeError("torchcodec was not compiled with nvJPEG support")
    batched = cropped(tmp_path, photos(4), on_error="skip").batch(4)
    with pytest.raises(RuntimeError, match=r'not compiled with nvJPEG.*decoder="exact"'):
        list(load_on(batched, "cpu", "nvjpeg"))
    assert next(iter(load_on(batched, "cpu", "exact")))["__valid__"].all()


def test_device_decoding_lets_a_tuple_leave_the_image_out(data):
    batched = data.batch(8).to_tuple("label")
    torch.testing.assert_close(list(load_on(batched, "cpu", "nvjpeg")), list(batched))


@pytest.mark.parametrize("device", ["meta", DEVICES[1]])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(data, device, is_sorted):
    def collate(samples):
        return {"words": pack_sequence([torch.ones(3, 2), torch.ones(1, 2)], is_sorted)}

    words = next(iter(data.batch(2, collate=collate).load(workers=0, device=device)))["words"]
    assert words.batch_sizes.device.type == "cpu" and words.batch_sizes.tolist() == [2, 1, 1]
    assert words.data.device.type == device
    for indices in words.sorted_indices, words.unsorted_indices:
        assert indices is None if is_sorted else indices.device.type == device


def timms_mixup(mode):
    from timm.data import Mixup

    return Mixup(0.8, 1.0, mode=mode, num_classes=23)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "make",
    [
        lambda: v2.RandomChoice([v2.MixUp(num_classes=23), v2.CutMix(num_classes=23)]),
        lambda: timms_mixup("batch"),
        lambda: timms_mixup("elem"),
    ],
)
def test_mixup_and_cutmix_run_on_the_device_after_a_uint8_transfer(data, device, make):
    batched = data.batch(4, drop_last=True).transform(("image", "label"), make())
    loader, before = load_on(batched.to_tuple("image", "label"), device), torch.get_rng_state()
    assert "travels as uint8" in loader.explain() and "threads" in loader.explain()
    for (images, labels), expected in zip(loader, batched, strict=True):
        torch.testing.assert_close(images.cpu(), expected["image"])
        torch.testing.assert_close(labels.cpu(), expected["label"])
    assert torch.equal(before, torch.get_rng_state())


def test_a_loader_thread_sets_its_device_and_capture_mode_before_any_other_cuda_call():
    calls = mock.MagicMock()
    calls.driver.cuThreadExchangeStreamCaptureMode.return_value = 0
    with (
        mock.patch.multiple(
            torch.cuda, device=calls.device, stream=calls.stream, Event=calls.Event
        ),
        mock.patch("wdsload.engine.device._driver", return_value=calls.driver),
    ):
        sender = DeviceSender(torch.device("cuda", 3), calls.side_stream, {}, False)
        calls.reset_mock()
        sender.send([{"text": ["a"]}])
    made = [name for name, *_ in calls.mock_calls if "__" not in name]
    exchange = "driver.cuThreadExchangeStreamCaptureMode"
    assert made[:3] == ["device", exchange, "stream"] and made[-1] == exchange
    calls.device.assert_called_once_with(torch.device("cuda", 3))


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_graph_can_be_captured_while_the_loader_reads_ahead(data, device):
    batches = iter(data.repeat(100).batch(16).load(workers=4, device=device))
    for _ in range(20):
        images, graph = next(batches)["image"], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            doubled = sum(images for _ in range(2))
        graph.replay()
        torch.testing.assert_close(doubled, 2 * images)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_batch_stays_intact_while_the_consumers_stream_lags(data, device):
    batched = data.repeat(40).batch(16)
    sums = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in batched.load(workers=4, device=device):
            torch.cuda._sleep(20_000_000)
            sums.append(batch["image"].double().sum())
        found = torch.stack(sums).cpu()
    expected = torch.stack([batch["image"].double().sum() for batch in batched.load()])
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0.1)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_pinned_buffers_are_reused(data, device, monkeypatch):
    made = []
    monkeypatch.setattr(
        "wdsload.engine.pool.pinned_buffer", lambda *a: made.append(pinned_buffer(*a)) or made[-1]
    )
    loader = data.repeat(100).batch(128).load(workers=2, device=device)
    assert sum(1 for _ in loader) == 18
    assert 0 < len(made) <= 8 and all(torch.from_numpy(each).is_pinned() for each in made)

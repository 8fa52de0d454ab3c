"""The device path. All but its streams and pinned memory also runs on the CPU."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.transforms import v2

import wdsload
from tests.support import datasets
from tests.support.datasets import STD, open_pictures, train_chain
from tests.support.images import encode, exif, picture
from wdsload import native
from wdsload.engine.device import DeviceSender, pinned_buffer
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

"""Move batches to a device ahead of the consumer, and finish their images there."""

import contextlib
import copy
import ctypes
import functools
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from wdsload.errors import UsageError
from wdsload.ops.chunk_values import Values, as_list
from wdsload.ops.vision import nvjpeg
from wdsload.ops.vision.chains.recognise import Chain

_CAPTURE_MODE_THREAD_LOCAL = 1


def resolve_device(device: torch.device | str | int | None) -> torch.device | None:
    """None for the CPU. A bare "cuda" is the device that is current now."""
    try:
        found = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device={device!r} is not a torch device: {error}") from error
    if found.type != "cuda":
        return None if found.type == "cpu" else found
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (found.index or 0) >= count:
        raise UsageError(
            f"device={device!r} was asked for, but torch sees {count} CUDA devices. Run "
            "`wdsload doctor`, or leave device out to get CPU tensors."
        )
    return torch.device("cuda", torch.cuda.current_device()) if found.index is None else found


@contextlib.contextmanager
def _in_background(device: torch.device) -> Iterator[None]:
    """For all CUDA calls of the loader's threads.

    A new thread is on GPU 0 until told otherwise, and would open a context there. And while the
    user captures a CUDA graph, the driver fails it when any other thread allocates or waits,
    unless that thread has said that it minds only its own captures.
    """
    mode = ctypes.c_int(_CAPTURE_MODE_THREAD_LOCAL)
    with torch.cuda.device(device):
        _exchange_capture_mode(mode)
        try:
            yield
        finally:
            _exchange_capture_mode(mode)


def _exchange_capture_mode(mode: ctypes.c_int) -> None:
    if (driver := _driver()) and (
        status := driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    ):
        raise RuntimeError(f"cuThreadExchangeStreamCaptureMode failed with CUDA error {status}.")


@functools.cache
def _driver() -> ctypes.CDLL | None:
    """torch has loaded it by now. ROCm builds have none."""
    return ctypes.CDLL("libcuda.so.1") if torch.version.cuda else None


def pinned_buffer(device: torch.device, nbytes: int) -> np.ndarray:
    with _in_background(device):
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True).numpy()


class DeviceSender:
    """Copies one pass's batches on a side stream. A batch is complete when it is handed over."""

    def __init__(
        self,
        device: torch.device,
        stream: torch.cuda.Stream | None,
        chains: Mapping[str, Chain],
        decodes: bool,
    ) -> None:
        self.device, self._stream = device, stream
        self.decoded = {n: c.filter for n, c in chains.items() if decodes and nvjpeg.can_draw(c)}
        if decodes:
            nvjpeg.find_decoder()
        if decodes and not self.decoded:
            raise UsageError(
                'decoder="nvjpeg" has no image to decode: it needs a recognised chain that '
                "resizes (bilinear or bicubic) to an RGB tensor, with no Python stage on the image "
                "after it. Leave decoder out, and see explain()."
            )
        with self._on_stream():
            self._affine = {
                name: [
                    torch.tensor(part, dtype=torch.float32).to(self.device)[:, None, None]
                    for part in (chain.scale, chain.bias)
                ]
                for name, chain in chains.items()
                if chain.scale is not None
            }

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
        else:
            with _in_background(self.device), torch.cuda.stream(self._stream):
                yield

    def decode(self, values: Values) -> None:
        """Runs on each chunk, while a bad sample can still be replaced. Raises BadSamples."""
        for name in self.decoded:
            if name in values:
                with self._on_stream():
                    nvjpeg.decode(as_list(values[name]), self.device)

    def send(self, batches: list[Any]) -> list[Any]:
        """Runs in a loader thread. On return the host memory may be used again."""
        with self._on_stream():
            moved = [self._moved(batch) for batch in batches]
            if self._stream:
                copied = torch.cuda.Event(blocking=True)
                copied.record(self._stream)
                copied.synchronize()
        return moved

    def _moved(self, batch: Any) -> Any:
        if type(batch) is dict and not batch:  # a step with no valid row
            return batch
        is_async = self._stream is not None
        moved = _map_tensors(batch, lambda tensor: tensor.to(self.device, non_blocking=is_async))
        for name, mode in self.decoded.items():
            if name in moved:
                moved[name] = nvjpeg.draw(batch[name], batch["__key__"], mode, self.device)
        for name, (scale, bias) in self._affine.items():
            if name in moved:
                moved[name] = (moved[name] * scale).add_(bias)
        return moved

    def receive(self, batch: Any) -> Any:
        """Runs in the consumer's thread, once the batch is complete on the device."""
        if self._stream:
            # The memory belongs to our stream; it must not be reused while the user's still reads.
            current = torch.cuda.current_stream(self.device)
            _map_tensors(batch, lambda tensor: tensor.record_stream(current))
        return batch


def _map_tensors(value: Any, fn: Callable[[torch.Tensor], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return fn(value)
    if isinstance(value, PackedSequence):  # torch reads its batch_sizes on the CPU only
        names = "data", "sorted_indices", "unsorted_indices"
        return value._replace(**{name: _map_tensors(getattr(value, name), fn) for name in names})
    if isinstance(value, dict | UserDict):
        mapped = copy.copy(value)
        mapped.update({name: _map_tensors(each, fn) for name, each in value.items()})
        return mapped
    if isinstance(value, Mapping):
        return {name: _map_tensors(each, fn) for name, each in value.items()}
    if not isinstance(value, list | tuple) or set(map(type, value)) <= {str, int, float}:
        return value
    parts = [_map_tensors(each, fn) for each in value]
    return value._make(parts) if hasattr(value, "_make") else type(value)(parts)

"""Put a feed, the operations, a pool and a device together, to run passes."""

import multiprocessing
import weakref
from typing import Any

import torch

from wdsload.common import arguments
from wdsload.engine.device import DeviceSender
from wdsload.engine.passes import Pass, Stats
from wdsload.engine.pool import Pool
from wdsload.errors import UsageError
from wdsload.ops.compiled_pipeline import CompiledPipeline
from wdsload.read.feed import Feed, Supply

_DECODERS = "exact", "scaled", "nvjpeg"


class Engine:
    """The one place where a pass is set up, for a loader and for a pipeline's own iteration.

    It knows nothing of epochs or states: whoever starts a pass says which steps it has.
    """

    def __init__(
        self,
        feed: Feed,
        workers: int = 0,
        device: torch.device | None = None,
        start_method: str | None = None,
        decoder: str = "exact",
        timeout: float | None = None,
    ) -> None:
        if start_method not in (None, *(known := multiprocessing.get_all_start_methods())):
            raise UsageError(f"start_method must be one of {known}, not {start_method!r}.")
        if decoder not in _DECODERS:
            raise UsageError(f"decoder must be one of {_DECODERS}, not {decoder!r}.")
        if decoder == "nvjpeg" and (device is None or device.type not in ("cuda", "cpu")):
            raise UsageError('decoder="nvjpeg" decodes on a GPU, so it needs device="cuda".')
        if timeout is not None and not (arguments.share("timeout", timeout) and workers):
            raise UsageError(
                "timeout must be more than 0 seconds, and needs workers: with workers=0 nothing is "
                "left to watch the time. Pass workers=1 or more, or timeout=None."
            )
        self.feed, self._device, self._decoder = feed, device, decoder
        self.pool, self.stats = Pool(workers, start_method, device, timeout), Stats()
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self.compile()

    def compile(self) -> None:
        """Read the transforms again: users change them between epochs, as to grow the crop."""
        feed, device = self.feed, self._device
        self.compiled = CompiledPipeline(feed.definition, feed.fields, self._decoder, bool(device))
        self.sender = None
        if device is not None:
            chains, decodes = self.compiled.on_device, self._decoder == "nvjpeg"
            self.sender = DeviceSender(device, self.pool.stream, chains, decodes)

    def start(self, supply: Supply) -> Pass:
        self._passes.add(started := Pass(supply, self.compiled, self.pool, self.sender, self.stats))
        return started

    def take(self, supply: Supply, stats: Stats | None = None) -> list[Any]:
        """A few batches, apart from any pass. They start no process and are not counted."""
        threads = 0 if self.compiled.runs_user_code else self.pool.size
        pool = Pool(threads, None, self._device, self.pool.timeout)
        with Pass(supply, self.compiled, pool, self.sender, stats or Stats()) as running:
            return list(running)

    def end_passes(self) -> None:
        for each in list(self._passes):
            each.close()

    def close(self) -> None:
        """End all passes and workers, and free memory. Further passes may follow."""
        self.end_passes()
        self.pool.clear()
        self.feed.clear()

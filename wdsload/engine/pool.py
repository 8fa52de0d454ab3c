"""The worker processes and the memory that outlive a pass."""

import functools
import os

import torch

from wdsload.engine.blocks import CAN_SHARE, Blocks
from wdsload.engine.buffers import BufferPool
from wdsload.engine.device import pinned_buffer
from wdsload.engine.workers import Workers


class Pool:
    """Lends workers to passes, and keeps one idle set if it is costly to start.

    Only the process that made it uses or ends its workers.
    """

    def __init__(
        self,
        size: int,
        start_method: str | None,
        device: torch.device | None,
        timeout: float | None,
    ) -> None:
        self.size, self._start_method = size, start_method
        self.timeout = timeout  # the seconds for which a pass waits for its workers
        self.buffers, self.stream = BufferPool(), None
        if device is not None and device.type == "cuda":
            self.buffers = BufferPool(functools.partial(pinned_buffer, device))
            # One for all passes, since torch keeps freed memory for the stream that took it.
            self.stream = torch.cuda.Stream(device)
        self._idle: dict[int, Workers] = {}  # by the process that started them
        self._blocks: dict[int, Blocks] = {}  # likewise; those of workers that have ended

    def lend(self) -> Workers:
        if (workers := self._idle.pop(os.getpid(), None)) is not None:
            if workers.can_serve_again:
                return workers
            self._end(workers)
        if self.stream or not CAN_SHARE:  # a GPU's batches are copied to pinned memory anyway
            return Workers(self._start_method, None)
        return Workers(self._start_method, self._blocks.pop(os.getpid(), None) or Blocks())

    def take_back(self, workers: Workers) -> None:
        """No thread may be using them."""
        if (
            not workers.can_serve_again
            or self._idle.setdefault(os.getpid(), workers) is not workers
        ):
            self._end(workers)

    def _end(self, workers: Workers) -> None:
        workers.close()
        if (blocks := workers.blocks) and (
            not blocks.is_used or self._blocks.setdefault(os.getpid(), blocks) is not blocks
        ):
            blocks.close()

    def clear(self) -> None:
        if (workers := self._idle.pop(os.getpid(), None)) is not None:
            self._end(workers)
        if blocks := self._blocks.pop(os.getpid(), None):
            blocks.close()
        self.buffers.clear()

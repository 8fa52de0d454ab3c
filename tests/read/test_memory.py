"""Each pass has new threads, in whose heaps malloc would keep the buffers of all earlier ones."""

import threading
import weakref
from pathlib import Path

import numpy as np
import pytest

from wdsload.engine.buffers import BufferPool, Scratch
from wdsload.read.room import Room

STATM = Path("/proc/self/statm")
SIZE = 8 * 2**20


def resident_pages():
    return int(STATM.read_text().split()[1])


@pytest.mark.skipif(not STATM.exists(), reason="needs Linux")
@pytest.mark.parametrize("make", [lambda: Room(SIZE).memory, lambda: Scratch()(SIZE)])
def test_the_buffers_of_a_pass_go_back_to_the_system(make):
    np.empty(3 * SIZE, np.uint8)  # once that is freed, malloc takes smaller sizes from its heaps
    held = []
    empty = resident_pages()
    thread = threading.Thread(target=lambda: held.append(np.asarray(make())))
    thread.start()
    thread.join()
    held[0].fill(1)
    full = resident_pages()
    held.clear()
    assert full - resident_pages() > max((full - empty) / 2, 64)


def test_a_batch_that_the_user_keeps_does_not_keep_the_idle_ones_after_close():
    def new_buffer(size):
        made.append(weakref.ref(buffer := np.empty(size, np.uint8)))
        return buffer

    made, pool = [], BufferPool(new_buffer)
    batches = [pool.allocate("image", (SIZE,), np.uint8) for _ in range(3)]
    del batches[1:]
    pool.clear()
    assert [each() is not None for each in made] == [True, False, False]

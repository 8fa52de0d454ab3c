"""Tell a live writer from a dead one, with no writes while nobody asks.

Who wants to know leaves a file, a knock, and a live writer removes it.
"""

import json
import threading
import time
import uuid
import weakref
from contextlib import suppress

from wdsload.errors import StorageError
from wdsload.storage.parallel import map_threads
from wdsload.write import lease
from wdsload.write.folder import Folder

ANSWER_SECONDS = 2.0


class Presence:
    """Answers knocks until it is stopped or dropped. Others know it by its `name`."""

    def __init__(self, folder: Folder, ranks: int) -> None:
        """Each of many `ranks` looks less often, as one answer tells that their write is alive."""
        token = uuid.uuid4().hex
        self.name = json.dumps({"token": token, "process": lease.process_name()})
        self._token, self._stop = token, threading.Event()
        lease.in_use[token] = self
        weakref.finalize(self, self._stop.set)
        seconds = ANSWER_SECONDS * min(max(ranks / 32, 1), 5)
        arguments = folder, _knock_name(self.name), self._stop, seconds
        threading.Thread(target=_answer, args=arguments, name="wdsload-knocks", daemon=True).start()

    def stop(self) -> None:
        self._stop.set()
        lease.in_use.pop(self._token, None)


def is_any_alive(folder: Folder, presences: list[str]) -> bool:
    """One on another machine is dead if it does not answer within the time of a lease."""
    known = {name: lease.is_alive(name.encode()) for name in presences}
    knocks = [_knock_name(name) for name, is_alive in known.items() if is_alive is None]
    if any(known.values()) or not knocks:
        return any(known.values())
    try:
        map_threads(lambda knock: folder.write(knock, b"?"), knocks)
        began, pause = time.monotonic(), 0.02
        while time.monotonic() - began < lease.EXPIRY_SECONDS:
            time.sleep(pause := min(2 * pause, ANSWER_SECONDS / 2))
            if not all(map_threads(folder.has, knocks)):
                return True
        return False
    finally:
        folder.remove(knocks)


def _knock_name(presence: str) -> str:
    return f".wdsload-{json.loads(presence)['token']}.knock"


def _answer(folder: Folder, knock: str, stop: threading.Event, seconds: float) -> None:
    while not stop.wait(seconds):
        with suppress(StorageError):
            if folder.read(knock) is not None:
                folder.remove([knock])

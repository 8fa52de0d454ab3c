"""Hold the files that are embedded in a table on disk, so that they can be packed in any order."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import xxhash

from wdsload.errors import StorageError, UsageError
from wdsload.pack.items import SCRATCH_ADVICE
from wdsload.storage import urls
from wdsload.storage.locks import lock_folder
from wdsload.write.folder import one_folder


@contextlib.contextmanager
def spool_folder(out: str, scratch: Path | None) -> Iterator[Path]:
    """An empty folder, removed on exit. Its name follows from `out`, so that what a killed
    pack left is cleared by the next."""
    out = one_folder(out)
    parent = Path(scratch or urls.local_path(out) or tempfile.gettempdir()).absolute()
    folder = parent / f".wdsload-{xxhash.xxh32_hexdigest(os.fsencode(out))}.spool"
    new_parents = [path for path in folder.parents if not path.exists()]
    with contextlib.ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            folder.mkdir(0o700, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if not lock_folder(descriptor):
                raise UsageError(f"Another pack is writing to {urls.redact(out)}. Wait for it.")
            for left in folder.iterdir():
                left.unlink()
        except OSError as error:
            raise StorageError(
                f"Cannot write to {folder}: {error.strerror}. {SCRATCH_ADVICE}"
            ) from error
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):  # they stay if the dataset is in them
                for path in new_parents:
                    path.rmdir()

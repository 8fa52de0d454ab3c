"""Files that wait in OUT, which every worker can reach, until their shards are written."""

import contextlib
import os
import uuid
from collections.abc import Iterator

from wdsload.errors import StorageError
from wdsload.storage import Store, urls
from wdsload.write.folder import one_folder


@contextlib.contextmanager
def spool_in(out: str, store: Store) -> Iterator[str]:
    """The start of the URLs of this pack's waiting files, which are removed on exit.

    A pack that succeeds also removes what a killed one left. One that fails may have been
    refused, so it spares its rival's.
    """
    out = one_folder(out)
    folder, own = urls.join(out, ".wdsload.spool"), f"{uuid.uuid4().hex}-"
    is_new, removed = not os.path.exists(out), own
    try:
        yield urls.join(folder, own)
        removed = ""
    finally:
        with contextlib.suppress(StorageError):
            store.remove_all(
                [u for u in store.list(folder) if urls.basename(u).startswith(removed)]
            )
        with contextlib.suppress(OSError):  # a bucket has no folders, and a dataset's is not empty
            os.rmdir(folder)
            if is_new:
                os.rmdir(out)

"""Whether the text of a --join names a table or other shards."""

import contextlib
import os

from wdsload.columns.join.matching import SHARD
from wdsload.columns.reader.files import table_format
from wdsload.errors import UsageError
from wdsload.format.file_names import SELECTION_NAME, is_tar_name
from wdsload.select.open import open_definition
from wdsload.spec.definition import Branch, Definition
from wdsload.storage import urls


def table_or_dataset(text: str, ours: Branch) -> str | Definition:
    """For the command line, which has no `open`. A folder with Parquet files is a table."""
    dataset, first = ours.indexed(), urls.expand(text.replace(SHARD, "shard"))[0]
    path = urls.local_path(first) or ""
    if os.path.isdir(path):
        names = [name for _, _, files in os.walk(path) for name in files]
        is_table = SELECTION_NAME not in names and any(n.endswith(".parquet") for n in names)
    else:
        is_other_file = urls.is_glob(first) or os.path.isfile(path)
        is_table = bool(table_format(first)) or (is_other_file and not is_tar_name(first))
    if is_table or SHARD in text:
        return text
    with contextlib.suppress(UsageError):  # it has no split of that name
        return open_definition(
            text, dataset.store, split=dataset.split, tolerated=ours.max_bad_share
        )
    return open_definition(text, dataset.store, tolerated=ours.max_bad_share)

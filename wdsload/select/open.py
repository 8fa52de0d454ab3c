"""`open`: all the samples of a dataset, or those of a saved selection."""

import os

from wdsload.dataset.discover import SelectionFile
from wdsload.dataset.open import open_urls
from wdsload.errors import UsageError
from wdsload.select.everything import everything
from wdsload.select.saved import SavedSelection
from wdsload.spec.definition import Branch, Definition, Opening
from wdsload.storage import Store, urls


def open_definition(
    given: urls.Urls,
    store: Store,
    *,
    split: str | None = None,
    tolerated: float | None = None,
    group: str | None = None,
    index_dir: str | os.PathLike[str] | None = None,
    refresh: bool = False,
) -> Definition:
    """`tolerated` is the share of bad samples to skip; None raises at the first."""
    opened = open_urls(
        given,
        split=split,
        store=store,
        on_error="raise" if tolerated is None else "skip",
        group=group,
        index_dir=index_dir,
        refresh=refresh,
    )
    if not isinstance(opened, SelectionFile):
        place = None if index_dir is None else absolute(index_dir)[0]
        branch = Branch(opened, (), tolerated, (), Opening(absolute(given), split, group, place))
        return Definition((branch,), everything(opened))
    definition = SavedSelection(store, *opened).definition(tolerated)
    own = definition.branches[0].indexed().split
    if split not in (None, own) or group:
        raise UsageError(
            f"{urls.redact(opened.url)} is a selection from the split {own!r}, and knows how to "
            "open that. Leave out split, group and index_dir."
        )
    return definition


def absolute(given: urls.Urls) -> tuple[str, ...]:
    """URLs that mean the same in any working directory. Patterns stay short where they can."""
    if not isinstance(given, str | os.PathLike):
        return tuple(urls.expand(given))
    text = os.fspath(given)
    if not text or "::" in text or "${" in text or text.startswith("{"):
        return tuple(urls.expand(text))
    path = urls.local_path(text)
    return (text if path is None else os.path.abspath(os.path.expanduser(path)),)

"""The Hugging Face Hub: `hf://` URLs, and `https://.../resolve/...` ones.

The Hub limits calls to its API and to its resolver, but not to the CDN that the resolver redirects
to. So each folder is listed once, and each file is resolved once for as long as its address lasts.
"""

import contextlib
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urljoin

from wdsload.errors import NotFoundError, StorageError, UsageError
from wdsload.storage import urls
from wdsload.storage.backend import ByteStream, Cancel, Stat, Writer
from wdsload.storage.filesystems import FsspecFiles
from wdsload.storage.http.backend import ERROR_BODY_LIMIT, REDIRECTS, SUCCESSES, WebFiles
from wdsload.storage.http.connections import Answer, parse
from wdsload.storage.retry import POLL, Attempts, Fault, Policy, Unreachable, Watch

OPTIONS = {"token", "endpoint", "revision"}

_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT_PAGE = re.compile(r'<([^>]+)>\s*;\s*rel="?next')
_DOCUMENT_LIMIT = 16 << 20
_MOST_ADDRESSES = 2**14
_LOCKS = 256
_REMOVED_AT_ONCE = 500

Commits = dict[str, str]  # by repository and revision
T = TypeVar("T")


class ResolvedFiles(WebFiles):
    """`resolve` URLs. All files of a branch come from the commit that was seen first."""

    def __init__(self, policy: Policy, options: dict[str, Any], commits: Commits) -> None:
        super().__init__(policy, options)
        self._commits = commits
        self._addresses: dict[str, str | None] = {}  # None: the resolver must be asked each time
        self._locks = [threading.Lock() for _ in range(_LOCKS)]

    def _send(self, method: str, url: str, headers: dict[str, str], watch: Watch) -> Answer:
        if method == "GET" and headers.get("Range") != "bytes=0-":
            for _ in range(2):
                address, is_new = self._address(url, watch)
                if address is None:
                    break
                try:
                    return self._fetch_from(address, url, headers, watch)
                except Unreachable:
                    self._forget(url, address)
                    raise
                except _Refused:
                    self._forget(url, address)
                    if is_new:  # so it has not expired, but is valid for a HEAD only
                        self._addresses[url] = None
        return super()._send(method, url, headers, watch)

    def _fetch_from(self, address: str, url: str, headers: dict[str, str], watch: Watch) -> Answer:
        is_home = parse(address)[0] == parse(self._location(url, watch))[0]
        private = self._private_headers(url) if is_home else {}
        answer = self._connections.request("GET", address, private | headers, None, watch)
        answer = self._follow(answer, "GET", address, headers, private, watch)
        if answer.status in SUCCESSES:
            return answer
        error = self._refusal(url, answer)
        raise error if isinstance(error, Fault) else _Refused

    def _address(self, url: str, watch: Watch) -> tuple[str | None, bool]:
        """Where the file's bytes are, and whether the resolver has said so just now."""
        with contextlib.suppress(KeyError):
            return self._addresses[url], False
        location = self._location(url, watch)
        with _waiting_for(self._locks[hash(url) % _LOCKS], watch):
            with contextlib.suppress(KeyError):
                return self._addresses[url], False
            # Without a range, as the Hub's own client asks, so that the address suits any.
            answer = self._connections.request(
                "HEAD", location, self._private_headers(url), None, watch
            )
            address = None
            if answer.status in REDIRECTS and "location" in answer.headers:
                address = urljoin(location, answer.headers["location"])
            elif answer.status != 200 and isinstance(fault := self._refusal(url, answer), Fault):
                raise fault
            answer.read(ERROR_BODY_LIMIT)
            self._note(url, answer)
            if len(self._addresses) >= _MOST_ADDRESSES:
                self._addresses = dict(list(self._addresses.copy().items())[_MOST_ADDRESSES // 2 :])
            self._addresses[url] = address
            return address, True

    def _forget(self, url: str, address: str) -> None:
        if self._addresses.get(url) == address:  # and no other thread has renewed it
            self._addresses.pop(url, None)

    def _location(self, url: str, watch: Watch) -> str:
        match = urls.HUB_RESOLVER.match(url)
        if match and (commit := self._commits.get(match[0])):
            return url[: match.start(1)] + commit + url[match.end(1) :]
        return url

    def _note(self, url: str, answer: Answer) -> None:
        match, commit = urls.HUB_RESOLVER.match(url), answer.headers.get("x-repo-commit", "")
        if match and _COMMIT.fullmatch(commit):
            self._commits.setdefault(match[0], commit)

    def _refusal(self, url: str, answer: Answer) -> Exception:
        error = super()._refusal(url, answer)
        name, code = urls.redact(url), answer.headers.get("x-error-code")
        if code == "GatedRepo":
            return StorageError(
                f"{name}: the repository is gated. Accept its terms on its page at the Hub, "
                f"and {self._how_to_log_in}."
            )
        if code == "RevisionNotFound":
            return StorageError(f"{name}: the repository has no such revision. Check the URL.")
        if code == "RepoNotFound" or (answer.status == 401 and not urls.is_http(url)):
            return StorageError(
                f"{name}: the repository does not exist, or is private and the token is missing "
                f"or wrong. Check the URL, or {self._how_to_log_in}."
            )
        return error

    _how_to_log_in = 'pass storage_options={"headers": {"Authorization": "Bearer YOUR_TOKEN"}}'


class _Refused(Exception):
    """An address that the resolver gave has expired, or never worked."""


class _Path(NamedTuple):
    kind: str
    repository: str
    revision: str
    inside: str


class _Committing(FsspecFiles):
    """Commits have an hourly quota. One adds a file whole, and one removes many."""

    def __init__(
        self, policy: Policy, options: dict[str, Any], endpoint: str, split: Callable[[str], _Path]
    ) -> None:
        super().__init__(policy, options)
        self._endpoint, self._split = endpoint, split

    def remove_all(self, files: Sequence[str]) -> None:
        for start in range(0, len(files), _REMOVED_AT_ONCE):
            some = files[start : start + _REMOVED_AT_ONCE]
            self._call(some[0], functools.partial(self._remove_some, some))

    def _publish(self, system: Any, path: str, url: str, staged: str) -> None:
        api, repository = self._api(system, url)
        api.upload_file(path_or_fileobj=staged, path_in_repo=self._split(url).inside, **repository)

    def _remove_some(self, files: Sequence[str], system: Any, path: str) -> None:
        from huggingface_hub import CommitOperationDelete

        api, repository = self._api(system, files[0])
        found = api.get_paths_info(paths=[self._split(url).inside for url in files], **repository)
        if removals := [CommitOperationDelete(entry.path, is_folder=False) for entry in found]:
            try:
                api.create_commit(operations=removals, commit_message="Remove files", **repository)
            except Exception as error:
                if type(error).__name__.endswith("EntryNotFoundError"):  # it refuses them all
                    raise Fault("another writer has removed one of the files") from None
                raise

    def _api(self, system: Any, url: str) -> tuple[Any, dict[str, str]]:
        from huggingface_hub import HfApi

        kind, name, revision, _ = self._split(url)
        repository = {"repo_id": name, "repo_type": kind.removesuffix("s"), "revision": revision}
        return HfApi(endpoint=self._endpoint, token=system.token), repository


class RepositoryFiles(ResolvedFiles):
    """`hf://` URLs. A commit never changes, so no listing is asked for twice."""

    _how_to_log_in = "run `hf auth login` or set HF_TOKEN"

    def __init__(self, policy: Policy, options: dict[str, Any], commits: Commits) -> None:
        try:
            from huggingface_hub import constants, utils

            headers = utils.build_hf_headers(token=options.get("token"))
        except ImportError:
            raise UsageError("hf:// needs a package. Run: pip install huggingface_hub") from None
        except OSError:  # token=True
            raise StorageError(f"No Hugging Face token was found: {self._how_to_log_in}.") from None
        headers |= options.get("headers") or {}
        super().__init__(policy, options | {"headers": headers}, commits)
        endpoint = options.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self._endpoint: str = endpoint.rstrip("/")
        self._revision: str = options.get("revision") or "main"
        self._writing = _Committing(policy, options, self._endpoint, self._split)
        self._listings: dict[tuple[str, bool], dict[str, Stat]] = {}
        self._pinning, self._listing = threading.Lock(), threading.Lock()

    def endpoint(self) -> str:
        return self._writing.endpoint()

    def stat(self, url: str) -> Stat:
        folder, _, name = url.rpartition("/")
        found = self._tree(folder, False).get(name) if self._split(url).inside else None
        if found is None:
            raise NotFoundError(f"{urls.redact(url)} does not exist. Check the URL.")
        return found

    def list(self, folder: str, recursive: bool) -> dict[str, Stat]:
        found = self._tree(folder.rstrip("/"), recursive)
        return {urls.join(folder, name): stat for name, stat in found.items()}

    @contextlib.contextmanager
    def open_stream(self, url: str, cancel: Cancel) -> Iterator[ByteStream]:
        if urls.basename(url).startswith(".wdsload-"):  # writers meet in these, so none may be old
            self._move_on()
        with super().open_stream(url, cancel) as stream:
            yield stream

    @contextlib.contextmanager
    def create(self, url: str) -> Iterator[Writer]:
        with self._writing.create(url) as writer:
            yield writer
        self._move_on()

    def remove(self, url: str) -> None:
        self.remove_all([url])

    def remove_all(self, files: Sequence[str]) -> None:
        self._writing.remove_all(files)
        self._move_on()

    def _move_on(self) -> None:
        """To the commit that our own change has made."""
        with self._listing, self._pinning:  # or an answer on its way would bring the old one back
            for known in self._commits, self._listings, self._addresses:
                known.clear()

    def _split(self, url: str) -> _Path:
        match = urls.HUB_REPOSITORY.fullmatch(url)
        if match is None:
            raise UsageError(
                f"{urls.redact(url)} names no repository. Write hf://datasets/OWNER/NAME."
            )
        revision = unquote(match[3] or self._revision)
        return _Path(match[1] or "models", match[2], revision, (match[4] or "").strip("/"))

    def _location(self, url: str, watch: Watch) -> str:
        path = self._split(url)
        repository = f"{path.kind}/{path.repository}".removeprefix("models/")
        return (
            f"{self._endpoint}/{repository}/resolve/{self._commit(url, watch)}/{quote(path.inside)}"
        )

    def _private_headers(self, url: str) -> dict[str, str]:
        return self._headers

    def _commit(self, url: str, watch: Watch) -> str:
        path = self._split(url)
        if _COMMIT.fullmatch(path.revision):
            return path.revision
        address = f"{self._api(path)}/revision/{quote(path.revision, safe='')}?expand=sha"
        if (commit := self._commits.get(address)) is None:
            with _waiting_for(self._pinning, watch):
                if (commit := self._commits.get(address)) is None:
                    commit, _ = self._ask(
                        url, address, watch, lambda document: str(document["sha"])
                    )
                    self._commits[address] = commit
        return commit

    def _api(self, path: _Path) -> str:
        return f"{self._endpoint}/api/{path.kind}/{path.repository}"

    def _tree(self, folder: str, recursive: bool) -> dict[str, Stat]:
        """The files, by their names within `folder`."""
        if (files := self._listings.get((folder, recursive))) is None:
            with self._listing:
                if (files := self._listings.get((folder, recursive))) is None:
                    files = self._listings[folder, recursive] = self._read_tree(folder, recursive)
        return files

    def _read_tree(self, folder: str, recursive: bool) -> dict[str, Stat]:
        path, attempts = self._split(folder), Attempts(self._policy, folder)
        commit = attempts.run(lambda: self._commit(folder, attempts.watch()))
        prefix = f"{path.inside}/".lstrip("/")
        address = f"{self._api(path)}/tree/{commit}/{quote(path.inside, safe='')}".rstrip("/")
        address += "?recursive=true" * recursive

        def files(page: Any) -> dict[str, Stat]:
            return {
                entry["path"].removeprefix(prefix): Stat(int(entry["size"]), entry["oid"])
                for entry in page
                if entry["type"] == "file" and entry["path"].startswith(prefix)
            }

        def once() -> tuple[dict[str, Stat], str]:
            return self._ask(folder, address, attempts.watch(patient=True), files)

        found: dict[str, Stat] = {}
        with contextlib.suppress(NotFoundError):  # a missing folder is just empty
            while address:
                attempts.restart()
                more, address = attempts.run(once)
                found |= more
        return found

    def _ask(self, url: str, address: str, watch: Watch, read: Callable[[Any], T]) -> tuple[T, str]:
        """One try at the API: what `read` makes of its JSON, and the next page, if any."""
        private = self._headers if parse(address)[0] == parse(self._endpoint)[0] else {}
        answer = self._connections.request("GET", address, private, None, watch)
        answer = self._follow(answer, "GET", address, {}, private, watch)
        if answer.status != 200:
            raise self._refusal(url, answer)
        body = answer.read(_DOCUMENT_LIMIT)
        self._policy.count("bytes", len(body))
        following = _NEXT_PAGE.search(answer.headers.get("link", ""))
        try:
            return read(json.loads(body)), urljoin(address, following[1]) if following else ""
        except (ValueError, KeyError, TypeError):
            raise StorageError(
                f"{urls.redact(self._endpoint)} does not answer as the Hub does. Check HF_ENDPOINT."
            ) from None


@contextlib.contextmanager
def _waiting_for(lock: threading.Lock, watch: Watch) -> Iterator[None]:
    while not lock.acquire(timeout=POLL):
        watch.check()
    try:
        watch.restart()
        yield
    finally:
        lock.release()

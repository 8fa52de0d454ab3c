"""Expand, join and display URLs. Nothing here touches the network."""

import os
import re
from collections.abc import Iterator, Sequence
from urllib.parse import quote, unquote

import braceexpand

from wdsload.errors import UsageError
from wdsload.errors.redaction import SCHEME, SEPARATOR
from wdsload.errors.redaction import redact as redact

MAX_URLS = 2_000_000
_MAX_CHARACTERS = 2**30  # in all of them

# Groups: the revision.
HUB_RESOLVER = re.compile(r"\w+://[^/]+(?:/[^/?]+){1,4}?/resolve/([^/?]+)(?=/)")
# Groups: the kind, OWNER/NAME, the revision, and the path inside.
HUB_REPOSITORY = re.compile(
    r"hf://(?!buckets/)(?:(datasets|spaces|models)/)?+([^/@]+/[^/@]+)"
    r"(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?",
    re.DOTALL,
)
# Access points, S3 Express and Outposts, which have their own addresses and signatures.
_SPECIAL_BUCKET = re.compile(r"\w+://(arn:|[^/]+--(x|xa|op)-s3(/|$))")
_BRACE_TOKEN = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?\}|\{\w\.\.\w[-.\d]*\}|\\?.", re.S)
_ARCHIVES = frozenset({"zip", "tar", "libarchive", "dir"})

Urls = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def expand(urls: Urls) -> list[str]:
    """Apply `::`, `${VAR}` and braces as webdataset does, and make local paths absolute.

    Globs are left in. A local path that exists is taken literally.
    """
    if isinstance(urls, str | os.PathLike):
        patterns = _patterns(os.fspath(urls))
    elif isinstance(urls, Sequence) and all(isinstance(u, str | os.PathLike) for u in urls):
        patterns = []
        for url in [os.fspath(item) for item in urls]:
            patterns += [(url, False)] if is_pipe(url) else _patterns(url)
    else:
        raise UsageError(f"Expected a URL, a path or a list of them, not {type(urls).__name__}.")
    _check_size([pattern for pattern, has_braces in patterns if has_braces])
    expanded: list[str] = []
    for pattern, has_braces in patterns:
        expanded += map(
            _absolute, filter(None, _expand_braces(pattern) if has_braces else [pattern])
        )
    if not expanded:
        raise UsageError("The list of URLs is empty. Name at least one shard or folder.")
    return expanded


def is_pipe(url: str) -> bool:
    """Whether `url` is a command's output or standard input, which cannot seek."""
    return url == "-" or url.startswith("pipe:")


def scheme(url: str) -> str:
    """The outermost protocol, in lower case: "file" for a path, "pipe" for a pipe."""
    if url.startswith("/"):
        return "file"
    if is_pipe(url):
        return "pipe"
    if match := SCHEME.match(url):
        return match[1].lower()
    if "::" in url and _is_chain_link(first := url.partition("::")[0]):
        return first
    return "file"


def service(url: str) -> str:
    """The scheme, and after it a word if such a URL needs a client of another kind."""
    name = scheme(url)
    if name in ("http", "https") and "/resolve/" in url and HUB_RESOLVER.match(url):
        return f"{name} resolver"
    if name == "hf" and HUB_REPOSITORY.fullmatch(url):
        return "hf repository"
    if name in ("s3", "s3a") and _SPECIAL_BUCKET.match(url):
        return f"{name} multi-region" if "::" in url else f"{name} special"
    return name


def is_http(url: str) -> bool:
    return scheme(url) in ("http", "https")


def local_path(url: str) -> str | None:
    """The path of a local file or folder; None for anything else."""
    if url.startswith("/"):
        return url
    if scheme(url) not in ("file", "local"):
        return None
    if match := SCHEME.match(url):
        path = url[match.end() :]
        return path.removeprefix("localhost") if path.startswith("localhost/") else path
    return url


def is_glob(url: str) -> bool:
    if is_pipe(url):
        return False
    _, path, _ = _split(url)
    if not any(character in path for character in "*?["):
        return False
    local = local_path(url)
    return local is None or not os.path.lexists(local)


def join(folder: str, name: str) -> str:
    """The URL of `name` inside `folder`. A query string stays at the end."""
    head, path, tail = _split(folder)
    if _has_query_syntax(head):
        name = quote(name, errors="surrogateescape")
    elif not path:
        return head + name + tail
    return f"{head}{path.rstrip('/')}/{name}{tail}"


def parent(url: str) -> str:
    head, path, tail = _split(url)
    folder = path.rstrip("/").rpartition("/")[0]
    if not folder and path.startswith("/") and not _has_query_syntax(head):
        folder = "/"
    return head + folder + tail


def basename(url: str) -> str:
    head, path, _ = _split(url)
    name = path.rstrip("/").rpartition("/")[2]
    return unquote(name, errors="surrogateescape") if _has_query_syntax(head) else name


def _split(url: str) -> tuple[str, str, str]:
    """Cut `url` into what precedes its path, the path, and what follows it."""
    match = SCHEME.search(url) if "://" in url else None  # the search is slow where it fails
    if match is None or (match.start() and scheme(url) == "file"):
        return "", url, ""
    start = match.end()
    if match[1].lower() in ("http", "https"):
        host, path, tail = re.split(r"(?s)\A([^/?#]*)([^?#]*)", url[start:])[1:]
        return url[:start] + host, path, tail
    stop = separator.start() if (separator := SEPARATOR.search(url, start)) else len(url)
    return url[:start], url[start:stop], url[stop:]


def _has_query_syntax(head: str) -> bool:
    return "http://" in head.lower() or "https://" in head.lower()


def _is_chain_link(part: str) -> bool:
    """Whether `part::` wraps the URL after it, as fsspec reads it, or is a URL of its own."""
    if match := SCHEME.match(part):
        return match[1] in _ARCHIVES
    if not part.isalnum() or os.path.lexists(part):
        return False
    from fsspec.registry import known_implementations, registry

    return part in known_implementations or part in registry


def _patterns(text: str) -> list[tuple[str, bool]]:
    """The URLs that `::` joins, each with whether it has braces to expand."""
    if not text:
        raise UsageError("The URL is empty. Name a shard or a folder.")
    if text != "-" and os.path.lexists(text):
        return [(os.path.abspath(text), False)]
    patterns = [""]
    *leading, last = SEPARATOR.split(text)
    for part in leading:
        if _is_chain_link(part):
            patterns[-1] += part + "::"
        else:
            patterns[-1:] = patterns[-1] + part, ""
    patterns[-1] += last
    return [(pattern, "{" in pattern) for pattern in map(_substitute, patterns)]


def _substitute(pattern: str) -> str:
    def value(match: re.Match[str]) -> str:
        name = f"WDS_{match[1]}"
        if name not in os.environ:
            raise UsageError(f"{redact(pattern)}: {match[0]} needs the variable {name}. Set it.")
        return os.environ[name]

    return re.sub(r"\$\{(\w+)\}", value, pattern)


def _check_size(patterns: list[str]) -> None:
    """Count first, since braceexpand builds each range in memory before it yields anything."""
    names = characters = 0.0
    for pattern in patterns:
        count, longest = _measure(pattern)
        names, characters = names + count, characters + count * longest
        if not (names <= MAX_URLS and characters <= _MAX_CHARACTERS):
            raise UsageError(
                f"The braces in {redact(pattern):.200} bring the list to more than {MAX_URLS:,} "
                "files, or 1 GiB of names. Narrow them."
            )


def _measure(pattern: str) -> tuple[float, int]:
    """How many names the braces give, and the length of the longest."""
    braces = [[(1.0, 0)]]  # for each brace that is open, the same of each choice so far
    for token in _BRACE_TOKEN.finditer(pattern):
        count, length = 1.0, 1
        if token[0] == "{":
            braces.append([(1.0, 0)])
            continue
        if token[0] == "," and len(braces) > 1:
            braces[-1].append((1.0, 0))
            continue
        if token[0] == "}" and len(braces) > 1:
            counts, lengths = zip(*braces.pop(), strict=True)
            count, length = sum(counts), max(lengths)
        elif token[1]:
            count = abs(float(token[2]) - float(token[1])) // max(float(token[3] or 1), 1) + 1
            length = max(len(token[1]), len(token[2]))
        elif token[0][0] == "{":  # a range of letters
            count = len(list(_expand_braces(token[0])))
        braces[-1][-1] = braces[-1][-1][0] * count, braces[-1][-1][1] + length
    if len(braces) > 1:
        raise _unpaired(pattern)
    return braces[0][0]


def _expand_braces(pattern: str) -> Iterator[str]:
    try:
        yield from braceexpand.braceexpand(pattern)
    except (ValueError, RecursionError):
        raise _unpaired(pattern) from None


def _unpaired(pattern: str) -> UsageError:
    return UsageError(
        f"{redact(pattern):.200}: the braces do not pair up, or nest too deeply. "
        "Write a range as {000..099}."
    )


def _absolute(url: str) -> str:
    path = local_path(url)
    return url if path is None else os.path.abspath(os.path.expanduser(path))

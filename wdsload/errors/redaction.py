"""Take passwords, signatures and a command's options out of what is shown.

Code names a place with `redact`. Every error and log record also passes through `scrub`, for the
URLs that reach it inside other text, such as a wrong argument or a library's own message.
"""

import logging
import re

SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")
# Not inside an IPv6 address, nor where the ARN of a multi-region access point has no region.
SEPARATOR = re.compile(r"::(?![0-9A-Fa-f:.]*\]|\d{12}:accesspoint[/:])")

# A password may hold any character, as AWS secret keys hold slashes. A port is no password.
_LOGIN = r"(?:[^/?#:@\[{end}]*:(?!\d+[/?#])[^@{end}]*@)?(?:[^/?#{end}]*@)?"
_LEADING_LOGIN = re.compile("^" + _LOGIN.format(end=""))
_SHARD_WORD = re.compile(r"[^=]*\.(tar|tgz)(\.\w+)?")
# A URL that was taken for a path has lost a slash. Punctuation after it is the sentence's.
_LOGIN_IN_TEXT = re.compile(r"(\b\w+://?)" + _LOGIN.format(end=r"\s"))
_URL_IN_TEXT = re.compile(r"\b\w+:/\S*[^\s'\"`.,:;)\]]")


def redact(url: str) -> str:
    """`url` without passwords, query strings or a command's options: safe to show."""
    if url.startswith("pipe:"):
        return "pipe:" + _redact_command(url.removeprefix("pipe:"))
    if "://" not in url:
        return url
    return "::".join(map(_redact_link, SEPARATOR.split(url)))


def scrub(text: str) -> str:
    """`text` with each URL in it redacted."""
    if ":/" not in text:
        return text
    return _URL_IN_TEXT.sub(lambda url: _without_query(url[0]), _LOGIN_IN_TEXT.sub(r"\1", text))


def scrub_record(record: logging.LogRecord) -> bool:
    """A logger's filter."""
    message = record.getMessage()
    if (safe := scrub(message)) != message:
        record.msg, record.args = safe, ()
    return True


def _redact_link(link: str) -> str:
    match = SCHEME.match(link)
    if match is None:
        return link
    return _without_query(match[0] + _LEADING_LOGIN.sub("", link[match.end() :]))


def _without_query(url: str) -> str:
    query = r"[?#].*" if url.lower().startswith(("http:", "https:")) else r"\?[^/?]*=.*"
    return re.sub(query, "", url, flags=re.DOTALL)


def _redact_command(command: str) -> str:
    """Keep the program and the words that name a shard. Any other word may be a secret."""
    shown: list[str] = []
    for position, word in enumerate(command.split()):
        word = word.strip("'\"")
        if SCHEME.match(word):
            shown.append(_redact_link(word))
        elif (position == 0 and "=" not in word) or _SHARD_WORD.fullmatch(word):
            shown.append(_LEADING_LOGIN.sub("", word))
        elif shown[-1:] != ["..."]:
            shown.append("...")
    return " ".join(shown)

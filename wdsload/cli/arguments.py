"""Flags and value types that several commands share."""

import argparse
import json
import re
import textwrap
from fractions import Fraction
from types import ModuleType
from typing import Any

from wdsload.pack.flags import at_least


def add_command(commands: Any, name: str, module: ModuleType) -> argparse.ArgumentParser:
    """Add a subcommand that is described by a module's HELP and EXAMPLE."""
    examples = textwrap.indent(textwrap.dedent(module.EXAMPLE).strip(), "  ")
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=module.HELP,
        description=textwrap.fill(module.HELP, 78),
        epilog=f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    return parser


def add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "url",
        metavar="URL",
        nargs="+",
        help="a packed folder, manifest, tar, folder of tars, glob or brace pattern",
    )
    add_storage_options(parser)


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-option",
        dest="storage_options",
        metavar="KEY=VALUE",
        action=_StorageOption,
        help="an fsspec option, such as endpoint_url=http://localhost:9000 or anon=true; "
        "repeat for more; a.b=VALUE nests",
    )


def add_parallelism(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=at_least(0), metavar="N", help="tasks at a time (default: one per core)"
    )
    parser.add_argument(
        "--ray",
        nargs="?",
        const="",
        metavar="ADDRESS",
        help="run on a Ray cluster (HOST:PORT or auto; default: RAY_ADDRESS, else a new one)",
    )


def add_on_error(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("--on-error", choices=("raise", "skip"), default="raise", help=description)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def size_in_bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?) *(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 1GiB")
    number, prefix, binary = match.groups()
    return int(Fraction(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def key_and_value(text: str) -> tuple[str, Any]:
    """Split KEY=VALUE. The value is JSON where it can be, else the text as typed."""
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise argparse.ArgumentTypeError("expected KEY=VALUE")  # the text may be a secret
    if key.rpartition(".")[2] in ("key", "secret", "token", "username", "password"):
        return key, value  # all digits or not, these are text
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value


class _StorageOption(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, text: Any, flag: Any = None
    ) -> None:
        try:
            key, value = key_and_value(text)
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        table = namespace.storage_options = namespace.storage_options or {}
        *outer, last = key.split(".")
        for name in outer:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise argparse.ArgumentError(self, f"{name} already has a plain value")
        table[last] = value

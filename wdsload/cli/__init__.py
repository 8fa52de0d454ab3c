"""The `wdsload` command. Each subcommand is a module with HELP, EXAMPLE, add_arguments and run."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from wdsload import __version__
from wdsload.cli.arguments import add_command
from wdsload.cli.terminal import printable
from wdsload.errors import Error, UsageError
from wdsload.errors.redaction import scrub

__all__ = ["main"]

COMMANDS = ("pack", "index", "select", "inspect", "verify", "preview", "bench", "doctor", "demo")

_EPILOG = """\
examples:
  wdsload demo
  wdsload pack folder photos shards
  wdsload inspect shards

exit codes: 0 fine, 1 bad data or storage, 2 wrong usage, 130 interrupted"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code."""
    logger = logging.getLogger("wdsload")
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    logger.addHandler(handler)
    level = logger.level
    logger.setLevel(logging.INFO)
    args = argparse.Namespace()
    try:
        code = _run(argv, args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("wdsload: interrupted", file=sys.stderr)
        return 130
    except (Error, OSError) as error:
        message = printable(scrub(_worded(error, args)), keep_lines=True)
        print(f"wdsload: error: {message}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def build_parser(names: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = _DiscreetParser(
        prog="wdsload",
        description="Pack, look into and measure webdataset tar shards.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"wdsload {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = importlib.import_module(f"wdsload.cli.{name}")
        command = add_command(commands, name, module)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _worded(error: Exception, args: argparse.Namespace) -> str:
    """The error's advice names a flag where this command has one for the option."""
    advice = error.advice if isinstance(error, Error) else None
    opens_own_data = getattr(args, "pipeline", None)  # then the user's Python takes the option
    if not isinstance(error, Error) or not advice or advice.option not in args or opens_own_data:
        return str(error)
    flag = "--" + advice.option.replace("storage_options", "storage_option").replace("_", "-")
    return f"{error.problem} {advice.spelt(f'{flag} {advice.value}' if advice.value else flag)}"


def _run(argv: Sequence[str] | None, args: argparse.Namespace) -> int:
    argv = sys.argv[1:] if argv is None else argv
    named = [name for name in argv[:1] if name in COMMANDS]  # importing the others takes time
    try:
        build_parser(named or COMMANDS).parse_args(argv, args)
    except SystemExit as stop:
        return int(stop.code or 0)
    return int(args.run(args) or 0)


class _DiscreetParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(scrub(message))  # it quotes the words that it did not understand


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        return f"wdsload: {label}{printable(record.getMessage(), keep_lines=True)}"

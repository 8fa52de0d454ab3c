"""The `wdsload` command. Each subcommand is a module with HELP, EXAMPLE, add_arguments and run."""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

from wdsload import __version__
from wdsload.cli.arguments import add_command
from wdsload.cli.terminal import printable
from wdsload.errors import Error, UsageError

__all__ = ["main"]

COMMANDS = ("pack", "index", "inspect", "verify", "preview", "bench", "doctor", "demo")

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
    try:
        code = _run(argv)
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
        print(f"wdsload: error: {printable(str(error), keep_lines=True)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wdsload",
        description="Pack, look into and measure webdataset tar shards.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"wdsload {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"wdsload.cli.{name}")
        command = add_command(commands, name, module)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _run(argv: Sequence[str] | None) -> int:
    try:
        args = build_parser().parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    return int(args.run(args) or 0)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        return f"wdsload: {label}{printable(record.getMessage(), keep_lines=True)}"

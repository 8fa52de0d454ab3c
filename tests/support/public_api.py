"""List the public names, arguments and flags, one fact a line."""

import argparse
import importlib
import inspect

import wdsload
from wdsload import cli

_SPECIAL_METHODS = "__len__", "__iter__", "__getitem__", "__enter__", "__exit__"


def _arguments(path, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, each in enumerate(parameters):
        default = "" if each.default is each.empty else f"={each.default!r}"
        where = {
            each.KEYWORD_ONLY: "by name",
            each.VAR_POSITIONAL: "any number",
            each.VAR_KEYWORD: "any names",
        }.get(each.kind, f"at {place}")
        yield f"{path}({each.name}{default}) {where}"


def _described(path, value):
    yield path
    if inspect.isfunction(value):
        yield from _arguments(path, value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-3])
    elif inspect.isclass(value):
        if value not in (wdsload.Pipeline, wdsload.Loader):  # users do not construct these
            yield from _arguments(path, value.__init__)
        for name, member in vars(value).items():
            if name in _SPECIAL_METHODS:
                yield f"{path}.{name}"
            elif not name.startswith("_"):
                yield from _described(f"{path}.{name}", member)


def _flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield command.prog
                yield from _flags(command)
        elif not isinstance(action, argparse._HelpAction):
            for flag in action.option_strings or [action.metavar]:
                yield f"{parser.prog} {flag}"
                yield from (f"{parser.prog} {flag} {choice}" for choice in action.choices or ())


def public_api(modules):
    """`modules` maps each documented module to its names that `__all__` does not list."""
    for path, unlisted in modules.items():
        module = importlib.import_module(path)
        for name in [*getattr(module, "__all__", ()), *unlisted]:
            yield from _described(f"{path}.{name}", getattr(module, name))
    yield from _flags(cli.build_parser())


MODULES = {
    "wdsload": ["__version__"],
    "wdsload.decoders": [],
    "wdsload.errors": ["ChangedError", "NotFoundError"],
    "wdsload.lightning": [],
    "wdsload.open_clip": [],
    "wdsload.recipes": [],
    "wdsload.timm": [],
    "wdsload.transformers": [],
    "wdsload.transforms": ["covering_size"],
}

if __name__ == "__main__":
    print("\n".join(sorted(set(public_api(MODULES)))))

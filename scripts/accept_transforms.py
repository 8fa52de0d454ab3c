"""Show the code of the installed torchvision, timm and open_clip that wdsload does not know.

Compare it with the rules in wdsload/ops/vision/chains, and mend those if it does something else.
Then run this with --accept, which adds it to known_code.txt, and run tests/ops.
"""

import argparse
import importlib
import inspect
from collections.abc import Iterator

from timm.data import auto_augment
from torchvision import transforms as v1
from torchvision.transforms import v2

from wdsload.ops.vision.chains import known_code, timm_rules, torchvision_rules
from wdsload.ops.vision.chains.fingerprints import Reach


def roots() -> Iterator[tuple[str, object]]:
    places = [(module, name) for module in (v1, v2) for name in torchvision_rules.RULES]
    for module, _, name in (path.rpartition(".") for path in timm_rules.RULES):
        places.append((importlib.import_module(module), name))
    for module, name in [*places, (auto_augment, "AugmentOp")]:
        if hasattr(module, name):
            yield name, getattr(module, name)
    for name in timm_rules.OPERATIONS.keys() & auto_augment.NAME_TO_OP.keys():
        yield name, (auto_augment.NAME_TO_OP[name], auto_augment.LEVEL_TO_ARG[name])


def shown(value: object) -> str:
    if isinstance(value, tuple):
        return "\n".join(map(shown, value))
    return inspect.getsource(value) if inspect.isfunction(inspect.unwrap(value)) else repr(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accept", action="store_true")
    accepts = parser.parse_args().accept
    found = (piece for root in roots() for piece in known_code.unknown_pieces(Reach(*root)))
    unknown = {known_code.line_of(piece): piece.value for piece in found}
    for line, value in sorted(unknown.items()):
        print(f"# {line}\n{shown(value)}\n")
    if accepts:
        lines = {*known_code.LIST.read_text().splitlines(), *unknown}
        known_code.LIST.write_text("".join(f"{line}\n" for line in sorted(lines)))
    print(f"{len(unknown)} unknown" + (", and accepted" if accepts else ""))


if __name__ == "__main__":
    main()

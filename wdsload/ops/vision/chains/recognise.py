"""Tell which transforms a chain can take. No library is imported for it but torchvision.

Only the exact classes count, with code that is known: a subclass or a patch may do anything.
"""

import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from wdsload.ops.vision.chains import timm_rules, torchvision_rules
from wdsload.ops.vision.chains.chain import Chain, Refusal, Transform
from wdsload.ops.vision.chains.drawing import Stream
from wdsload.ops.vision.chains.known_code import ChangedCode, check_source
from wdsload.ops.vision.chains.rules import Rule

_UNKNOWN = "it is none of the transforms that are built in"
_CONTAINERS = {
    getattr(version, name)
    for version in (v1, v2)
    for name in ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
}


class Wrapper:
    """Does what its one transform does, so the compiler looks through it."""

    transforms: tuple[Transform]


def parts_within(fn: Transform) -> Iterator[Transform]:
    """A transform, and all that torchvision's containers hold within it."""
    yield fn
    is_container = type(fn) in _CONTAINERS or isinstance(fn, Wrapper)
    parts = fn.transforms if is_container else fn if type(fn) is torch.nn.Sequential else ()  # type: ignore[attr-defined]
    for part in parts:
        yield from parts_within(part)


def flatten(fn: Transform, *, is_joint: bool = False) -> list[Transform]:
    """Only v2's Compose passes several values on."""
    parts: Iterable[Transform]
    if isinstance(fn, Wrapper):
        return flatten(fn.transforms[0], is_joint=is_joint)
    if type(fn) is v2.Compose or (type(fn) is v1.Compose and not is_joint):
        parts = fn.transforms  # type: ignore[attr-defined]
    elif type(fn) is torch.nn.Sequential and not is_joint:
        parts = fn
    else:
        return [fn]
    if _is_changed(fn, "torch"):
        return [fn]
    return [inner for part in parts for inner in flatten(part, is_joint=is_joint)]


def extended(chain: Chain, fn: Transform) -> Chain:
    """The chain followed by `fn`, or a Refusal."""
    if chain.layout:
        raise Refusal("its input is not an image")
    level_links = chain.level_links if chain.is_erased else len(chain.links)
    try:
        longer = _rule(chain, fn)(chain, fn, _nested)
        return replace(longer, taken=(*chain.taken, fn), level_links=level_links)
    except ChangedCode as changed:
        changed.tell()
        raise
    except (AttributeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise Refusal(f"its settings are unusual ({error})") from None


def jointly_extended(
    chains: Sequence[Chain], fn: Transform, stream: Stream, has_others: bool = False
) -> list[Chain]:
    """Each chain followed by `fn`, with one draw for all. `has_others`: more values may come."""
    images = [chain for chain in chains if chain.subject == "image"]
    if not images or any(chain.subject in ("array", "clip") for chain in chains):
        raise Refusal("its values are not stored images and masks")
    if len({chain.geometry for chain in chains}) > 1:
        raise Refusal("its values were cropped or resized apart")
    # Of plain tensors, v2 transforms the first, and only if there is no other image.
    plain = [chain for chain in chains if chain.is_tensor and not chain.finish.is_image]
    if plain and (has_others or len(images) > 1 or plain[-1].subject == "mask" or plain[1:]):
        raise Refusal("its values are plain tensors, of which torchvision transforms only one")
    longer = [extended(replace(chain, shared_stream=stream), fn) for chain in chains]
    return [replace(chain, shared_stream=None) for chain in longer]


def is_library_transform(fn: Transform) -> bool:
    """Whether there is a rule for its class and for all that it holds, whatever their settings."""
    parts = (part for part in parts_within(fn) if flatten(part) == [part])
    try:
        return all(_rule(Chain(), part) for part in parts)
    except Refusal:
        return False


def _nested(chain: Chain, fn: Transform) -> Chain:
    for part in flatten(fn, is_joint=chain.shared_stream is not None):
        chain = extended(chain, part)
    return chain


def _rule(chain: Chain, fn: Transform) -> Rule:
    kind = fn if isinstance(fn, types.FunctionType) else type(fn)
    name, package = kind.__name__, (kind.__module__ or "").partition(".")[0]
    if kind in (getattr(v1, name, None), getattr(v2, name, None)):
        rule = torchvision_rules.RULES.get(name)
    elif kind is getattr(sys.modules.get(kind.__module__), name, None):
        rule = timm_rules.RULES.get(f"{kind.__module__}.{name}")
    else:
        rule = None
    if kind is torch.nn.Identity and chain.shared_stream is None and not _is_changed(fn, "torch"):
        return torchvision_rules.RULES["Identity"]
    if rule is None or (chain.subject == "array" and name not in torchvision_rules.CONVERSIONS):
        raise Refusal(_UNKNOWN)
    if chain.subject == "clip" and package != "torchvision":
        raise Refusal("only torchvision's transforms are built in for a clip")
    if chain.shared_stream is not None and not isinstance(fn, v2.Transform):
        raise Refusal("only torchvision's v2 transforms take several values")
    check_source(name, kind)
    check_unpatched(fn, package)
    return rule


def check_unpatched(fn: Transform, package: str) -> None:
    if _is_changed(fn, package):
        raise Refusal("it has hooks, or methods that are not its library's")


def _is_changed(fn: Transform, package: str) -> bool:
    own = vars(fn)
    if own.get("_forward_hooks") or own.get("_forward_pre_hooks"):
        return True
    # Other libraries patch Module for ends of their own, such as where weights are made.
    bases = [base for base in type(fn).__mro__[::-1] if base not in torch.nn.Module.__mro__]
    for name, member in {name: each for base in bases for name, each in vars(base).items()}.items():
        member = getattr(member, "__func__", member)
        if isinstance(member, types.FunctionType):
            home = member.__globals__.get("__name__", "").partition(".")[0]
            if name in own or home not in (package, "torch", "torchvision", "typing_extensions"):
                return True
    return False

"""`wdsload.compile` of Hugging Face's image processors.

They turn an image into an array before they resize it, so a deferred image alone saves little.
They draw no numbers, so the kernel stands in for one that gives its results, whatever the version.
"""

import contextlib
import sys
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from wdsload.ops.chunk_values import Allocate, allocate_new
from wdsload.ops.user_code.held_objects import StandIn
from wdsload.ops.user_code.snapshots import AttributeSnapshot
from wdsload.ops.vision.chains import processor_rules
from wdsload.ops.vision.chains.chain import Chain, Refusal, Transform
from wdsload.ops.vision.chains.known_code import ChangedCode
from wdsload.ops.vision.chains.recognise import check_unpatched
from wdsload.ops.vision.deferred.image import Sight, is_rgb, pending_pixels
from wdsload.ops.vision.deferred.looks import Look
from wdsload.ops.vision.features import HeldImage, KernelFeatures, UnequalSizes, Unmade, on_demand

_BASE = "transformers.image_processing_base"
_ROWS = "how rows are joined"
_ONE_SEED = np.zeros(1, np.uint64)
_MOST_SIZES_KEPT = 4096
_MOST_OPTIONS = 64  # each set of a call's options costs a trial


def is_processor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get(_BASE), "ImageProcessingMixin", ()))


def leaves(value: Any) -> list[Any]:
    """All that nested lists hold, but None."""
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each)]
    return [] if value is None else [value]


class CompiledProcessor(StandIn):
    """Stands in for its processor: attributes and other methods are that one's."""

    __slots__ = "__name__", "_known", "_snapshot"

    def __init__(self, processor: Any) -> None:
        self._original, self.__name__ = processor, f"compile({type(processor).__name__})"
        self._snapshot = AttributeSnapshot([processor])
        self._known: dict[str, Any] = {}  # what the trials gave

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A full processor asks `isinstance` of its parts."""
        return type(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*self.__slots__, *StandIn.__slots__):
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledProcessor, (self._original,)

    def __repr__(self) -> str:
        return f"wdsload.compile({self._original!r})"

    def __call__(self, images: Any, *others: Any, **options: Any) -> Any:
        kind = options.get("return_tensors")
        if kind in ("pt", "np") and not others and leaves(images):
            with contextlib.suppress(Refusal, UnequalSizes):
                features = self._in_kernel(options | {"return_tensors": "pt"})(images)
                if kind == "np":
                    features.update({key: value.numpy() for key, value in features.items()})
                return features
        return self._original(images, *others, **options)

    preprocess = __call__

    def is_plain(self) -> bool:
        """Whether all its code is transformers', which draws no numbers and may run in threads."""
        with contextlib.suppress(Refusal):
            check_unpatched(self._original, "transformers")
            return type(self._original).__module__.startswith("transformers.")
        return False

    def extended(self, chain: Chain) -> Chain:
        """The chain followed by this processor, or a Refusal."""
        return self._in_kernel({"return_tensors": "pt"}).extended(chain)

    def to_tensors(self, images: Any) -> Any:
        """As `transform` calls it on a batch, whose rows may be lists."""
        with contextlib.suppress(Refusal, UnequalSizes):
            return self._in_kernel({"return_tensors": "pt"})(leaves(images))
        return self._original(images, return_tensors="pt")

    def for_rows(self) -> Transform:
        """As `transform` calls it on a sample."""
        with contextlib.suppress(Refusal):
            self.extended(Chain())
            return _ForRows(self, None)
        if _ROWS not in self._known:
            self._known[_ROWS] = _WholeBatch.if_needed(self._original) if self.is_plain() else None
        return _ForRows(self, self._known[_ROWS])

    def row(self, images: list[Any]) -> Any:
        with contextlib.suppress(Refusal):
            return self._in_kernel({"return_tensors": "pt"}).row(images)
        if not images:
            return sys.modules[_BASE].BatchFeature()
        return self._original(images, return_tensors="pt")

    def _in_kernel(self, options: dict[str, Any]) -> "_InKernel":
        if self._snapshot.have_changed():
            self._snapshot, self._known = AttributeSnapshot([self._original]), {}
        known, key = self._known, repr(options)
        if key not in known:
            if len(known) >= _MOST_OPTIONS:
                raise Refusal("it is called with too many different options")
            try:
                known[key] = _InKernel(self._original, options)
            except Refusal as refusal:
                known[key] = refusal
        if isinstance(found := known[key], Refusal):
            raise Refusal(str(found))
        return found


class _InKernel:
    """A processor with the options of a call, or a Refusal."""

    def __init__(self, processor: Any, options: dict[str, Any]) -> None:
        self._processor, kind = processor, type(processor)
        self._looks: dict[tuple[int, int], Look] = {}
        if f"{kind.__module__}.{kind.__qualname__}" not in processor_rules.RULES:
            raise Refusal("it is none of the processors that are built in")
        check_unpatched(processor, "transformers")
        try:
            self._settings = processor_rules.settings_of(processor, options)
            chain = processor_rules.extended(Chain(), processor, self._settings)
            trials = [(image, processor(image, **options)) for image in _trial_images()]
        except Refusal:
            raise
        except Exception as error:  # the user's own call will raise it
            raise Refusal(f"its settings are unusual ({error})") from None
        self._chain, maker = chain, KernelFeatures.of(chain)
        self._maker = replace(maker, layout=replace(maker.layout, container=type(trials[0][1])))
        level = float(np.abs(chain.finish.scale).min())
        if not all(_agree(self(image), theirs, level / 2) for image, theirs in trials):
            changed = ChangedCode(kind.__name__, "its results differ from the kernel's")
            changed.tell()
            raise changed

    def __call__(self, images: Any) -> Any:
        held = [
            HeldImage(sight.origin.transpose(2, 0, 1), sight.look)
            if isinstance(sight.origin, np.ndarray)
            else _resized(sight)
            for sight in self._sights(images)
        ]
        layout = self._maker.layout
        return layout.container(self._maker.make(held, layout.keys))

    def extended(self, chain: Chain) -> Chain:
        longer = processor_rules.extended(chain, self._processor, self._settings)
        return replace(longer, layout=self._maker.layout)

    def row(self, images: list[Any]) -> Any:
        layout, held = self._maker.layout, [*map(_resized, self._sights(images))]
        return on_demand(layout.container, layout.keys, Unmade(self._maker, held))

    def _sights(self, images: Any) -> list[Sight]:
        """Each image resized, though not yet made."""
        sights = []
        for sight in self._given(images):
            origin = sight.origin if sight.look.is_whole else sight.levels()
            sights.append(Sight(origin, self._look_of(sight.look.size)))
        return sights

    def _given(self, images: Any) -> list[Sight]:
        listed = images if isinstance(images, list | tuple) else [images]
        if all(is_rgb(image) and "transparency" not in image.info for image in listed):
            pairs = ((pending_pixels(image), image) for image in listed)
            return [own.shared() if own else Sight.of(np.asarray(image)) for own, image in pairs]
        # The processor's own code reads all else: other modes, arrays, tensors and nested lists.
        read = self._processor._prepare_image_like_inputs(images, **self._settings)
        for each in read:
            is_levels = str(each.dtype).endswith("uint8") and getattr(each, "is_cpu", True)
            if not is_levels or each.ndim != 3 or len(each) != 3 or 0 in each.shape:
                raise Refusal("an image is not three channels of levels")
        return [Sight.of(np.asarray(each).transpose(1, 2, 0)) for each in read]

    def _look_of(self, size: tuple[int, int]) -> Look:
        if (look := self._looks.get(size)) is None:
            drawing = self._chain.draw(np.array(size)[:, None], _ONE_SEED)
            if drawing.too_large:
                raise Refusal(drawing.too_large[0])
            (look,) = Look.of_rows(drawing)
            if len(self._looks) < _MOST_SIZES_KEPT:
                self._looks[size] = look
        return look


def _resized(sight: Sight) -> HeldImage:
    sight.render(levels := np.empty((3, *sight.look.size[::-1]), np.uint8))
    return HeldImage.whole(levels)


@dataclass(frozen=True)
class _WholeBatch:
    """A processor whose result for one image depends on the others, as when it pads them."""

    settings: str
    processor: Any = field(compare=False)
    container: type
    keys: tuple[str, ...]
    takes_lists: bool  # whether it tells one sample's images from another's

    @classmethod
    def if_needed(cls, processor: Any) -> "_WholeBatch | None":
        images = _trial_images()
        images += map(images[0].resize, [(8, 8), (1100, 900)])  # for those that cut tiles
        try:
            whole = processor(images, return_tensors="pt")
            rows = [processor([image], return_tensors="pt") for image in images]
            takes_lists = isinstance(processor._prepare_images_structure(images)[0], list)
        except Exception:  # the user's own images will show whether it matters
            return None
        with contextlib.suppress(RuntimeError, TypeError, KeyError):
            if _agree({key: torch.cat([row[key] for row in rows]) for key in whole}, whole, 1e-4):
                return None
        return cls(repr(processor), processor, type(whole), tuple(whole), takes_lists)

    def make(
        self, images: Sequence[Any], keys: Container[str], allocate: Allocate = allocate_new
    ) -> Mapping[str, Any]:
        """`images` are the rows' values."""
        if not (flat := leaves(images)):
            return {key: [] for key in self.keys}
        return self.processor(list(images) if self.takes_lists else flat, return_tensors="pt")


class _ForRows:
    def __init__(self, compiled: CompiledProcessor, whole: _WholeBatch | None) -> None:
        self._compiled, self._whole, self.__name__ = compiled, whole, compiled.__name__

    def __call__(self, value: Any) -> Any:
        if (whole := self._whole) is None:
            return self._compiled.row(leaves(value))
        return on_demand(
            whole.container, whole.keys, Unmade(whole, [[] if value is None else value])
        )


def _trial_images() -> list[Image.Image]:
    """Noise, in which another filter or a shift by one pixel shows."""
    noise = np.random.default_rng(0).integers(64, 192, (317, 260, 3), np.uint8)
    return [*map(Image.fromarray, (noise, noise[:37, :90]))]


def _agree(ours: Mapping[str, torch.Tensor], theirs: Mapping[str, Any], error: float) -> bool:
    """`error` is the mean one that pixels, which come first, may have."""

    def is_alike(one: torch.Tensor, other: Any, most: float) -> bool:
        if not torch.is_tensor(other) or (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        return bool((one.cpu().float() - other.cpu().float()).abs().mean() <= most)

    pairs = enumerate(zip(ours.values(), theirs.values(), strict=False))
    return [*ours] == [*theirs] and all(is_alike(*pair, 0 if at else error) for at, pair in pairs)

"""Find and read a set of handwritten characters in MATLAB, IDX or HDF5 files."""

import gzip
import importlib
import io
import math
import re
import string
import zipfile
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from wdsload.common.text import numbered_lines
from wdsload.errors import DataError, NotFoundError, UsageError
from wdsload.pack.files import extension, read_file, visible_files, walk
from wdsload.pack.problems import refuse_all
from wdsload.pack.text_files import read_document

SIDE = 28
FIRST_CLASS_ID = 4

_BYCLASS = string.digits + string.ascii_uppercase + string.ascii_lowercase
_IDX_NAME = re.compile(
    r"(?:(?P<set>.+)[-_])?(?P<part>train|test|t10k)[-_](?P<kind>images|labels)[-._]idx[13]"
    r"[-._]ubyte(?:\.gz)?"
)
_ROWS_PER_COPY = 512


class CharacterImages(NamedTuple):
    columns: np.ndarray  # uint8 [N,784], each image column by column
    ids: np.ndarray  # int64 [N]


class CharacterSet(NamedTuple):
    parts: dict[str, CharacterImages]  # "train", and "test" if there is one
    characters: list[str]
    balanced: bool = False


_Reader = Callable[[Path | None], CharacterSet]  # takes the --mapping option


def read_set(source: Path, *, subset: str | None, mapping: Path | None) -> CharacterSet:
    if not source.exists():
        raise NotFoundError(f"{source}: there is no such file or folder.")
    sets = _sets_in_folder(source) if source.is_dir() else _sets_in_file(source)
    if not sets:
        raise DataError(
            f"{source} holds no EMNIST or MNIST. Give a .mat file, NIST's matlab.zip, an HDF5 "
            "file, or a folder with one of those or with *-images-idx3-ubyte files."
        )
    names = ", ".join(sorted(sets))
    if subset is not None:
        for name in subset.lower(), f"emnist-{subset.lower()}":
            if name in sets:
                return sets[name](mapping)
        raise UsageError(f"{source} has no --subset {subset}. It holds: {names}.")
    if len(sets) == 1:
        return next(iter(sets.values()))(mapping)
    if getattr(sets.get("emnist-byclass"), "func", None) is _read_matlab:
        return sets["emnist-byclass"](mapping)
    raise UsageError(f"{source} holds several sets: {names}. Pick one with --subset NAME.")


def _sets_in_file(path: Path) -> dict[str, _Reader]:
    if extension(path) in ("h5", "hdf5", "hdf"):
        return {path.stem.lower(): partial(_read_hdf5, path)}
    if _IDX_NAME.fullmatch(path.name.lower()):
        raise UsageError(f"{path} is one IDX file. Give the folder with its images and labels.")
    if extension(path) != "zip":
        return {path.stem.lower(): partial(_read_matlab, path, None)}
    try:
        with zipfile.ZipFile(path) as archive:
            members = [PurePosixPath(name) for name in archive.namelist()]
    except (zipfile.BadZipFile, OSError) as error:
        raise DataError(f"{path}: cannot read this zip: {error}. Download it again.") from error
    return {
        member.stem.lower(): partial(_read_matlab, path, str(member))
        for member in members
        if extension(member) == "mat" and not member.name.startswith(".")
    }


def _sets_in_folder(folder: Path) -> dict[str, _Reader]:
    files = visible_files(folder, recursive=False)
    for name in next(walk(folder)).folders:
        if name.lower() in ("matlab", "gzip"):  # what NIST's zips unpack to
            files += visible_files(folder / name, recursive=False)
    idx: dict[str, dict[tuple[str, str], Path]] = {}
    for path in files:
        if match := _IDX_NAME.fullmatch(path.name.lower()):
            part = "train" if match["part"] == "train" else "test"
            idx.setdefault(match["set"] or "mnist", {}).setdefault((part, match["kind"]), path)
    mappings = [path for path in files if path.name.lower().endswith("mapping.txt")]

    # Of two forms of one set the later wins: MATLAB needs no mapping file, and a zip is slower.
    sets: dict[str, _Reader] = {
        name: partial(_read_idx_set, name, paths, mappings) for name, paths in idx.items()
    }
    loose = [path for path in files if extension(path) in ("h5", "hdf5", "hdf", "mat")]
    for path in loose:
        sets |= _sets_in_file(path)
    if not loose:
        for path in (path for path in files if extension(path) == "zip"):
            sets |= _sets_in_file(path)
    return sets


def _require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"This file needs {module}: pip install 'wdsload[{extra}]'.") from error


def _refuse_mapping(place: object, mapping: Path | None) -> None:
    if mapping is not None:
        raise UsageError(f"--mapping is for IDX files, and {place} fixes its own characters.")


def _read_matlab(path: Path, member: str | None, mapping: Path | None) -> CharacterSet:
    place = f"{path}, {member}" if member else str(path)
    _refuse_mapping(place, mapping)
    loadmat = _require("scipy.io", "matlab").loadmat
    try:
        if member is None:
            with path.open("rb") as file:
                contents = loadmat(file, variable_names=["dataset"])
        else:
            with zipfile.ZipFile(path) as archive:
                contents = loadmat(io.BytesIO(archive.read(member)), variable_names=["dataset"])
    except NotImplementedError as error:
        raise DataError(f"{place} is a MATLAB v7.3 file. Save it with save(..., '-v7').") from error
    except Exception as error:  # scipy raises whatever a damaged file leads it into
        raise DataError(f"{place} is not a MATLAB v5 file, or is damaged: {error}.") from error
    if "dataset" not in contents:
        raise DataError(f"{place} has no struct named 'dataset'.")

    names = ("train.images", "train.labels", "test.images", "test.labels", "mapping")
    arrays = {name: _struct_member(contents["dataset"], name) for name in names}
    refuse_all(
        f"{place} is incomplete",
        [f"dataset.{name} is missing" for name, array in arrays.items() if array is None],
    )
    table = _whole_numbers(arrays["mapping"])
    if table is None or table.ndim != 2 or table.shape[1] < 2:
        raise DataError(f"{place}: dataset.mapping must be [K,2] whole numbers: label, code.")
    rows = {f"dataset.mapping, row {at}": row[:2] for at, row in enumerate(table.tolist())}
    characters = _characters(place, rows, [])
    raw = {
        name: _UncheckedArrays(
            f"dataset.{name}", arrays[f"{name}.images"], arrays[f"{name}.labels"]
        )
        for name in ("train", "test")
    }
    return _assemble(place, raw, characters, upright=False)


def _struct_member(value: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        if name not in (value.dtype.names or ()) or value.size != 1:
            return None
        value = np.asarray(value[name].item())
    return value


def _read_hdf5(path: Path, mapping: Path | None) -> CharacterSet:
    _refuse_mapping(path, mapping)
    names = ("x_train", "y_train", "x_test", "y_test")
    h5py = _require("h5py", "hdf5")
    try:
        with h5py.File(path, "r") as file:
            arrays = {n: file[n][()] for n in names if isinstance(file.get(n), h5py.Dataset)}
    except OSError as error:
        raise DataError(f"{path} is not an HDF5 file, or is damaged: {error}.") from error
    refuse_all(f"{path} is incomplete", [f"{n} is missing" for n in names if n not in arrays])
    raw = {
        name: _UncheckedArrays(f"x_{name} and y_{name}", arrays[f"x_{name}"], arrays[f"y_{name}"])
        for name in ("train", "test")
    }
    characters = dict(enumerate(_BYCLASS, FIRST_CLASS_ID))
    return _assemble(path, raw, characters, upright=True)._replace(balanced=True)


def _read_idx_set(
    name: str, paths: dict[tuple[str, str], Path], mappings: list[Path], mapping: Path | None
) -> CharacterSet:
    folder = next(iter(paths.values())).parent
    refuse_all(
        f"{folder} is incomplete",
        [
            f"{path.name} has no {other} file beside it"
            for (part, kind), path in paths.items()
            if (part, other := "labels" if kind == "images" else "images") not in paths
        ],
    )
    is_emnist = name.startswith("emnist")
    # A mapping that is named after another set would give the wrong characters.
    own = [path for path in mappings if path.name.lower()[: -len("-mapping.txt")] == name]
    general = [path for path in mappings if not re.match(r"emnist-.+-", path.name.lower())]
    if mapping is None and (own or (is_emnist and len(general) == 1)):
        mapping = (own or general)[0]
    if mapping is None and is_emnist:
        raise DataError(f"{folder} has no {name}-mapping.txt. Give that file with --mapping.")
    characters = read_mapping(mapping) if mapping else dict(enumerate(string.digits))

    present = [part for part in ("train", "test") if (part, "images") in paths]
    raw = {}
    for part, role in zip(present, ("train", "test"), strict=False):  # a lone pair is train
        images, labels = paths[part, "images"], paths[part, "labels"]
        raw[role] = _UncheckedArrays(
            f"{images.name} and {labels.name}", _read_idx(images), _read_idx(labels)
        )
    return _assemble(folder, raw, characters, upright=not is_emnist)


def _read_idx(path: Path) -> np.ndarray:
    try:
        data = read_file(path)[0]
        if data[:2] == b"\x1f\x8b":
            data = gzip.decompress(data)
    except (DataError, OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: {error}. Download it again.") from error
    if data[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03") or len(data) < 4 + 4 * data[3]:
        raise DataError(f"{path} does not start as an IDX file of bytes does.")
    shape = np.frombuffer(data, ">u4", data[3], 4).tolist()
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise DataError(
            f"{path}: the header promises {shape[0]:,} records in {math.prod(shape):,} bytes, "
            f"but {len(values):,} bytes follow. Download it again."
        )
    return values.reshape(shape)


def read_mapping(path: Path) -> dict[int, str]:
    """Read lines of `label code`, with any further columns, into {label: character}."""
    rows: dict[str, list[int]] = {}
    faults = []
    for number, line in numbered_lines(read_document(path)):
        cells = re.findall(r'[^\s,;"]+', line.partition("#")[0])[:2]
        if len(cells) == 2 and all(re.fullmatch(r"\d{1,9}(\.0*)?", cell) for cell in cells):
            rows[f"line {number}"] = [int(float(cell)) for cell in cells]
        elif cells and (rows or cells[0][0].isdigit()):  # words above the first row are a header
            faults.append(f"line {number}: expected a label and a character code, not {line!r}")
    return _characters(path, rows, faults)


def _characters(place: object, rows: Mapping[str, list[int]], faults: list[str]) -> dict[int, str]:
    characters: dict[int, str] = {}
    for where, (label, code) in rows.items():
        if label in characters:
            faults.append(f"{where}: label {label} is given twice")
        elif label < 0 or not 32 <= code < 0x110000 or 0xD800 <= code < 0xE000:
            faults.append(f"{where}: {label} {code} is not a label and a printable character code")
        else:
            characters[label] = chr(code)
    if not rows:
        faults.append("it has no row of a label and a character code, such as '10 65'")
    refuse_all(f"{place} has a faulty mapping", faults)
    return dict(sorted(characters.items()))


class _UncheckedArrays(NamedTuple):
    name: str
    images: np.ndarray
    labels: np.ndarray


def _assemble(
    place: object, raw: dict[str, _UncheckedArrays], characters: dict[int, str], *, upright: bool
) -> CharacterSet:
    known = np.array(list(characters))
    faults = [f"{part.name}: {fault}" for part in raw.values() for fault in _faults(part, known)]
    refuse_all(f"{place} is faulty", faults)
    parts = {
        # An id is a label's rank, so it names its character even where labels start at 1.
        name: CharacterImages(
            _columns(images, upright), np.searchsorted(known, labels.ravel()) + FIRST_CLASS_ID
        )
        for name, (_, images, labels) in raw.items()
    }
    return CharacterSet(parts, list(characters.values()))


def _faults(part: _UncheckedArrays, known: np.ndarray) -> list[str]:
    _, images, labels = part
    if not images.size and not labels.size:
        return []
    faults = []
    sides = [side for side in images.shape[1:] if side != 1]
    if images.dtype != np.uint8 or sides not in ([SIDE * SIDE], [SIDE, SIDE]):
        faults.append(f"the images are {images.dtype} {list(images.shape)}, not uint8 [N,784]")
    elif len(images) != labels.size:
        faults.append(f"there are {len(images):,} images but {labels.size:,} labels")
    numbers = _whole_numbers(labels.ravel())
    if numbers is None:
        faults.append("the labels are not all whole numbers")
    elif len(rows := np.flatnonzero(~np.isin(numbers, known))):
        faults.append(
            f"{len(rows):,} label(s) are outside the mapping ({known[0]} to {known[-1]}), "
            f"the first being {numbers[rows[0]]} in row {rows[0]}"
        )
    return faults


def _whole_numbers(array: np.ndarray) -> np.ndarray | None:
    if array.dtype.kind not in "buif" or not np.isfinite(array).all() or (array % 1).any():
        return None
    return array.astype(np.int64)


def _columns(images: np.ndarray, upright: bool) -> np.ndarray:
    """One contiguous row per image. MATLAB's arrays lie the other way in memory."""
    if not upright and images.flags.c_contiguous:
        return images.reshape(-1, SIDE * SIDE)
    columns = np.empty((images.size // (SIDE * SIDE), SIDE, SIDE), np.uint8)
    for start in range(0, len(columns), _ROWS_PER_COPY):  # small pieces stay in the CPU's cache
        piece = images[start : start + _ROWS_PER_COPY].reshape(-1, SIDE, SIDE)
        columns[start : start + _ROWS_PER_COPY] = piece.swapaxes(1, 2) if upright else piece
    return columns.reshape(-1, SIDE * SIDE)

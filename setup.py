"""The dependencies, and the C kernel, which is left out without a compiler or libjpeg-turbo."""

import os
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

DEPENDENCIES = [
    "braceexpand",
    "cloudpickle",
    "deflate>=0.8,<1",
    "filelock>=3.30",
    "fsspec",
    "numpy>=1.26",
    "pillow>=11.3",
    "pyarrow>=19",
    "pycocotools>=2.0.9",
    "pyyaml>=6",
    "tokenizers>=0.21,<1",
    "torch>=2.8",
    "torchvision",
    "tqdm",
    "webdataset>=1.0",
    "xxhash",
]
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
# DuckDB releases no wheel for free-threaded Python, where pip would compile all of it. No
# environment marker tells such a Python, so pyproject.toml cannot say this.
if not FREE_THREADED:
    DEPENDENCIES.append("duckdb>=1.5")

REQUIRED = os.environ.get("WDSLOAD_REQUIRE_KERNEL", "0") not in ("", "0")
# Free-threaded Python has no stable ABI, so it gets a build for its own version.
STABLE_ABI = not FREE_THREADED
SOURCES = "wdsload/native/csrc"
HOMEBREW = ["/opt/homebrew/opt/jpeg-turbo", "/usr/local/opt/jpeg-turbo"]
PREFIXES = [path for path in HOMEBREW if sys.platform == "darwin" and os.path.isdir(path)]

kernel = Extension(
    "wdsload.native._kernel",
    sources=sorted(glob(f"{SOURCES}/*.c")),
    depends=sorted(glob(f"{SOURCES}/*.h")),
    include_dirs=[f"{prefix}/include" for prefix in PREFIXES],
    library_dirs=[f"{prefix}/lib" for prefix in PREFIXES],
    libraries=["jpeg", "m", "dl"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else [],
    # Fused multiply-adds round differently, and every processor must give the same pixels.
    extra_compile_args=[
        "-std=gnu11",
        "-O3",
        "-ffp-contract=off",
        "-fno-trapping-math",
        "-fvisibility=hidden",
    ],
    py_limited_api=STABLE_ABI,
    optional=not REQUIRED,
)

setup(
    install_requires=DEPENDENCIES,
    ext_modules=[kernel],
    exclude_package_data={"": ["*.c", "*.h", ".clang-format"]},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)

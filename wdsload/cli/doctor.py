"""`wdsload doctor`: what this machine offers the loader, and how to mend what it lacks."""

import argparse
import importlib.metadata
import os
import platform
import resource
import shutil
from typing import NamedTuple

from wdsload import __version__, native
from wdsload.cli import arguments
from wdsload.cli.terminal import byte_size, say, say_json
from wdsload.job.cores import cpu_quota, usable_cores

HELP = "Check the kernel, cores, shared memory, GPU and extras, and say how to fix each."
EXAMPLE = """
    wdsload doctor
    wdsload doctor --json
"""

_ENOUGH_SHARED_MEMORY = 1 << 30
_ENOUGH_OPEN_FILES = 1024
_EXTRAS = {
    "s3": ("s3fs", "s3:// URLs"),
    "video": ("av", "videos"),
    "audio": ("soxr", "sound"),
    "hdf5": ("h5py", "HDF5 input"),
    "matlab": ("scipy", "MATLAB input"),
    "ray": ("ray", "--ray"),
    "lightning": ("lightning", "the Lightning data module"),
    "accelerate": ("accelerate", "Accelerate's training loop"),
    "transformers": ("transformers", "Hugging Face's Trainer and processors"),
    "timm": ("timm", "timm's scripts"),
    "open-clip": ("open_clip_torch", "open_clip's scripts"),
    "nvjpeg": ("torchcodec", 'decoder="nvjpeg"'),
}


class Finding(NamedTuple):
    name: str
    status: str  # "ok", "note" (optional and absent), "warn" (slower than it could be) or "fail"
    detail: str
    fix: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    findings = [
        Finding("wdsload", "ok", f"{__version__} on {system}"),
        _kernel(),
        _cores(),
        _shared_memory(),
        _open_files(),
        *_torch_and_gpu(),
        *map(_extra, _EXTRAS),
    ]
    if args.json:
        say_json({finding.name: finding._asdict() for finding in findings})
    else:
        for finding in findings:
            say(f"{finding.status:5}{finding.name:17}{finding.detail}")
            if finding.fix:
                say(f"{'':22}fix: {finding.fix}")
    return int(any(finding.status == "fail" for finding in findings))


def _kernel() -> Finding:
    kernel = native.describe()
    if not kernel["available"]:
        cause, _, fix = kernel["why_missing"].partition(". For the fast path, ")
        return Finding("kernel", "warn", f"images go through Pillow, because {cause}", fix)
    if kernel["why_slower"]:
        cause, _, fix = kernel["why_slower"].partition(". For the fast path, ")
        return Finding("kernel", "warn", cause, fix)
    detail = f"instruction set {kernel['isa']}, libjpeg-turbo {kernel['libjpeg_turbo']}"
    return Finding("kernel", "ok", f"{detail}; decodes {', '.join(kernel['formats'])} itself")


def _cores() -> Finding:
    usable, present, quota = usable_cores(), os.cpu_count() or 1, cpu_quota(os.getpid())
    detail = f"{usable} usable of {present}"
    if quota is not None and quota < present:
        detail += f", with a CPU limit of {quota:g}"
    if usable == 1:
        fix = "ask for more cores (srun --cpus-per-task, docker run --cpus, taskset)"
        return Finding("cores", "warn", f"{detail}: loading and training take turns", fix)
    return Finding("cores", "ok", detail)


def _shared_memory() -> Finding:
    if not os.path.isdir("/dev/shm"):
        return Finding("shared memory", "ok", "not limited by a /dev/shm on this system")
    free = shutil.disk_usage("/dev/shm").free
    detail = f"{byte_size(free)} free in /dev/shm"
    if free >= _ENOUGH_SHARED_MEMORY:
        return Finding("shared memory", "ok", detail)
    detail += ": enough for wdsload, but little for torch's DataLoader and NCCL"
    return Finding("shared memory", "warn", detail, "docker run --shm-size=8g")


def _open_files() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return Finding("open files", "ok", "no limit")
    if limit < _ENOUGH_OPEN_FILES:
        return Finding("open files", "warn", f"at most {limit:,}", "ulimit -n 4096")
    return Finding("open files", "ok", f"at most {limit:,}")


def _torch_and_gpu() -> list[Finding]:
    try:
        import torch
        import torchvision
    except Exception as error:  # a torchvision built for another torch raises RuntimeError
        fix = "pip install --force-reinstall torch torchvision"
        return [Finding("torch", "fail", f"does not import: {error}", fix)]

    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
        gpu = Finding("gpu", "ok", f"{', '.join(names)} (CUDA {torch.version.cuda})")
    elif torch.version.cuda is None:
        fix = 'for load(device="cuda"), install a CUDA build of torch'
        gpu = Finding("gpu", "note", "this torch is built without CUDA", fix)
    else:
        fix = "if there is one, check nvidia-smi, CUDA_VISIBLE_DEVICES and docker run --gpus"
        gpu = Finding("gpu", "note", "torch sees no CUDA device", fix)
    versions = f"{torch.__version__}, torchvision {torchvision.__version__}"
    return [Finding("torch", "ok", versions), gpu]


def _extra(extra: str) -> Finding:
    package, purpose = _EXTRAS[extra]
    name = f"extra {extra}"
    try:
        return Finding(name, "ok", f"{package} {importlib.metadata.version(package)}")
    except importlib.metadata.PackageNotFoundError:
        detail = f"{package} is not installed; it is for {purpose}"
        return Finding(name, "note", detail, f"pip install 'wdsload[{extra}]'")

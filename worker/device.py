"""Finds the device, checks what it can run, and says how much memory it has."""

import contextlib
import importlib.util
import os
import re
from collections.abc import Iterator
from pathlib import Path

import torch

from hotloop.kernels import runtime
from hotloop.protocol.config import DeviceInfo, EngineConfig
from hotloop.protocol.errors import ConfigError, InsufficientMemoryError, in_units


def find_device(name: str) -> DeviceInfo:
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)):
        raise ConfigError(f"device={name!r} is not supported: choose auto, cpu, cuda or cuda:N")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return DeviceInfo("cpu", "the CPU", _host_memory()[1])
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if not torch.cuda.is_available() or index >= count:
        raise ConfigError(
            f"device={name!r}, but PyTorch {torch.__version__} finds {count} CUDA devices; "
            "check the driver and CUDA_VISIBLE_DEVICES, or pass device='cpu'"
        )
    gpu = torch.cuda.get_device_properties(index)
    if gpu.major < 8:
        raise ConfigError(
            f"{gpu.name} has compute capability {gpu.major}.{gpu.minor}, and Hotloop needs 8.0 "
            "(Ampere) or later; pass device='cpu' to run without it"
        )
    if importlib.util.find_spec("triton") is None:
        raise ConfigError("running on a GPU needs Triton: pip install triton")
    return DeviceInfo("cuda", gpu.name, gpu.total_memory, index)


def torch_device(info: DeviceInfo) -> torch.device:
    return torch.device("cuda", info.index) if info.kind == "cuda" else torch.device("cpu")


def model_dtype(config: EngineConfig) -> torch.dtype:
    return getattr(torch, config.dtype)


def require_fp8(device: torch.device, purpose: str) -> None:
    if (target := runtime.target_of(device)) and target.capability < 89:
        raise ConfigError(
            f"{purpose} needs a GPU of compute capability 8.9 or later, "
            f"and this one has {target.capability / 10}"
        )


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return _host_memory()[0]
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@contextlib.contextmanager
def needing(size: int, purpose: str, device: torch.device) -> Iterator[None]:
    """Turn running out of memory into an error that says how much is missing.

    Memory is checked on failure too, since another process may take some at any moment.
    """

    def shortfall(free: int) -> InsufficientMemoryError:
        missing = in_units(size - free) if size > free else "a little more"
        return InsufficientMemoryError(
            f"{purpose} needs {in_units(size)}, but only {in_units(free)} is free on {device}: "
            f"{missing} is missing"
        )

    if size > (free := free_bytes(device)):
        raise shortfall(free)
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not re.search("out of memory|ALLOC_FAILED|(can't|Unable to) allocate", str(error)):
            raise
        raise shortfall(min(free, free_bytes(device))) from error


def _host_memory() -> tuple[int, int]:
    """Available and total bytes, within a container's limit if there is one."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    with contextlib.suppress(OSError):
        if found := re.search(r"MemAvailable:\s*(\d+) kB", Path("/proc/meminfo").read_text()):
            return min(int(found[1]) * 1024, total), total
    return total, total

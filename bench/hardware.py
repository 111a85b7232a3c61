"""The device under test, and the most that it can read and compute in a second."""

import ctypes
import multiprocessing
import platform
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Device:
    kind: str
    """cpu or cuda."""
    name: str
    bytes_per_second: float
    flops: float
    """In bfloat16 on a GPU, in float32 on a CPU."""
    fp8_flops: float
    """The same as `flops` on a device with no FP8 products."""


H100 = Device("cuda", "NVIDIA H100 80GB HBM3", 3.0e12, 784e12, 1406e12)


def gpu_name() -> str | None:
    """Ask the driver for the first visible GPU, which takes neither torch nor device memory."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    gpu, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(gpu), 0)
        or driver.cuDeviceGetName(name, len(name), gpu)
    )
    return None if failed else name.value.decode()


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def find_device(kind: str) -> Device:
    """The H100's ceilings are fixed, so that results compare. Any other device's are measured."""
    if kind == "cuda" and gpu_name() == H100.name:
        return H100
    # In another process, so that this one holds no device memory while the engines run.
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, kind).result()


def _measure(kind: str) -> Device:
    import torch

    on_gpu = kind == "cuda"

    def best_seconds(work: Callable[[], object]) -> float:
        """Several calls a sample on a GPU, to hide the cost of launching and waiting."""
        calls, samples = 8 if on_gpu else 1, []
        for _ in range(8):
            start = time.perf_counter()
            for _ in range(calls):
                work()
            if on_gpu:
                torch.cuda.synchronize()
            samples.append((time.perf_counter() - start) / calls)
        return min(samples)

    memory = torch.ones(2**29 if on_gpu else 2**27, device=kind)
    bandwidth = memory.nbytes / best_seconds(memory.sum)
    n, dtype = (8192, torch.bfloat16) if on_gpu else (1536, torch.float32)
    matrix = torch.randn(n, n, device=kind, dtype=dtype)
    flops = fp8_flops = 2 * n**3 / best_seconds(lambda: matrix @ matrix.T)
    if not on_gpu:
        name = f"{cpu_name()}, threads: {torch.get_num_threads()}"
        return Device(kind, name, bandwidth, flops, flops)
    if torch.cuda.get_device_capability() >= (8, 9):
        small, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device=kind)
        seconds = best_seconds(lambda: torch._scaled_mm(small, small.T, one, one, out_dtype=dtype))
        fp8_flops = 2 * n**3 / seconds
    return Device(kind, torch.cuda.get_device_name(), bandwidth, flops, fp8_flops)

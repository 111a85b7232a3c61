"""Decides between a Triton kernel and its torch version, and launches and precompiles kernels.

This folder has no `__init__.py` on purpose. With the checkout on `sys.path`, one would shadow the
unrelated package `kernels` that transformers imports.

On Hopper and later, kernels use programmatic dependent launch (PDL): each may start while the one
before it still runs. So every kernel calls `await_previous` on every path, before it writes
anything and before it reads anything that the kernel just before it may write. Weights and the
step's tables are older than that, and may be read early.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

try:
    import triton
    import triton.language as tl
except ImportError:  # there is no Triton beyond Linux, and the torch versions need none
    from hotloop.kernels.no_triton import tl, triton

__all__ = ["tl", "triton"]


class Target(NamedTuple):
    """What choosing a kernel and its tiles depends on."""

    capability: int
    multiprocessors: int
    shared_bytes: int

    @property
    def hopper(self) -> bool:
        return self.capability >= 90


@functools.cache
def target_of(device: torch.device) -> Target | None:
    """The GPU to run Triton kernels on, or None where the torch versions run."""
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = gpu.major * 10 + gpu.minor
    return Target(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def gpu_of(tensor: torch.Tensor) -> Target:
    target = target_of(tensor.device)
    assert target is not None, "a Triton kernel was given a tensor that is not on a GPU"
    return target


def power_of_two(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def tiled(tensor: torch.Tensor, *tile: int) -> Any:
    """A descriptor through which a kernel moves whole tiles: by TMA on Hopper, else by pointers."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor.from_tensor(tensor, list(tile))


@triton.jit
def await_previous(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's results, then let the next kernel start its early part."""
    if PDL:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


_variants: ContextVar[dict[Any, Any] | None] = ContextVar("variants", default=None)


def launch(
    kernel: Any, grid: tuple[int, ...], first: torch.Tensor, *args: Any, **fixed: Any
) -> None:
    """Run a kernel. `fixed` holds its constexpr arguments and Triton's launch options."""
    pdl = gpu_of(first).hopper
    if pdl:
        fixed["launch_pdl"] = True
    if (variants := _variants.get()) is None:
        kernel.run(first, *args, grid=grid, warmup=False, PDL=pdl, **fixed)
        return
    key = (kernel, *map(_kind, (first, *args)), *fixed.items())
    if key not in variants:
        variants[key] = kernel.run(first, *args, grid=grid, warmup=True, PDL=pdl, **fixed)


@contextlib.contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Within this block `launch` runs nothing, but compiles its kernel on a pool of threads.

    The list holds the compiled kernels once the block ends.
    """
    variants: dict[Any, Any] = {}
    compiled: list[Any] = []
    token = _variants.set(variants)
    try:
        with ThreadPoolExecutor(_threads()) as pool, triton.AsyncCompileMode(pool):
            yield compiled
    finally:
        _variants.reset(token)
    compiled += [k.result() if hasattr(k, "result") else k for k in variants.values()]


def load(kernels: list[Any], device: torch.device) -> None:
    """Load compiled kernels now rather than at their first launch, which may run a C compiler."""

    launcher, distinct = triton.runtime.driver.active.launcher_cls, set(kernels)
    # These launchers only fill the cache on disk. Triton 3.6 imports each under the same module
    # name, so a thread can be handed another's.
    with ThreadPoolExecutor(_threads()) as pool:
        list(pool.map(lambda kernel: launcher(kernel.src, kernel.metadata), distinct))
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # gives this thread the device's context
        for kernel in distinct:
            _ = kernel.run


def _threads() -> int:
    return min(len(os.sched_getaffinity(0)), 16)


def _kind(argument: Any) -> Any:
    """As much of an argument as Triton may specialize a kernel on."""
    if isinstance(argument, int):
        return argument == 1, argument % 16 == 0
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16 == 0
    return type(argument)

"""Arenas: single allocations that many tensors are carved from, at addresses that never change."""

import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from hotloop.kernels import matmul_cpu, runtime
from hotloop.protocol.live import Tag
from hotloop.worker.device import needing
from hotloop.worker.live.cuda_memory import CudaRegion
from hotloop.worker.live.host_memory import HostRegion

_ALIGNMENT = 256

Use = Literal["weights", "kept", "kv_cache"]
"""What sleep does to an arena. "kept" is for weights that no trainer sends, such as a drafter's:
they sleep and wake with the model's, but are never discarded."""
Region = CudaRegion | HostRegion


class Arenas:
    """The memory that sleep gives back."""

    def __init__(self, device: torch.device, can_sleep: bool = False) -> None:
        self.device, self.can_sleep = device, can_sleep
        self._made: list[tuple[weakref.ref[Region], Use]] = []
        """Weak, so that a cache that is replaced goes with its last tensor."""
        self._pinning = ThreadPoolExecutor(1, "hotloop-pin")

    @property
    def bytes_outside_torch(self) -> int:
        """What `torch.cuda.memory_reserved` does not count."""
        return sum(len(region.tensor()) for region in self._regions(*get_args(Use)))

    def carve(self, shapes: Sequence[Tensor], purpose: str, use: Use) -> list[Tensor]:
        allocate = partial(self._reserve, use) if self.can_sleep else _allocate
        return carve(shapes, self.device, purpose, allocate)

    def prepare(self) -> None:
        """Start getting the host ready for the first sleep, on another thread."""
        for region in self._regions("kept", "weights"):
            region.prepare(self._pinning)

    def sleep(self, keep_weights: bool) -> None:
        self.prepare()  # for any arena that was made after start-up
        for use, keep in (("kv_cache", False), ("kept", True), ("weights", keep_weights)):
            for region in self._regions(use):
                region.sleep(keep)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # the activations of eager steps

    def wake(self, tag: Tag) -> None:
        """If memory runs out, it may be called again."""
        regions = self._regions("weights", "kept") if tag == "weights" else self._regions(tag)
        size = sum(region.bytes_to_wake for region in regions)
        with needing(size, f"waking {tag}", self.device):
            for region in regions:
                region.wake()

    def close(self) -> None:
        self._pinning.shutdown(cancel_futures=True)

    def _regions(self, *uses: str) -> list[Region]:
        found = (reference() for reference, use in self._made if use in uses)
        return [region for region in found if region is not None]

    def _reserve(self, use: Use, size: int, device: torch.device) -> Tensor:
        if not size:
            return _allocate(size, device)
        region: Region = CudaRegion(size, device) if device.type == "cuda" else HostRegion(size)
        self._made.append((weakref.ref(region), use))
        return region.tensor()


def carve(
    shapes: Sequence[Tensor],
    device: torch.device,
    purpose: str,
    allocate: Callable[[int, torch.device], Tensor] | None = None,
) -> list[Tensor]:
    """Uninitialized tensors like the given meta tensors, all in one allocation."""
    sizes = [runtime.round_up(like.nbytes, _ALIGNMENT) for like in shapes]
    with needing(sum(sizes), purpose, device):
        arena = (allocate or _allocate)(sum(sizes), device)
    return [
        piece[: like.nbytes].view(like.dtype).as_strided(like.shape, like.stride())
        for like, piece in zip(shapes, arena.split(sizes), strict=True)
    ]


def _allocate(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    # Unlike torch, numpy asks for huge pages, which speed up reading weights and gathering KV.
    memory = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
    return memory[-memory.data_ptr() % _ALIGNMENT :][:size]


def materialize(model: nn.Module, dtype: torch.dtype, arenas: Arenas, use: Use) -> int:
    """Give memory to a model built on the meta device, and return how many bytes it took.

    Parameters declared as float32 take the model's `dtype`. Shared ones stay shared.
    """
    buffers = list(model.buffers())
    # No trainer sends buffers, so they must outlast a sleep that discards the parameters.
    apart = buffers if arenas.can_sleep and use == "weights" else []
    planned: dict[Tensor, Tensor] = {} if apart else {buffer: buffer for buffer in buffers}
    column_major = not runtime.target_of(arenas.device) and matmul_cpu.method().column_major
    for weight in model.parameters():
        kind = dtype if weight.dtype == torch.float32 else weight.dtype
        planned[weight] = torch.empty(weight.shape, dtype=kind, device="meta")
        if weight.ndim == 2 and kind == torch.float32 and column_major:
            planned[weight] = torch.empty(weight.shape[::-1], dtype=kind, device="meta").T
    tensors = arenas.carve(list(planned.values()), "the model", use)
    tensors += arenas.carve(apart, "the model's buffers", "kept") if apart else []
    real = {
        old: nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
        for old, new in zip([*planned, *apart], tensors, strict=True)
    }
    for module in model.modules():
        held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, old in held:
            setattr(module, name, real[old])
    return sum(tensor.nbytes for tensor in tensors)

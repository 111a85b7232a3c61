"""Arenas: single allocations that many tensors are carved from, at addresses that never change."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from hotloop.kernels import runtime
from hotloop.worker.device import needing

_ALIGNMENT = 256

Use = Literal["weights", "kept", "kv_cache"]
"""What sleep does to an arena. "kept" is for weights that no trainer sends, such as a drafter's:
they sleep and wake with the model's, but are never discarded."""


class Arenas:
    """The memory that sleep gives back."""

    def __init__(self, device: torch.device, can_sleep: bool = False) -> None:
        self.device = device

    def carve(self, shapes: Sequence[Tensor], purpose: str, use: Use) -> list[Tensor]:
        return carve(shapes, self.device, purpose)


def carve(shapes: Sequence[Tensor], device: torch.device, purpose: str) -> list[Tensor]:
    """Uninitialized tensors like the given meta tensors, all in one allocation."""
    sizes = [-(-like.nbytes // _ALIGNMENT) * _ALIGNMENT for like in shapes]
    with needing(sum(sizes), purpose, device):
        arena = _allocate(sum(sizes), device)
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
    planned: dict[Tensor, Tensor] = {buffer: buffer for buffer in model.buffers()}
    for weight in model.parameters():
        kind = dtype if weight.dtype == torch.float32 else weight.dtype
        planned[weight] = torch.empty(weight.shape, dtype=kind, device="meta")
        if weight.ndim == 2 and kind == torch.float32 and not runtime.target_of(arenas.device):
            # A CPU multiplies a few tokens by a column-major matrix up to 1.5 times faster.
            planned[weight] = torch.empty(weight.shape[::-1], dtype=kind, device="meta").T
    tensors = arenas.carve(list(planned.values()), "the model", use)
    real = {
        old: nn.Parameter(new, requires_grad=False) if isinstance(old, nn.Parameter) else new
        for old, new in zip(planned, tensors, strict=True)
    }
    for module in model.modules():
        held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, old in held:
            setattr(module, name, real[old])
    return sum(tensor.nbytes for tensor in tensors)

"""int32 tables on the device, and the one upload a step that changes them."""

import math
import operator

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.inputs import scatter
from hotloop.kernels.runtime import round_up
from hotloop.worker import arena

_LEAST_UPLOAD = 1 << 18
"""Uploads share one size of pinned buffer up to here, since pinning a new one takes a while."""


class Tables:
    """Named tables in one allocation, so that a single kernel can patch them all."""

    def __init__(self, shapes: dict[str, tuple[int, ...]], device: torch.device) -> None:
        sizes = [round_up(math.prod(shape), 16) for shape in shapes.values()]
        like = torch.empty(sum(sizes), dtype=torch.int32, device="meta")
        (self._memory,) = arena.carve([like], device, "the request state")
        self._tables = {
            name: piece[: math.prod(shape)].view(shape)
            for (name, shape), piece in zip(shapes.items(), self._memory.split(sizes), strict=True)
        }
        self._destinations: list[int] = []
        self._values: list[np.ndarray] = []

    def __getitem__(self, name: str) -> Tensor:
        return self._tables[name]

    def clear(self) -> None:
        self._memory.zero_()

    def write(self, table: Tensor, index: tuple[int, ...], values: np.ndarray | list[int]) -> None:
        """Queue `values` to be laid down from `table[index]` on. Writes must not overlap."""
        offset = sum(map(operator.mul, index, table.stride()))
        self._destinations.append((table.data_ptr() - self._memory.data_ptr()) // 4 + offset)
        self._values.append(np.asarray(values, dtype=np.int32).ravel())

    def flush(self) -> None:
        """Apply the queued writes, in stream order, without waiting for the device."""
        count = len(self._values)
        header: list[int] = []
        end = 6 * count  # the header has three int64 for each write: where to, where from, how many
        for destination, values in zip(self._destinations, self._values, strict=True):
            header += (destination, end, len(values))
            end += len(values)
        # torch's pinned allocator reuses a buffer only after an event shows its copy to be done.
        on_gpu = self._memory.is_cuda
        packed = torch.empty(max(end, _LEAST_UPLOAD), dtype=torch.int32, pin_memory=on_gpu)[:end]
        pieces = [np.array(header, dtype=np.int64).view(np.int32), *self._values]
        np.concatenate(pieces, out=packed.numpy())
        self._destinations, self._values = [], []
        scatter(self._memory, packed.to(self._memory.device, non_blocking=True), count)

"""The device's adapter slots, and the parts of a model that an adapter may target."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels.lora import RANK_STEP, Deltas
from hotloop.kernels.runtime import ceil_div
from hotloop.protocol.config import LoRAConfig
from hotloop.protocol.errors import ConfigError
from hotloop.worker.arena import Arenas
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.layers import Embedding, Linear


class Target(NamedTuple):
    """One of the checkpoint's matrices."""

    place: int
    """In a slot's directory."""
    inputs: int
    width: int
    part: Linear | Embedding


class Packed(NamedTuple):
    """An adapter in the host's memory, laid out as a slot is, so that one copy moves it."""

    values: Tensor
    directory: Tensor


def padded(rank: int) -> int:
    return ceil_div(rank, RANK_STEP) * RANK_STEP


class Slots:
    def __init__(
        self, model: CausalLM, limits: LoRAConfig, dtype: torch.dtype, arenas: Arenas
    ) -> None:
        self.dtype, self.device = dtype, arenas.device
        self.targets: dict[str, Target] = {}
        """By module name, without the model's prefix."""
        owned: dict[Linear | Embedding, list[Target]] = {}
        for part in model.modules():
            if isinstance(part, Linear | Embedding):
                for name, inputs, width in _matrices(part):
                    self.targets[name] = Target(len(self.targets), inputs, width, part)
                    owned.setdefault(part, []).append(self.targets[name])

        rank = padded(limits.max_lora_rank)
        capacity = rank * sum(target.inputs + target.width for target in self.targets.values())
        shapes = [
            torch.empty(limits.max_loras, capacity, dtype=dtype, device="meta"),
            torch.empty(limits.max_loras, len(self.targets), 2, dtype=torch.int32, device="meta"),
        ]
        purpose = f"max_loras={limits.max_loras} adapters of rank {limits.max_lora_rank}"
        self._pool, self._directory = arenas.carve(shapes, purpose, "kept")
        self._directory.zero_()
        self.deltas = {part: self._deltas(targets, rank) for part, targets in owned.items()}

    def pack(self, pairs: dict[str, tuple[Tensor, Tensor, float]]) -> Packed:
        """pairs: each target's A [rank, inputs], B [width, rank] and scale. Any thread may call."""
        size = sum(padded(len(a)) * (a.shape[1] + len(b)) for a, b, _ in pairs.values())
        packed = Packed(
            self._zeros(size, self.dtype), self._zeros(2 * len(self.targets), torch.int32)
        )
        places, start = packed.directory.view(-1, 2).numpy(), 0
        for name, (a, b, scale) in pairs.items():
            rank = padded(len(a))
            places[self.targets[name].place] = start // RANK_STEP, rank
            for matrix in (a, b.T.float() * scale):
                room = packed.values[start : (start := start + rank * matrix.shape[1])]
                room.view(rank, -1)[: len(matrix)] = matrix
        return packed

    def fill(self, slot: int, packed: Packed) -> None:
        """In stream order, without waiting. Torch keeps pinned memory until its copy is done."""
        self._pool[slot, : len(packed.values)].copy_(packed.values, non_blocking=True)
        self._directory[slot].view(-1).copy_(packed.directory, non_blocking=True)

    def _zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        if self.device.type != "cuda":
            return torch.zeros(size, dtype=dtype)
        with torch.cuda.device(self.device):  # a new thread's device is the first GPU
            return torch.zeros(size, dtype=dtype, pin_memory=True)

    def _deltas(self, targets: list[Target], rank: int) -> Deltas:
        widths, first = tuple(target.width for target in targets), targets[0]
        if len(set(widths[1:])) > 1:
            raise ConfigError(f"enable_lora does not support a product of widths {widths}")
        directory = self._directory[:, first.place : first.place + len(targets)]
        return Deltas(self._pool, directory, first.inputs, widths, rank)


def _matrices(part: Linear | Embedding) -> list[tuple[str, int, int]]:
    """Each one's name, inputs and outputs."""
    rows, columns = part.weight.shape
    if isinstance(part, Embedding):
        return [(part.name.removesuffix(".weight"), rows, columns)]
    return [(name, columns, width) for name, width in part.sources.items()]

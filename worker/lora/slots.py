"""The device's adapter slots, and the parts of a model that an adapter may target."""

from collections.abc import Iterator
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
from hotloop.worker.models.slots import Cut


class Target(NamedTuple):
    """One of the checkpoint's matrices."""

    inputs: int
    width: int
    """Of the whole matrix."""
    is_table: bool
    part: Linear | Embedding | None = None
    """Unless another stage has it."""
    place: int = 0
    """In a slot's directory."""
    cut: Cut | None = None

    @property
    def shape(self) -> list[int]:
        return [self.inputs, self.width] if self.is_table else [self.width, self.inputs]

    def pieces(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's A [rank, inputs] and B [width, rank].

        The one on the side that is not cut stays whole, so adapters need no collectives.
        """
        if self.cut is None:
            return a, b
        if self.is_table or self.cut.axis:
            return self.cut.take(a, 1), b
        return a, self.cut.take(b)


class _Matrix(NamedTuple):
    part: Linear | Embedding
    name: str
    inputs: int
    width: int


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
        self.targets = {
            each.name: Target(each.inputs, each.width, isinstance(each.part, Embedding))
            for each in _matrices(model.whole)
        }
        """The whole model's, by module name without the model's prefix."""
        held = list(_matrices(model))
        owned: dict[Linear | Embedding, list[_Matrix]] = {}
        for place, (part, name, *_) in enumerate(held):
            cut = model.cuts.get(f"{name}.weight")
            self.targets[name] = self.targets[name]._replace(part=part, place=place, cut=cut)
            owned.setdefault(part, []).append(held[place])

        rank = padded(limits.max_lora_rank)
        capacity = rank * sum(each.inputs + each.width for each in held)
        shapes = [
            torch.empty(limits.max_loras, capacity, dtype=dtype, device="meta"),
            torch.empty(limits.max_loras, len(held), 2, dtype=torch.int32, device="meta"),
        ]
        purpose = f"max_loras={limits.max_loras} adapters of rank {limits.max_lora_rank}"
        self._pool, self._directory = arenas.carve(shapes, purpose, "kept")
        self._directory.zero_()
        self.deltas = {part: self._deltas(stack, rank) for part, stack in owned.items()}

    def pack(self, pairs: dict[str, tuple[Tensor, Tensor, float]]) -> Packed:
        """pairs: each target's A [rank, inputs], B [width, rank] and scale. Any thread may call."""
        pairs = {
            name: (*self.targets[name].pieces(a, b), scale)
            for name, (a, b, scale) in pairs.items()
            if self.targets[name].part is not None
        }
        size = sum(padded(len(a)) * (a.shape[1] + len(b)) for a, b, _ in pairs.values())
        packed = Packed(
            self._zeros(size, self.dtype), self._zeros(2 * self._directory.shape[1], torch.int32)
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

    def _deltas(self, stack: list[_Matrix], rank: int) -> Deltas:
        widths, first = tuple(each.width for each in stack), self.targets[stack[0].name].place
        if len(set(widths[1:])) > 1:
            raise ConfigError(f"enable_lora does not support a product of widths {widths}")
        directory = self._directory[:, first : first + len(stack)]
        return Deltas(self._pool, directory, stack[0].inputs, widths, rank)


def _matrices(model: CausalLM) -> Iterator[_Matrix]:
    """A head that is tied to the embedding has no tensor of its own, but may have an adapter."""
    for part in model.modules():
        if isinstance(part, Embedding):
            yield _Matrix(part, part.name.removesuffix(".weight"), *part.weight.shape)
        elif isinstance(part, Linear):
            for name, width in part.sources.items():
                yield _Matrix(part, name, part.weight.shape[1], width)

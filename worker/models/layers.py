"""The layers that models are composed of. Each knows which checkpoint tensors it is made from."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hotloop.kernels.linear import linear
from hotloop.kernels.operands import Norm, Stream, Weight
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.models.slots import Slot


class Split(NamedTuple):
    """How ranks may share a product. An axis is runs of equal units, and each run is shared out."""

    axis: int
    runs: tuple[int, ...]


def by_outputs(*runs: int) -> Split:
    """runs: the numbers of heads or channels, in the order that they are stacked."""
    return Split(0, runs)


def by_inputs(units: int) -> Split:
    """For a product that goes into the stream, where the ranks' results are summed."""
    return Split(1, (units,))


def placeholder(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    if math.prod(shape) >= 2**48:  # well before torch's count of its bytes overflows
        raise CheckpointError(f"config.json implies a tensor of shape {list(shape)}")
    return nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


class Loadable(nn.Module):
    def slots(self) -> Iterator[Slot]:
        raise NotImplementedError


class Embedding(Loadable):
    def __init__(self, source: str, count: int, width: int) -> None:
        super().__init__()
        self.name = f"{source}.weight"
        self.weight = placeholder(count, width)

    def slots(self) -> Iterator[Slot]:
        yield Slot(self.name, self.weight)

    def look_up(self, ids: Tensor) -> Tensor:
        """As `Linear.product`."""
        return self.weight.index_select(0, ids)

    def forward(self, ids: Tensor) -> Tensor:
        return self.look_up(ids)


class Normalization(Loadable):
    """RMSNorm or, if `centered`, LayerNorm. It runs as part of the product that reads it."""

    def __init__(self, source: str, width: int, eps: float, centered: bool = False) -> None:
        super().__init__()
        self.source, self.eps, self.shifted = source, eps, False
        self.weight = placeholder(width)
        self.bias = placeholder(width) if centered else None

    def slots(self) -> Iterator[Slot]:
        yield Slot(f"{self.source}.weight", self.weight)
        if self.bias is not None:
            yield Slot(f"{self.source}.bias", self.bias)

    @cached_property
    def operand(self) -> Norm:
        return Norm(self.weight, self.eps, self.bias, self.shifted)


class Linear(Loadable):
    """One product, made by stacking the checkpoint's `sources` (name: output channels)."""

    scales: Tensor | None

    def __init__(
        self,
        inputs: int,
        sources: dict[str, int],
        bias: bool = False,
        gated: bool = False,
        stored_transposed: bool = False,
        split: Split | None = None,
    ) -> None:
        super().__init__()
        self.sources, self.gated, self.stored_transposed = sources, gated, stored_transposed
        self.split, self.fixed_order, self.gelu = split, False, False
        self.tied = False
        """Its weight is the embedding's, and so has no slot here."""
        self.adds_bias = True
        """Of the ranks whose results are summed, only one does."""
        self.weight = placeholder(sum(sources.values()), inputs)
        self.bias = placeholder(sum(sources.values())) if bias else None
        self.register_buffer("scales", None)

    def slots(self) -> Iterator[Slot]:
        if self.tied:
            return
        start = 0
        for source, outputs in self.sources.items():
            rows = slice(start, start + outputs)
            start += outputs
            scales = None if self.scales is None else self.scales[:, rows]
            yield Slot(f"{source}.weight", self.weight[rows], scales, self.stored_transposed)
            if self.bias is not None:
                yield Slot(f"{source}.bias", self.bias[rows])

    @cached_property
    def operand(self) -> Weight:
        bias = self.bias if self.adds_bias else None
        return Weight(self.weight, bias, self.scales, self.gated, self.fixed_order, self.gelu)

    def product(
        self,
        x: Stream,
        norm: Normalization | None = None,
        into: Stream | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """This rank's own work. LoRA wraps it, and tensor parallelism wraps `forward`."""
        return linear(x, self.operand, norm.operand if norm else None, into, dtype)

    def forward(self, *operands: Any, **named: Any) -> Tensor:
        return self.product(*operands, **named)

"""The layers that models are composed of. Each knows which checkpoint tensors it is made from."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hotloop.kernels.linear import linear
from hotloop.kernels.operands import Norm, Stream, Weight


class Slot(NamedTuple):
    """Where one checkpoint tensor goes."""

    name: str
    values: Tensor
    scales: Tensor | None = None
    """If `values` is FP8."""
    transposed: bool = False
    """The checkpoint holds the transpose of `values`."""


def placeholder(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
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

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)


class Normalization(Loadable):
    """RMSNorm or, if `centered`, LayerNorm. It runs as part of the product that reads it."""

    def __init__(self, source: str, width: int, eps: float, centered: bool = False) -> None:
        super().__init__()
        self.source, self.eps = source, eps
        self.weight = placeholder(width)
        self.bias = placeholder(width) if centered else None

    def slots(self) -> Iterator[Slot]:
        yield Slot(f"{self.source}.weight", self.weight)
        if self.bias is not None:
            yield Slot(f"{self.source}.bias", self.bias)

    @cached_property
    def operand(self) -> Norm:
        return Norm(self.weight, self.eps, self.bias)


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
    ) -> None:
        super().__init__()
        self.sources, self.gated, self.stored_transposed = sources, gated, stored_transposed
        self.fixed_order = False
        self.weight = placeholder(sum(sources.values()), inputs)
        self.bias = placeholder(sum(sources.values())) if bias else None
        self.register_buffer("scales", None)

    def slots(self) -> Iterator[Slot]:
        start = 0
        for source, outputs in self.sources.items():
            rows = slice(start, start := start + outputs)
            scales = None if self.scales is None else self.scales[:, rows]
            yield Slot(f"{source}.weight", self.weight[rows], scales, self.stored_transposed)
            if self.bias is not None:
                yield Slot(f"{source}.bias", self.bias[rows])

    @cached_property
    def operand(self) -> Weight:
        return Weight(self.weight, self.bias, self.scales, self.gated, self.fixed_order)

    def forward(
        self,
        x: Stream,
        norm: Normalization | None = None,
        into: Stream | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        return linear(x, self.operand, norm.operand if norm else None, into, dtype)

"""The operands that the normalization and matrix kernels share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SCALE_BLOCK = 128
"""Input channels under one scale of a block-scaled FP8 weight."""


class Norm(NamedTuple):
    """RMSNorm or, with a bias, LayerNorm."""

    gain: Tensor
    eps: float
    bias: Tensor | None = None
    shifted: bool = False
    """The factor is 1 + gain, which 16 bits would round."""

    @property
    def factor(self) -> Tensor:
        """float32"""
        return self.gain.float() + 1 if self.shifted else self.gain.float()


class Weight(NamedTuple):
    values: Tensor
    """[outputs, inputs]. If `gated`, the gate's rows and then as many up rows."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """For FP8 values, float32 [1, outputs] or [inputs / SCALE_BLOCK, outputs]."""
    gated: bool = False
    """The result is silu(gate) * up."""
    fixed_order: bool = False
    """Sum in an order that does not depend on the batch."""
    gelu: bool = False
    """If `gated`, GELU (its tanh form) takes the place of silu."""
    packed: object = None
    """On a CPU, a copy of the values and the bias from `matmul_cpu.pack`."""

    @property
    def width(self) -> int:
        """Columns of the result."""
        return self.values.shape[0] // (2 if self.gated else 1)

    @property
    def block_scaled(self) -> bool:
        return self.scales is not None and self.scales.shape[0] > 1


class Rows(NamedTuple):
    """The input of a matrix product."""

    values: Tensor
    """[tokens, inputs]"""
    scales: Tensor | None = None
    """For FP8 values, float32 [tokens]."""


@dataclass(slots=True)
class Stream:
    """The residual stream, updated in place.

    A product that was split along its inputs leaves its parts in `pending`. The next norm adds
    them as it reads, which saves a launch.
    """

    values: Tensor
    """[tokens, hidden]"""
    pending: Tensor | None = None
    """[parts, tokens, hidden], in float32 or the type of `values`."""
    marks: Tensor | None = None
    """int32 [tokens], negative for padding, which is then sent to no expert."""
    pending_norm: Norm | None = None
    """An RMSNorm for the next product's result to pass first. That result is then left pending."""

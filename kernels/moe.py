"""Runs each token through its experts, and picks the kernels for that by shape."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels.linear import linear_torch
from hotloop.kernels.moe_route import ABSENT, Routes
from hotloop.kernels.operands import Stream, Weight


class ExpertWeights(NamedTuple):
    """A SwiGLU MLP in each slot."""

    gate_up: Tensor
    """[slots, 2 * inner, hidden]: the gate's rows and then as many up rows."""
    down: Tensor
    """[slots, hidden, inner]"""
    gate_up_scales: Tensor | None
    """For FP8 values, float32 [slots, ...], and for each slot as `Weight.scales`."""
    down_scales: Tensor | None
    choices: int
    """How many experts the router chooses among. It tells how many tokens a slot can expect."""
    fixed_order: bool = False

    def of(self, slot: int) -> tuple[Weight, Weight]:
        first, second = (s if s is None else s[slot] for s in self[2:4])
        return Weight(self.gate_up[slot], None, first, True), Weight(self.down[slot], None, second)


def run_experts(
    x: Tensor, routes: Routes, experts: ExpertWeights, into: Stream | None = None
) -> Tensor:
    """The weighted sum of each token's experts' outputs. Ids are slots, or `ABSENT` for nothing.

    x: [tokens, hidden], contiguous, as is the result. With `into`, which has nothing pending,
    the result is added to that stream instead, and is to be read only from there.
    """
    return run_experts_torch(x, routes, experts, into)


def run_experts_torch(
    x: Tensor, routes: Routes, experts: ExpertWeights, into: Stream | None
) -> Tensor:
    tokens, top_k = routes.ids.shape
    ids, order = routes.ids.flatten().sort(stable=True)
    slots, counts = (each.tolist() for each in ids.unique_consecutive(return_counts=True))
    # Summed in the order of a token's choices, the result is the same whichever slots they have.
    parts = x.new_zeros(tokens * top_k, x.shape[1])
    for slot, pairs in zip(slots, order.split(counts), strict=True):
        if slot != ABSENT:
            gate_up, down = experts.of(slot)
            inner = linear_torch(Stream(x[pairs // top_k]), gate_up, None, None, x.dtype)
            y = linear_torch(Stream(inner), down, None, None, torch.float32)
            parts[pairs] = (y * routes.weights.flatten()[pairs, None]).to(x.dtype)
    total = parts.view(tokens, top_k, x.shape[1]).sum(1, dtype=torch.float32)
    return into.values.add_(total) if into else total.to(x.dtype)

"""Runs each token through its experts, and picks the kernels for that by shape."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import moe_tiles, runtime
from hotloop.kernels.linear import linear_torch
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.moe_grouped import GroupedTiles, grouped
from hotloop.kernels.moe_matvec import down_matvec, gate_up_matvec
from hotloop.kernels.moe_route import ABSENT, Routes
from hotloop.kernels.moe_sort import sort_triton
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Rows, Stream, Weight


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
    if not (target := runtime.target_of(x.device)):
        return run_experts_torch(x, routes, experts, into)
    stream = into or Stream(torch.zeros_like(x))
    run_experts_triton(x, routes, experts, stream, tiles_for(routes, experts, target))
    return stream.values if into or stream.pending is None else add_norm(stream, None).values


def tiles_for(routes: Routes, experts: ExpertWeights, target: runtime.Target) -> moe_tiles.Tiles:
    tokens, top_k = routes.ids.shape
    products = (
        _product(experts.gate_up, experts.gate_up_scales, gated=True),
        _product(experts.down, experts.down_scales, gated=False),
    )
    return moe_tiles.choose(
        runtime.power_of_two(tokens), top_k, experts.choices, products, experts.fixed_order, target
    )


def _product(weight: Tensor, scales: Tensor | None, gated: bool) -> moe_tiles.Product:
    blocks = scales is not None and scales.shape[1] > 1
    return moe_tiles.Product(weight.shape[2], weight.element_size(), gated, blocks)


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


def run_experts_triton(
    x: Tensor, routes: Routes, experts: ExpertWeights, into: Stream, tiles: moe_tiles.Tiles
) -> None:
    assert into.pending is None
    gate_up, down = (experts.gate_up, experts.gate_up_scales), (experts.down, experts.down_scales)
    match tiles:
        case (MatvecTiles() as first, MatvecTiles() as second):
            inner = gate_up_matvec(x, routes.ids, *gate_up, first)
            down_matvec(inner, routes, *down, into.values, second)
        case (GroupedTiles() as first, GroupedTiles() as second):
            (tokens, top_k), (slots, hidden, width) = routes.ids.shape, experts.down.shape
            order = sort_triton(routes.ids, slots, first.tokens)
            inner = x.new_empty(tokens, top_k, width)
            grouped(_rows(x, experts), order, *gate_up, None, inner, first)
            into.pending = x.new_empty(top_k, tokens, hidden)
            rows = _rows(inner.view(-1, width), experts)
            grouped(rows, order, *down, routes.weights, into.pending, second)


def _rows(x: Tensor, experts: ExpertWeights) -> Rows:
    return Rows(x) if experts.down_scales is None else add_norm(Stream(x), None, quantize=True)

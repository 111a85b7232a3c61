"""Routing: from a router's logits to each token's experts and their weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton

ABSENT = -1
"""In place of an id: the expert is on another rank, or the token is padding."""

_LOWEST = -1e38
"""What NaN counts as. It is above minus infinity, which marks the experts already chosen."""


class Routes(NamedTuple):
    """Both are contiguous and [tokens, top_k], with a token's best expert first."""

    weights: Tensor
    """float32"""
    ids: Tensor
    """int32"""


def route(logits: Tensor, top_k: int, renormalize: bool, marks: Tensor | None = None) -> Routes:
    """The softmax's `top_k` largest values, scaled to sum to one if `renormalize`.

    logits: float32 [tokens, experts]. marks: int32 [tokens], negative for padding.
    Of equal logits the first wins. A token's ids are distinct experts even if its logits are NaN.
    """
    version = route_triton if runtime.target_of(logits.device) else route_torch
    return version(logits, top_k, renormalize, marks)


def route_torch(logits: Tensor, top_k: int, renormalize: bool, marks: Tensor | None) -> Routes:
    ranked, ids = logits.where(logits > _LOWEST, _LOWEST).sort(dim=1, descending=True, stable=True)
    weights = (ranked[:, :top_k] if renormalize else ranked).softmax(1)[:, :top_k]
    ids = ids[:, :top_k].int()
    if marks is not None:
        padding = marks[:, None] < 0
        weights, ids = weights.masked_fill(padding, 0), ids.masked_fill(padding, ABSENT)
    return Routes(weights.contiguous(), ids.contiguous())


def route_triton(logits: Tensor, top_k: int, renormalize: bool, marks: Tensor | None) -> Routes:
    tokens, experts = logits.shape
    weights = logits.new_empty(tokens, top_k)
    ids = torch.empty_like(weights, dtype=torch.int32)
    # A flag, not a variant: warm-up never sees the last layer cut down to tokens without marks.
    marked = int(marks is not None)
    runtime.launch(
        _route,
        (tokens,),
        *(logits, ids if marks is None else marks, weights, ids, marked),
        EXPERTS=experts,
        TOP_K=top_k,
        RENORMALIZE=renormalize,
        LOWEST=_LOWEST,
        BLOCK=runtime.power_of_two(experts),
        num_warps=1,
    )
    return Routes(weights, ids)


@triton.jit(do_not_specialize=["marked"], do_not_specialize_on_alignment=["marks"])
def _route(
    logits: tl.tensor, marks: tl.tensor, weights: tl.tensor, ids: tl.tensor, marked: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr, LOWEST: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, BLOCK)
    await_previous(PDL)
    real = tl.load(marks + token, marked != 0, 0) >= 0
    x = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, 0.0)
    x = tl.where(expert < EXPERTS, tl.where(x > LOWEST, x, LOWEST), float("-inf"))
    shares = tl.exp(x - tl.max(x))

    place = tl.full((BLOCK,), TOP_K, tl.int32)
    for choice in tl.static_range(TOP_K):
        best = expert == tl.argmax(x, 0, tie_break_left=True)
        place = tl.where(best, choice, place)
        x = tl.where(best, float("-inf"), x)
    chosen = place < TOP_K
    if RENORMALIZE:
        shares = tl.where(chosen, shares, 0.0)
    tl.store(weights + token * TOP_K + place, tl.where(real, shares / tl.sum(shares), 0.0), chosen)
    tl.store(ids + token * TOP_K + place, tl.where(real, expert, -1), chosen)

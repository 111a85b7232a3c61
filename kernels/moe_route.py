"""Routing: from a router's logits to each token's experts and their weights."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

ABSENT = -1
"""In place of an id: the expert is on another rank, or the token is padding."""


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
    return route_torch(logits, top_k, renormalize, marks)


def route_torch(logits: Tensor, top_k: int, renormalize: bool, marks: Tensor | None) -> Routes:
    logits = logits.masked_fill(logits.isnan(), -torch.inf)
    ranked, ids = logits.sort(dim=1, descending=True, stable=True)
    weights = (ranked[:, :top_k] if renormalize else ranked).softmax(1)[:, :top_k]
    ids = ids[:, :top_k].int()
    if marks is not None:
        padding = marks[:, None] < 0
        weights, ids = weights.masked_fill(padding, 0), ids.masked_fill(padding, ABSENT)
    return Routes(weights.contiguous(), ids.contiguous())

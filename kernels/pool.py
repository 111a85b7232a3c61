"""Pooling: folds each request's hidden states into one vector, a chunk of its prompt at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton

SPAN_FIELDS = 6
"""A span is: its row, its first token in the batch, its number of tokens, 1 if the row's total
goes on from an earlier chunk or else 0, its first token's weight, and a float32 scale's bits."""

_TOKENS = 32
_COLUMNS = 128


def pool(states: Tensor, spans: Tensor, totals: Tensor, largest: bool, weighted: bool) -> Tensor:
    """Add each span of `states` [tokens, width] to its row of `totals` [rows, width], in float32.

    spans: int32 [count, SPAN_FIELDS]. largest: keep the maximum in place of the sum. weighted: each
    token weighs one more than the last. Returns the scaled totals, float32 [count, width].
    """
    version = pool_triton if runtime.target_of(states.device) else pool_torch
    return version(states, spans, totals, largest, weighted)


def pool_torch(
    states: Tensor, spans: Tensor, totals: Tensor, largest: bool, weighted: bool
) -> Tensor:
    for row, first, count, goes_on, weight, _ in spans.tolist():
        if not goes_on:
            totals[row] = -torch.inf if largest else 0
        x = states[first : first + count].float()
        if weighted:
            x = x * torch.arange(weight, weight + count, device=x.device)[:, None]
        if count:
            totals[row] = totals[row].maximum(x.amax(0)) if largest else totals[row] + x.sum(0)
    return totals[spans[:, 0]] * spans[:, -1:].view(torch.float32)


def pool_triton(
    states: Tensor, spans: Tensor, totals: Tensor, largest: bool, weighted: bool
) -> Tensor:
    count, width = spans.shape[0], states.shape[1]
    out = totals.new_empty(count, width)
    runtime.launch(
        _pool,
        (count, runtime.ceil_div(width, _COLUMNS)),
        *(states, spans, totals, out),
        WIDTH=width,
        FIELDS=SPAN_FIELDS,
        LARGEST=largest,
        WEIGHTED=weighted,
        TOKENS=_TOKENS,
        COLUMNS=_COLUMNS,
    )
    return out


@triton.jit
def _pool(
    states: tl.tensor, spans: tl.tensor, totals: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, FIELDS: tl.constexpr, LARGEST: tl.constexpr, WEIGHTED: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    index = tl.program_id(0).to(tl.int64)
    span = spans + index * FIELDS
    row, first, count = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    goes_on, weight = tl.load(span + 3), tl.load(span + 4)
    scale = tl.load(span + 5).to(tl.float32, bitcast=True)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    nothing = float("-inf") if LARGEST else 0.0

    total = tl.load(totals + row * WIDTH + column, column < WIDTH * goes_on, nothing)
    for start in range(0, count, TOKENS):
        i = start + tl.arange(0, TOKENS)
        at = (first + i).to(tl.int64)[:, None] * WIDTH + column[None, :]
        x = tl.load(states + at, (i < count)[:, None] & inside[None, :], nothing).to(tl.float32)
        if WEIGHTED:
            x *= (weight + i).to(tl.float32)[:, None]
        if LARGEST:
            total = tl.maximum(total, tl.max(x, 0))
        else:
            total += tl.sum(x, 0)
    tl.debug_barrier()  # every warp has read the earlier total
    tl.store(totals + row * WIDTH + column, total, inside)
    tl.store(out + index * WIDTH + column, total * scale, inside)

"""min-p, top-k and top-p, in that order, as one number a row: the least logit that stays.

Tokens that tie with the last one kept are kept too.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import row_state as col
from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState, float_param, int_param
from hotloop.kernels.runtime import await_previous, tl, triton

_FIRST_LOOK = 1024
"""How many of the largest logits the torch version sorts before it sorts them all."""


def find_cutoffs(logits: Tensor, rows: Tensor, state: RowState) -> Tensor:
    """logits: float32 [batch, vocabulary], before temperature. Returns [batch]; -inf keeps all."""
    version = find_cutoffs_triton if runtime.target_of(logits.device) else find_cutoffs_torch
    return version(logits, rows, state)


def find_cutoffs_torch(logits: Tensor, rows: Tensor, state: RowState) -> Tensor:
    cutoffs = logits.new_full((logits.shape[0],), -torch.inf)
    k, p = state.ints(rows, col.TOP_K), state.floats(rows, col.TOP_P)
    (limited,) = ((k > 0) | (p < 1) | (state.floats(rows, col.MIN_P) > 0)).nonzero(as_tuple=True)
    if not len(limited):
        return cutoffs
    x, rows = logits[limited].nan_to_num(-torch.inf, neginf=-torch.inf), rows[limited]
    k, p = k[limited, None].long(), p[limited, None]
    temperature = state.floats(rows, col.TEMPERATURE)[:, None]
    for size in (min(max(_FIRST_LOOK, int(k.max())), x.shape[1]), x.shape[1]):
        top = x.topk(size).values
        peak = top[:, :1]
        cut = peak + temperature * state.floats(rows, col.MIN_P)[:, None].log()
        cut = torch.where(k > 0, cut.maximum(top.gather(1, (k - 1).clamp(min=0))), cut)
        total = (((x - peak) / temperature).exp() * (x >= cut)).sum(1, keepdim=True)
        too_few = (((top - peak) / temperature).exp().cumsum(1) < p * total).sum(1, keepdim=True)
        if ((too_few < size) | (p == 1)).all():
            break
    nucleus = top.gather(1, too_few.clamp(max=size - 1))
    cutoffs[limited] = torch.where(p < 1, cut.maximum(nucleus), cut)[:, 0]
    return cutoffs


def find_cutoffs_triton(logits: Tensor, rows: Tensor, state: RowState) -> Tensor:
    batch, vocab = logits.shape
    cutoffs = logits.new_empty(batch)
    runtime.launch(
        _find_cutoffs,
        (batch,),
        *(logits, rows, state.params, cutoffs),
        VOCAB=vocab,
        LANES=2048,
        num_warps=16,
    )
    return cutoffs


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _to_order(x: tl.tensor) -> tl.tensor:
    return _flip(x.to(tl.int32, bitcast=True)).to(tl.int64)


@triton.jit
def _from_order(order: tl.tensor) -> tl.tensor:
    return _flip(order.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _load(logits: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    x = tl.load(logits + token, token < VOCAB, float("-inf"))
    return tl.where(x == x, x, float("-inf"))


@triton.jit
def _weigh(x: tl.tensor, peak: tl.tensor, sharpness: tl.tensor) -> tl.tensor:
    """exp((x - peak) * sharpness). With a sharpness of 0, every unmasked token counts 1."""
    return tl.where(x > float("-inf"), tl.exp((tl.maximum(x, -3e38) - peak) * sharpness), 0.0)


@triton.jit
def _scan(
    logits: tl.tensor, sharpness: tl.tensor, VOCAB: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """One pass over a row, in which each lane keeps its four largest logits and its mass."""
    first = tl.full((LANES,), float("-inf"), tl.float32)
    second, third, fourth = first, first, first
    mass = tl.zeros((LANES,), tl.float32)
    for start in tl.range(0, VOCAB, LANES, num_stages=6):
        x = _load(logits, start + tl.arange(0, LANES), VOCAB)
        top, x = tl.maximum(first, x), tl.minimum(first, x)
        lesser = _weigh(x, tl.maximum(top, -3e38), sharpness)
        mass = tl.where(top > first, mass * lesser + 1, mass + lesser)
        first = top
        second, x = tl.maximum(second, x), tl.minimum(second, x)
        third, x = tl.maximum(third, x), tl.minimum(third, x)
        fourth = tl.maximum(fourth, x)
    peak = tl.maximum(tl.max(first), -3e38)
    kept = tl.join(tl.join(first, second), tl.join(third, fourth)).reshape(4 * LANES)
    return kept, tl.max(fourth), peak, tl.sum(mass * _weigh(first, peak, sharpness))


@triton.jit
def _weight_from(
    logits: tl.tensor, bounds: tl.tensor, peak: tl.tensor, sharpness: tl.tensor,
    VOCAB: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each of a few bounds, the weight of the row's logits at or above it."""
    sums = tl.zeros((bounds.shape[0], LANES), tl.float32)
    for start in tl.range(0, VOCAB, LANES, num_stages=4):
        x = _load(logits, start + tl.arange(0, LANES)[None, :], VOCAB)
        sums += tl.where(x >= bounds[:, None], _weigh(x, peak, sharpness), 0.0)
    return tl.sum(sums, 1)


@triton.jit
def _threshold(
    logits: tl.tensor, kept: tl.tensor, spill: tl.tensor, floor: tl.tensor, peak: tl.tensor,
    sharpness: tl.tensor, wanted: tl.tensor,
    VOCAB: tl.constexpr, LANES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The largest t >= floor at which the logits >= t weigh at least `wanted`; or else floor.

    Every logit above `spill` is in `kept`, so an answer from there up needs no further reading.
    """
    weights = _weigh(kept, peak, sharpness)
    low, high = _to_order(floor), _to_order(peak)
    while low < high:
        middle = (low + high + 1) >> 1
        enough = tl.sum(tl.where(kept >= _from_order(middle), weights, 0.0)) >= wanted
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)

    high = _to_order(spill)
    while low < high:  # a flat distribution: search the row itself, eight bounds to a pass
        tried = low + ((high - low) * (tl.arange(0, 8) + 1) + 8) // 9
        passed = _weight_from(logits, _from_order(tried), peak, sharpness, VOCAB, LANES) >= wanted
        low, high = tl.max(tl.where(passed, tried, low)), tl.min(tl.where(passed, high, tried - 1))
    return _from_order(low)


@triton.jit
def _find_cutoffs(
    logits: tl.tensor, rows: tl.tensor, row_params: tl.tensor, cutoffs: tl.tensor,
    VOCAB: tl.constexpr, LANES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    row = tl.load(rows + tl.program_id(0))
    top_k = int_param(row_params, row, col.TOP_K)
    top_p, min_p = float_param(row_params, row, col.TOP_P), float_param(row_params, row, col.MIN_P)
    cut = tl.full((), float("-inf"), tl.float32)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        temperature = float_param(row_params, row, col.TEMPERATURE)
        sharpness = 1 / temperature
        kept, spill, peak, mass = _scan(logits, sharpness, VOCAB, LANES)
        if min_p > 0:
            cut = tl.minimum(peak + temperature * tl.log(min_p), peak)
        if top_k > 0:
            cut = _threshold(logits, kept, spill, cut, peak, 0.0, top_k, VOCAB, LANES)
        if top_p < 1:
            if cut > spill:
                mass = tl.sum(tl.where(kept >= cut, _weigh(kept, peak, sharpness), 0.0))
            elif cut > float("-inf"):
                bound = tl.full((1,), 0.0, tl.float32) + cut
                mass = tl.sum(_weight_from(logits, bound, peak, sharpness, VOCAB, LANES))
            cut = _threshold(logits, kept, spill, cut, peak, sharpness, top_p * mass, VOCAB, LANES)
    tl.store(cutoffs + tl.program_id(0), cut)

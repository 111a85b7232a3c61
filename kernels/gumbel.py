"""Gumbel-max sampling, with noise that is a hash of (seed, position, token id).

There is no generator state, so a draw is the same in any batch, after preemption and on a restart.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import row_state as col
from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState, float_param, int_param, position_of
from hotloop.kernels.runtime import await_previous, tl, triton

_TILE = 4096
# The multipliers of MurmurHash3's finalizer.
_FIRST = tl.constexpr(0x85EBCA6B)
_SECOND = tl.constexpr(0xC2B2AE35)
_BELOW_ONE = tl.constexpr(1 - 2**-24)


def sample(
    logits: Tensor,
    cutoffs: Tensor,
    rows: Tensor,
    state: RowState,
    out: Tensor,
    behind: Tensor | None = None,
) -> None:
    """Draw a token for each row into out [batch], and append it to the row's tokens.

    Where every logit is masked or NaN, `out` gets -1 and the row gets a harmless 0, since its
    next step may already be planned.
    """
    version = sample_triton if runtime.target_of(logits.device) else sample_torch
    version(logits, cutoffs, rows, state, out, behind)


def sample_torch(
    logits: Tensor,
    cutoffs: Tensor,
    rows: Tensor,
    state: RowState,
    out: Tensor,
    behind: Tensor | None = None,
) -> None:
    positions, temperature = state.positions(rows, behind), state.floats(rows, col.TEMPERATURE)
    scores = torch.where(logits >= cutoffs[:, None], logits, -torch.inf)
    (hot,) = temperature.nonzero(as_tuple=True)
    if len(hot):
        seeds = (state.ints(rows[hot], column) for column in (col.SEED_LOW, col.SEED_HIGH))
        noise = noise_torch(*seeds, positions=positions[hot], vocab=logits.shape[1])
        scores[hot] = noise.addcdiv_(scores[hot], temperature[hot, None])
    best, token = scores.max(1)
    out.copy_(torch.where(best > -torch.inf, token, -1))
    state.tokens[rows, positions] = out.clamp(min=0)


def noise_torch(*seed: Tensor, positions: Tensor, vocab: int) -> Tensor:
    """seed: its low and high words, int32 [batch]. Returns float32 [batch, vocab]."""
    low, high = seed
    inner = _mix_torch(low ^ _mix_torch(positions + _mix_torch(high + 1)))
    outer = _mix_torch(high + _mix_torch(positions ^ _mix_torch(low + 2)))
    token = torch.arange(vocab, dtype=torch.int32, device=positions.device)
    bits = _mix_torch(_mix_torch(token ^ inner[:, None]).add_(outer[:, None]))
    uniform = bits.bitwise_and_(0x7FFFFFFF).float().add_(0.5).mul_(2**-31)
    return uniform.clamp_(max=_BELOW_ONE.value).neg_().log1p_().neg_().log_().neg_()


def _mix_torch(x: Tensor) -> Tensor:
    """In place. int32 wraps as uint32 does, but its shifts copy the sign, so they are masked."""
    for shift, factor in ((16, _FIRST.value), (13, _SECOND.value), (16, None)):
        x ^= (x >> shift).bitwise_and_((1 << 32 - shift) - 1)
        if factor:
            x *= factor - 2**32
    return x


def sample_triton(
    logits: Tensor,
    cutoffs: Tensor,
    rows: Tensor,
    state: RowState,
    out: Tensor,
    behind: Tensor | None = None,
) -> None:
    batch, vocab = logits.shape
    tiles = runtime.ceil_div(vocab, _TILE)
    scores, winners = logits.new_empty((batch, tiles)), rows.new_empty((batch, tiles))
    runtime.launch(
        _best_of_tile,
        (tiles, batch),
        *(logits, cutoffs, rows, state.params, state.computed, behind, scores, winners),
        VOCAB=vocab,
        TILE=_TILE,
        COMPILED=logits.is_cuda,
        num_warps=8,
    )
    runtime.launch(
        _commit,
        (batch,),
        *(scores, winners, rows, state.computed, behind, state.tokens, out),
        state.tokens.stride(0),
        TILES=tiles,
        BLOCK=runtime.power_of_two(tiles),
        num_warps=1,
    )


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * tl.full((), _FIRST, tl.uint32)
    x = (x ^ x >> 13) * tl.full((), _SECOND, tl.uint32)
    return x ^ x >> 16


@triton.jit
def _log(x: tl.tensor, COMPILED: tl.constexpr) -> tl.tensor:
    """One instruction, good to 4e-7. `tl.log` takes dozens, but Triton's interpreter has it."""
    if COMPILED:
        y = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
        y *= 0.6931471805599453
    else:
        y = tl.log(x)
    return y


@triton.jit
def _noise(
    low: tl.tensor, high: tl.tensor, position: tl.tensor, token: tl.tensor, COMPILED: tl.constexpr
) -> tl.tensor:
    inner = _mix(low ^ _mix(position + _mix(high + 1)))
    outer = _mix(high + _mix(position ^ _mix(low + 2)))
    bits = _mix(_mix(token ^ inner) + outer) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2**-31, _BELOW_ONE)
    # An unlikely token wins only when u is tiny. There floats are dense but 1 - u would round,
    # so -log(1 - u) comes from its series.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -_log(tl.where(u < 1 / 32, series, -_log(1 - u, COMPILED)), COMPILED)


@triton.jit
def _best_of_tile(
    logits: tl.tensor, cutoffs: tl.tensor, rows: tl.tensor, row_params: tl.tensor,
    computed: tl.tensor, behind: tl.tensor, scores: tl.tensor, winners: tl.tensor,
    VOCAB: tl.constexpr, TILE: tl.constexpr, COMPILED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    entry = tl.program_id(1)
    token = tl.program_id(0) * TILE + tl.arange(0, TILE)
    x = tl.load(logits + entry.to(tl.int64) * VOCAB + token, token < VOCAB, float("-inf"))
    x = tl.where(x >= tl.load(cutoffs + entry), x, float("-inf"))
    row = tl.load(rows + entry)
    temperature = float_param(row_params, row, col.TEMPERATURE)
    if temperature > 0:
        low = int_param(row_params, row, col.SEED_LOW).to(tl.uint32)
        high = int_param(row_params, row, col.SEED_HIGH).to(tl.uint32)
        position = position_of(computed, row, behind, entry).to(tl.uint32)
        x = x * (1 / temperature) + _noise(low, high, position, token.to(tl.uint32), COMPILED)
    best = tl.max(x)
    at = entry * tl.num_programs(0) + tl.program_id(0)
    tl.store(scores + at, best)
    tl.store(winners + at, tl.min(tl.where(x == best, token, VOCAB)))


@triton.jit
def _commit(
    scores: tl.tensor, winners: tl.tensor, rows: tl.tensor, computed: tl.tensor, behind: tl.tensor,
    tokens: tl.tensor, out: tl.tensor, token_stride: tl.tensor,
    TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    entry = tl.program_id(0)
    row = tl.load(rows + entry).to(tl.int64)
    position = position_of(computed, row, behind, entry)
    await_previous(PDL)
    tile = tl.arange(0, BLOCK)
    score = tl.load(scores + entry * TILES + tile, tile < TILES, float("-inf"))
    winner = tl.load(winners + entry * TILES + tile, tile < TILES, 0)
    best = tl.max(score)
    token = tl.where(best > float("-inf"), tl.min(tl.where(score == best, winner, 2**30)), -1)
    tl.store(out + entry, token)
    tl.store(tokens + row * token_stride + position, tl.maximum(token, 0))

"""Prompt lookup: drafts are what followed the row's last few tokens when they occurred before."""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState
from hotloop.kernels.runtime import await_previous, tl, triton


def look_up(rows: Tensor, state: RowState, out: Tensor, shortest: int, longest: int) -> None:
    """Write drafts after each row's newest token, and to out [rows, drafts].

    The longest match wins, and then the latest. Where its continuation reaches the end of the row
    it starts again. So with no match at all, the drafts repeat the newest token.
    """
    version = look_up_triton if runtime.target_of(rows.device) else look_up_torch
    version(rows, state, out, shortest, longest)


def look_up_torch(rows: Tensor, state: RowState, out: Tensor, shortest: int, longest: int) -> None:
    newest = state.computed[rows].long()[:, None]
    ends = torch.arange(int(newest.max()), device=rows.device)
    tokens = state.tokens[rows, : len(ends) + 1]
    matching, lengths = ends < newest, torch.zeros_like(tokens[:, :-1])
    for back in range(longest):
        wanted = tokens.gather(1, (newest - back).clamp(min=0))
        matching &= (ends >= back) & (tokens[:, :-1].roll(back, 1) == wanted)
        lengths += matching
    scores = torch.where(lengths >= shortest, lengths.long() << 32 | ends, -1).amax(1, True)
    end = torch.where(scores >= 0, scores & 0xFFFFFFFF, newest - 1)
    ahead = torch.arange(out.shape[1], device=rows.device)
    out.copy_(tokens.gather(1, end + 1 + ahead % (newest - end)))
    state.tokens[rows[:, None], newest + 1 + ahead] = out


def look_up_triton(rows: Tensor, state: RowState, out: Tensor, shortest: int, longest: int) -> None:
    runtime.launch(
        _look_up,
        (len(rows),),
        *(rows, state.computed, state.tokens, out, state.tokens.stride(0)),
        SHORTEST=shortest,
        LONGEST=longest,
        DRAFTS=out.shape[1],
        AHEAD=runtime.power_of_two(out.shape[1]),
        BLOCK=4096,
        num_warps=16,
    )


@triton.jit
def _look_up(
    rows: tl.tensor, computed: tl.tensor, tokens: tl.tensor, out: tl.tensor,
    token_stride: tl.tensor,
    SHORTEST: tl.constexpr, LONGEST: tl.constexpr, DRAFTS: tl.constexpr, AHEAD: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    tokens += row * token_stride
    newest = tl.load(computed + row)
    best = tl.full((BLOCK,), -1, tl.int64)
    for start in range(0, newest, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        matching, lengths = ends < newest, tl.zeros((BLOCK,), tl.int64)
        for back in tl.static_range(LONGEST):
            wanted = tl.load(tokens + newest - back, newest >= back, 0)
            matching &= (
                tl.load(tokens + ends - back, (ends >= back) & (ends < newest), -1) == wanted
            )
            lengths += matching.to(tl.int64)
        best = tl.maximum(best, tl.where(lengths >= SHORTEST, lengths << 32 | ends, -1))
    score = tl.max(best)
    end = tl.where(score >= 0, score.to(tl.int32), newest - 1)
    ahead = tl.arange(0, AHEAD)
    drafts = tl.load(tokens + end + 1 + ahead % (newest - end))
    tl.store(tokens + newest + 1 + ahead, drafts, ahead < DRAFTS)
    tl.store(out + tl.program_id(0) * DRAFTS + ahead, drafts, ahead < DRAFTS)

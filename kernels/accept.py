"""Verification: a draft is accepted while it equals what the model drew in its place."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton

_REJECTED = tl.constexpr(-2)


class Draws(NamedTuple):
    """int32 [draws]. A row's draws are neighbours, in the order of their positions."""

    tokens: Tensor
    """What was drawn, or -1 where nothing could be."""
    rows: Tensor
    behind: Tensor
    """How many draws of its row follow each."""
    fed: Tensor
    """The index in the batch of the token before each, which is a draft for all but the first."""


def accept(draws: Draws, ids: Tensor, computed: Tensor, rejected: Tensor, most: int) -> None:
    """Mark the draws that followed a wrong draft with -2, and take them back from `computed`.

    ids: the batch's. rejected: [rows], set to the number of marks. most: drafts of one row.
    A draw that failed after a draft is marked too. The next step will try it again as a first.
    """
    version = accept_triton if runtime.target_of(ids.device) else accept_torch
    version(draws, ids, computed, rejected, most)


def accept_torch(draws: Draws, ids: Tensor, computed: Tensor, rejected: Tensor, most: int) -> None:
    tokens, rows, behind, fed = draws
    last = behind == 0
    first = last.roll(1)
    wrong = ~first & ((ids[fed] != tokens.roll(1)) | (tokens < 0))
    so_far = wrong.cumsum(0)
    marked = so_far > (so_far * first).cummax(0).values
    tokens[marked] = _REJECTED.value
    rejected[rows[last]] = 0
    rejected.index_add_(0, rows, marked.int())
    computed.index_add_(0, rows, -marked.int())


def accept_triton(draws: Draws, ids: Tensor, computed: Tensor, rejected: Tensor, most: int) -> None:
    runtime.launch(
        _accept,
        (len(draws.tokens),),
        *(*draws, ids, computed, rejected),
        BLOCK=runtime.power_of_two(most + 1),
        num_warps=1,
    )


@triton.jit
def _accept(
    tokens: tl.tensor, rows: tl.tensor, behind: tl.tensor, fed: tl.tensor, ids: tl.tensor,
    computed: tl.tensor, rejected: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The program of a row's last draw looks back over the others."""
    await_previous(PDL)
    last = tl.program_id(0)
    if tl.load(behind + last) == 0:
        back = tl.arange(0, BLOCK)
        draw = last - back
        follows_draft = tl.load(behind + draw - 1, draw > 0, 0) == back + 1
        draft = tl.load(ids + tl.load(fed + draw, follows_draft, 0))
        wrong = draft != tl.load(tokens + draw - 1, follows_draft, 0)
        wrong |= tl.load(tokens + draw, follows_draft, 0) < 0
        count = tl.max(tl.where(follows_draft & wrong, back + 1, 0))
        row = tl.load(rows + last)
        kept = tl.load(computed + row) - count
        tl.debug_barrier()
        tl.store(tokens + draw, _REJECTED, back < count)
        tl.store(computed + row, kept)
        tl.store(rejected + row, count)

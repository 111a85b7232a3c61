"""Repetition, frequency and presence penalties, counted afresh from each row's tokens.

No count outlives a step, so nothing has to be restored after preemption.
"""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import row_state as col
from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState, float_param, int_param, position_of
from hotloop.kernels.runtime import await_previous, tl, triton

_IN_PROMPT = tl.constexpr(1 << 30)


def penalty_scratch(max_batch: int, vocab: int, device: torch.device) -> Tensor:
    """Token counts for each program of the kernel, zero between launches."""
    programs = min(max_batch, 128) if runtime.target_of(device) else 0
    return torch.zeros((programs, vocab), dtype=torch.int32, device=device)


def apply_penalties(
    logits: Tensor, rows: Tensor, state: RowState, scratch: Tensor, behind: Tensor | None = None
) -> None:
    """Edit float32 logits [batch, vocabulary] in place.

    The repetition penalty counts the prompt too; the other two count only generated tokens.
    """
    if runtime.target_of(logits.device):
        apply_penalties_triton(logits, rows, state, scratch, behind)
    else:
        apply_penalties_torch(logits, rows, state, behind)


def apply_penalties_torch(
    logits: Tensor, rows: Tensor, state: RowState, behind: Tensor | None = None
) -> None:
    columns = (col.REPETITION_PENALTY, col.FREQUENCY_PENALTY, col.PRESENCE_PENALTY)
    repetition, frequency, presence = (state.floats(rows, column) for column in columns)
    penalized = (repetition != 1) | (frequency != 0) | (presence != 0)
    lengths = state.positions(rows, behind) * penalized
    if not (longest := int(lengths.max())):
        return
    known = torch.arange(longest, device=logits.device) < lengths[:, None]
    entry, position = known.nonzero(as_tuple=True)
    generated = position >= state.ints(rows, col.PROMPT_LEN)[entry]
    cells = entry * logits.shape[1] + state.tokens[rows[entry], position]
    cells, which = cells.unique(return_inverse=True)
    counts = torch.zeros_like(cells).index_add_(0, which, generated.long())
    entry, x = cells // logits.shape[1], logits.view(-1)[cells]
    x = torch.where(x > 0, x / repetition[entry], x * repetition[entry])
    logits.view(-1)[cells] = x - frequency[entry] * counts - presence[entry] * (counts > 0)


def apply_penalties_triton(
    logits: Tensor, rows: Tensor, state: RowState, scratch: Tensor, behind: Tensor | None = None
) -> None:
    batch, vocab = logits.shape
    runtime.launch(
        _apply_penalties,
        (min(batch, scratch.shape[0]),),
        *(logits, rows, state.params, state.computed, behind, state.tokens, scratch),
        *(state.tokens.stride(0), batch),
        VOCAB=vocab,
        BLOCK=1024,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["batch"])
def _apply_penalties(
    logits: tl.tensor, rows: tl.tensor, row_params: tl.tensor, computed: tl.tensor,
    behind: tl.tensor, tokens: tl.tensor, scratch: tl.tensor, token_stride: tl.tensor,
    batch: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    tallies = scratch + tl.program_id(0).to(tl.int64) * VOCAB
    for entry in range(tl.program_id(0), batch, tl.num_programs(0)):
        row = tl.load(rows + entry).to(tl.int64)
        repetition = float_param(row_params, row, col.REPETITION_PENALTY)
        frequency = float_param(row_params, row, col.FREQUENCY_PENALTY)
        presence = float_param(row_params, row, col.PRESENCE_PENALTY)
        if (repetition != 1) | (frequency != 0) | (presence != 0):
            history = tokens + row * token_stride
            length = position_of(computed, row, behind, entry)
            prompt_len = int_param(row_params, row, col.PROMPT_LEN)
            for start in range(0, length, BLOCK):
                i = start + tl.arange(0, BLOCK)
                tally = tallies + tl.load(history + i, i < length, 0)
                tl.atomic_or(tally, _IN_PROMPT, i < prompt_len, sem="relaxed")
                tl.atomic_add(tally, 1, (i >= prompt_len) & (i < length), sem="acq_rel")
            tl.debug_barrier()

            # Of a token's occurrences exactly one takes its tally, and leaves zero for next time.
            for start in range(0, length, BLOCK):
                i = start + tl.arange(0, BLOCK)
                token = tl.load(history + i, i < length, 0)
                zero = tl.zeros_like(token)
                taken = tl.atomic_xchg(tallies + token, zero, i < length, sem="acq_rel")
                mine = (i < length) & (taken != 0)
                count = taken & (_IN_PROMPT - 1)
                at = logits + tl.cast(entry, tl.int64) * VOCAB + token
                x = tl.load(at, mine, 0.0)
                x = tl.where(x > 0, x / repetition, x * repetition)
                tl.store(at, x - frequency * count - tl.where(count > 0, presence, 0.0), mine)
            tl.debug_barrier()

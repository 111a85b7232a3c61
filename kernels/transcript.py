"""Whisper's rules for the next token, worked out from a row's tokens alone.

- A prompt that stops after the start or the language is completed: with the likeliest language,
  <|transcribe|> and <|notimestamps|>.
- The checkpoint's suppressed tokens are never drawn, and some others not as the first.
- Without <|notimestamps|>, each segment lies between two timestamps, time never runs backwards,
  and a timestamp comes when all of them together are likelier than any other token.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import row_state as col
from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState, int_param, position_of
from hotloop.kernels.runtime import await_previous, tl, triton

NEVER, NOT_FIRST = 1, 2


class Marks(NamedTuple):
    """Token ids. Text comes before `end`, and timestamps after `untimed`."""

    end: int
    start: int
    languages_end: int
    """The languages lie between `start` and this. It is 0 if the model is told no language."""
    transcribe: int
    untimed: int
    latest_opening: int
    """The last timestamp that a transcript may begin with."""


def apply_transcript_rules(
    logits: Tensor, rows: Tensor, state: RowState, behind: Tensor | None, bans: Tensor, marks: Marks
) -> None:
    """Edit float32 logits [batch, vocabulary] in place. bans: int8 [vocabulary], as above."""
    on_triton = runtime.target_of(logits.device)
    (rules_triton if on_triton else rules_torch)(logits, rows, state, behind, bans, marks)


def rules_torch(
    logits: Tensor, rows: Tensor, state: RowState, behind: Tensor | None, bans: Tensor, marks: Marks
) -> None:
    lengths, prompts = state.positions(rows, behind), state.ints(rows, col.PROMPT_LEN)
    for scores, row, length, prompt in zip(logits, rows, lengths, prompts.tolist(), strict=True):
        tokens = state.tokens[row, :length].tolist()
        places = (i for i, t in enumerate(tokens[:prompt]) if marks.end < t <= marks.untimed)
        at = max(places, default=-1)
        mark = tokens[at] if at >= 0 else marks.untimed
        owed = 0
        if at == prompt - 1 and mark < marks.languages_end:
            owed = 3 if mark == marks.start else 2
        if (left := prompt + owed - len(tokens)) > 0:
            low = (marks.untimed, marks.transcribe, marks.start + 1)[min(left, 3) - 1]
            scores[:low] = scores[marks.languages_end if left == 3 else low + 1 :] = -torch.inf
            continue
        scores.masked_fill_(bans == NEVER if left else bans != 0, -torch.inf)
        if mark != marks.untimed and not owed:
            _keep_time(scores, tokens[at + 1 :], marks)


def _keep_time(scores: Tensor, said: list[int], marks: Marks) -> None:
    first = marks.untimed + 1
    scores[marks.untimed] = -torch.inf
    if not said:
        scores[:first] = scores[marks.latest_opening + 1 :] = -torch.inf
    elif said[-1] < first:
        scores[first : max(said) + 1] = -torch.inf
    elif len(said) == 1 or said[-2] >= first:  # it opened a segment
        scores[first:] = -torch.inf
    else:
        scores[: marks.end] = scores[first : max(said)] = -torch.inf
    if scores[first:].logsumexp(0) > scores[:first].max():
        scores[:first] = -torch.inf


def rules_triton(
    logits: Tensor, rows: Tensor, state: RowState, behind: Tensor | None, bans: Tensor, marks: Marks
) -> None:
    runtime.launch(
        _rules,
        (logits.shape[0],),
        *(logits, rows, state.params, state.computed, behind, state.tokens, bans),
        state.tokens.stride(0),
        **{name.upper(): token for name, token in marks._asdict().items()},
        NEVER=NEVER,
        VOCAB=logits.shape[1],
        CONTEXT=runtime.power_of_two(state.tokens.shape[1]),
        BLOCK=min(runtime.power_of_two(logits.shape[1]), 4096),
        num_warps=8,
    )


@triton.jit
def _rules(
    logits: tl.tensor, rows: tl.tensor, row_params: tl.tensor, computed: tl.tensor,
    behind: tl.tensor, tokens: tl.tensor, bans: tl.tensor, token_stride: tl.tensor,
    END: tl.constexpr, START: tl.constexpr, LANGUAGES_END: tl.constexpr, TRANSCRIBE: tl.constexpr,
    UNTIMED: tl.constexpr, LATEST_OPENING: tl.constexpr, NEVER: tl.constexpr, VOCAB: tl.constexpr,
    CONTEXT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    length = position_of(computed, row, behind, tl.program_id(0))
    prompt = int_param(row_params, row, col.PROMPT_LEN)
    tokens += row * token_stride
    i = tl.arange(0, CONTEXT)
    known = tl.load(tokens + i, i < length, 0)
    at = tl.max(tl.where((i < prompt) & (known > END) & (known <= UNTIMED), i, -1))
    mark = tl.load(tokens + at, at >= 0, UNTIMED)
    owed = tl.where((at == prompt - 1) & (mark < LANGUAGES_END), tl.where(mark == START, 3, 2), 0)
    left = prompt + owed - length
    timed = (mark != UNTIMED) & (owed == 0)

    # What may come is [low, high), less [UNTIMED, earliest) and the bans in force.
    said = length - at - 1
    stamped = tl.load(tokens + length - 1, said > 0, 0) > UNTIMED
    closed = stamped & (tl.load(tokens + length - 2, said > 1, VOCAB) <= UNTIMED)
    earliest = tl.max(tl.where(i > at, known, 0)) + tl.where(closed, 0, 1)
    earliest = tl.where(timed, tl.maximum(earliest, UNTIMED + 1), 0)
    in_force = tl.where(left < 0, NEVER, tl.where(left == 0, -1, 0))
    low = tl.where(timed, tl.where(said == 0, UNTIMED + 1, tl.where(closed, END, 0)), 0)
    high = tl.where(timed & (said == 0), LATEST_OPENING + 1, VOCAB)
    high = tl.where(timed & stamped & (closed == 0), UNTIMED, high)
    if left > 0:
        low = tl.where(left == 3, START + 1, tl.where(left == 2, TRANSCRIBE, UNTIMED))
        high = tl.where(left == 3, LANGUAGES_END, low + 1)

    best_other = tl.full((BLOCK,), float("-inf"), tl.float32)
    peak = tl.full((BLOCK,), -1e30, tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        ban = tl.load(bans + token, token < VOCAB, 0)
        out = (token < low) | (token >= high)
        out |= ((ban & in_force) != 0) | ((token >= UNTIMED) & (token < earliest))
        score = tl.load(logits + token, (token < VOCAB) & (out == 0), float("-inf"))
        tl.store(logits + token, float("-inf"), (token < VOCAB) & out)
        best_other = tl.maximum(best_other, tl.where(token > UNTIMED, float("-inf"), score))
        score = tl.where(token > UNTIMED, score, float("-inf"))
        new_peak = tl.maximum(peak, score)
        mass, peak = mass * tl.exp(peak - new_peak) + tl.exp(score - new_peak), new_peak
    top = tl.max(peak)
    total = tl.sum(mass * tl.exp(peak - top))
    if timed & (total > 0) & (top + tl.log(tl.maximum(total, 1e-30)) > tl.max(best_other)):
        for start in range(0, UNTIMED + 1, BLOCK):
            token = start + tl.arange(0, BLOCK)
            tl.store(logits + token, float("-inf"), token <= UNTIMED)

"""Applies each request's allowed tokens and rules (see `row_state`) to its logits."""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import row_state as col
from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState, int_param, position_of
from hotloop.kernels.runtime import await_previous, tl, triton


def apply_rules(
    logits: Tensor,
    rows: Tensor,
    state: RowState,
    behind: Tensor | None = None,
    grammars: bool = True,
) -> None:
    """Edit float32 logits [batch, vocabulary] in place. rows: [batch].

    A drafter goes without `grammars`, whose masks for its positions do not exist yet.
    """
    version = apply_rules_triton if runtime.target_of(logits.device) else apply_rules_torch
    version(logits, rows, state, behind, grammars)


def apply_rules_torch(
    logits: Tensor,
    rows: Tensor,
    state: RowState,
    behind: Tensor | None = None,
    grammars: bool = True,
) -> None:
    device = logits.device
    kinds = state.ints(rows, col.HAS_ALLOWED)
    (limited,) = (kinds if grammars else kinds == col.ONE_MASK.value).nonzero(as_tuple=True)
    if len(limited):
        # A byte of the mask looks up the ceilings of eight logits, far faster than shifting bits.
        bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
        ceilings = torch.where(bits == 1, torch.inf, -torch.inf)
        for entry in limited.tolist():
            plane = 0 if behind is None or kinds[entry] == col.ONE_MASK.value else behind[entry]
            octets = state.allowed[rows[entry], plane].view(torch.uint8).int()
            logits[entry].clamp_(max=ceilings.index_select(0, octets).view(-1)[: logits.shape[1]])

    counts = state.ints(rows, col.NUM_RULES)
    if not (most := int(counts.max())):
        return
    entry, index = (torch.arange(most, device=device) < counts[:, None]).nonzero(as_tuple=True)
    row = rows[entry]
    fields = torch.arange(col.RULE_FIELDS.value, device=device)[:, None]
    token, bias, until, start, size = state.rules[row, index * len(fields) + fields]
    length = state.positions(rows, behind)[entry]
    active = (length < until) & (size <= length - state.ints(row, col.PROMPT_LEN))
    for i in range(int(size.max())):
        compared = active & (i < size)
        expected = state.rule_prefixes[row, (start + i) * compared]
        active &= ~compared | (expected == state.tokens[row, (length - size + i) * compared])
    edits = bias.view(torch.float32)[active]
    logits.index_put_((entry[active], token[active].long()), edits, accumulate=True)


def apply_rules_triton(
    logits: Tensor,
    rows: Tensor,
    state: RowState,
    behind: Tensor | None = None,
    grammars: bool = True,
) -> None:
    tables = (state.tokens, state.rules, state.rule_prefixes, state.allowed)
    runtime.launch(
        _apply_rules,
        (logits.shape[0],),
        *(logits, rows, state.params, state.computed, behind, *tables),
        *(table.stride(0) for table in tables),
        PLANE_STRIDE=state.allowed.stride(1),
        GRAMMARS=grammars,
        VOCAB=logits.shape[1],
        BLOCK=2048,
        RULE_BLOCK=256,
        num_warps=8,
    )


@triton.jit
def _apply_rules(
    logits: tl.tensor, rows: tl.tensor, row_params: tl.tensor, computed: tl.tensor,
    behind: tl.tensor, tokens: tl.tensor, rules: tl.tensor, prefixes: tl.tensor, allowed: tl.tensor,
    token_stride: tl.tensor, rule_stride: tl.tensor, prefix_stride: tl.tensor,
    allowed_stride: tl.tensor, PLANE_STRIDE: tl.constexpr, GRAMMARS: tl.constexpr,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, RULE_BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    logits += tl.program_id(0).to(tl.int64) * VOCAB
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)

    # The two stages need no barrier: a masked logit is -inf whether a bias comes before or after.
    kind = int_param(row_params, row, col.HAS_ALLOWED)
    if behind is not None:
        allowed += tl.load(behind + tl.program_id(0), kind == col.MASK_PER_DRAW, 0) * PLANE_STRIDE
    if not GRAMMARS:
        kind = tl.where(kind == col.MASK_PER_DRAW, 0, kind)
    if kind != 0:
        for start in range(0, VOCAB, BLOCK):
            token = start + tl.arange(0, BLOCK)
            word = tl.load(allowed + row * allowed_stride + token // 32, token < VOCAB, -1)
            tl.store(logits + token, float("-inf"), (word >> (token % 32) & 1) == 0)

    count = int_param(row_params, row, col.NUM_RULES)
    length = position_of(computed, row, behind, tl.program_id(0))
    generated = length - int_param(row_params, row, col.PROMPT_LEN)
    for start in range(0, count, RULE_BLOCK):
        index = start + tl.arange(0, RULE_BLOCK)
        rule = rules + row * rule_stride + index * col.RULE_FIELDS
        size = tl.load(rule + col.RULE_PREFIX_LEN, index < count, 0)
        active = (length < tl.load(rule + col.RULE_UNTIL, index < count, 0)) & (size <= generated)
        prefix = prefixes + row * prefix_stride + tl.load(rule + col.RULE_PREFIX_START, active, 0)
        recent = tokens + row * token_stride + length - size
        for i in range(tl.max(tl.where(active, size, 0))):
            compared = active & (i < size)
            active &= tl.load(prefix + i, compared, 0) == tl.load(recent + i, compared, 0)
        bias = tl.load(rule + col.RULE_BIAS, active, 0).to(tl.float32, bitcast=True)
        target = tl.load(rule + col.RULE_TOKEN, active, 0)
        tl.atomic_add(logits + target, bias, active, sem="relaxed")

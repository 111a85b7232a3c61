"""The layout of the per-request tables that live on the device. A request owns one row of each."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels.runtime import tl, triton

# Columns of `RowState.params`. The first six hold the bits of a float32.
TEMPERATURE = tl.constexpr(0)
"""0 for greedy decoding."""
TOP_P = tl.constexpr(1)
MIN_P = tl.constexpr(2)
REPETITION_PENALTY = tl.constexpr(3)
FREQUENCY_PENALTY = tl.constexpr(4)
PRESENCE_PENALTY = tl.constexpr(5)
TOP_K = tl.constexpr(6)
"""0 keeps every token."""
SEED_LOW = tl.constexpr(7)
SEED_HIGH = tl.constexpr(8)
PROMPT_LEN = tl.constexpr(9)
NUM_RULES = tl.constexpr(10)
HAS_ALLOWED = tl.constexpr(11)
"""0, ONE_MASK or MASK_PER_DRAW."""
NUM_PARAMS = tl.constexpr(12)

ONE_MASK = tl.constexpr(1)
MASK_PER_DRAW = tl.constexpr(2)

# A rule adds a bias to one token's logit, while the row is shorter than UNTIL and its generated
# tokens end with a prefix (often empty). Logit biases, min_tokens and bad words are all rules.
RULE_TOKEN = tl.constexpr(0)
RULE_BIAS = tl.constexpr(1)
RULE_UNTIL = tl.constexpr(2)
RULE_PREFIX_START = tl.constexpr(3)
RULE_PREFIX_LEN = tl.constexpr(4)
RULE_FIELDS = tl.constexpr(5)


class RowState(NamedTuple):
    """All int32. Row strides are multiples of 16, so that they never call for a new variant."""

    tokens: Tensor
    """[rows, context]"""
    computed: Tensor
    """[rows]: tokens whose KV is cached. Also the position of a step's last draw for the row."""
    block_tables: Tensor
    """[groups, rows, blocks of a row]"""
    params: Tensor
    """[rows, NUM_PARAMS]"""
    rules: Tensor
    """[rows, most rules * RULE_FIELDS]"""
    rule_prefixes: Tensor
    """[rows, most prefix tokens]"""
    allowed: Tensor
    """[rows, 1 + most drafts, vocabulary / 32]: a bit for each token. Grammars rewrite it."""

    def positions(self, rows: Tensor, behind: Tensor | None) -> Tensor:
        """Of the tokens to be drawn. behind: with drafts, how many draws of its row follow each."""
        return self.computed[rows] if behind is None else self.computed[rows] - behind

    def ints(self, rows: Tensor, column: tl.constexpr) -> Tensor:
        return self.params[rows, column.value]

    def floats(self, rows: Tensor, column: tl.constexpr) -> Tensor:
        return self.params.view(torch.float32)[rows, column.value]


@triton.jit
def position_of(
    computed: tl.tensor, row: tl.tensor, behind: tl.tensor, entry: tl.tensor
) -> tl.tensor:
    position = tl.load(computed + row)
    if behind is not None:
        position -= tl.load(behind + entry)
    return position


@triton.jit
def int_param(row_params: tl.tensor, row: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(row_params + row * NUM_PARAMS + COLUMN)


@triton.jit
def float_param(row_params: tl.tensor, row: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(row_params + row * NUM_PARAMS + COLUMN).to(tl.float32, bitcast=True)

"""Input preparation: applying a step's changes to the device tables, and building its tokens."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.row_state import RowState
from hotloop.kernels.runtime import await_previous, tl, triton

_BLOCK = 1024


class TokenInputs(NamedTuple):
    """int32, one element for each token of the batch."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    """[groups, tokens]: where each token's KV goes, or -1 for padding."""


def scatter(tables: Tensor, packed: Tensor, count: int) -> None:
    """Copy `count` segments of `packed` into `tables`. Both are flat and int32.

    `packed` starts with an int64 triple for each segment: destination, source and length.
    """
    version = scatter_triton if runtime.target_of(tables.device) else scatter_torch
    version(tables, packed, count)


def scatter_torch(tables: Tensor, packed: Tensor, count: int) -> None:
    to, source, lengths = packed[: 6 * count].view(torch.int64).view(count, 3).T
    segment, offset = _spread(lengths)
    tables[to[segment] + offset] = packed[source[segment] + offset]


def scatter_triton(tables: Tensor, packed: Tensor, count: int) -> None:
    runtime.launch(_scatter, (count,), tables, packed, BLOCK=_BLOCK)


@triton.jit
def _scatter(tables: tl.tensor, packed: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr) -> None:
    await_previous(PDL)
    segment = packed.to(tl.pointer_type(tl.int64)) + tl.program_id(0) * 3
    to, source, length = tl.load(segment), tl.load(segment + 1), tl.load(segment + 2)
    for start in range(0, length.to(tl.int32), BLOCK):
        i = start + tl.arange(0, BLOCK)
        tl.store(tables + to + i, tl.load(packed + source + i, i < length), i < length)


def prepare(
    state: RowState, block_sizes: Tensor, entries: Tensor, out: TokenInputs, lag: int = 0
) -> None:
    """Fill `out` for a batch, and advance each of its rows' `computed`.

    block_sizes: [groups]. entries: [count, 3], each a row (-1 for padding), the index of its
    first token in the batch, and its number of tokens. lag: how far a token's position and slot
    are before its place in the row, for drafters that pair it with the previous hidden state.
    """
    version = prepare_triton if runtime.target_of(entries.device) else prepare_torch
    version(state, block_sizes, entries, out, lag)


def prepare_torch(
    state: RowState, block_sizes: Tensor, entries: Tensor, out: TokenInputs, lag: int = 0
) -> None:
    rows, firsts, counts = entries.T
    entry, offset = _spread(counts)
    row, at = rows[entry], firsts[entry] + offset
    real = row >= 0
    positions = (state.computed[row] + offset.int() - lag) * real
    out.ids[at] = state.tokens[row, positions + lag] * real
    out.positions[at] = positions
    for group, size in enumerate(block_sizes.tolist()):
        slots = state.block_tables[group, row, positions // size] * size + positions % size
        out.slots[group, at] = torch.where(real, slots, -1)
    state.computed[rows[rows >= 0]] += counts[rows >= 0]


def prepare_triton(
    state: RowState, block_sizes: Tensor, entries: Tensor, out: TokenInputs, lag: int = 0
) -> None:
    tables = state.block_tables
    runtime.launch(
        _prepare,
        (entries.shape[0],),
        *(entries, state.tokens, state.computed, tables, block_sizes, *out),
        *(state.tokens.stride(0), tables.stride(0), tables.stride(1), out.slots.stride(0)),
        GROUPS=tables.shape[0],
        LAG=lag,
        BLOCK=_BLOCK,
    )


@triton.jit
def _prepare(
    entries: tl.tensor, tokens: tl.tensor, computed: tl.tensor, block_tables: tl.tensor,
    block_sizes: tl.tensor, ids: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    token_stride: tl.tensor, group_stride: tl.tensor, table_stride: tl.tensor,
    slot_stride: tl.tensor,
    GROUPS: tl.constexpr, LAG: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    entry = entries + tl.program_id(0) * 3
    row, first, count = tl.load(entry).to(tl.int64), tl.load(entry + 1), tl.load(entry + 2)
    real = row >= 0
    done = tl.load(computed + row, real, 0)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)
        inside, known = i < count, i < tl.where(real, count, 0)
        position = tl.where(real, done + i - LAG, 0)
        token = tl.load(tokens + row * token_stride + position + LAG, known, 0)
        tl.store(ids + first + i, token, inside)
        tl.store(positions + first + i, position, inside)
        for group in tl.static_range(GROUPS):
            size = tl.load(block_sizes + group)
            table = block_tables + group * group_stride + row * table_stride
            block = tl.load(table + position // size, known, 0)
            slot = tl.where(real, block * size + position % size, -1)
            tl.store(slots + group * slot_stride + first + i, slot, inside)
    tl.debug_barrier()  # every warp has read `computed`
    tl.store(computed + row, done + count, real)


def _spread(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """[2, 3] gives the owners [0, 0, 1, 1, 1] and the offsets [0, 1, 0, 1, 2]."""
    owner = torch.repeat_interleave(lengths)
    begins = lengths.cumsum(0) - lengths
    return owner, torch.arange(len(owner), device=lengths.device) - begins[owner]

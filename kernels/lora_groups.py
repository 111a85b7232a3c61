"""Sorts a batch's tokens by adapter, so that LoRA's kernels read each adapter's weights once."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton

BASE = -1
"""In place of a slot: the token has no adapter."""


class Groups(NamedTuple):
    """Tiles of tokens that share a slot. Their number depends only on the batch's size."""

    members: Tensor
    """int32 [tiles, tile size]: indices of tokens, and -1 after the last. A tile may be empty."""
    slots: Tensor
    """int32 [tiles]"""
    parts: int = 1
    """How many ways to split a sum over a product's inputs."""


def group(slots: Tensor, index: Tensor | None, num_slots: int, fixed_order: bool = False) -> Groups:
    """Token i has the slot `slots[index[i]]`, or with no index `slots[i]`. Both are int32."""
    if runtime.target_of(slots.device):
        return group_triton(slots, index, num_slots, fixed_order)
    return group_torch(slots if index is None else slots[index])


def group_torch(slots: Tensor) -> Groups:
    """One tile for each slot, as large as the largest needs."""
    used = slots.unique()
    members = [(slots == slot).nonzero()[:, 0] for slot in used]
    return Groups(torch.nn.utils.rnn.pad_sequence(members, True, -1).int(), used)


def group_triton(slots: Tensor, index: Tensor | None, num_slots: int, fixed_order: bool) -> Groups:
    tokens = len(slots if index is None else index)
    # Few tokens make few tiles, which fill the GPU only if their sums are split.
    size, parts = (16, 8) if tokens <= 256 else (64, 4) if tokens <= 2048 else (64, 2)
    if fixed_order:
        size, parts = 32, 4
    started = min(num_slots + 1, tokens)  # the worst case: every group ends with a lone token
    tiles = started + (tokens - started) // size
    groups = Groups(slots.new_empty(tiles, size), slots.new_empty(tiles), parts)
    kinds = runtime.power_of_two(num_slots + 1)
    runtime.launch(
        _group,
        (num_slots + 1,),
        *(slots, index, groups.members, groups.slots, tokens, tiles),
        KINDS=kinds,
        SIZE=size,
        BLOCK=min(max(8192 // kinds, 16), 512),
    )
    return groups


@triton.jit
def _kinds_at(slots: tl.tensor, index: tl.tensor, i: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """0 for the base model, slot + 1 for an adapter, and -1 beyond the batch."""
    at = i
    if index is not None:
        at = tl.load(index + i, i < tokens, 0)
    return tl.load(slots + at, i < tokens, -2) + 1


@triton.jit(do_not_specialize=["tokens", "tiles"], do_not_specialize_on_alignment=["index"])
def _group(
    slots: tl.tensor, index: tl.tensor, members: tl.tensor, tile_slots: tl.tensor,
    tokens: tl.tensor, tiles: tl.tensor,
    KINDS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each program counts every kind, to find where its own tiles begin, and then fills those."""
    kind, kinds, lane = tl.program_id(0), tl.arange(0, KINDS), tl.arange(0, BLOCK)
    await_previous(PDL)

    counts = tl.zeros((KINDS,), tl.int32)
    for start in range(0, tokens, BLOCK):
        found = _kinds_at(slots, index, start + lane, tokens)
        counts += tl.sum((found[None, :] == kinds[:, None]).to(tl.int32), 1)
    needed = (counts + SIZE - 1) // SIZE
    first = tl.sum(tl.where(kinds < kind, needed, 0))
    end = tl.sum(tl.where(kinds <= kind, needed, 0))

    filled = first * SIZE
    for start in range(0, tokens, BLOCK):
        mine = (_kinds_at(slots, index, start + lane, tokens) == kind).to(tl.int32)
        tl.store(members + filled + tl.cumsum(mine, 0) - 1, start + lane, mine > 0)
        filled += tl.sum(mine)

    last = tl.where(kind == tl.num_programs(0) - 1, tiles, end)  # it also takes the spare tiles
    for start in range(filled, last * SIZE, BLOCK):
        tl.store(members + start + lane, -1, start + lane < last * SIZE)
    for start in range(first, last, BLOCK):
        tile = start + lane
        tl.store(tile_slots + tile, tl.where(tile < end, kind - 1, -1), tile < last)

"""A counting sort that lays out pairs, each one choice of one token, in tiles of one expert."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.moe_route import ABSENT
from hotloop.kernels.runtime import await_previous, tl, triton

UNUSED = -2
"""The owner of a tile that these routes have no need of. Its pairs are not written."""


class Sorted(NamedTuple):
    """Slot by slot, then the absent experts' pairs as if in one more, then the unused tiles."""

    owners: Tensor
    """int32 [tiles]: a slot, `ABSENT` or `UNUSED`."""
    pairs: Tensor
    """int32 [tiles, height]: ascending indices into the flattened ids, then -1 to fill a tile."""


def sort_torch(ids: Tensor, slots: int, height: int) -> Sorted:
    out = _room(ids, slots, height)
    keys, order = ids.flatten().where(ids.flatten() >= 0, slots).sort(stable=True)
    counts = keys.bincount(minlength=slots + 1)
    tiles = (counts + height - 1) // height
    owners = torch.repeat_interleave(tiles)
    out.owners.fill_(UNUSED)[: len(owners)] = owners.where(owners < slots, ABSENT)
    filling = tiles * height - counts
    places = torch.arange(len(keys), device=ids.device) + (filling.cumsum(0) - filling)[keys]
    out.pairs.fill_(-1).view(-1)[places] = order.int()
    return out


def sort_triton(ids: Tensor, slots: int, height: int) -> Sorted:
    """Each slot's program reads all the ids, so that none has to wait for another."""
    out = _room(ids, slots, height)
    runtime.launch(
        _sort_pairs,
        (slots + 1,),
        *(ids, *out, ids.numel(), len(out.owners)),
        SLOTS=slots,
        BINS=max(runtime.power_of_two(slots), 32),
        UNUSED=UNUSED,
        HEIGHT=height,
        BLOCK=32 * height,  # tall tiles are for many pairs
        num_warps=min(height // 4, 16),
    )
    return out


def _room(ids: Tensor, slots: int, height: int) -> Sorted:
    """For the worst case, in which every owner's last tile has one pair."""
    tiles = min(ids.numel(), (ids.numel() + (slots + 1) * (height - 1)) // height)
    return Sorted(ids.new_empty(tiles), ids.new_empty(tiles, height))


@triton.jit(do_not_specialize=["count", "room"])
def _sort_pairs(
    ids: tl.tensor, owners: tl.tensor, pairs: tl.tensor, count: tl.tensor, room: tl.tensor,
    SLOTS: tl.constexpr, BINS: tl.constexpr, UNUSED: tl.constexpr, HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    last = tl.program_id(0) == SLOTS
    owner = tl.where(last, -1, tl.program_id(0))
    i = tl.arange(0, BLOCK)
    await_previous(PDL)

    counts = tl.zeros((BINS,), tl.int32)
    for start in range(0, count, BLOCK):
        slot = tl.load(ids + start + i, start + i < count, -1)
        counts += tl.histogram(tl.maximum(slot, 0), BINS, slot >= 0)
    before = tl.arange(0, BINS) < tl.program_id(0)
    first = tl.sum(tl.where(before, (counts + HEIGHT - 1) // HEIGHT, 0))

    own, found = pairs + first * HEIGHT, 0
    for start in range(0, count, BLOCK):
        mine = tl.load(ids + start + i, start + i < count, SLOTS) == owner
        ones = mine.to(tl.int32)
        tl.store(own + found + tl.cumsum(ones, 0) - 1, start + i, mine)
        found += tl.sum(ones)
    tiles = (found + HEIGHT - 1) // HEIGHT
    filling = found + tl.arange(0, HEIGHT)
    tl.store(own + filling, -1, filling < tiles * HEIGHT)

    end = tl.where(last, room - first, tiles)
    for start in range(0, end, BLOCK):
        tile = start + i
        tl.store(owners + first + tile, tl.where(tile < tiles, owner, UNUSED), tile < end)

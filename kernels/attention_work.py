"""Cuts a batch into work items of even cost for the attention kernel, and chooses its tiles."""

from typing import NamedTuple

import numpy as np
import torch

from hotloop.kernels.attention import ITEM_FIELDS, AttentionTiles, SplitScratch
from hotloop.kernels.runtime import Target, ceil_div, power_of_two


class Entries(NamedTuple):
    """A batch, as one array element for each request, in the order of their tokens."""

    rows: np.ndarray
    starts: np.ndarray
    """Upper bounds of the first positions. They only balance work, if attention is causal."""
    counts: np.ndarray
    firsts: np.ndarray
    """Where each request's tokens begin in the batch."""

    def take(self, which: np.ndarray) -> "Entries":
        return Entries(*(field[which] for field in self))


class HeadLayout(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    block_size: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    window: int = 0
    """The keys that a token sees, its own among them; 0 for all."""
    causal: bool = True
    """Otherwise a token sees `keys` keys or, if that is 0, up to its request's last in the step."""
    keys: int = 0

    def keys_read(self, entries: Entries) -> np.ndarray:
        """For each entry, by all of its tokens together."""
        if self.keys:
            return np.full_like(entries.counts, self.keys)
        before = entries.starts.clip(max=self.window - 1) if self.window else entries.starts
        return before + entries.counts


class WorkPlanner:
    """Decodes and short chunks get narrow tiles, with long contexts split. Prefills get wide ones.

    With `fixed_order` both have one shape and nothing is split, so that a token's result does
    not depend on how it was batched. `decode` is the most tokens of a decode, drafts included.
    """

    def __init__(
        self, layout: HeadLayout, target: Target, fixed_order: bool = False, decode: int = 1
    ) -> None:
        self.layout = layout
        self.group = layout.heads // layout.kv_heads
        self.narrow, self.wide = _choose_tiles(layout, target, fixed_order, decode)
        self.decode, self.decode_tiles = decode, ceil_div(decode, self.narrow.rows // self.group)
        self.fill = 0 if fixed_order else ceil_div(2 * target.multiprocessors, layout.kv_heads)
        """Items that it takes to occupy the GPU."""
        self.fields = ITEM_FIELDS + (not layout.causal)
        self.least_part = 64
        """Keys below which a further part costs more than it saves."""

    def most_narrow(self, tokens: int, requests: int) -> int:
        """The most narrow items that a batch within these bounds can have."""
        return min(tokens, max(requests * self.decode_tiles, self.fill)) + self.fill

    def most_wide(self, tokens: int, prefills: int) -> int:
        per_narrow, per_wide = self.narrow.rows // self.group, self.wide.rows // self.group
        if tokens <= max(per_narrow, self.fill):
            return 0
        return tokens // per_wide + min(prefills, tokens // (per_narrow + 1))

    def scratch(self, device: torch.device) -> SplitScratch | None:
        if not self.fill:
            return None
        shape = (2 * self.fill, self.layout.kv_heads, self.narrow.rows)
        padded = max(power_of_two(self.layout.size), 16)
        return SplitScratch(
            torch.empty((*shape, padded), dtype=torch.float32, device=device),
            torch.empty(shape, dtype=torch.float32, device=device),
            torch.zeros(shape[:2], dtype=torch.int32, device=device),
        )

    def plan(self, entries: Entries) -> tuple[np.ndarray, np.ndarray]:
        """The narrow and the wide items, each [count, fields], the longest first."""
        per_tile = self.narrow.rows // self.group
        tiles = -(-entries.counts // per_tile)
        if tiles.sum() <= max(len(tiles), self.fill):
            narrow = self._split(*self._cut(entries, per_tile))
            return narrow, narrow[:0]
        short = tiles <= self.decode_tiles
        narrow = self._split(*self._cut(Entries(*(a[short] for a in entries)), per_tile))
        wide, _ = self._cut(Entries(*(a[~short] for a in entries)), self.wide.rows // self.group)
        return narrow, wide

    def _split(self, items: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if not self.fill or not len(items):
            return items
        share = max(ceil_div(int(lengths.sum()), self.fill), self.least_part)
        if 2 * lengths[0] >= 3 * share:
            parts = np.maximum((lengths + share // 2) // share, 1)
        elif self.fill // 2 < len(items) <= 4 * self.fill:
            # These all run at once, and the longest would end alone, too few to keep memory busy.
            parts = 1 + (lengths > lengths[min(self.fill, len(items) // 2)] + 2 * self.least_part)
        else:
            return items
        items[:, 4] = parts
        items = items.repeat(parts, axis=0)
        items[:, 3] = _indices_within(parts)
        return items

    def _cut(self, entries: Entries, per_tile: int) -> tuple[np.ndarray, np.ndarray]:
        """Items of at most `per_tile` tokens and the keys that each reads, the longest first."""
        rows, starts, counts, firsts = entries
        tiles: np.ndarray | int = 1
        if len(counts) and counts.max() > per_tile:
            tiles = per_entry = -(-counts // per_tile)
            offsets = _indices_within(per_entry) * per_tile
            rows, starts, counts, firsts = (a.repeat(tiles) for a in entries)
            starts, firsts = starts + offsets, firsts + offsets
            counts = np.minimum(counts - offsets, per_tile)
        items = np.empty((len(rows), self.fields), np.int32)
        items[:, 0], items[:, 1], items[:, 2], items[:, 3:5] = rows, firsts, counts, (0, 1)
        if self.layout.causal:
            lengths = self.layout.keys_read(Entries(rows, starts, counts, firsts))
        else:
            items[:, 5] = lengths = self.layout.keys_read(entries).repeat(tiles)
        order = (-lengths).argsort(kind="stable")
        return items[order], lengths[order]


def _indices_within(sizes: np.ndarray) -> np.ndarray:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    ends = sizes.cumsum()
    return np.arange(ends[-1]) - (ends - sizes).repeat(sizes)


def _choose_tiles(
    layout: HeadLayout, target: Target, fixed_order: bool, decode: int
) -> tuple[AttentionTiles, AttentionTiles]:
    """The narrow and the wide tiles, from `python -m bench.sweep` on an H100."""
    group = power_of_two(layout.heads // layout.kv_heads)
    head_bytes = power_of_two(layout.size) * layout.dtype.itemsize
    roomy = head_bytes <= 256 and target.shared_bytes >= 160 * 1024
    keys = 64 if roomy else 32 if head_bytes <= 512 else 16
    aligned = layout.size * layout.cache_dtype.itemsize % 16 == 0
    tma = target.hopper and keys <= layout.block_size and aligned
    rows = max(64 if head_bytes <= 512 else 32, group)
    narrow = AttentionTiles(min(max(16, power_of_two(decode * group)), rows), keys, 4, 2)
    wide = AttentionTiles(rows, keys, 4, 5 if roomy else 2, True, tma)
    if fixed_order:  # rows, keys and warps decide the order of the sums; how tiles arrive does not
        return wide._replace(whole_tiles=False, tma=False), wide
    if roomy and tma and group <= 128 and layout.cache_dtype == layout.dtype:
        # Two such programs fit a multiprocessor, so one's softmax overlaps the other's products.
        return narrow, AttentionTiles(128, keys, 8, 3, True, True, registers=128)
    return narrow, wide

"""Attention over the paged KV cache, for prefill and decode alike.

One program takes one work item (see `attention_work`) and one KV head. Its tile's rows are the
item's tokens times the query heads of that KV head, so each key is read once for the whole group.
`attention_torch` has the torch version.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton

ITEM_FIELDS = 5
"""Row of the block table, first token in the batch, tokens (0 pads the list), part, parts.

Attention that is not causal has one more: the number of keys, which every token sees.
"""
_LOG2_E = math.log2(math.e)


class AttentionTiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    whole_tiles: bool = False
    """Keys that every row sees get a loop of their own, without masks."""
    tma: bool = False
    registers: int = 255
    """A cap for each thread, to fit more programs on a multiprocessor."""


class SplitScratch(NamedTuple):
    """Where the parts of a split context meet. Split items come first in their list."""

    outputs: Tensor
    """float32 [items, kv_heads, rows, padded head size]"""
    log_sums: Tensor
    """float32 [items, kv_heads, rows]"""
    arrivals: Tensor
    """int32 [items, kv_heads], zero between launches"""


def attend_triton(
    queries: Tensor,
    cache: Tensor,
    out: Tensor,
    block_table: Tensor,
    positions: Tensor,
    items: Tensor,
    scale: float,
    tiles: AttentionTiles,
    scratch: SplitScratch | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
) -> None:
    """Write the tokens that `items` [count, ITEM_FIELDS] cover into out [tokens, heads * size].

    queries: [tokens, heads, size]. cache: [blocks, 2, kv_heads, block_size, size].
    block_table: [rows, blocks of a row]. positions: [tokens].
    window: a token sees only so many keys, its own among them. Earlier ones are never read.
    soft_cap: scaled scores become `soft_cap * tanh(score / soft_cap)`.
    """
    _, _, kv_heads, block_size, size = cache.shape
    padded = max(runtime.power_of_two(size), 16)
    runtime.launch(
        _attend,
        (items.shape[0] * kv_heads,),
        *(queries, cache),
        runtime.tiled(cache.view(-1, size), tiles.keys, padded) if tiles.tma else None,
        *(out, block_table, positions, items, *(scratch or (None, None, None))),
        *((soft_cap or scale) * _LOG2_E, block_table.stride(0)),
        SQUASH=2 * _LOG2_E * scale / soft_cap if soft_cap else 0.0,
        WINDOW=window,
        QUERY_STRIDE=queries.stride(0),
        KV_HEADS=kv_heads,
        GROUP=queries.shape[1] // kv_heads,
        SIZE=size,
        BLOCK_SIZE=block_size,
        FIELDS=items.shape[1],
        WHOLE_TILES=tiles.whole_tiles,
        TILE_M=tiles.rows,
        TILE_N=tiles.keys,
        TILE_D=padded,
        num_warps=tiles.warps,
        num_stages=tiles.stages,
        maxnreg=tiles.registers if tiles.registers < 255 else None,
    )


@triton.jit
def _fetch(
    cache: tl.tensor, cache_tiles: tl.tensor, blocks: tl.tensor, head: tl.tensor, start: tl.tensor,
    oldest: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE_N: tl.constexpr,
    TILE_D: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Keys and values from `start`. What is before `oldest` or past `end` is never read.

    It may hold NaN, or be another request's by now.
    """
    TO_VALUES: tl.constexpr = KV_HEADS * BLOCK_SIZE
    n = tl.arange(0, TILE_N)
    d = tl.arange(0, TILE_D)[None, :]
    if TILE_N <= BLOCK_SIZE:
        block = tl.load(blocks + start // BLOCK_SIZE)
        first = (block * 2 * KV_HEADS + head) * BLOCK_SIZE + start % BLOCK_SIZE
        at = cache + first.to(tl.int64) * SIZE + (n[:, None] * SIZE + d)
    else:
        block = tl.load(blocks + (start + n) // BLOCK_SIZE, start + n < end, 0).to(tl.int64)
        at = (
            cache
            + ((block * 2 * KV_HEADS + head) * BLOCK_SIZE + n % BLOCK_SIZE)[:, None] * SIZE
            + d
        )

    if cache_tiles is not None and not MASKED:
        keys, values = cache_tiles.load([first, 0]), cache_tiles.load([first + TO_VALUES, 0])
    elif MASKED or SIZE < TILE_D:
        inside = (start + n[:, None] < end) & (d < SIZE)
        if oldest is not None:
            inside &= start + n[:, None] >= oldest
        keys, values = tl.load(at, inside, 0.0), tl.load(at + TO_VALUES * SIZE, inside, 0.0)
    else:
        keys, values = tl.load(at), tl.load(at + TO_VALUES * SIZE)
    return keys, values


@triton.jit
def _absorb(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, scale: tl.tensor,
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor, SQUASH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """One step of the online softmax, in base 2."""
    scores = tl.dot(q, keys.to(q.dtype).T, input_precision="ieee")
    if SQUASH > 0:  # tanh. `scale` is then the cap.
        scores = 1 - 2 / (tl.exp2(tl.minimum(scores * SQUASH, 64.0)) + 1)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, -new_peak[:, None]))
    fade = tl.exp2(peak - new_peak)
    mass = tl.fma(mass, fade, tl.sum(weights, 1))
    total *= fade[:, None]
    total = tl.dot(weights.to(q.dtype), values.to(q.dtype), total, input_precision="ieee")
    return new_peak, mass, total


@triton.jit
def _sweep(
    q: tl.tensor, cache: tl.tensor, cache_tiles: tl.tensor, blocks: tl.tensor, head: tl.tensor,
    scale: tl.tensor, first_position: tl.tensor, tokens: tl.tensor, oldest: tl.tensor,
    begin: tl.tensor, end: tl.tensor,
    SQUASH: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr, WHOLE_TILES: tl.constexpr, TILE_M: tl.constexpr,
    TILE_N: tl.constexpr, TILE_D: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The online softmax over the keys from `begin`, where a tile starts, to `end`."""
    m = tl.arange(0, TILE_M)
    peak = tl.full((TILE_M,), -1e30, tl.float32)
    mass = tl.zeros((TILE_M,), tl.float32)
    total = tl.zeros((TILE_M, TILE_D), tl.float32)
    if WINDOW > 0:
        first_seen = (first_position + m // GROUP - WINDOW + 1)[:, None]
    if WHOLE_TILES:
        seen_by_all = tl.maximum(tl.minimum(first_position + 1, end) // TILE_N * TILE_N, begin)
        if WINDOW > 0:  # the tiles that the later tokens have left behind, wholly or in part
            edge = tl.cdiv(tl.maximum(first_position + tokens - WINDOW, 0), TILE_N) * TILE_N
            edge = tl.maximum(tl.minimum(edge, seen_by_all), begin)
            for start in tl.range(begin, edge, TILE_N, num_stages=1):
                keys, values = _fetch(
                    cache, cache_tiles, blocks, head, start, oldest, end,
                    KV_HEADS, SIZE, BLOCK_SIZE, TILE_N, TILE_D, True,
                )  # fmt: skip
                near = start + tl.arange(0, TILE_N)[None, :] >= first_seen
                peak, mass, total = _absorb(q, keys, values, near, scale, peak, mass, total, SQUASH)
            begin = edge
        for start in range(begin, seen_by_all, TILE_N):
            keys, values = _fetch(
                cache, cache_tiles, blocks, head, start, None, end,
                KV_HEADS, SIZE, BLOCK_SIZE, TILE_N, TILE_D, False,
            )  # fmt: skip
            peak, mass, total = _absorb(q, keys, values, None, scale, peak, mass, total, SQUASH)
        begin = seen_by_all
    last_seen = tl.minimum(first_position + m // GROUP, end - 1)[:, None]
    for start in tl.range(begin, end, TILE_N, num_stages=1 if WHOLE_TILES else None):
        keys, values = _fetch(
            cache, cache_tiles, blocks, head, start, oldest, end,
            KV_HEADS, SIZE, BLOCK_SIZE, TILE_N, TILE_D, True,
        )  # fmt: skip
        visible = start + tl.arange(0, TILE_N)[None, :] <= last_seen
        if WINDOW > 0:
            visible &= start + tl.arange(0, TILE_N)[None, :] >= first_seen
        peak, mass, total = _absorb(q, keys, values, visible, scale, peak, mass, total, SQUASH)
    return peak, mass, total


@triton.jit
def _merge(
    outputs: tl.tensor, log_sums: tl.tensor, first: tl.tensor, parts: tl.tensor, used: tl.tensor,
    KV_HEADS: tl.constexpr, TILE_D: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The weighted mean of a split context's parts, in an order that never varies."""
    TILE_M: tl.constexpr = used.shape[0]
    peak = tl.full((TILE_M,), -1e30, tl.float32)
    mass = tl.zeros((TILE_M,), tl.float32)
    total = tl.zeros((TILE_M, TILE_D), tl.float32)
    for base in range(0, parts, 4):
        for step in tl.static_range(4):  # unrolled, to have several loads in flight
            at = (first + (base + step) * KV_HEADS) * TILE_M + tl.arange(0, TILE_M)
            there = tl.where(used, base + step, parts) < parts
            log_sum = tl.load(log_sums + at, there, float("-inf"), cache_modifier=".cg")
            cells = outputs + at[:, None] * TILE_D + tl.arange(0, TILE_D)[None, :]
            output = tl.load(cells, there[:, None], 0.0, cache_modifier=".cg")
            new_peak = tl.maximum(peak, log_sum)
            fade, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
            peak, mass = new_peak, mass * fade + weight
            total = total * fade[:, None] + output * weight[:, None]
    return total / tl.maximum(mass, 1e-30)[:, None]


@triton.jit
def _attend(
    queries: tl.tensor, cache: tl.tensor, cache_tiles: tl.tensor, out: tl.tensor,
    block_table: tl.tensor, positions: tl.tensor, items: tl.tensor, outputs: tl.tensor,
    log_sums: tl.tensor, arrivals: tl.tensor, scale: tl.tensor, table_stride: tl.tensor,
    SQUASH: tl.constexpr, WINDOW: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr, FIELDS: tl.constexpr, WHOLE_TILES: tl.constexpr, TILE_M: tl.constexpr,
    TILE_N: tl.constexpr, TILE_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    head = program % KV_HEADS
    item = items + program // KV_HEADS * FIELDS
    blocks = block_table + tl.load(item).to(tl.int64) * table_stride
    first_token, tokens = tl.load(item + 1), tl.load(item + 2)
    part, parts = tl.load(item + 3), tl.load(item + 4)
    first_position = tl.load(positions + first_token)
    await_previous(PDL)
    if tokens == 0:
        return

    m = tl.arange(0, TILE_M)
    d = tl.arange(0, TILE_D)[None, :]
    used = m // GROUP < tokens
    inside = used[:, None] & (d < SIZE)
    token = (first_token + m // GROUP).to(tl.int64)[:, None]
    column = (head * GROUP + m % GROUP)[:, None] * SIZE + d
    q = tl.load(queries + token * QUERY_STRIDE + column, inside, 0.0)

    begin, end = 0, first_position + tokens
    oldest = tl.maximum(first_position - WINDOW + 1, 0) if WINDOW > 0 else None
    if FIELDS > 5:  # every token is as if at the last key
        end = tl.load(item + 5)
        first_position = end - 1
    if WINDOW > 0:
        begin = oldest // TILE_N * TILE_N
    if outputs is not None:
        span = tl.cdiv(tl.cdiv(end - begin, TILE_N), parts) * TILE_N
        begin, end = begin + part * span, tl.minimum(end, begin + (part + 1) * span)
    peak, mass, total = _sweep(
        q, cache, cache_tiles, blocks, head, scale, first_position, tokens, oldest, begin, end,
        SQUASH, WINDOW, KV_HEADS, GROUP, SIZE, BLOCK_SIZE, WHOLE_TILES, TILE_M, TILE_N, TILE_D,
    )  # fmt: skip
    mass = tl.maximum(mass, 1e-30)  # a part may hold no key that a row sees
    total *= (1 / mass)[:, None]

    if outputs is not None:  # noqa: SIM102 (this test is made at compile time, the next is not)
        if parts > 1:
            # Every part leaves its result. The last to arrive merges them, saving a launch.
            tl.store(outputs + (program * TILE_M + m)[:, None] * TILE_D + d, total, used[:, None])
            tl.store(log_sums + program * TILE_M + m, peak + tl.log2(mass), used)
            first = program - part * KV_HEADS
            tl.debug_barrier()
            if tl.atomic_add(arrivals + first, 1, sem="acq_rel") < parts - 1:
                return
            tl.store(arrivals + first, 0)
            total = _merge(outputs, log_sums, first, parts, used, KV_HEADS, TILE_D)
    tl.store(out + token * KV_HEADS * GROUP * SIZE + column, total.to(q.dtype), inside)

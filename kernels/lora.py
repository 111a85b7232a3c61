"""LoRA's two products: shrink (x @ A.T) and expand (that @ B.T, added to the base product).

A product with adapters is three launches: the base product, shrink, expand. Shrink does not need
the base product's result, so with PDL it runs beside it, and expand fetches B before it waits.
No sum uses atomics, and a token's sums do not depend on the other tokens of its tile.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels import linear_tiles, runtime
from hotloop.kernels.linear import linear
from hotloop.kernels.lora_groups import BASE, Groups
from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Norm, Stream, Weight
from hotloop.kernels.runtime import await_previous, ceil_div, tl, triton
from hotloop.kernels.swiglu import gated, swiglu_torch, swiglu_triton

RANK_STEP = 16
"""Ranks are padded with zeros to a multiple of this, and offsets are counted in it."""


class Deltas(NamedTuple):
    """Every slot's matrices for one product, which is a stack of one or more sources."""

    pool: Tensor
    """[slots, capacity]. A source takes A [rank, inputs], and then B.T [rank, width], scaled."""
    directory: Tensor
    """int32 [slots, sources, 2]: where in its slot a source begins, and its rank or 0."""
    inputs: int
    widths: tuple[int, ...]
    """All but the first are equal."""
    max_rank: int


def lora_linear(
    x: Stream,
    weight: Weight,
    deltas: Deltas,
    groups: Groups,
    norm: Norm | None = None,
    into: Stream | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear`, with each token's adapter added before SwiGLU."""
    values = add_norm(x, norm).values if norm or x.pending is not None else x.values
    plain = weight._replace(gated=False) if weight.gated else weight
    y = linear(Stream(values), plain, None, into, dtype)
    if into and into.pending is not None:
        y = into.pending[0]
    if not (target := runtime.target_of(values.device)):
        add_deltas_torch(values, y, deltas, groups)
        return swiglu_torch(y, weight.gelu) if weight.gated else y
    # Only after a kernel of ours is it certain that `values` and `groups` are complete.
    tiles = linear_tiles.choose(len(values), plain, dtype or values.dtype, bool(into), target)
    low = shrink(values, deltas, groups, tiles is not None)
    if weight.gated and len(deltas.widths) == 1:  # one adapter spans the gate and the up rows
        return swiglu_triton(expand(low, y, deltas, groups, False), weight.gelu)
    return expand(low, y, deltas, groups, weight.gated, weight.gelu)


def lora_embedding(ids: Tensor, y: Tensor, deltas: Deltas, groups: Groups) -> Tensor:
    """Add each token's adapter to its embedding y [tokens, width]. ids: int32 [tokens]."""
    if not runtime.target_of(y.device):
        add_deltas_torch(ids, y, deltas, groups)
        return y
    return expand(shrink(ids, deltas, groups._replace(parts=1), False), y, deltas, groups, False)


def add_deltas_torch(x: Tensor, y: Tensor, deltas: Deltas, groups: Groups) -> None:
    """x: [tokens, inputs], or ids [tokens] that stand for one-hot rows."""
    for slot, members in zip(groups.slots.tolist(), groups.members, strict=True):
        places = [] if slot == BASE else deltas.directory[slot].tolist()
        if not any(rank for _, rank in places):
            continue
        tokens = members[members >= 0].long()
        rows = x[tokens]
        for (offset, rank), part in zip(places, y.split(list(deltas.widths), 1), strict=True):
            if rank:
                middle = offset * RANK_STEP + rank * deltas.inputs
                a = deltas.pool[slot, offset * RANK_STEP : middle].view(rank, -1)
                b = deltas.pool[slot, middle : middle + rank * part.shape[1]].view(rank, -1)
                low = a.T[rows] if x.ndim == 1 else rows @ a.T
                part.index_add_(0, tokens, (low @ b).to(y.dtype))


def shrink(x: Tensor, deltas: Deltas, groups: Groups, early: bool) -> Tensor:
    """Returns partial sums, float32 [tiles, sources, rank steps, parts, tile size, RANK_STEP].

    early: whether x and the groups are older than the kernel just before.
    """
    (tiles, size), sources = groups.members.shape, len(deltas.widths)
    steps, tile_k = deltas.max_rank // RANK_STEP, 256 // deltas.pool.element_size()
    parts = min(groups.parts, ceil_div(deltas.inputs, tile_k))
    low = x.new_empty((tiles, sources, steps, parts, size, RANK_STEP), dtype=torch.float32)
    runtime.launch(
        _shrink,
        (tiles * sources * steps, parts),
        *(x, deltas.pool, deltas.directory, groups.members, groups.slots, low),
        POOL_STRIDE=deltas.pool.stride(0),
        DIRECTORY_STRIDE=deltas.directory.stride(0),
        K=deltas.inputs,
        SPAN=ceil_div(deltas.inputs, parts * tile_k) * tile_k,
        PARTS=parts,
        SOURCES=sources,
        STEPS=steps,
        IDS=x.ndim == 1,
        EARLY=early,
        TILE_M=size,
        TILE_R=RANK_STEP,
        TILE_K=tile_k,
        num_stages=3,  # so that a small tile fits in the shared memory that the base product leaves
    )
    return low


def expand(
    low: Tensor, y: Tensor, deltas: Deltas, groups: Groups, gate: bool, gelu: bool = False
) -> Tensor:
    """Add to y [tokens, all widths] in place, or with `gate` return SwiGLU of the sum."""
    tiles, sources, steps, parts, size, _ = low.shape
    first, other = deltas.widths[0], deltas.widths[-1]
    tile_n = 256 if size == 16 else 128
    columns = ceil_div(first, tile_n) + (0 if gate else (sources - 1) * ceil_div(other, tile_n))
    out = y.new_empty(len(y), first) if gate else y
    runtime.launch(
        _expand,
        (columns, tiles),
        *(low, deltas.pool, deltas.directory, groups.members, groups.slots, y, out),
        POOL_STRIDE=deltas.pool.stride(0),
        DIRECTORY_STRIDE=deltas.directory.stride(0),
        K=deltas.inputs,
        FIRST=first,
        OTHER=other,
        PARTS=parts,
        SOURCES=sources,
        STEPS=steps,
        GATED=gate,
        GELU=gelu,
        TILE_M=size,
        TILE_R=RANK_STEP,
        TILE_N=tile_n,
        num_stages=1,
        num_warps=8 if gate and size == 64 else 4,
    )
    return out


@triton.jit
def _find(
    pool: tl.tensor, directory: tl.tensor, slot: tl.tensor, source: tl.tensor,
    POOL_STRIDE: tl.constexpr, DIRECTORY_STRIDE: tl.constexpr, TILE_R: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """A source's matrices, and their rank in steps."""
    entry = directory + slot * DIRECTORY_STRIDE + source * 2
    offset, rank = tl.load(entry, slot >= 0, 0), tl.load(entry + 1, slot >= 0, 0)
    at = tl.maximum(slot, 0).to(tl.int64) * POOL_STRIDE + offset.to(tl.int64) * TILE_R
    return pool + at, rank // TILE_R


@triton.jit(do_not_specialize_on_alignment=["directory"])  # or it would vary from layer to layer
def _shrink(
    x: tl.tensor, pool: tl.tensor, directory: tl.tensor, members: tl.tensor, slots: tl.tensor,
    low: tl.tensor,
    POOL_STRIDE: tl.constexpr, DIRECTORY_STRIDE: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr,
    PARTS: tl.constexpr, SOURCES: tl.constexpr, STEPS: tl.constexpr, IDS: tl.constexpr,
    EARLY: tl.constexpr, TILE_M: tl.constexpr, TILE_R: tl.constexpr, TILE_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    item, part = tl.program_id(0), tl.program_id(1)
    tile, source, step = item // (SOURCES * STEPS), item // STEPS % SOURCES, item % STEPS
    m, r = tl.arange(0, TILE_M), tl.arange(0, TILE_R)
    if not EARLY:
        await_previous(PDL)

    token = tl.load(members + tile * TILE_M + m)
    slot = tl.load(slots + tile)
    a, steps = _find(pool, directory, slot, source, POOL_STRIDE, DIRECTORY_STRIDE, TILE_R)
    rows = a + (step * TILE_R + r[None, :]).to(tl.int64) * K
    total = tl.zeros((TILE_M, TILE_R), tl.float32)
    if step < steps:
        if IDS:
            total = tl.load(rows + tl.load(x + token, token >= 0, 0)[:, None]).to(tl.float32)
        else:
            inputs = x + token[:, None].to(tl.int64) * K
            for start in range(0, SPAN, TILE_K):
                k = part * SPAN + start + tl.arange(0, TILE_K)
                values = tl.load(inputs + k[None, :], (token[:, None] >= 0) & (k[None, :] < K), 0.0)
                weights = tl.load(rows + k[:, None], k[:, None] < K, 0.0)
                total = tl.dot(values, weights, total, input_precision="ieee")

    if EARLY:
        await_previous(PDL)
    if step < steps:
        sums = low + (item.to(tl.int64) * PARTS + part) * TILE_M * TILE_R
        tl.store(sums + m[:, None] * TILE_R + r[None, :], total)


@triton.jit
def _fetch(
    a: tl.tensor, steps: tl.tensor, step: tl.tensor, n: tl.tensor, width: tl.tensor,
    K: tl.constexpr, TILE_R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TILE_R, len(n)] of B.T, or zeros beyond the rank."""
    b = a + steps.to(tl.int64) * TILE_R * K
    r = step * TILE_R + tl.arange(0, TILE_R)[:, None]
    inside = (r < steps * TILE_R) & (n[None, :] < width)
    return tl.load(b + r.to(tl.int64) * width + n[None, :], inside, 0.0)


@triton.jit
def _summed(
    low: tl.tensor, steps: tl.tensor,
    PARTS: tl.constexpr, TILE_M: tl.constexpr, TILE_R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One step's sums with their parts added, or zeros if the source has no steps."""
    r = tl.arange(0, TILE_R)[None, :]
    at, wanted = low + tl.arange(0, TILE_M)[:, None] * TILE_R + r, r < steps * TILE_R
    total = tl.load(at, wanted, 0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(at + part * TILE_M * TILE_R, wanted, 0.0)
    return total


@triton.jit
def _delta(
    low: tl.tensor, b: tl.tensor, a: tl.tensor, steps: tl.tensor, n: tl.tensor, width: tl.tensor,
    K: tl.constexpr, PARTS: tl.constexpr, STEPS: tl.constexpr, TILE_M: tl.constexpr,
    TILE_R: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """b: the first step's weights, which were fetched early."""
    values = _summed(low, steps, PARTS, TILE_M, TILE_R)
    total = tl.dot(values.to(b.dtype), b, input_precision="ieee")
    if STEPS > 1:
        for step in range(1, steps):
            more = _summed(low + step * PARTS * TILE_M * TILE_R, steps, PARTS, TILE_M, TILE_R)
            weights = _fetch(a, steps, step, n, width, K, TILE_R)
            total = tl.dot(more.to(b.dtype), weights, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize_on_alignment=["directory"])
def _expand(
    low: tl.tensor, pool: tl.tensor, directory: tl.tensor, members: tl.tensor, slots: tl.tensor,
    y: tl.tensor, out: tl.tensor,
    POOL_STRIDE: tl.constexpr, DIRECTORY_STRIDE: tl.constexpr, K: tl.constexpr,
    FIRST: tl.constexpr, OTHER: tl.constexpr, PARTS: tl.constexpr, SOURCES: tl.constexpr,
    STEPS: tl.constexpr, GATED: tl.constexpr, TILE_M: tl.constexpr, TILE_R: tl.constexpr,
    TILE_N: tl.constexpr, GELU: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    FIRST_TILES: tl.constexpr = (FIRST + TILE_N - 1) // TILE_N
    OTHER_TILES: tl.constexpr = (OTHER + TILE_N - 1) // TILE_N
    SOURCE_SIZE: tl.constexpr = STEPS * PARTS * TILE_M * TILE_R
    column, tile = tl.program_id(0), tl.program_id(1)
    later = column - FIRST_TILES
    source = tl.where(later < 0, 0, 1 + later // OTHER_TILES)
    width = tl.where(later < 0, FIRST, OTHER)
    begin = tl.where(later < 0, 0, FIRST + (source - 1) * OTHER)
    n = tl.where(later < 0, column, later % OTHER_TILES) * TILE_N + tl.arange(0, TILE_N)

    token = tl.load(members + tile * TILE_M + tl.arange(0, TILE_M))[:, None]
    used, slot = tl.load(members + tile * TILE_M) >= 0, tl.load(slots + tile)
    a, steps = _find(pool, directory, slot, source, POOL_STRIDE, DIRECTORY_STRIDE, TILE_R)
    b = _fetch(a, steps, 0, n, width, K, TILE_R)
    if GATED:
        a_up, steps_up = _find(pool, directory, slot, 1, POOL_STRIDE, DIRECTORY_STRIDE, TILE_R)
        b_up = _fetch(a_up, steps_up, 0, n, width, K, TILE_R)
    else:
        used &= steps > 0
    await_previous(PDL)

    if used:
        inside = (token >= 0) & (n[None, :] < width)
        at = y + token.to(tl.int64) * (FIRST + (SOURCES - 1) * OTHER) + begin + n[None, :]
        sums = low + (tile.to(tl.int64) * SOURCES + source) * SOURCE_SIZE
        total = tl.load(at, inside, 0.0).to(tl.float32)
        total += _delta(sums, b, a, steps, n, width, K, PARTS, STEPS, TILE_M, TILE_R)
        if GATED:
            up = tl.load(at + FIRST, inside, 0.0).to(tl.float32)
            sums += SOURCE_SIZE
            up += _delta(sums, b_up, a_up, steps_up, n, width, K, PARTS, STEPS, TILE_M, TILE_R)
            total = gated(total, up, GELU)
            at = out + token.to(tl.int64) * FIRST + n[None, :]
        tl.store(at, total.to(out.dtype.element_ty), inside)

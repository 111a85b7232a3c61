"""The experts' products for so few tokens that they seldom share an expert, and need no sort.

A pair is one choice of one token. `run_experts` has the torch version.
"""

from __future__ import annotations

from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.moe_route import Routes
from hotloop.kernels.operands import SCALE_BLOCK
from hotloop.kernels.runtime import await_previous, tl, triton
from hotloop.kernels.swiglu import gated


def gate_up_matvec(
    x: Tensor, ids: Tensor, weight: Tensor, scales: Tensor | None, tiles: MatvecTiles
) -> Tensor:
    """Returns [pairs, inner], in which the rows of absent experts are not written."""
    out = x.new_empty(ids.numel(), weight.shape[1] // 2)
    # Pairs come first in the grid, so that two with the same expert share its rows in L2.
    grid = (len(out), runtime.ceil_div(out.shape[1], tiles.outputs))
    fixed = _constants(ids, x, out, scales, tiles)
    runtime.launch(_gate_up_matvec, grid, x, ids, weight, scales, out, **fixed)
    return out


def down_matvec(
    x: Tensor,
    routes: Routes,
    weight: Tensor,
    scales: Tensor | None,
    out: Tensor,
    tiles: MatvecTiles,
) -> None:
    """x: what `gate_up_matvec` has just returned. Adds to out [tokens, hidden]."""
    grid = (len(out), runtime.ceil_div(out.shape[1], tiles.outputs))
    fixed = _constants(routes.ids, x, out, scales, tiles)
    fixed["CHOICES"] = runtime.power_of_two(routes.ids.shape[1])
    runtime.launch(_down_matvec, grid, x, routes.ids, routes.weights, weight, scales, out, **fixed)


def _constants(
    ids: Tensor, x: Tensor, out: Tensor, scales: Tensor | None, tiles: MatvecTiles
) -> dict[str, int]:
    blocks = 1 if scales is None else scales.shape[1]
    assert tiles.inputs == SCALE_BLOCK or blocks == 1
    sizes = {"N": out.shape[1], "K": x.shape[1], "TOP_K": ids.shape[1], "BLOCKS": blocks}
    return sizes | {"TILE_N": tiles.outputs, "TILE_K": tiles.inputs, "num_warps": tiles.warps}


@triton.jit
def _load(
    rows: tl.tensor, present: tl.tensor, k: tl.tensor, K: tl.constexpr, POLICY: tl.constexpr
) -> tl.tensor:
    return tl.load(rows + k, present & (k < K), 0.0, eviction_policy=POLICY)


@triton.jit
def _sums(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, slot: tl.tensor, row: tl.tensor,
    ROWS: tl.constexpr, K: tl.constexpr, BLOCKS: tl.constexpr, TILE_K: tl.constexpr,
    WAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """x, slot and row broadcast to [a, b], the result's shape. It is zero for absent slots."""
    present, k = (slot >= 0)[:, :, None], tl.arange(0, TILE_K)[None, None, :]
    rows = (weight + (slot.to(tl.int64) * ROWS + row) * K)[:, :, None]
    x = x[:, :, None]
    if scales is not None or x.shape[1] > 1:
        x = x.broadcast_to(rows.shape)  # or tiles would change layout through shared memory
    first = _load(rows, present, k, K, "evict_first")
    await_previous(WAIT)

    total = first.to(tl.float32) * _load(x, present, k, K, "").to(tl.float32)
    if scales is not None:
        factors = scales + slot.to(tl.int64) * (BLOCKS * ROWS) + row
    if BLOCKS > 1:
        y = tl.sum(total, 2) * tl.load(factors, slot >= 0, 0.0)
    # Block scales make the steps short, so several must be on their way at once.
    for start in tl.range(TILE_K, K, TILE_K, loop_unroll_factor=4 if BLOCKS > 1 else 1):
        part = _load(rows, present, start + k, K, "evict_first").to(tl.float32)
        part *= _load(x, present, start + k, K, "").to(tl.float32)
        if BLOCKS > 1:
            y += tl.sum(part, 2) * tl.load(factors + start // TILE_K * ROWS, slot >= 0, 0.0)
        else:
            total += part
    if BLOCKS == 1:
        y = tl.sum(total, 2)
        if scales is not None:
            y *= tl.load(factors, slot >= 0, 0.0)
    return y


@triton.jit
def _gate_up_matvec(
    x: tl.tensor, ids: tl.tensor, weight: tl.tensor, scales: tl.tensor, out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, BLOCKS: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pair = tl.program_id(0)
    channel = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    row = tl.minimum(channel, N - 1)[:, None] + tl.arange(0, 2)[None, :] * N
    await_previous(PDL)
    slot = tl.load(ids + pair)
    if slot >= 0:
        one = tl.zeros((1, 1), tl.int32)
        inputs, slots = x + pair // TOP_K * K + one, slot + one
        both = _sums(inputs, weight, scales, slots, row, 2 * N, K, BLOCKS, TILE_K, False)
        gate, up = both.split()
        tl.store(out + pair * N + channel, gated(gate, up).to(out.dtype.element_ty), channel < N)


@triton.jit
def _down_matvec(
    x: tl.tensor, ids: tl.tensor, shares: tl.tensor, weight: tl.tensor, scales: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, BLOCKS: tl.constexpr,
    CHOICES: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, choice = tl.program_id(0), tl.arange(0, CHOICES)
    pair = token * TOP_K + choice
    channel = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    n = tl.minimum(channel, N - 1)
    # The routes are older than the kernel before this one, so weights are on their way as it ends.
    slot = tl.load(ids + pair, choice < TOP_K, -1)
    share = tl.load(shares + pair, slot >= 0, 0.0)
    inputs = x + pair[None, :] * K
    y = _sums(inputs, weight, scales, slot[None, :], n[:, None], N, K, BLOCKS, TILE_K, PDL)
    at = out + token * N + channel
    total = tl.sum(y * share[None, :], 1) + tl.load(at, channel < N).to(tl.float32)
    tl.store(at, total.to(out.dtype.element_ty), channel < N)

"""The experts' products for sorted pairs: a program takes one tile through part of one expert.

The weights are the left operand, as in `matmul_few`, since most tiles hold few tokens. No sum is
split, so a pair's result does not depend on its neighbours. `run_experts` has the torch version.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.matmul_few import accumulate
from hotloop.kernels.moe_sort import UNUSED, Sorted
from hotloop.kernels.operands import SCALE_BLOCK, Rows
from hotloop.kernels.runtime import await_previous, tl, triton
from hotloop.kernels.swiglu import gated


class GroupedTiles(NamedTuple):
    tokens: int
    """The sort's height, and so the same for both products."""
    outputs: int
    inputs: int
    stages: int
    warps: int = 4
    band: int = 8
    """Tiles that go through their weights together, so that those of one expert share L2."""


def grouped(
    x: Rows,
    order: Sorted,
    weight: Tensor,
    scales: Tensor | None,
    shares: Tensor | None,
    out: Tensor,
    tiles: GroupedTiles,
) -> None:
    """Without `shares`, takes x [tokens, hidden] through SwiGLU to out [tokens, top_k, inner].

    With them, takes x [pairs, inner] to out [top_k, tokens, hidden], times each pair's share.
    For an absent expert, the first writes nothing and the second zeros.
    """
    top_k, tokens = (out.shape[1], len(out)) if shares is None else out.shape[:2]
    blocks = 1 if scales is None else scales.shape[1]
    assert tiles.inputs == SCALE_BLOCK or blocks == 1
    count, (width, inputs) = len(order.owners), (out.shape[2], weight.shape[2])
    runtime.launch(
        _grouped,
        (tiles.band, runtime.ceil_div(width, tiles.outputs), runtime.ceil_div(count, tiles.band)),
        *(*x, *order, weight),
        *((None, scales) if blocks > 1 else (scales, None)),
        *(shares, out, tokens, count),
        N=width,
        K=inputs,
        TOP_K=top_k,
        BLOCKS=blocks,
        GATED=shares is None,
        UNUSED=UNUSED,
        TILE_M=tiles.tokens,
        TILE_N=tiles.outputs,
        TILE_K=tiles.inputs,
        num_stages=tiles.stages,
        num_warps=tiles.warps,
        enable_fp_fusion=False,  # or tiles of two shapes could round their last steps apart
    )


@triton.jit(do_not_specialize=["tokens", "count"])
def _grouped(
    x: tl.tensor, x_scales: tl.tensor, owners: tl.tensor, pairs: tl.tensor, weight: tl.tensor,
    scales: tl.tensor, block_scales: tl.tensor, shares: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, count: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, TOP_K: tl.constexpr, BLOCKS: tl.constexpr,
    GATED: tl.constexpr, UNUSED: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
    TILE_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = 2 * N if GATED else N
    ALIGNED: tl.constexpr = K % TILE_K == 0
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    channel = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    n = tl.minimum(channel, N - 1)
    await_previous(PDL)
    slot = tl.load(owners + tile, tile < count, UNUSED).to(tl.int64)
    m = tile * TILE_M + tl.arange(0, TILE_M)
    pair = tl.load(pairs + m, m < count * TILE_M, -1).to(tl.int64)
    real = pair >= 0
    source = pair // TOP_K if GATED else pair
    target = pair if GATED else pair % TOP_K * tokens + pair // TOP_K
    at = out + target[None, :] * N + channel[:, None]
    inside = real[None, :] & (channel[:, None] < N)
    if slot < 0:
        if not GATED and slot != UNUSED:
            tl.store(at, tl.zeros((TILE_N, TILE_M), out.dtype.element_ty), inside)
        return

    rows = weight + (slot * ROWS + n) * K
    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    total_up = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range((K + TILE_K - 1) // TILE_K):
        k = step * TILE_K + tl.arange(0, TILE_K)
        wanted = real[None, :]
        if not ALIGNED:
            wanted &= k[:, None] < K
        values = tl.load(x + source[None, :] * K + k[:, None], wanted, 0.0)
        scale_at = (slot * BLOCKS + step) * ROWS + n
        total = accumulate(total, rows, values, block_scales, scale_at, k, K, ALIGNED)
        if GATED:
            total_up = accumulate(
                total_up, rows + N * K, values, block_scales, scale_at + N, k, K, ALIGNED
            )

    if x_scales is not None:
        token_scales = tl.load(x_scales + source, real, 0.0)[None, :]
        total *= token_scales
        total_up *= token_scales
    if scales is not None:
        total *= tl.load(scales + slot * ROWS + n)[:, None]
        if GATED:
            total_up *= tl.load(scales + slot * ROWS + N + n)[:, None]
    y = gated(total, total_up) if GATED else total * tl.load(shares + pair, real, 0.0)[None, :]
    tl.store(at, y.to(out.dtype.element_ty), inside)

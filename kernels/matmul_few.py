"""The product for a few tokens, where reading the weights is all that costs time.

The weights are the left operand, whose tiles the tensor cores want tall, so a batch can be as
thin as 16. `linear` has the torch version.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.matvec import scale_and_shift
from hotloop.kernels.operands import SCALE_BLOCK, Rows, Weight
from hotloop.kernels.runtime import await_previous, tl, triton
from hotloop.kernels.swiglu import gated


class FewTiles(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int
    parts: int = 1
    """Split the inputs this many ways, to occupy the GPU when there are few outputs."""
    prefetch: int = 0
    """Bytes of each weight row to request into L2 while the previous kernel finishes."""
    warps: int = 4


def matmul_few(x: Rows, weight: Weight, out: Tensor, add: bool, tiles: FewTiles) -> None:
    """Writes out [tokens, width] or adds to it; when split, writes [parts, tokens, width]."""
    tokens, inputs = x.values.shape
    assert tiles.inputs == SCALE_BLOCK or not weight.block_scaled
    steps = runtime.ceil_div(inputs, tiles.parts * tiles.inputs)
    # Triton starts a lone step's sum from the bias or the residual, which rounds differently.
    span = max(steps, 1 + weight.fixed_order) * tiles.inputs
    aligned = span * tiles.parts == inputs
    grid = (runtime.ceil_div(tokens, tiles.tokens), runtime.ceil_div(weight.width, tiles.outputs))
    runtime.launch(
        _matmul_few,
        (*grid, tiles.parts),
        *(x.values, x.scales, weight.values),
        *((None, weight.scales) if weight.block_scaled else (weight.scales, None)),
        *(weight.bias, out, tokens),
        N=weight.width,
        K=inputs,
        SPAN=span,
        ALIGNED=aligned,
        GATED=weight.gated,
        GELU=weight.gelu,
        ADD=add,
        PREFETCH=min(tiles.prefetch, span * weight.values.itemsize) if aligned else 0,
        TILE_M=tiles.tokens,
        TILE_N=tiles.outputs,
        TILE_K=tiles.inputs,
        num_stages=tiles.stages,
        num_warps=tiles.warps,
        enable_fp_fusion=False,  # or the two matrix kernels could round their last steps apart
    )


@triton.jit
def _prefetch(rows: tl.tensor, BYTES: tl.constexpr) -> None:
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [rows.to(tl.int64), tl.full(rows.shape, BYTES, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def accumulate(
    total: tl.tensor, rows: tl.tensor, x: tl.tensor, block_scales: tl.tensor, n: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr, ALIGNED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if ALIGNED:
        tile = tl.load(rows[:, None] + k[None, :], eviction_policy="evict_first")
    else:
        tile = tl.load(rows[:, None] + k[None, :], k[None, :] < K, 0.0)
    if block_scales is None:
        total = tl.dot(tile, x, total, input_precision="ieee")
    else:
        total = tl.fma(tl.dot(tile, x), tl.load(block_scales + n)[:, None], total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _matmul_few(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor,
    block_scales: tl.tensor, bias: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, SPAN: tl.constexpr, ALIGNED: tl.constexpr,
    GATED: tl.constexpr, ADD: tl.constexpr, PREFETCH: tl.constexpr, TILE_M: tl.constexpr,
    TILE_N: tl.constexpr, TILE_K: tl.constexpr, GELU: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    m = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)
    channel = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    n = tl.minimum(channel, N - 1)
    part = tl.program_id(2)
    rows = weight + n.to(tl.int64) * K
    up_rows = weight + (n.to(tl.int64) + N) * K
    if PDL and PREFETCH > 0:
        _prefetch(rows + part * SPAN, PREFETCH)
        if GATED:
            _prefetch(up_rows + part * SPAN, PREFETCH)
    await_previous(PDL)

    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    total_up = tl.zeros((TILE_N, TILE_M), tl.float32)
    for step in range(SPAN // TILE_K):
        start = part * SPAN + step * TILE_K
        k = start + tl.arange(0, TILE_K)
        wanted = m[None, :] < tokens
        if not ALIGNED:
            wanted &= k[:, None] < K
        values = tl.load(x + m[None, :].to(tl.int64) * K + k[:, None], wanted, 0.0)
        scale_at = tl.minimum(start, K - 1) // TILE_K * (2 * N if GATED else N) + n
        total = accumulate(total, rows, values, block_scales, scale_at, k, K, ALIGNED)
        if GATED:
            total_up = accumulate(
                total_up, up_rows, values, block_scales, scale_at + N, k, K, ALIGNED
            )

    if x_scales is not None:
        token_scales = tl.load(x_scales + m, m < tokens, 0.0)[None, :]
        total *= token_scales
        total_up *= token_scales
    y = scale_and_shift(total, scales, bias, n[:, None])
    if GATED:
        y = gated(y, scale_and_shift(total_up, scales, bias, N + n[:, None]), GELU)
    at = out + (part * tokens + m[None, :]).to(tl.int64) * N + channel[:, None]
    inside = (m[None, :] < tokens) & (channel[:, None] < N)
    if ADD:
        y += tl.load(at, inside).to(tl.float32)
    tl.store(at, y.to(out.dtype.element_ty), inside)

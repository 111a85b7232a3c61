"""The product for one token, with the norm, SwiGLU and residual fused in. `linear` has its twin."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.operands import Norm, Weight
from hotloop.kernels.runtime import await_previous, tl, triton
from hotloop.kernels.swiglu import gated


class MatvecTiles(NamedTuple):
    outputs: int
    inputs: int
    warps: int


def matvec(
    x: Tensor, weight: Weight, norm: Norm | None, out: Tensor, add: bool, tiles: MatvecTiles
) -> None:
    """x: [1, inputs]. Writes out [1, width], or adds to it. FP8 weights meet an unquantized x."""
    gain, eps = (norm.gain, norm.eps) if norm else (None, 0.0)
    runtime.launch(
        _matvec,
        (runtime.ceil_div(weight.width, tiles.outputs),),
        *(x, weight.values, weight.scales, weight.bias, gain, out, eps),
        N=weight.width,
        K=x.shape[1],
        GATED=weight.gated,
        GELU=weight.gelu,
        ADD=add,
        TILE_N=tiles.outputs,
        TILE_K=tiles.inputs,
        num_warps=tiles.warps,
    )


@triton.jit
def scale_and_shift(y: tl.tensor, scales: tl.tensor, bias: tl.tensor, n: tl.tensor) -> tl.tensor:
    """Apply the per-channel scales and the bias of output channels n, where there are any."""
    if scales is not None:
        y *= tl.load(scales + n)
    if bias is not None:
        y += tl.load(bias + n).to(tl.float32)
    return y


@triton.jit
def _load_weights(
    rows: tl.tensor, k: tl.tensor, K: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    # Weights are read once a step, so they should not push anything else out of the cache.
    if K % TILE_K == 0:
        tile = tl.load(rows + k[None, :], eviction_policy="evict_first")
    else:
        tile = tl.load(rows + k[None, :], k[None, :] < K, 0.0, eviction_policy="evict_first")
    return tile


@triton.jit
def _load_input(
    x: tl.tensor, gain: tl.tensor, k: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    values = tl.load(x + k[None, :], k[None, :] < K, 0.0).to(tl.float32)
    squares = values * values
    if gain is not None:
        values *= tl.load(gain + k[None, :], k[None, :] < K, 0.0).to(tl.float32)
    return values, squares


@triton.jit
def _matvec(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, bias: tl.tensor, gain: tl.tensor,
    out: tl.tensor, eps: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr, TILE_N: tl.constexpr,
    TILE_K: tl.constexpr, GELU: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    channel = tl.program_id(0) * TILE_N + tl.arange(0, TILE_N)
    n = tl.minimum(channel, N - 1)
    k = tl.arange(0, TILE_K)
    rows = weight + n[:, None].to(tl.int64) * K
    up_rows = weight + (n[:, None].to(tl.int64) + N) * K

    # The first tile is on its way while the previous kernel finishes.
    first = _load_weights(rows, k, K, TILE_K)
    if GATED:
        first_up = _load_weights(up_rows, k, K, TILE_K)
    await_previous(PDL)

    values, squares = _load_input(x, gain, k, K)
    total = first.to(tl.float32) * values
    if GATED:
        total_up = first_up.to(tl.float32) * values
    for start in range(TILE_K, K, TILE_K):
        values, more_squares = _load_input(x, gain, start + k, K)
        squares += more_squares
        total += _load_weights(rows, start + k, K, TILE_K).to(tl.float32) * values
        if GATED:
            total_up += _load_weights(up_rows, start + k, K, TILE_K).to(tl.float32) * values

    # RMSNorm's factor is common to the whole row, so it can be applied after the sum.
    factor = 1.0
    if gain is not None:
        factor = tl.rsqrt(tl.sum(squares) / K + eps)
    y = scale_and_shift(tl.sum(total, 1) * factor, scales, bias, n)
    if GATED:
        y = gated(y, scale_and_shift(tl.sum(total_up, 1) * factor, scales, bias, N + n), GELU)
    if ADD:
        y += tl.load(out + n).to(tl.float32)
    tl.store(out + channel, y.to(out.dtype.element_ty), channel < N)

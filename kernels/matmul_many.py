"""The product for many tokens: a persistent kernel fed by TMA. `linear` has the torch version."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.matvec import scale_and_shift
from hotloop.kernels.operands import SCALE_BLOCK, Rows, Weight
from hotloop.kernels.runtime import await_previous, tl, triton
from hotloop.kernels.swiglu import gated


class ManyTiles(NamedTuple):
    tokens: int
    outputs: int
    """Weight rows in a tile. Of a gated weight, half are the gate's."""
    inputs: int
    stages: int
    warps: int
    band: int = 16
    """Token tiles that go through the weights together, and so share them in L2."""


def matmul_many(x: Rows, weight: Weight, out: Tensor, add: bool, tiles: ManyTiles) -> None:
    """Writes out [tokens, width], or adds to it. Rows of x, weight and out are 16-byte aligned."""
    tokens, inputs = x.values.shape
    blocks = weight.block_scaled
    assert tiles.inputs == SCALE_BLOCK or not blocks
    half = tiles.outputs // 2
    if weight.gated:
        halves = weight.values.view(2, weight.width, inputs)
        weights, columns = runtime.tiled(halves, 2, half, tiles.inputs), half
    else:
        weights, columns = runtime.tiled(weight.values, tiles.outputs, tiles.inputs), tiles.outputs
    count = runtime.ceil_div(tokens, tiles.tokens) * runtime.ceil_div(weight.width, columns)
    programs = runtime.gpu_of(out).multiprocessors
    runtime.launch(
        _matmul_many,
        (min(count, programs),),
        *(out, runtime.tiled(out, tiles.tokens, half)),
        *(runtime.tiled(x.values, tiles.tokens, tiles.inputs), x.scales, weights),
        *((None, weight.scales) if blocks else (weight.scales, None)),
        *(weight.bias, tokens),
        N=weight.width,
        K=inputs,
        GATED=weight.gated,
        GELU=weight.gelu,
        ADD=add,
        PROGRAMS=programs,
        BAND=tiles.band,
        TILE_M=tiles.tokens,
        HALF=half,
        TILE_K=tiles.inputs,
        num_stages=tiles.stages,
        num_warps=tiles.warps,
        enable_fp_fusion=False,  # or the two matrix kernels could round their last steps apart
    )


@triton.jit
def _locate(
    tile: tl.tensor, tiles_m: tl.tensor, TILES_N: tl.constexpr, BAND: tl.constexpr
) -> tuple[tl.tensor, ...]:
    first = tile // (BAND * TILES_N) * BAND
    height = tl.minimum(tiles_m - first, BAND)
    within = tile % (BAND * TILES_N)
    return first + within % height, within // height


@triton.jit
def _write(
    out: tl.tensor, out_tiles: tl.tensor, y: tl.tensor, m0: tl.tensor, n0: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    if ADD:
        m = m0 + tl.arange(0, y.shape[0])[:, None]
        n = n0 + tl.arange(0, y.shape[1])[None, :]
        y += tl.load(out + m.to(tl.int64) * N + n, (m < tokens) & (n < N)).to(tl.float32)
    out_tiles.store([m0, n0], y.to(out.dtype.element_ty))


@triton.jit(do_not_specialize=["tokens"])
def _matmul_many(
    out: tl.tensor, out_tiles: tl.tensor, x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor,
    scales: tl.tensor, block_scales: tl.tensor, bias: tl.tensor, tokens: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    PROGRAMS: tl.constexpr, BAND: tl.constexpr, TILE_M: tl.constexpr, HALF: tl.constexpr,
    TILE_K: tl.constexpr, GELU: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    COLUMNS: tl.constexpr = HALF if GATED else 2 * HALF
    TILES_N: tl.constexpr = (N + COLUMNS - 1) // COLUMNS
    SECOND: tl.constexpr = (
        N if GATED else HALF
    )  # weight rows from a tile's first half to its second
    ROWS: tl.constexpr = 2 * N if GATED else N
    tiles_m = tl.cdiv(tokens, TILE_M)
    await_previous(PDL)

    # The results have a counter of their own, so that the next tile's loads can run ahead of them.
    finished = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), tiles_m * TILES_N, PROGRAMS, flatten=True):
        tile_m, tile_n = _locate(tile, tiles_m, TILES_N, BAND)
        total = tl.zeros((TILE_M, 2 * HALF), tl.float32)
        for step in range((K + TILE_K - 1) // TILE_K):
            values = x.load([tile_m * TILE_M, step * TILE_K])
            if GATED:
                weights = weight.load([0, tile_n * HALF, step * TILE_K]).reshape(2 * HALF, TILE_K)
            else:
                weights = weight.load([tile_n * 2 * HALF, step * TILE_K])
            if block_scales is None:
                total = tl.dot(values, weights.T, total, input_precision="ieee")
            else:
                j = tl.arange(0, 2 * HALF)
                row = tl.minimum(tile_n * COLUMNS + j // HALF * SECOND + j % HALF, ROWS - 1)
                factors = tl.load(block_scales + step * ROWS + row)[None, :]
                total = tl.fma(tl.dot(values, weights.T), factors, total)

        finished += PROGRAMS
        tile_m, tile_n = _locate(finished, tiles_m, TILES_N, BAND)
        m0, n0 = tile_m * TILE_M, tile_n * COLUMNS
        if x_scales is not None:
            m = m0 + tl.arange(0, TILE_M)
            total *= tl.load(x_scales + m, m < tokens, 0.0)[:, None]
        first, second = total.reshape(TILE_M, 2, HALF).permute(0, 2, 1).split()
        n = n0 + tl.arange(0, HALF)[None, :]
        first = scale_and_shift(first, scales, bias, tl.minimum(n, ROWS - 1))
        second = scale_and_shift(second, scales, bias, tl.minimum(n + SECOND, ROWS - 1))
        if GATED:
            _write(out, out_tiles, gated(first, second, GELU), m0, n0, tokens, N, ADD)
        else:
            _write(out, out_tiles, first, m0, n0, tokens, N, ADD)
            _write(out, out_tiles, second, m0, n0 + HALF, tokens, N, ADD)

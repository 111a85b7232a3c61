"""Chooses the experts' kernels and tiles from the shapes alone, as `linear_tiles` does.

The grouped tiles were swept on an H100 with Qwen3-30B-A3B in bfloat16, and the other rules carry
over from dense products. `python -m bench.sweep moe:SHAPE` times them beside other candidates.
"""

import functools
from typing import NamedTuple

from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.moe_grouped import GroupedTiles
from hotloop.kernels.operands import SCALE_BLOCK
from hotloop.kernels.runtime import Target, ceil_div, power_of_two

Tiles = tuple[MatvecTiles, MatvecTiles] | tuple[GroupedTiles, GroupedTiles]
"""Of the gate and up product, and of the down product."""


class Product(NamedTuple):
    inputs: int
    itemsize: int
    gated: bool
    block_scaled: bool


@functools.cache
def choose(
    tokens: int,
    top_k: int,
    choices: int,
    products: tuple[Product, Product],
    fixed_order: bool,
    target: Target,
) -> Tiles:
    """tokens: rounded up to a power of two. choices: the experts that they are spread over."""
    gate_up, down = products
    load = tokens * top_k / choices
    # Up to this load, about a tenth of the pairs read an expert that another one reads too.
    if (tokens == 1 or load <= 1 / 4) and not fixed_order:
        return _matvec(gate_up, 2), _matvec(down, power_of_two(top_k))
    # Twice the mean keeps most experts to one tile, until empty rows cost more than a second one.
    tallest = 128 if load >= 128 and target.hopper and not gate_up.block_scaled else 64
    height = min(power_of_two(int(2 * load)), tokens, 32 if down.itemsize == 4 else tallest)
    height, band = max(height, 16), 1 if load <= 16 else 8
    return _grouped(gate_up, height, band, target), _grouped(down, height, band, target)


def _matvec(product: Product, rows: int) -> MatvecTiles:
    """rows: those that one output needs. A thread has 64 weights, or 16 in a short step."""
    if product.block_scaled:
        return MatvecTiles(max(2048 // SCALE_BLOCK // rows, 1), SCALE_BLOCK, 4)
    weights = 8192 if product.gated else 16384
    inputs = max(min(power_of_two(product.inputs), 2048, weights // rows), 128)
    return MatvecTiles(max(weights // rows // inputs, 1), inputs, weights // 2048)


def _grouped(product: Product, height: int, band: int, target: Target) -> GroupedTiles:
    """Memory is read fastest in pieces of 256 bytes, for which tall tiles leave no room."""
    deep = height <= 32 * (1 + product.gated) and target.hopper and product.itemsize < 4
    if height == 128:  # arithmetic is the limit here
        outputs, warps, stages = (128, 8, 4) if product.gated else (128, 4, 3)
    else:  # down programs are short, so several share a multiprocessor and cover each other's start
        outputs, warps, stages = 64, 4, 6 if product.gated and deep else 3
    inputs = SCALE_BLOCK if product.block_scaled else (256 if deep else 128) // product.itemsize
    stage = (outputs * (1 + product.gated) + height) * inputs * product.itemsize
    stages = min(stages, ceil_div(product.inputs, inputs), (target.shared_bytes - 1024) // stage)
    return GroupedTiles(height, outputs, inputs, max(stages, 2), warps, band)

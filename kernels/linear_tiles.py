"""Chooses a matrix kernel and its tiles from the shapes alone, so that nothing is tuned at start.

A choice depends on the token count only through the next power of two, which keeps the variants
few and lets start-up compile them all. The rules come from sweeps on an H100 (`bench/sweep`).
"""

import functools
from typing import NamedTuple

from hotloop.kernels.matmul_few import FewTiles
from hotloop.kernels.matmul_many import ManyTiles
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.operands import SCALE_BLOCK, Weight
from hotloop.kernels.runtime import Target, ceil_div, power_of_two

Tiles = MatvecTiles | FewTiles | ManyTiles | None
"""None leaves the product to cuBLAS."""


class Product(NamedTuple):
    tokens: int
    """Rounded up to a power of two."""
    width: int
    inputs: int
    itemsize: int
    gated: bool
    block_scaled: bool
    fixed_order: bool
    may_split: bool


def choose(tokens: int, weight: Weight, into_stream: bool, target: Target) -> Tiles:
    product = Product(
        power_of_two(tokens),
        weight.width,
        weight.values.shape[1],
        weight.values.element_size(),
        weight.gated,
        weight.block_scaled,
        weight.fixed_order,
        may_split=into_stream and weight.bias is None and not weight.fixed_order,
    )
    return tiles_for(product, target)


@functools.cache
def tiles_for(product: Product, target: Target) -> Tiles:
    if product.tokens == 1 and not (product.fixed_order or product.block_scaled):
        return _matvec(product)
    if product.tokens <= 64:
        return _few(product, target)
    if product.itemsize > 1 and not product.fixed_order:
        return None
    if target.hopper and product.inputs % 16 == 0 and product.width % 8 == 0:
        return _many(product)
    return _few(product, target)


def _matvec(product: Product) -> MatvecTiles:
    return MatvecTiles(4, min(power_of_two(product.inputs), 1024), 4)


def _few(product: Product, target: Target) -> FewTiles:
    tokens = min(max(product.tokens, 16), 64)
    inputs = SCALE_BLOCK if product.block_scaled else 256 // product.itemsize
    parts = 1
    while (
        product.may_split
        and parts < 4
        and ceil_div(product.width, 64) * parts * 2 <= target.multiprocessors
        and product.inputs >= parts * 4 * inputs
    ):
        parts *= 2
    stage_bytes = (64 * (1 + product.gated) + tokens) * inputs * product.itemsize
    return FewTiles(tokens, 64, inputs, min(4, target.shared_bytes // stage_bytes), parts)


def _many(product: Product) -> ManyTiles:
    wide = product.tokens > 512 and not product.block_scaled
    return ManyTiles(128, 256 if wide else 128, 128 // product.itemsize, 3 if wide else 4, 8)

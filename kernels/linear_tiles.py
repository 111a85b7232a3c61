"""Chooses a matrix kernel and its tiles from the shapes alone, so that nothing is tuned at start.

A choice depends on the token count only through its `bucket`, which keeps the variants
few and lets start-up compile them all. The rules come from `python -m bench.sweep` on an H100.
"""

import functools
from typing import NamedTuple

import torch

from hotloop.kernels.matmul_few import FewTiles
from hotloop.kernels.matmul_many import ManyTiles
from hotloop.kernels.matvec import MatvecTiles
from hotloop.kernels.operands import SCALE_BLOCK, Weight
from hotloop.kernels.runtime import Target, ceil_div, power_of_two, round_up

Tiles = MatvecTiles | FewTiles | ManyTiles | None
"""None leaves the product to cuBLAS."""

_FEW_OUTPUTS = 64


class Product(NamedTuple):
    tokens: int
    """Rounded up to a power of two."""
    bucket: int
    width: int
    inputs: int
    itemsize: int
    out_itemsize: int
    gated: bool
    biased: bool
    block_scaled: bool
    fixed_order: bool
    may_split: bool


def bucket(tokens: int) -> int:
    """A power of two, or a multiple of 64 among the sizes that large decode batches have."""
    return round_up(tokens, 64) if 128 < tokens <= 512 else power_of_two(tokens)


def choose(tokens: int, weight: Weight, dtype: torch.dtype, adds: bool, target: Target) -> Tiles:
    """dtype: the result's. adds: whether the result goes into the residual stream."""
    product = Product(
        power_of_two(tokens),
        bucket(tokens),
        weight.width,
        weight.values.shape[1],
        weight.values.element_size(),
        dtype.itemsize,
        weight.gated,
        weight.bias is not None,
        weight.block_scaled,
        weight.fixed_order,
        may_split=adds and weight.bias is None and not weight.fixed_order,
    )
    return _choose(product, target)


@functools.cache
def _choose(product: Product, target: Target) -> Tiles:
    if product.tokens == 1 and not (product.fixed_order or product.block_scaled):
        return _matvec(product)
    if product.itemsize == 4:
        return None  # exact float32 cannot use the tensor cores that our kernels are built around
    if product.out_itemsize == 4 and product.width <= 256 and product.tokens <= 256:
        return _few(product._replace(tokens=16), target)  # or a router would have two programs
    few = _few(product, target)
    if product.tokens <= 64:
        return few
    ours_only = product.itemsize == 1 or product.fixed_order
    if not (target.hopper and product.inputs % 16 == 0 and product.width % 8 == 0):
        return few if ours_only else None

    one_wave = _programs(product, few.tokens) <= target.multiprocessors
    if product.tokens <= 256 and one_wave and not product.gated:
        return few if ours_only or product.tokens == 128 or few.parts > 1 else None
    many = _many(product, target)
    if ours_only:
        return many
    if not product.gated:
        return None
    return _long_gated(product, many, target) if product.inputs > 2048 else many


def _long_gated(product: Product, tall: ManyTiles, target: Target) -> ManyTiles | None:
    """Fusing SwiGLU pays, unless a last, part-filled wave of long tiles wastes more than that."""
    waves = _tile_count(product, tall.tokens, tall.outputs) / target.multiprocessors
    # These two fill shared memory, in which a bias would need room as well.
    if tall.outputs == 256 and target.shared_bytes >= 227 * 1024 and not product.biased:
        short_waves = waves * 2 * product.bucket / product.tokens
        little_waste = short_waves < 3 or short_waves % 1 > 0.9
        if product.bucket % 128 and little_waste:
            return tall._replace(tokens=64, stages=5, warps=4)  # a tall tile would be half empty
        if waves <= 2:
            return tall._replace(stages=4)  # reading the weights is still the limit
    return None if 2 < waves < 8 else tall


def _matvec(product: Product) -> MatvecTiles:
    """A tile is 8,192 weights, in rows as long as possible."""
    inputs = min(max(power_of_two(product.inputs), 256), 2048)
    outputs = 8192 // inputs // (1 + product.gated)
    return MatvecTiles(outputs, inputs, 8 if outputs * product.itemsize == 8 else 4)


def _few(product: Product, target: Target) -> FewTiles:
    tokens = min(max(product.tokens, 16), 128 if target.hopper else 64)
    programs = _programs(product, tokens)
    # More programs than multiprocessors must fit two to each, or the last ones would run alone.
    crowded = programs > target.multiprocessors
    shallow = tokens == 128 or (crowded and product.gated and tokens == 64) or not target.hopper
    inputs = SCALE_BLOCK if product.block_scaled else (128 if shallow else 256) // product.itemsize

    parts = 1
    while (
        product.may_split
        and programs * parts * 2 <= target.multiprocessors
        and product.inputs >= parts * 2 * 4 * inputs
        and parts < 8
    ):
        parts *= 2
    stage = (_FEW_OUTPUTS * (1 + product.gated) + tokens) * inputs * product.itemsize
    steps = ceil_div(product.inputs, parts * inputs)
    stages = min(
        3 if crowded else 8 if shallow else 6, steps, (target.shared_bytes - 1024) // stage
    )
    prefetch = 0 if crowded else 1024
    return FewTiles(tokens, _FEW_OUTPUTS, inputs, max(stages, 2), parts, prefetch)


def _programs(product: Product, tile_tokens: int) -> int:
    return ceil_div(product.width, _FEW_OUTPUTS) * ceil_div(product.tokens, tile_tokens)


def _many(product: Product, target: Target) -> ManyTiles:
    """The largest tile of which there are enough for most multiprocessors."""
    for tokens, outputs, warps, most_stages in (
        (128, 256, 8, 4),
        (128, 128, 8, 5),
        (64, 128, 4, 8),
    ):
        stage = (tokens + outputs) * 128
        result = tokens * outputs // (1 + product.gated) * product.out_itemsize
        stages = min(most_stages, (target.shared_bytes - 4096 - result) // stage)
        tiles = ManyTiles(tokens, outputs, 128 // product.itemsize, stages, warps)
        # Block scales take a second accumulator, which the widest tile has no registers for.
        fits = stages >= 3 and not (product.block_scaled and outputs == 256)
        if fits and _tile_count(product, tokens, outputs) >= 0.7 * target.multiprocessors:
            break
    return tiles


def _tile_count(product: Product, tokens: int, outputs: int) -> int:
    return ceil_div(product.tokens, tokens) * ceil_div(product.width * (1 + product.gated), outputs)

"""Every matrix product goes through `linear`, which picks the kernel for its shape."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels import linear_tiles, runtime
from hotloop.kernels.matmul_cpu import MOST_PACKED_TOKENS, matmul_cpu, matmul_packed
from hotloop.kernels.matmul_few import FewTiles, matmul_few
from hotloop.kernels.matmul_many import matmul_many
from hotloop.kernels.matvec import MatvecTiles, matvec
from hotloop.kernels.norm import add_norm, add_norm_torch
from hotloop.kernels.operands import SCALE_BLOCK, Norm, Rows, Stream, Weight
from hotloop.kernels.swiglu import swiglu_torch, swiglu_triton


def linear(
    x: Stream,
    weight: Weight,
    norm: Norm | None = None,
    into: Stream | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """norm(x) @ weight.T + bias, through SwiGLU if the weight is gated.

    x: [tokens, inputs], contiguous. Returns [tokens, weight.width] in `dtype` (by default x's).
    With `into`, the result is added to that stream instead, and is to be read only from there.
    """
    dtype = dtype or x.values.dtype
    if target := runtime.target_of(x.values.device):
        tiles = linear_tiles.choose(x.values.shape[0], weight, dtype, into is not None, target)
        return linear_triton(x, weight, norm, into, dtype, tiles)
    return linear_torch(x, weight, norm, into, dtype)


def linear_torch(
    x: Stream, weight: Weight, norm: Norm | None, into: Stream | None, dtype: torch.dtype
) -> Tensor:
    rows = Rows(x.values)
    if norm or x.pending is not None or weight.scales is not None:
        rows = add_norm_torch(x, norm, quantize=weight.scales is not None)
        x.pending = x.pending_norm = None
    if weight.packed is not None and rows.values.shape[0] <= MOST_PACKED_TOKENS:
        y = matmul_packed(rows.values, weight.packed)
    elif rows.scales is None:
        y = matmul_cpu(rows.values, weight.values, weight.bias)
    else:
        y = F.linear(rows.values.float() * rows.scales[:, None], dequantize(weight))
        y = y if weight.bias is None else y + weight.bias
    if weight.gated:
        y = swiglu_torch(y, weight.gelu)
    return _deliver(y, into, dtype)


def _deliver(y: Tensor, into: Stream | None, dtype: torch.dtype) -> Tensor:
    if into and into.pending_norm:
        into.pending = y[None]
        return into.values
    return into.values.add_(y) if into else y.to(dtype)


def dequantize(weight: Weight) -> Tensor:
    """An FP8 weight's values in float32."""
    assert weight.scales is not None
    scales = weight.scales.T
    if weight.block_scaled:
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=1)[:, : weight.values.shape[1]]
    return weight.values.float() * scales


def linear_triton(
    x: Stream,
    weight: Weight,
    norm: Norm | None,
    into: Stream | None,
    dtype: torch.dtype,
    tiles: linear_tiles.Tiles,
) -> Tensor:
    # The one-token kernel takes its input unquantized, and applies a plain RMSNorm itself.
    single = isinstance(tiles, MatvecTiles)
    quantize = weight.scales is not None and not single
    rows = Rows(x.values)
    fused = single and norm and norm.bias is None and not norm.shifted
    if quantize or x.pending is not None or (norm and not fused):
        rows, norm = add_norm(x, norm, quantize), None
    if tiles is None:
        return _cublas(rows.values, weight, into, dtype)

    # A split product, or one that has a norm of its own to pass, is left for the next `add_norm`.
    shape, add = (x.values.shape[0], weight.width), into is not None and not into.pending_norm
    if isinstance(tiles, FewTiles) and tiles.parts > 1:
        assert into and into.pending is None
        into.pending = x.values.new_empty((tiles.parts, *shape), dtype=torch.float32)
        matmul_few(rows, weight, into.pending, False, tiles)
        return into.values
    out = into.values if into and add else x.values.new_empty(shape, dtype=dtype)
    if isinstance(tiles, MatvecTiles):
        matvec(rows.values, weight, norm, out, add, tiles)
    elif isinstance(tiles, FewTiles):
        matmul_few(rows, weight, out, add, tiles)
    else:
        matmul_many(rows, weight, out, add, tiles)
    return _deliver(out, into, dtype) if into and not add else out


def _cublas(x: Tensor, weight: Weight, into: Stream | None, dtype: torch.dtype) -> Tensor:
    plain = weight.bias is None and not weight.gated
    if plain and into and not into.pending_norm:
        return into.values.addmm_(x, weight.values.T)
    if plain and dtype != x.dtype and x.is_cuda:
        return torch.mm(x, weight.values.T, out_dtype=dtype)
    y = F.linear(x, weight.values, weight.bias)
    if weight.gated:
        y = swiglu_triton(y, weight.gelu)
    return _deliver(y, into, dtype)

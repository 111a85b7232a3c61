"""Add + RMSNorm (or LayerNorm), and the quantizing of a product's input to FP8."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from hotloop.kernels import runtime
from hotloop.kernels.operands import FP8, FP8_MAX, Norm, Rows, Stream
from hotloop.kernels.runtime import await_previous, tl, triton

_SMALLEST_SCALE = 1e-12


def add_norm(stream: Stream, norm: Norm | None, quantize: bool = False) -> Rows:
    """Add what is pending to the stream, and return it normalized, in FP8 if `quantize`."""
    version = add_norm_triton if runtime.target_of(stream.values.device) else add_norm_torch
    rows = version(stream, norm, quantize)
    stream.pending = None
    return rows


def add_norm_torch(stream: Stream, norm: Norm | None, quantize: bool) -> Rows:
    if stream.pending is not None:
        stream.values.copy_(stream.values + stream.pending.sum(0))
    x = stream.values.float()
    if norm and norm.bias is not None:
        x = F.layer_norm(x, x.shape[1:], norm.gain.float(), norm.bias.float(), norm.eps)
    elif norm:
        x = torch.rms_norm(x, x.shape[1:], norm.gain.float(), norm.eps)
    if not quantize:
        return Rows(x.to(stream.values.dtype))
    scales = (x.abs().amax(1) / FP8_MAX).clamp_(min=_SMALLEST_SCALE)
    return Rows((x / scales[:, None]).clamp_(-FP8_MAX, FP8_MAX).to(FP8), scales)


def add_norm_triton(stream: Stream, norm: Norm | None, quantize: bool) -> Rows:
    values, pending = stream.values, stream.pending
    tokens, width = values.shape
    out = torch.empty_like(values, dtype=FP8 if quantize else None)
    scales = values.new_empty(tokens, dtype=torch.float32) if quantize else None
    gain, eps, bias = norm or (None, 0.0, None)
    block = runtime.power_of_two(width)
    runtime.launch(
        _add_norm,
        (tokens,),
        *(values, pending, gain, bias, out, scales, eps),
        WIDTH=width,
        PARTS=0 if pending is None else pending.shape[0],
        LARGEST=FP8_MAX,
        SMALLEST_SCALE=_SMALLEST_SCALE,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return Rows(out, scales)


@triton.jit
def _add_norm(
    stream: tl.tensor, pending: tl.tensor, gain: tl.tensor, bias: tl.tensor, out: tl.tensor,
    scales: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, LARGEST: tl.constexpr, SMALLEST_SCALE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = token * WIDTH + column
    if gain is not None:
        gains = tl.load(gain + column, inside, 0.0).to(tl.float32)
    await_previous(PDL)

    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if PARTS > 0:
        for part in tl.static_range(PARTS):
            x += tl.load(pending + part * tl.num_programs(0) * WIDTH + at, inside, 0.0)
        rounded = x.to(stream.dtype.element_ty)
        tl.store(stream + at, rounded, inside)
        x = rounded.to(tl.float32)

    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    if gain is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gains
    if bias is not None:
        x += tl.load(bias + column, inside, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(x)) / LARGEST, SMALLEST_SCALE)
        tl.store(scales + token, scale)
        x = tl.clamp(x * (1 / scale), -LARGEST, LARGEST)
    tl.store(out + at, x.to(out.dtype.element_ty), inside)

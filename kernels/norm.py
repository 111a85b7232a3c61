"""Add + RMSNorm (or LayerNorm), and the quantizing of a product's input to FP8."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from hotloop.kernels import few_cpu, runtime
from hotloop.kernels.operands import FP8, FP8_MAX, Norm, Rows, Stream
from hotloop.kernels.runtime import await_previous, tl, triton

_SMALLEST_SCALE = 1e-12


def add_norm(stream: Stream, norm: Norm | None, quantize: bool = False) -> Rows:
    """Add what is pending to the stream, and return it normalized, in FP8 if `quantize`."""
    version = add_norm_triton if runtime.target_of(stream.values.device) else add_norm_torch
    rows = version(stream, norm, quantize)
    stream.pending = stream.pending_norm = None
    return rows


def add_norm_torch(stream: Stream, norm: Norm | None, quantize: bool) -> Rows:
    if stream.pending is not None:
        added = stream.pending.sum(0)
        if after := stream.pending_norm:
            added = torch.rms_norm(added.float(), added.shape[1:], after.factor, after.eps)
        stream.values.copy_(stream.values + added)
    if norm and norm.bias is None and not quantize and few_cpu.suits(stream.values):
        return Rows(_rms_norm_few(stream.values, norm))
    x = stream.values.float()
    if norm and norm.bias is not None:
        x = F.layer_norm(x, x.shape[1:], norm.factor, norm.bias.float(), norm.eps)
    elif norm:
        x = torch.rms_norm(x, x.shape[1:], norm.factor, norm.eps)
    if not quantize:
        return Rows(x.to(stream.values.dtype))
    scales = (x.abs().amax(1) / FP8_MAX).clamp_(min=_SMALLEST_SCALE)
    return Rows((x / scales[:, None]).clamp_(-FP8_MAX, FP8_MAX).to(FP8), scales)


@few_cpu.quietly
def _rms_norm_few(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return torch.from_numpy(few_cpu.RMSNorm.of(norm)(x.numpy()))


def add_norm_triton(stream: Stream, norm: Norm | None, quantize: bool) -> Rows:
    values, pending = stream.values, stream.pending
    tokens, width = values.shape
    out = torch.empty_like(values, dtype=FP8 if quantize else None)
    scales = values.new_empty(tokens, dtype=torch.float32) if quantize else None
    gain, eps, bias, shifted = norm or (None, 0.0, None, False)
    after = stream.pending_norm
    block = runtime.power_of_two(width)
    runtime.launch(
        _add_norm,
        (tokens,),
        *(values, pending, gain, bias, out, scales, eps),
        after.gain if after else None,
        PENDING_EPS=after.eps if after else 0.0,
        PENDING_SHIFTED=bool(after and after.shifted),
        SHIFTED=shifted,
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
    scales: tl.tensor, eps: tl.tensor, pending_gain: tl.tensor,
    PENDING_EPS: tl.constexpr, PENDING_SHIFTED: tl.constexpr, SHIFTED: tl.constexpr,
    WIDTH: tl.constexpr, PARTS: tl.constexpr, LARGEST: tl.constexpr, SMALLEST_SCALE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = token * WIDTH + column
    if gain is not None:
        gains = tl.load(gain + column, inside, 0.0).to(tl.float32)
        if SHIFTED:
            gains += 1
    if pending_gain is not None:
        pending_gains = tl.load(pending_gain + column, inside, 0.0).to(tl.float32)
        if PENDING_SHIFTED:
            pending_gains += 1
    await_previous(PDL)

    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if PARTS > 0:
        total = x if pending_gain is None else tl.zeros_like(x)
        stride = tl.num_programs(0).to(tl.int64) * WIDTH
        for part in tl.static_range(PARTS):
            total += tl.load(pending + part * stride + at, inside, 0.0)
        if pending_gain is not None:
            factor = tl.rsqrt(tl.sum(total * total) / WIDTH + PENDING_EPS)
            total = x + total * factor * pending_gains
        rounded = total.to(stream.dtype.element_ty)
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

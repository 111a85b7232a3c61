"""SwiGLU, silu(gate) * up, and GeGLU, which has the tanh form of GELU in place of silu."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton

_BLOCK = 1024


def swiglu_torch(gate_up: Tensor, gelu: bool = False) -> Tensor:
    """gate_up: [tokens, 2 * width], the gate first. Returns [tokens, width]."""
    gate, up = gate_up.float().chunk(2, dim=1)
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)).mul_(up).to(gate_up.dtype)


def swiglu_triton(gate_up: Tensor, gelu: bool = False) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (tokens * runtime.ceil_div(width, _BLOCK),)
    runtime.launch(_swiglu, grid, gate_up, out, WIDTH=width, GELU=gelu, BLOCK=_BLOCK)
    return out


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr = False) -> tl.tensor:
    # (1 + tanh(x)) / 2 is sigmoid(2 * x).
    opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    return gate * tl.sigmoid(opening) * up


@triton.jit
def _swiglu(
    gate_up: tl.tensor, out: tl.tensor,
    WIDTH: tl.constexpr, GELU: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // TILES).to(tl.int64)
    column = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_previous(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, gated(gate, up, GELU).to(out.dtype.element_ty), inside)

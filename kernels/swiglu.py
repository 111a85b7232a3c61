"""SwiGLU: silu(gate) * up."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton

_BLOCK = 1024


def swiglu_torch(gate_up: Tensor) -> Tensor:
    """gate_up: [tokens, 2 * width], the gate first. Returns [tokens, width]."""
    gate, up = gate_up.float().chunk(2, dim=1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


def swiglu_triton(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    grid = (tokens * runtime.ceil_div(width, _BLOCK),)
    runtime.launch(_swiglu, grid, gate_up, out, WIDTH=width, BLOCK=_BLOCK)
    return out


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _swiglu(
    gate_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    TILES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // TILES).to(tl.int64)
    column = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    await_previous(PDL)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, inside).to(tl.float32)
    tl.store(out + token * WIDTH + column, gated(gate, up).to(out.dtype.element_ty), inside)

"""Small kernels for a few float32 tokens on a CPU.

Their time goes to making calls, and numpy's take half as long as torch's. Call them `quietly`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.operands import Norm

MOST_TOKENS = 8
quietly = np.errstate(all="ignore")
"""Like torch. One request's overflow must not warn, or raise where warnings are errors."""


def suits(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.shape[0] <= MOST_TOKENS


class RMSNorm(NamedTuple):
    factor: np.ndarray
    eps: float

    @classmethod
    def of(cls, norm: Norm) -> "RMSNorm":
        gain = norm.gain.numpy()
        return cls(gain + 1 if norm.shifted else gain, norm.eps)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        y = x * self.factor
        width = x.shape[-1]  # one row's sum is a scalar, whose arithmetic is quicker
        squares = np.vdot(x, x) if x.size == width else np.vecdot(x, x)[..., None]
        y *= (squares / width + self.eps) ** -0.5
        return y


class Rotation(NamedTuple):
    """RoPE at a step's positions, as `HeadTransform` describes it."""

    cos: np.ndarray
    """[tokens, 1, 1, turned / 2]"""
    sin: np.ndarray
    """[tokens, 1, 2, turned / 2], negated for the first half."""

    @classmethod
    def at(cls, cos_sin: Tensor, positions: Tensor) -> "Rotation":
        angles = cos_sin.numpy()[positions.numpy()].reshape(len(positions), 1, 2, -1)
        return cls(angles[:, :, :1], angles[:, :, 1:] * _SIGNS)

    def __call__(self, heads: np.ndarray) -> None:
        """In place. heads: [tokens, heads, head_size]"""
        half = self.cos.shape[3]
        halves = heads[:, :, : 2 * half].reshape(len(heads), -1, 2, half)
        turned = halves[:, :, ::-1] * self.sin
        halves *= self.cos
        halves += turned


_SIGNS = np.array([[-1], [1]], np.float32)


class CacheWrite(NamedTuple):
    """Of a step's keys and values, for any layer of one KV group."""

    blocks: np.ndarray
    offsets: np.ndarray

    @classmethod
    def at(cls, slots: Tensor, block_size: int) -> "CacheWrite":
        places = slots.numpy()
        return cls(*np.divmod(places[places >= 0], block_size))

    def __call__(self, heads: np.ndarray, cache: np.ndarray) -> None:
        """The arguments are those of `rope_and_cache_torch`. Padding comes last."""
        _, _, kv_heads, _, size = cache.shape
        entries = heads[: len(self.blocks), -2 * kv_heads :]
        cache[self.blocks, :, :, self.offsets] = entries.reshape(-1, 2, kv_heads, size)


def swiglu(gate_up: np.ndarray) -> np.ndarray:
    width = gate_up.shape[1] // 2
    gate = gate_up[:, :width]
    return gate / (np.exp(-gate) + 1) * gate_up[:, width:]

"""Small kernels for a few float32 tokens on a CPU.

Their time goes to making calls, and numpy's take half as long as torch's.
"""

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.operands import Norm

_MOST_TOKENS = 8
_quietly = np.errstate(all="ignore")
"""Like torch. One request's overflow must not warn, or raise where warnings are errors."""


def suits(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.shape[0] <= _MOST_TOKENS


@_quietly
def rms_norm(values: Tensor, norm: Norm) -> Tensor:
    x, gain = values.numpy(), norm.gain.numpy()
    y = x * (gain + 1 if norm.shifted else gain)
    y *= (np.vecdot(x, x)[:, None] / x.shape[1] + norm.eps) ** -0.5
    return torch.from_numpy(y)


@_quietly
def rotate(heads: Tensor, count: int, cos_sin: Tensor, positions: Tensor) -> None:
    """The first `count` of each token's heads, in place, as `HeadTransform` describes."""
    x, angles = heads.numpy(), cos_sin.numpy()[positions.numpy(), None]
    half = angles.shape[2] // 2
    cos, sin = angles[..., :half], angles[..., half:]
    low, high = x[:, :count, :half], x[:, :count, half : 2 * half]
    low[...], high[...] = low * cos - high * sin, high * cos + low * sin


def write_cache(heads: Tensor, cache: Tensor, slots: Tensor) -> None:
    """The arguments are those of `rope_and_cache_torch`."""
    _, _, kv_heads, block_size, size = cache.shape
    entries, places = heads.numpy()[:, -2 * kv_heads :], slots.numpy()
    if places[-1] < 0:  # padding comes last
        entries, places = entries[places >= 0], places[places >= 0]
    blocks, offsets = np.divmod(places, block_size)
    cache.numpy()[blocks, :, :, offsets] = entries.reshape(-1, 2, kv_heads, size)

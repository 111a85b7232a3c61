"""float32 products on a CPU. `F.linear` is slow for a few tokens, and on AMD's processors."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.runtime import power_of_two

_PANEL = 32
_MOST_PANELLED_TOKENS = 64
_MOST_UNTRANSPOSED_TOKENS = 12


@functools.cache
def mkl_is_slow() -> bool:
    """On Intel's processors it is the fastest there is, by up to a half."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    try:
        with open("/proc/cpuinfo") as processors:
            return "GenuineIntel" not in processors.read(4096)
    except OSError:
        return False


def wants_column_major() -> bool:
    """For a few tokens, it is up to 1.5 times faster everywhere but in MKL on Intel."""
    return mkl_is_slow() or not torch.backends.mkl.is_available()


def matmul_cpu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same as `F.linear`, and faster if the weight's layout follows `wants_column_major`."""
    if x.is_cpu and x.dtype == torch.float32:
        if mkl_is_slow() and weight.stride(0) == 1:
            return _without_mkl(x, weight, bias)
        is_few = 1 < len(x) <= _MOST_PANELLED_TOKENS
        if is_few and not wants_column_major() and len(weight) % _PANEL == 0:
            return _by_panels(x, weight, bias)
    return F.linear(x, weight, bias)


def _by_panels(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """MKL copies a large matrix into a layout of its own at every call, but not a small one."""
    panels = weight.unflatten(0, (-1, _PANEL))
    if len(x) <= _MOST_UNTRANSPOSED_TOKENS:
        y = torch.bmm(x.expand(len(panels), -1, -1), panels.mT).transpose(0, 1)
    else:
        y = torch.bmm(panels, x.T.contiguous().expand(len(panels), -1, -1)).permute(2, 0, 1)
    y = y.contiguous().flatten(1)
    return y if bias is None else y.add_(bias)


def _without_mkl(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (tokens := len(x)) != 1:
        # oneDNN builds and keeps a kernel of most of a megabyte for each shape, so it sees few.
        if padding := -tokens % max(power_of_two(tokens) // 8, 4):
            x = F.pad(x, (0, 0, 0, padding))
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")[:tokens]
    # One token's product is a weighted sum of the weight's columns, which embedding_bag reads at
    # the speed of memory. Each thread gets a bag.
    columns, bags = _bags(weight.shape[1], torch.get_num_threads())
    parts = torch.embedding_bag(weight.T, columns, bags, per_sample_weights=x[0])[0]
    y = parts.sum(0, keepdim=True)
    return y if bias is None else y.add_(bias)


@functools.cache
def _bags(inputs: int, count: int) -> tuple[Tensor, Tensor]:
    return torch.arange(inputs), torch.arange(count) * inputs // count

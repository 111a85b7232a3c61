"""float32 products on an x86 CPU, where `F.linear` is MKL, which is slow on AMD's processors."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.runtime import power_of_two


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


def matmul_cpu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same as `F.linear`. It is faster only for a column-major weight."""
    if not (mkl_is_slow() and x.is_cpu and x.dtype == torch.float32 and weight.stride(0) == 1):
        return F.linear(x, weight, bias)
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

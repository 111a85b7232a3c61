"""float32 products on a CPU. `F.linear` is slow for a few tokens, and on AMD's processors."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.runtime import power_of_two


class Method(NamedTuple):
    """What is fastest on one kind of processor."""

    column_major: bool = False
    """The layout that it wants of a weight."""
    avoids_mkl: bool = False
    panelled: range = range(0)
    """The numbers of tokens for which MKL gets a weight in panels."""
    panel: int = 32
    """The rows of one."""
    untransposed: range = range(0)
    """The numbers for which the tokens are the left operand."""


INTEL = Method(panelled=range(2, 65), untransposed=range(2, 13))
AMD = Method(panelled=range(1, 129), panel=96, untransposed=range(2, 129))
AMD_AVX512 = Method(column_major=True, avoids_mkl=True)
"""MKL runs at half the speed there. With only AVX2, it is oneDNN that is slow for this layout."""
WITHOUT_MKL = Method(column_major=True)

MOST_PACKED_TOKENS = 256
"""With more, a product waits for arithmetic and not for memory."""
_CHECKED_AT_ONCE = 2**18


@functools.cache
def method() -> Method:
    if not torch.backends.mkl.is_available():
        return WITHOUT_MKL
    try:
        with open("/proc/cpuinfo") as processors:
            if "GenuineIntel" in processors.read(4096):
                return INTEL
    except OSError:
        return INTEL
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return AMD_AVX512 if is_wide and torch.backends.mkldnn.is_available() else AMD


def matmul_cpu(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same as `F.linear`, and faster if the weight has the layout that `method` wants."""
    if x.is_cpu and x.dtype == torch.float32:
        best = method()
        if best.avoids_mkl and weight.stride(0) == 1:
            return _without_mkl(x, weight, bias)
        if x.shape[0] in best.panelled and weight.shape[0] >= best.panel:
            y = _by_panels(x, weight, best)
            return y if bias is None else y.add_(bias)
    return F.linear(x, weight, bias)


def can_pack() -> bool:
    """FBGEMM multiplies float16 weights in float32. It is for x86, and its way in is private."""
    ones = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    try:
        return torch.equal(matmul_packed(ones, pack(ones, None)), ones)
    except (AttributeError, RuntimeError, TypeError):
        return False


def pack(weight: Tensor, bias: Tensor | None) -> object:
    """A float16 copy for `matmul_packed`, or None if it would lose more than float32's rounding.

    bfloat16 values lose only what lies below 2**-24.
    """
    if weight.dtype != torch.float32:
        return None
    for rows in weight.split(_CHECKED_AT_ONCE // weight.shape[1] + 1):
        if not rows.half().float().sub_(rows).norm() <= rows.norm() * 2**-24:
            return None
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)


def matmul_packed(x: Tensor, packed: object) -> Tensor:
    # An ordinary call looks for overrides on `packed`, which takes longer than a small product.
    return torch._C._dispatch_call_boxed(_packed_product(), x, packed)


@functools.cache
def _packed_product() -> Any:
    return torch.ops.quantized.linear_dynamic_fp16.default._handle


def _by_panels(x: Tensor, weight: Tensor, best: Method) -> Tensor:
    """MKL copies a large matrix into a layout of its own at every call, but not a small one."""
    tokens, (outputs, inputs) = x.shape[0], weight.shape
    count, rest = divmod(outputs, best.panel)
    if rest:
        return torch.cat((_by_panels(x, weight[:-rest], best), x @ weight[-rest:].T), 1)
    panels = weight.view(count, best.panel, inputs)
    if tokens in best.untransposed:
        y = torch.bmm(x.expand(count, -1, -1), panels.mT).transpose(0, 1)
    else:
        y = torch.bmm(panels, x.T.contiguous().expand(count, -1, -1)).permute(2, 0, 1)
    return y.contiguous().view(tokens, outputs)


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

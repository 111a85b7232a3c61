"""Runs a model of any size on the CPU in a moment, and watches for what a graph cannot capture."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hotloop.worker.models.fallback.building import tensors_of
from hotloop.worker.models.fallback.parts import is_swiglu_experts

_aten: Any = torch.ops.aten
_PRODUCTS = (_aten.mm.default, _aten.addmm.default, _aten.bmm.default)
_INDEXING = (_aten.index, _aten.index_put, _aten.index_put_)
_TERMS = 32
_OFFSETS = 4096
_FAR = 10007
_READS = ("tolist", "numpy", "cpu", "_grouped_mm")
_FACTORIES = ("arange", "zeros", "ones", "full", "empty", "eye", "linspace")


class Weightless(TorchDispatchMode):
    """Every weight is a view of one short random vector, and a product sums only a few terms.

    The results mean nothing, but depend on the tokens and positions that the real ones would.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        empty = [each for each in tensors_of(model) if each[3].is_meta]
        longest = max(sum(tensor.shape) for *_, tensor in empty)
        self._noise = torch.randn(longest + _OFFSETS, generator=generator)
        made: dict[Tensor, Tensor] = {}
        for _, module, name, tensor in empty:
            made.setdefault(tensor, self._stand_in(tensor, 61 * len(made) % _OFFSETS))
            setattr(module, name, made[tensor])
        for module in model.modules():
            if is_swiglu_experts(module):
                vars(module)["forward"] = _experts

    def _stand_in(self, like: Tensor, offset: int) -> Tensor:
        values = self._noise.as_strided(like.shape, [1] * like.ndim, offset)
        if not like.is_floating_point():
            values = torch.zeros_like(like, device="cpu")
        return nn.Parameter(values, False) if isinstance(like, nn.Parameter) else values

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _PRODUCTS and self._is_weight(args[-1]):
            *bias, x, weight = args
            every = -(-x.shape[-1] // _TERMS)
            x, weight = x[..., ::every], weight[..., ::every, :]
            args = (*bias, x / x.shape[-1] ** 0.5, weight.contiguous())
        return op(*args, **kwargs or {})

    def _is_weight(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() == self._noise.data_ptr()


def _experts(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Our kernels take the place of these, so what their own code reads does not count."""
    return x.roll(1, 1) * (weights * ids.cos()).sum(1, keepdim=True)


class HostOperations(TorchDispatchMode):
    """Notes the operations that would wait for a GPU, or copy to it from the host."""

    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket in _INDEXING:
            waits = any(each is not None and each.dtype == torch.bool for each in args[1])
        else:
            tags = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
            waits = op is _aten.lift_fresh.default or any(tag in op.tags for tag in tags)
        if waits:
            self._found.append(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


class HostCalls(TorchFunctionMode):
    """The same for the calls that, on a CPU, leave no such operation to see."""

    def __init__(self, found: list[str]) -> None:
        super().__init__()
        self._found = found

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(call, "__name__", ""), kwargs or {}
        if name in _READS or (name in _FACTORIES and kwargs.get("device") is None):
            self._found.append(name)
        return call(*args, **kwargs)


class FarApart(TorchFunctionMode):
    """Code that numbers the tokens itself gets large numbers, as it would in a large batch."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens = tokens

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = call(*args, **kwargs or {})
        return result * _FAR if call is torch.arange and len(result) == self._tokens else result

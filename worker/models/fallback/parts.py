"""Our layers, called as transformers calls its own. With them come our kernels, FP8 and LoRA."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.integrations import moe

from hotloop.kernels.moe_route import Routes
from hotloop.kernels.operands import Stream
from hotloop.worker.models.fallback.names import Layout
from hotloop.worker.models.layers import Embedding, Linear
from hotloop.worker.models.moe import Experts, Mixture, Names
from hotloop.worker.models.slots import Slot

_ALIGNED = 16
_ROUTERS = ("gate", "router")
_EXPERT_NAMES = Names(
    ("",), ("{}.gate_proj", "{}.up_proj", "{}.down_proj"), ("gate_up_proj",), ("down_proj",)
)


class Product(Linear):
    def __init__(self, name: str, theirs: Any, dtype: torch.dtype | None = None) -> None:
        """dtype: the result's, if not the input's."""
        super().__init__(theirs.in_features, {name: theirs.out_features})
        self.weight, self.bias, self.result_type = theirs.weight, theirs.bias, dtype
        self.in_features, self.out_features = theirs.in_features, theirs.out_features

    def forward(self, x: Tensor) -> Tensor:
        y = self.product(Stream(as_rows(x)), dtype=self.result_type)
        return y.view(*x.shape[:-1], self.out_features)


class Table(Embedding):
    def __init__(self, name: str, theirs: Any) -> None:
        super().__init__(name, *theirs.weight.shape)
        self.weight, self.padding_idx = theirs.weight, theirs.padding_idx

    def forward(self, ids: Tensor) -> Tensor:
        return self.look_up(ids.flatten().int()).view(*ids.shape, -1)


class Routed(Experts):
    """Experts whose router stays with the modelling code."""

    def __init__(self, name: str, theirs: Any, layout: Layout) -> None:
        count, hidden, inner = theirs.down_proj.shape
        top_k = getattr(theirs.config, "num_experts_per_tok", 1)  # only to estimate a step's cost
        super().__init__(name, _EXPERT_NAMES, hidden, Mixture(count, top_k, inner, False))
        vars(self)["router"] = self._parameters.pop("router")  # its shape is read; it has no memory
        stacks = (f"{name}.gate_up_proj", f"{name}.down_proj")
        self._stored = [list(layout.pieces.get(each, ())) for each in stacks]

    def names_of(self, expert: int) -> list[str]:
        gates_ups, downs = self._stored
        if gates_ups and downs:
            return [*gates_ups[2 * expert : 2 * expert + 2], downs[expert]]
        return super().names_of(expert)

    def slots(self) -> Iterator[Slot]:
        for expert in self.held:
            yield from self._matrices(expert, expert)

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        return self.run(as_rows(x), Routes(as_rows(weights.float()), as_rows(ids.int())))


def is_swiglu_experts(module: Any) -> bool:
    """Whether it declares to transformers' experts interface just what our kernels compute."""
    return (
        getattr(type(module), "_apply_gate", None) is moe._default_apply_gate
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and isinstance(getattr(module, "act_fn", None), (nn.SiLU, type(ACT2FN["silu"])))
        and getattr(module, "is_concatenated", True)
        and not module.is_transposed
        and not getattr(module, "has_post_expert_norm", False)
        and len(module.gate_up_proj) == len(module.down_proj)
    )


def suits_our_kernels(path: str, module: nn.Module) -> bool:
    """Routers are left alone, so that they are never quantized."""
    if type(module) is not nn.Linear or any(part in _ROUTERS for part in path.split(".")):
        return False
    return not (module.in_features % _ALIGNED or module.out_features % _ALIGNED)


def as_rows(x: Tensor) -> Tensor:
    """As a matrix that starts its memory: Triton compiles a kernel again for another alignment."""
    x = x.reshape(-1, x.shape[-1])
    is_ready = x.is_contiguous() and not x.storage_offset()
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)

"""The CPU's stand-in for a graph: a few tokens go through a plain Llama's layers in numpy.

Every product sweeps the processor's caches, so the calls between two products run cold. Through
the modules, they take longer than the products do.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hotloop.kernels import few_cpu, runtime
from hotloop.kernels.few_cpu import CacheWrite, RMSNorm, Rotation
from hotloop.kernels.matmul_cpu import matmul_cpu, matmul_packed
from hotloop.kernels.operands import Weight
from hotloop.protocol import extend
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.messages import WorkerOperation
from hotloop.worker.addon import Addon
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.granite import Granite
from hotloop.worker.models.idefics3 import Idefics3
from hotloop.worker.models.layers import Linear, Normalization
from hotloop.worker.models.llama import Layer, Llama, MiMo, Mistral, Qwen2, Qwen3
from hotloop.worker.models.phi3 import Phi3
from hotloop.worker.runner import Runner

_FAMILIES = (Llama, Mistral, Qwen2, Qwen3, MiMo, Phi3, Granite, Idefics3)
"""Exactly these. A subclass may change its layers in ways that the loop would not see."""


def suits(runner: Runner) -> bool:
    config = runner.config
    is_plain = config.dtype == "float32" and config.kv_cache_dtype == "auto" and not config.lora
    is_torch = runner.device.type == "cpu" and not runtime.target_of(runner.device)
    return is_plain and is_torch and runner.ranks.size == 1


class Shortcut(Addon):
    """It would pass hooks and replaced modules by, so it ends once a caller's code has run."""

    def __init__(self, runner: Runner) -> None:
        modules = (each for network in runner.networks for each in network.modules())
        self._models: list[Any] = list(filter(_is_plain_llama, dict.fromkeys(modules)))

    def start(self, config: EngineConfig) -> None:
        for model in self._models:
            vars(model)["forward"] = partial(_forward, model, list(map(_Parts.of, model.layers)))

    def before_call(self, operation: WorkerOperation) -> None:
        if isinstance(operation, extend.CallWorkers):
            self.close()

    def close(self) -> None:
        for model in self._models:
            vars(model).pop("forward", None)
        self._models = []


def _is_plain_llama(model: nn.Module) -> bool:
    products = (each for each in model.modules() if isinstance(each, Linear))
    return type(model) in _FAMILIES and all(each.scales is None for each in products)


class _Parts(NamedTuple):
    """Of a layer. Norms are views of its weights, whose addresses never change."""

    layer: Layer
    attention_norm: RMSNorm
    qkv: Linear
    head_norms: list[RMSNorm]
    out: Linear
    mlp_norm: RMSNorm
    gate_up: Linear
    down: Linear

    @classmethod
    def of(cls, layer: Any) -> "_Parts":
        first, second = _norm(layer.attention_norm), _norm(layer.mlp_norm)
        heads = list(map(_norm, layer.head_norms))
        return cls(layer, first, layer.qkv, heads, layer.out, second, layer.gate_up, layer.down)


def _norm(module: Normalization) -> RMSNorm:
    return RMSNorm(module.weight.numpy(), module.eps)


@few_cpu.quietly
def _forward(model: CausalLM, layers: list[_Parts], batch: Batch) -> Tensor:
    """The same as `CausalLM.forward`."""
    if (tokens := len(batch.ids)) > few_cpu.MOST_TOKENS or batch.taps:
        return CausalLM.forward(model, batch)
    layered = (batch.cache.layers[index] for index in model.stage)
    caches = [(group, cache, cache.numpy()) for group, cache in layered]
    _, _, kv_heads, block_size, size = caches[0][1].shape
    writes = [CacheWrite.at(slots, block_size) for slots in batch.slots]
    rotate = Rotation.at(layers[0].layer.rotary.cos_sin, batch.positions)
    count, x = model.shape.heads, model.embed(batch).numpy()
    attended = torch.from_numpy(np.empty((tokens, count * size), np.float32))
    for parts, (group, cache, pool) in zip(layers, caches, strict=True):
        layer, attention_norm, qkv, head_norms, out, mlp_norm, gate_up, down = parts
        heads = _product(torch.from_numpy(attention_norm(x)), qkv.operand).reshape(tokens, -1, size)
        queries, keys = heads[:, :count], heads[:, count:-kv_heads]
        if head_norms:
            queries[:], keys[:] = head_norms[0](queries), head_norms[1](keys)
        rotate(heads[:, :-kv_heads])
        writes[group](heads, pool)
        attend = batch.attention[group]
        attend(torch.from_numpy(queries), cache, attended, layer.scale, layer.soft_cap)
        x += _product(attended, out.operand)
        inner = few_cpu.swiglu(_product(torch.from_numpy(mlp_norm(x)), gate_up.operand))
        x += _product(torch.from_numpy(inner), down.operand)
    x = x if batch.wanted is None else x[batch.wanted.numpy()]
    return torch.from_numpy(_norm(model.norm)(x))


def _product(x: Tensor, weight: Weight) -> np.ndarray:
    if weight.packed is None:
        return matmul_cpu(x, weight.values, weight.bias).numpy()
    return matmul_packed(x, weight.packed).numpy()

"""FP8 (E4M3) weights: quantized while loading, or read as published, and applied from outside.

Published formats differ in their configs but agree in their tensors, so the tensors decide which
layers are FP8 and how they are scaled. Activations are always scaled per token, at run time.
"""

import math
import re

import torch
from torch import Tensor, nn

from hotloop.kernels.operands import FP8, FP8_MAX, SCALE_BLOCK
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import CheckpointError, ConfigError
from hotloop.worker.device import require_fp8, torch_device
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.layers import Linear, placeholder
from hotloop.worker.models.moe import Experts
from hotloop.worker.models.slots import Cut, Slot
from hotloop.worker.tensor_files import Stored

STORED_TYPE = "F8_E4M3"
CALIBRATION = re.compile(
    r".*\.(input_scale(_ub)?|activation_scale|(k|v|kv|q|prob)_scale"
    r"|([qkv]_proj\.|prob_)output_scale|[qkv]_zero_point)$"
)
"""Static scales for activations and the KV cache, which run-time scaling has no use for."""


def convert(model: CausalLM, config: EngineConfig, tensors: dict[str, Stored] | None) -> None:
    convert_layers(model.layers, config, tensors)


def convert_layers(
    layers: nn.Module, config: EngineConfig, tensors: dict[str, Stored] | None
) -> None:
    """Give FP8 storage to the layers that need it, before they have any memory."""
    published = {name for name, stored in (tensors or {}).items() if stored.dtype == STORED_TYPE}
    dummy_fp8 = tensors is None and config.model.hf_config.get("quantization_config")
    # In a published checkpoint, a layer left in 16 bits was left so on purpose.
    everywhere = not published and (config.quantization or dummy_fp8)
    for layer in layers.modules():
        if not isinstance(layer, Linear | Experts):
            continue
        stored = published.intersection(slot.name for slot in layer.slots()) if published else ()
        if stored or everywhere:
            require_fp8(torch_device(config.device), "an FP8 model")
            blocks = any(_has_blocks(name, tensors or {}) for name in stored)
            if isinstance(layer, Experts):
                layer.use_fp8(blocks)
                continue
            outputs, inputs = layer.weight.shape
            layer.weight = placeholder(outputs, inputs, dtype=FP8)
            rows = math.ceil(inputs / SCALE_BLOCK) if blocks else 1
            layer.scales = torch.empty(rows, outputs, dtype=torch.float32, device="meta")


def take_scales(slot: Slot, stored: Stored, unused: dict[str, Stored]) -> Stored:
    """Remove and return an FP8 weight's scales, having checked their shape."""
    name = slot.name
    scales = unused.pop(_scale_name(name, unused), None)
    if scales is None:
        raise CheckpointError(f"{stored} is FP8, but the checkpoint lacks {name}_scale")
    if not scales.dtype.startswith(("F", "BF")):
        raise CheckpointError(f"{scales} is stored as {scales.dtype}, not as floating point")
    outputs, inputs = slot.shape[:: -1 if slot.transposed else 1]
    blocks = (math.ceil(outputs / SCALE_BLOCK), math.ceil(inputs / SCALE_BLOCK))
    supported = ((outputs,), (outputs, 1), blocks, (outputs, blocks[1]))
    if math.prod(scales.shape) != 1 and _grid(scales) not in supported:
        raise CheckpointError(
            f"{scales} has shape {list(scales.shape)}; supported are one scale for the tensor, "
            f"one for each output channel, or one for each {SCALE_BLOCK}x{SCALE_BLOCK} block"
        )
    if _scales_blocks(scales) and slot.scales is not None:
        if slot.cut and slot.cut.axis and slot.cut.size % SCALE_BLOCK:
            raise ConfigError(
                f"tensor_parallel_size={inputs // slot.cut.size} would cut a block of "
                f"{SCALE_BLOCK} inputs that share a scale in {scales}; use a size that divides "
                f"{1 if inputs % SCALE_BLOCK else inputs // SCALE_BLOCK}, or pipeline_parallel_size"
            )
        if math.ceil(slot.values.shape[1] / SCALE_BLOCK) > len(slot.scales):
            problem = "scales blocks, but the engine started without such scales"
            raise CheckpointError(f"{scales} {problem}")
    return scales


def copy_into(values: Stored, scales: Stored, slot: Slot) -> None:
    assert slot.scales is not None
    slot.values.copy_(values.read_for(slot))
    factors = scales.read().float()
    factors = factors.reshape(factors.shape[0] if factors.ndim else 1, -1)
    outputs = slot.shape[slot.transposed]
    if factors.shape[0] not in (1, outputs):
        factors = factors.repeat_interleave(SCALE_BLOCK, dim=0)[:outputs]
    if (cut := slot.cut) and factors.shape[cut.axis] > 1:
        factors = (_in_blocks(cut) if cut.axis else cut).take(factors)
    slot.scales.copy_(factors.T)


def quantize_into(slot: Slot, weight: Tensor) -> None:
    """Scale each output channel so that its largest value is FP8's largest."""
    assert slot.scales is not None
    weight = weight.float()
    scales = (weight.abs().amax(1) / FP8_MAX).clamp_(min=1e-30)
    slot.values.copy_((weight / scales[:, None]).clamp_(-FP8_MAX, FP8_MAX))
    slot.scales.copy_(scales)


def _in_blocks(cut: Cut) -> Cut:
    spans = (range(span.start // SCALE_BLOCK, span.stop // SCALE_BLOCK) for span in cut.spans)
    return Cut(cut.axis, cut.length // SCALE_BLOCK, tuple(spans))


def _scale_name(name: str, tensors: dict[str, Stored]) -> str:
    """Despite the name, `_scale_inv` is a factor to multiply by, like `_scale`."""
    return f"{name}_scale_inv" if f"{name}_scale_inv" in tensors else f"{name}_scale"


def _has_blocks(name: str, tensors: dict[str, Stored]) -> bool:
    scales = tensors.get(_scale_name(name, tensors))
    return scales is not None and _scales_blocks(scales)


def _scales_blocks(scales: Stored) -> bool:
    return len(grid := _grid(scales)) == 2 and grid[1] > 1


def _grid(scales: Stored) -> tuple[int, ...]:
    """modelopt saves the scales of blocks as [rows, 1, columns, 1]."""
    return scales.shape[::2] if scales.shape[1::2] == (1, 1) else scales.shape

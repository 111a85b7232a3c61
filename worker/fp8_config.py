"""Tells from config.json, before any weight is fetched, whether a quantized checkpoint is FP8."""

from typing import Any

import msgspec

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.models.base import parse

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")


class _Format(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8


class _Group(msgspec.Struct):
    weights: _Format | None = None


class _Published(msgspec.Struct):
    quant_method: str | None = None
    quant_algo: str | None = None
    """modelopt's name for the format."""
    config_groups: dict[str, _Group] | None = None
    """compressed-tensors' description of it."""


def check(quantization_config: Any) -> None:
    if not quantization_config:
        return
    config = parse(quantization_config, _Published, "config.json: quantization_config")
    groups = (config.config_groups or {}).values()
    formats = {f"{group.weights.type}{group.weights.num_bits}" for group in groups if group.weights}
    if (config.quant_method or (config.quant_algo and "modelopt")) not in _METHODS:
        found = f"quant_method {config.quant_method!r}"
    elif not (config.quant_algo or "FP8").upper().startswith("FP8"):
        found = f"quant_algo {config.quant_algo!r}"
    elif others := formats - {"float8"}:
        found = f"{min(others)} weights"
    else:
        return
    raise CheckpointError(
        f"config.json: quantization_config has {found}; "
        "of quantized checkpoints only FP8 ones are supported"
    )

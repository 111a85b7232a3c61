"""Builds transformers' model on the meta device, unless its config.json rules it out."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from hotloop.worker.models.base import MOST_LAYERS

_COUNTS = re.compile(r"(n|num|decoder)_(\w+_)?(layers?|labels)")
_ATTENTION = {"full_attention", "sliding_attention", "attention"}
_LENGTH_DEPENDENT = ("dynamic", "longrope")
_NOT_THE_MODELS = (
    *("quantization_config", "dtype", "torch_dtype", "auto_map"),
    *("attn_implementation", "experts_implementation"),  # these can name code to download
)
_OUTPUTS = ("use_cache", "output_attentions", "output_hidden_states", "output_router_logits")


class UnsupportedError(Exception):
    """Its text says why a model cannot run, and starts with "it" or "its"."""


def model_class(hf_config: dict[str, Any]) -> Any:
    kind = hf_config.get("model_type")
    if isinstance(kind, str) and kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind])
    if hf_config.get("auto_map"):
        raise UnsupportedError(
            "it needs the modelling code that comes with the checkpoint, which is never run "
            "(trust_remote_code covers only tokenizers)"
        )
    raise UnsupportedError(f"it is not among the decoders of version {transformers.__version__}")


def build(hf_config: dict[str, Any]) -> Any:
    kind = model_class(hf_config)
    given = {k: v for k, v in hf_config.items() if k.lstrip("_") not in _NOT_THE_MODELS}
    for key, value in given.items():  # transformers makes an object for each, however many
        if _COUNTS.fullmatch(key) and isinstance(value, int) and value > MOST_LAYERS:
            raise UnsupportedError(f"its {key} is {value}, and the limit is {MOST_LAYERS}")
    config = transformers.CONFIG_MAPPING[hf_config["model_type"]].from_dict(copy.deepcopy(given))
    _check_config(config, kind)
    for name in _OUTPUTS:
        if getattr(config, name, False):
            setattr(config, name, False)
    config.return_dict = True
    with torch.device("meta"):
        model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32)
    for name, module in model.named_modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            raise UnsupportedError(f"it has a convolution or state-space layer, {name}")
    for config in _configs(model):
        config._experts_implementation_internal = "eager"
    return model.eval().requires_grad_(False)


def use_attention(model: nn.Module, name: str) -> None:
    for config in _configs(model):
        config._attn_implementation_internal = name


def tensors_of(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """Each parameter's and buffer's full name, its module, and its name there."""
    for path, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                yield f"{path}.{name}".lstrip("."), module, name, tensor


def compute_constants(model: Any) -> dict[str, Tensor]:
    """Give values to the buffers that no checkpoint holds, as `from_pretrained` does."""
    constants = {}
    for path, module, name, tensor in tensors_of(model):
        if name in module._non_persistent_buffers_set:
            unset = torch.nan if tensor.is_floating_point() else 0
            constants[path] = module._buffers[name] = torch.full_like(tensor, unset, device="cpu")
        else:
            vars(tensor)["_is_hf_initialized"] = True
    model.initialize_weights()
    return constants


def _configs(model: nn.Module) -> Iterator[Any]:
    found = (vars(module).get("config") for module in model.modules())
    return (config for config in found if isinstance(config, transformers.PreTrainedConfig))


def _check_config(config: Any, kind: Any) -> None:
    if config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise UnsupportedError("it is an encoder-decoder")
    if config.get_text_config() is not config:
        raise UnsupportedError("its decoder is one of several models in the checkpoint")
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION
    if others:
        raise UnsupportedError(f"it has layers of type {', '.join(sorted(map(str, others)))}")
    if getattr(kind, "_is_stateful", False):
        raise UnsupportedError("it has recurrent or state-space layers")
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") in _LENGTH_DEPENDENT:
            raise UnsupportedError(f"its {each['rope_type']!r} RoPE depends on the sequence length")

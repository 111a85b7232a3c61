"""Builds the configured model on its device, with its weights."""

from pathlib import Path

from hotloop.protocol.config import EngineConfig
from hotloop.worker import arena, fp8, models, weights
from hotloop.worker.device import model_dtype, torch_device
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.layers import Linear
from hotloop.worker.models.rotary import Rotary
from hotloop.worker.tensor_files import list_tensors


def load_model(config: EngineConfig) -> tuple[CausalLM, int]:
    """Returns the model and the bytes that it takes."""
    hf_config = config.model.hf_config
    family = models.family_of(hf_config)
    model = family(hf_config, range(config.model.num_layers), config.max_model_len)
    dummy = config.load_format == "dummy"
    tensors = None if dummy else list_tensors(Path(config.model.folder), model.prefix)
    fp8.convert(model, config, tensors)
    size = arena.materialize(model, model_dtype(config), torch_device(config.device))
    if tensors is None:
        weights.draw_weights(model)
    else:
        weights.load_weights(model, tensors)
    for module in model.modules():
        if isinstance(module, Rotary):
            module.fill()
        elif isinstance(module, Linear):
            module.fixed_order = config.batch_invariant
    return model, size

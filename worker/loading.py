"""Builds the configured model on its device, with its weights."""

from pathlib import Path

from hotloop.protocol.config import EngineConfig
from hotloop.worker import arena, fp8, models, weights
from hotloop.worker.device import model_dtype
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.layers import Linear
from hotloop.worker.models.rotary import Rotary
from hotloop.worker.tensor_files import Stored, list_tensors


def load_model(config: EngineConfig, arenas: arena.Arenas) -> tuple[CausalLM, int]:
    """Returns the model and the bytes that it takes."""
    hf_config = config.model.hf_config
    family = models.family_of(hf_config)
    model = family(hf_config, range(config.model.num_layers), config.max_model_len)
    tensors = _source(model, config)
    fp8.convert(model, config, tensors)
    size = arena.materialize(model, model_dtype(config), arenas, "weights")
    _fill(model, tensors)
    for module in model.modules():
        if isinstance(module, Rotary):
            module.fill()
        elif isinstance(module, Linear):
            module.fixed_order = config.batch_invariant
    return model, size


def refill(model: CausalLM, config: EngineConfig) -> None:
    """Read the weights again in place, from `config.model.folder` in `config.load_format`."""
    _fill(model, _source(model, config))


def _source(model: CausalLM, config: EngineConfig) -> dict[str, Stored] | None:
    if config.load_format == "dummy":
        return None
    return list_tensors(Path(config.model.folder), model.prefix)


def _fill(model: CausalLM, tensors: dict[str, Stored] | None) -> None:
    if tensors is None:
        weights.draw_weights(model)
    else:
        weights.load_weights(model, tensors)

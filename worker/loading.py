"""Builds the configured model on its device, with its weights."""

from pathlib import Path

from torch import nn

from hotloop.protocol.config import EngineConfig
from hotloop.worker import arena, checkpoint, fp8, models, weights
from hotloop.worker.device import model_dtype
from hotloop.worker.export.opening import open_saved
from hotloop.worker.models import aliases
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.layers import Linear
from hotloop.worker.models.moe import Experts
from hotloop.worker.models.rotary import Rotary
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.parallel.sharding import shard
from hotloop.worker.pooling import head
from hotloop.worker.tensor_files import Stored, list_tensors


def load_model(config: EngineConfig, arenas: arena.Arenas, ranks: Ranks) -> tuple[CausalLM, int]:
    """Returns the model and the bytes that it takes."""
    hf_config = config.model.hf_config
    family = models.family_of(hf_config)
    model = family(hf_config, range(config.model.num_layers), config.max_model_len)
    if pooling := config.model.pooling:
        head.attach(model, pooling)
    shard(model, config, ranks)
    if pooling:
        head.drop_output_head(model)
    tensors = open_source(model, config)
    fp8.convert(model, config, tensors)
    size = arena.materialize(model, model_dtype(config), arenas, "weights")
    if tensors is None:
        weights.draw_weights(model)
    else:
        weights.load_weights(model, tensors)
    prepare(model, config)
    return model, size


def prepare(model: nn.Module, config: EngineConfig) -> None:
    """Set what a model with memory needs beside its weights."""
    for module in model.modules():
        if isinstance(module, Rotary | CausalLM):
            module.fill()
        elif isinstance(module, Linear | Experts):
            module.fixed_order = config.batch_invariant


def open_source(model: CausalLM, config: EngineConfig) -> dict[str, Stored] | None:
    """The stored tensors, or None for dummy weights. This writes nothing."""
    load_format, options = config.load_format, config.loader_options
    checkpoint.check_loader_options(load_format, options)
    if load_format == "dummy":
        return None
    if load_format != "safetensors" and (saved := open_saved(model, config)) is not None:
        return saved
    tensors = list_tensors(Path(config.model.folder), model.prefix)
    return aliases.resolve(model.whole, tensors | head.tensors_apart(config.model, tensors))

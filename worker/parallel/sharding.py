"""Cuts a model that has no memory yet down to one rank's share."""

from torch import nn

from hotloop.protocol.config import EngineConfig
from hotloop.worker.models.base import CausalLM
from hotloop.worker.parallel.group import Ranks


def shard(model: CausalLM, config: EngineConfig, ranks: Ranks) -> None:
    model.stage = config.layers_of(ranks.pipeline.rank)
    layers = list(model.layers)
    model.elsewhere = layers[: model.stage.start] + layers[model.stage.stop :]
    model.layers = nn.ModuleList(layers[model.stage.start : model.stage.stop])

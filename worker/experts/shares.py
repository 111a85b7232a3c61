"""Gives a model that has no memory yet the experts that one rank starts with."""

import numpy as np

from hotloop.kernels.runtime import ceil_div
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError
from hotloop.worker.experts.placement import first_placement
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.moe import Experts
from hotloop.worker.parallel.group import Ranks


def spread(model: CausalLM, config: EngineConfig, ranks: Ranks) -> None:
    """Call it while the model has all of its layers."""
    layers = [part for part in model.modules() if isinstance(part, Experts)]
    if not layers:
        raise ConfigError(
            f"enable_expert_parallel=True needs a mixture of experts, but {config.model.name} is "
            "dense; use tensor_parallel_size or data_parallel_size without it"
        )
    rank = ranks.replica * ranks.tensor.size + ranks.tensor.rank
    for layer in layers:
        held = starting_placement(layer.mixture.experts, config, ranks)[rank]
        layer.hold(held.tolist(), layer.mixture.inner)


def starting_placement(experts: int, config: EngineConfig, ranks: Ranks) -> np.ndarray:
    """A replica that joins later has as many slots as those that the engine started with."""
    eplb, tensor = config.parallel.eplb, ranks.tensor.size
    redundant, count = eplb.num_redundant_experts if eplb else 0, config.data_parallel_size * tensor
    if redundant > experts * (count - 1):
        raise ConfigError(
            f"num_redundant_experts={redundant} is more than the {experts * (count - 1)} that put "
            f"all {experts} experts on each of {count} ranks"
        )
    slots = ceil_div(experts + redundant, count)
    return first_placement(experts, max(count, (ranks.replica + 1) * tensor), slots)

"""How experts are balanced among ranks, and the control calls about them."""

from typing import Annotated, Literal

import msgspec

from hotloop.protocol.codec import Message
from hotloop.protocol.errors import ConfigError

MOST_REPLICAS = 256
IMMOVABLE = "experts cannot move while the engine is asleep or lacks weights"

Steps = Annotated[int, msgspec.Meta(ge=1, le=2**40)]
Replicas = Annotated[int, msgspec.Meta(ge=1, le=MOST_REPLICAS)]


class EPLBConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    window_size: Steps = 1000
    """How many steps' load a rebalance goes by."""
    step_interval: Steps = 3000
    """The steps between rebalances."""
    num_redundant_experts: Annotated[int, msgspec.Meta(ge=0, le=2**20)] = 0
    """Slots for further copies of busy experts, in each layer and on all ranks together."""
    log_balancedness: bool = False
    log_balancedness_interval: Steps = 1
    use_async: bool = False
    policy: Literal["default"] = "default"

    def __post_init__(self) -> None:
        if self.use_async:
            raise ValueError("use_async=True is not supported: experts move between two steps")


class GetExpertLoad(Message):
    """The result is an `ExpertLoad`."""


class ScaleElasticEP(Message):
    """Carried out by the supervisor."""

    replicas: Replicas


class RebalanceExperts(Message):
    """Every rank of the group has to get it, so with replicas only the supervisor may send it."""

    replicas: Replicas | None = None
    """Use only the first so many, since the others are about to leave."""
    key: bytes = b""


class ServeStore(Message):
    """From the supervisor, if ranks may be on several machines. The result is its address."""

    key: bytes


class Regroup(Message):
    """From the supervisor: leave the group, and join a new one. The result is a `Joined`."""

    replicas: Replicas
    folder: str
    """New and private. The cores find each other there."""
    store: str
    """Where their ranks do."""
    key: bytes


class Hold(Message):
    """From the supervisor: stop the group's steps, or let them go on."""

    held: bool
    key: bytes


class Joined(Message):
    fewest_replicas: int
    """That have a slot for every expert."""


class LayerLoad(msgspec.Struct, frozen=True):
    """One layer's load, in tokens. A token counts once for each of its experts."""

    layer: int
    experts: list[int]
    """For each expert, since the engine started."""
    ranks: list[int]
    """For each rank of each replica, since the last rebalance."""
    placement: list[list[int]]
    """The experts on each of those ranks."""


class ExpertLoad(Message):
    layers: list[LayerLoad]
    rebalances: int

    @property
    def imbalance(self) -> float:
        """The busiest rank's load over the mean, since the last rebalance. 1 is even."""
        mean = sum(sum(layer.ranks) / len(layer.ranks) for layer in self.layers)
        return sum(max(layer.ranks) for layer in self.layers) / mean if mean else 1.0

    @staticmethod
    def of_stages(parts: "list[ExpertLoad]") -> "ExpertLoad":
        """The whole model's, from those of any ranks that include every stage."""
        layers = {layer.layer: layer for part in parts for layer in part.layers}
        rebalances = max(part.rebalances for part in parts)
        return ExpertLoad([layers[index] for index in sorted(layers)], rebalances)


def need_eplb(has_eplb: bool, call: str) -> None:
    if not has_eplb:
        raise ConfigError(f"{call} needs an engine with enable_eplb=True")


WorkerOperation = GetExpertLoad | RebalanceExperts | ServeStore | Regroup
Operation = WorkerOperation | ScaleElasticEP | Hold
Result = ExpertLoad | Joined

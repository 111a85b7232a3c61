"""Sorts a model's layers into KV groups, so that one pool of equal pages wastes little."""

from collections.abc import Callable

from msgspec.structs import replace

from hotloop.protocol.config import EngineConfig, KVGroup
from hotloop.protocol.errors import ConfigError

_GROUP_COST = 0.03
"""The share of memory worth giving for one group less, whose table costs the host every step."""
_DRAFTERS_WITH_KV = ("draft_model", "eagle", "eagle3", "mtp")


def with_windows(config: EngineConfig, report: Callable[[str], None]) -> EngineConfig:
    """config: its first group has all of the decoder's layers. That one is divided."""
    model, (whole, *others) = config.model, config.kv_groups
    if not (model.windows or model.kv_sources):
        return config
    _check_sharing(config)
    kinds: dict[int, list[int]] = {}
    for layer in whole.layers:
        if not model.kv_sources or model.kv_sources[layer] == layer:
            window = model.windows[layer] if model.windows else 0
            kinds.setdefault(window if window < config.max_model_len else 0, []).append(layer)
    most = max(map(len, kinds.values()))
    choices = (_deal(kinds, whole, planes) for planes in range(most, 0, -1))
    groups = min(choices, key=lambda each: _cost(each, config))

    if any(kinds) and (config.kv_transfer or config.kv_offloading_bytes):
        report("Blocks behind the sliding window are kept, since KV connectors move whole prefixes")
        groups = [replace(group, kind="full") for group in groups]
    elif groups[0].window and model.drafter and model.drafter.method in _DRAFTERS_WITH_KV:
        report("Blocks behind the sliding window are kept, since the drafter's KV is in them too")
        groups[0] = replace(groups[0], kind="full")
    return replace(config, kv_groups=(*groups, *others))


def _deal(kinds: dict[int, list[int]], like: KVGroup, planes: int) -> list[KVGroup]:
    """Full attention first. Layers are dealt in turn, so each pipeline stage has a fair share."""
    groups = []
    for window, layers in sorted(kinds.items()):
        count = -(-len(layers) // planes)
        kind = replace(like, kind="window", window=window) if window else like
        groups += [replace(kind, layers=tuple(layers[n::count])) for n in range(count)]
    return groups


def _cost(groups: list[KVGroup], config: EngineConfig) -> float:
    """Grows with the memory of a short and of a long request, on the stage that needs most.

    A page has a plane for each layer of the stage's largest group, whichever group holds it.
    """
    stages = [config.layers_of(stage) for stage in range(config.parallel.pipeline)]
    planes = max(sum(x in stage for x in group.layers) for group in groups for stage in stages)
    long = sum(group.window or config.max_model_len for group in groups)
    return (planes * len(groups) * planes * long) ** 0.5 * (1 + _GROUP_COST) ** len(groups)


def _check_sharing(config: EngineConfig) -> None:
    sources = config.model.kv_sources
    for stage in map(config.layers_of, range(config.parallel.pipeline)) if sources else ():
        if (layer := next((x for x in stage if sources[x] not in stage), None)) is not None:
            raise ConfigError(
                f"layer {layer} reads the keys and values of layer {sources[layer]}, so they must "
                f"be in one pipeline stage, but the stages have {list(config.parallel.stages)} "
                "layers; choose others with pipeline_layer_partition"
            )

"""Cuts a model that has no memory yet down to one rank's share."""

import copy
from typing import Any

from torch import nn

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError
from hotloop.worker import models
from hotloop.worker.experts.shares import spread
from hotloop.worker.models.base import TIED_HEAD, CausalLM
from hotloop.worker.models.layers import Embedding, Linear, Split, by_inputs
from hotloop.worker.models.moe import Experts
from hotloop.worker.parallel import tensor
from hotloop.worker.parallel.group import Group, Ranks


def check_size(hf_config: dict[str, Any], size: int, whole_experts: bool) -> None:
    """Refuse a `tensor_parallel_size` that does not divide the model. It needs no weights."""
    if size == 1:
        return
    family = models.family_of(hf_config)
    shape = family.describe(hf_config)
    model = family(hf_config, range(shape.num_layers), 1)
    splits = _splits(model, whole_experts)
    most = min(shape.heads, shape.vocab_size)
    sizes = [n for n in range(1, most + 1) if all(tensor.divides(each, n) for each in splits)]
    if size not in sizes:
        widths = sorted({each.runs[0] for each in splits} - {shape.heads} or {shape.heads})
        raise ConfigError(
            f"tensor_parallel_size={size} does not divide all of this model's {shape.heads} "
            f"attention heads, {shape.kv_heads} KV heads and {' or '.join(map(str, widths))} MLP "
            f"channels; the sizes that do are {', '.join(map(str, sizes))}. "
            f"pipeline_parallel_size may be any number up to {shape.num_layers}"
        )


def shard(model: CausalLM, config: EngineConfig, ranks: Ranks) -> None:
    if ranks.size > 1 or config.parallel.expert:
        model.is_part_of(copy.deepcopy(model))
    if config.parallel.expert:
        spread(model, config, ranks)
    model.rank, model.stage = ranks.rank, config.layers_of(ranks.pipeline.rank)
    model.layers = nn.ModuleList(list(model.layers)[model.stage.start : model.stage.stop])
    if ranks.tensor.size > 1:
        _split_tensors(model, config, ranks.tensor)
    _drop_ends(model, config, ranks)


def _splits(model: CausalLM, whole_experts: bool) -> set[Split]:
    parts = list(model.modules())
    splits = {part.split for part in parts if isinstance(part, Linear) and part.split}
    experts = (part for part in parts if isinstance(part, Experts) and not whole_experts)
    return splits | {by_inputs(part.mixture.inner) for part in experts}


def _split_tensors(model: CausalLM, config: EngineConfig, group: Group) -> None:
    summing = tensor.Summing(group, config.batch_invariant)
    for part in model.layers.modules():
        if isinstance(part, Linear) and part.split:
            model.cuts.update(tensor.split_linear(part, summing))
        elif isinstance(part, Experts) and not config.parallel.expert:
            model.cuts.update(tensor.split_experts(part, summing))
    tokens = tensor.split_vocabulary(model.embedding, model.head, group)
    model.cuts |= {model.embedding.name: tokens, TIED_HEAD: tokens}
    heads, kv_heads = (
        len(tensor.share(n, group)) for n in (model.shape.heads, model.shape.kv_heads)
    )
    model.shape = model.shape._replace(heads=heads, kv_heads=kv_heads)


def _drop_ends(model: CausalLM, config: EngineConfig, ranks: Ranks) -> None:
    """Only the first stage embeds, and only the last has a head and a drafter."""
    drafter = config.model.drafter
    borrowed = ranks.is_last and (model.shape.tied or (drafter and drafter.caches_next_token))
    for name, part in list(model.named_children()):
        if isinstance(part, Embedding):
            needed = ranks.is_first or (borrowed and name == "embedding")
        elif name == "tower":
            needed = ranks.is_first
        else:
            needed = ranks.is_last or name not in ("norm", "head")
        if not needed:
            delattr(model, name)

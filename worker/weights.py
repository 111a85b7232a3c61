"""Fills a model's parameters: every one from the checkpoint, strictly, or all at random."""

import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from hotloop.protocol.errors import CheckpointError
from hotloop.worker import fp8
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.layers import Slot
from hotloop.worker.tensor_files import Stored

_FLOATS = ("F64", "F32", "F16", "BF16")
_READERS = 8
_DUMMY_BOUND = 1e-3
# Constants that older tools saved beside the weights, and that we compute ourselves.
_DERIVED = re.compile(r".*(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.attn\.(masked_)?bias)")


def load_weights(model: CausalLM, tensors: dict[str, Stored]) -> None:
    """Check every name, shape and type before reading any tensor."""
    unused = {k: v for k, v in tensors.items() if not k.startswith(model.spare_prefixes)}
    jobs = _resolve_tie(model, unused)
    slots = model.slots()
    if missing := [slot.name for slot in slots if slot.name not in unused]:
        raise CheckpointError(f"the checkpoint lacks {_some(missing)}")
    for slot in slots:
        stored = unused.pop(slot.name)
        shape = list(slot.values.shape)[:: -1 if slot.transposed else 1]
        if list(stored.shape) != shape:
            raise CheckpointError(
                f"{stored} has shape {list(stored.shape)}, but config.json implies {shape}"
            )
        jobs.append(_job(slot, stored, unused))
    ignorable = (_DERIVED, fp8.CALIBRATION)
    if extra := [str(s) for name, s in unused.items() if not any(p.match(name) for p in ignorable)]:
        raise CheckpointError(f"the model that config.json describes has no use for {_some(extra)}")
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(lambda job: job(), jobs))


def draw_weights(model: CausalLM) -> None:
    """Uniform values near zero, the same on every run. The caller's random state is untouched."""
    slots = model.slots()
    generator = torch.Generator(slots[0].values.device).manual_seed(0)
    for slot in slots:
        drawn = slot.values if slot.scales is None else slot.scales.new_empty(slot.values.shape)
        drawn.uniform_(-_DUMMY_BOUND, _DUMMY_BOUND, generator=generator)
        if slot.scales is not None:
            fp8.quantize_into(slot, drawn)


def _job(slot: Slot, stored: Stored, unused: dict[str, Stored]) -> Callable[[], object]:
    if stored.dtype == fp8.STORED_TYPE and slot.scales is not None and not slot.transposed:
        return partial(fp8.copy_into, slot, stored, fp8.take_scales(slot.name, stored, unused))
    if stored.dtype not in _FLOATS:
        raise CheckpointError(f"{stored} has type {stored.dtype}, which is not supported there")
    return partial(_copy, slot, stored)


def _copy(slot: Slot, stored: Stored) -> None:
    tensor = stored.read().T if slot.transposed else stored.read()
    if slot.scales is None:
        slot.values.copy_(tensor)
    else:
        fp8.quantize_into(slot, tensor.to(slot.values.device))


def _resolve_tie(model: CausalLM, unused: dict[str, Stored]) -> list[Callable[[], object]]:
    """Tools save a tied matrix under either of its names, or under both."""
    if not model.shape.tied or not (head := unused.pop("lm_head.weight", None)):
        return []
    embedding = unused.setdefault(model.embedding.name, head)

    def compare() -> None:
        if not torch.equal(head.read().float(), embedding.read().float()):
            raise CheckpointError(
                f"config.json ties the embeddings, but {head} differs from {embedding}; to use "
                "both, pass hf_overrides={'tie_word_embeddings': False}"
            )

    return [] if embedding is head else [compare]


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(list(names)[:4]) + more

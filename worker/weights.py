"""Fills a model's parameters: every one from the checkpoint, strictly, or all at random."""

import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.live import some
from hotloop.worker import fp8
from hotloop.worker.models.base import CausalLM
from hotloop.worker.models.layers import Slot
from hotloop.worker.tensor_files import Stored

TIED_HEAD = "lm_head.weight"

_FLOATS = ("F64", "F32", "F16", "BF16")
_READERS = 8
_DUMMY_BOUND = 1e-3
# Constants that older tools saved beside the weights, and that we compute ourselves.
_DERIVED = re.compile(r".*(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.attn\.(masked_)?bias)")


def load_weights(model: CausalLM, tensors: dict[str, Stored]) -> None:
    plan_weights(model, tensors)()


def load_slots(slots: list[Slot], tensors: dict[str, Stored]) -> None:
    _plan_slots(slots, dict(tensors))()


def plan_weights(model: CausalLM, tensors: dict[str, Stored]) -> Callable[[], None]:
    """Check every name, shape and type. Nothing is written until the result is called."""
    unused = {k: v for k, v in tensors.items() if not k.startswith(model.spare_prefixes)}
    for layer in model.elsewhere:
        for part in layer.modules():
            for slot in part.slots() if hasattr(part, "slots") else ():  # type: ignore[operator]
                unused.pop(slot.name, None)
    head = unused.pop(TIED_HEAD, None) if model.shape.tied else None
    # Tools save a tied matrix under either of its names, or under both.
    embedding = head and unused.setdefault(model.embedding.name, head)
    load = _plan_slots(model.slots(), unused)
    if head and embedding and embedding is not head:
        _check_tie(head, embedding)
    return load


def draw_weights(model: CausalLM) -> None:
    draw_slots(model.slots())


def draw_slots(slots: list[Slot]) -> None:
    """Uniform values near zero, the same on every run. The caller's random state is untouched."""
    generator = torch.Generator(slots[0].values.device).manual_seed(0)
    for slot in slots:
        drawn = slot.values if slot.scales is None else slot.scales.new_empty(slot.values.shape)
        drawn.uniform_(-_DUMMY_BOUND, _DUMMY_BOUND, generator=generator)
        if slot.scales is not None:
            fp8.quantize_into(slot, drawn)


def stored_shape(slot: Slot) -> list[int]:
    return list(slot.values.shape)[:: -1 if slot.transposed else 1]


def write(slot: Slot, tensor: Tensor) -> None:
    """tensor: floats on any device, as a checkpoint lays them out."""
    tensor = tensor.T if slot.transposed else tensor
    if slot.scales is None:
        slot.values.copy_(tensor)
    else:
        fp8.quantize_into(slot, tensor.to(slot.values.device))


def is_ignorable(name: str) -> bool:
    return bool(_DERIVED.match(name) or fp8.CALIBRATION.match(name))


def _plan_slots(slots: list[Slot], unused: dict[str, Stored]) -> Callable[[], None]:
    if missing := [slot.name for slot in slots if slot.name not in unused]:
        raise CheckpointError(f"the checkpoint lacks {some(missing)}")
    jobs = []
    for slot in slots:
        stored, shape = unused.pop(slot.name), stored_shape(slot)
        if list(stored.shape) != shape:
            raise CheckpointError(
                f"{stored} has shape {list(stored.shape)}, but config.json implies {shape}"
            )
        jobs.append(_job(slot, stored, unused))
    if extra := [str(stored) for name, stored in unused.items() if not is_ignorable(name)]:
        raise CheckpointError(f"the model that config.json describes has no use for {some(extra)}")

    def load() -> None:
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(lambda job: job(), jobs))

    return load


def _job(slot: Slot, stored: Stored, unused: dict[str, Stored]) -> Callable[[], object]:
    if stored.dtype == fp8.STORED_TYPE and slot.scales is not None:
        return partial(fp8.copy_into, slot, stored, fp8.take_scales(slot, stored, unused))
    if stored.dtype not in _FLOATS:
        raise CheckpointError(f"{stored} has type {stored.dtype}, which is not supported there")
    return lambda: write(slot, stored.read())


def _check_tie(head: Stored, embedding: Stored) -> None:
    if not torch.equal(head.read().float(), embedding.read().float()):
        raise CheckpointError(
            f"config.json ties the embeddings, but {head} differs from {embedding}; to use "
            "both, pass hf_overrides={'tie_word_embeddings': False}"
        )

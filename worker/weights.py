"""Fills a model's parameters: every one from the checkpoint, strictly, or all at random."""

import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.live import some
from hotloop.worker import fp8
from hotloop.worker.models.base import TIED_HEAD, CausalLM
from hotloop.worker.models.slots import Slot
from hotloop.worker.tensor_files import Stored

_FLOATS = ("F64", "F32", "F16", "BF16")
_READERS = 8
_DUMMY_BOUND = 1e-3
# Constants that older tools saved beside the weights, and that we compute ourselves.
_DERIVED = re.compile(r".*(rotary_emb\.(inv_freq|cos_cached|sin_cached)|\.attn\.(masked_)?bias)")


def load_weights(model: CausalLM, tensors: dict[str, Stored]) -> None:
    plan_weights(model, tensors)()


def load_slots(slots: list[Slot], tensors: dict[str, Stored]) -> None:
    _plan_slots({slot.name: [slot] for slot in slots}, dict(tensors))()


def plan_weights(model: CausalLM, tensors: dict[str, Stored]) -> Callable[[], None]:
    """Check every name, shape and type. Nothing is written until the result is called."""
    unused = {k: v for k, v in tensors.items() if not model.is_spare(k)}
    slots = model.all_slots()
    if any(stored.is_piece for stored in tensors.values()):
        held = {name: places for name, places in slots.items() if places[0].held}
        return _plan_slots({n: [s._replace(cut=None) for s in held[n]] for n in held}, unused)
    name = model.whole.embedding.name
    head = unused.pop(TIED_HEAD, None) if model.shape.tied else None
    # Tools save a tied matrix under either of its names, or under both.
    embedding = head and unused.setdefault(name, head)
    load = _plan_slots(slots, unused)
    if head and embedding and embedding is not head:
        _check_tie(head, embedding, slots[name][0])
    return load


def draw_weights(model: CausalLM) -> None:
    draw_slots(model.slots())


def draw_slots(slots: list[Slot]) -> None:
    """Uniform values near zero, the same on every run and however the model is split.

    They fit 16 bits, as those of most checkpoints do. The caller's random state is untouched.
    """
    generator = torch.Generator(slots[0].values.device)
    for slot in slots:
        drawn = (slot.values if slot.scales is None else slot.scales).new_empty(slot.shape)
        generator.manual_seed(zlib.crc32(slot.name.encode()))
        drawn.uniform_(-_DUMMY_BOUND, _DUMMY_BOUND, generator=generator)
        if slot.values.dtype == torch.float32:
            drawn = drawn.mul_(1 - 2**-11).half()  # which cannot round up past the bound
        write(slot, drawn)


def write(slot: Slot, tensor: Tensor) -> None:
    """tensor: the whole one, in floats on any device, as a checkpoint lays it out."""
    if slot.held:
        _write_piece(slot, slot.piece(tensor))


def is_ignorable(name: str) -> bool:
    return bool(_DERIVED.match(name) or fp8.CALIBRATION.match(name))


def _write_piece(slot: Slot, piece: Tensor) -> None:
    if slot.scales is None:
        slot.values.copy_(piece)
    else:
        fp8.quantize_into(slot, piece.to(slot.values.device))


def _plan_slots(slots: dict[str, list[Slot]], unused: dict[str, Stored]) -> Callable[[], None]:
    if missing := [name for name in slots if name not in unused]:
        raise CheckpointError(f"the checkpoint lacks {some(missing)}")
    jobs = []
    for name, places in slots.items():
        stored, shape = unused.pop(name), places[0].shape
        if list(stored.shape) != shape:
            raise CheckpointError(
                f"{stored} has shape {list(stored.shape)}, but config.json implies {shape}"
            )
        fill = _filler(places[0], stored, unused)
        jobs += [partial(fill, slot) for slot in places if slot.held]
    if extra := [str(stored) for name, stored in unused.items() if not is_ignorable(name)]:
        raise CheckpointError(f"the model that config.json describes has no use for {some(extra)}")

    def load() -> None:
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(lambda job: job(), jobs))

    return load


def _filler(like: Slot, stored: Stored, unused: dict[str, Stored]) -> Callable[[Slot], None]:
    # Whether a slot is FP8 is known only where it is held.
    if stored.dtype == fp8.STORED_TYPE and (like.scales is not None or not like.held):
        return partial(fp8.copy_into, stored, fp8.take_scales(like, stored, unused))
    if stored.dtype not in _FLOATS:
        raise CheckpointError(f"{stored} has type {stored.dtype}, which is not supported there")
    return lambda slot: _write_piece(slot, stored.read_for(slot))


def _check_tie(head: Stored, embedding: Stored, slot: Slot) -> None:
    if head.shape != embedding.shape or (
        slot.held and not torch.equal(head.read_for(slot).float(), embedding.read_for(slot).float())
    ):
        raise CheckpointError(
            f"config.json ties the embeddings, but {head} differs from {embedding}; to use "
            "both, pass hf_overrides={'tie_word_embeddings': False}"
        )

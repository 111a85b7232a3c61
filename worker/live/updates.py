"""Writes a trainer's tensors into the model, however they arrive."""

import contextlib
import math
import os
import re
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from hotloop.protocol import live, named_tensors
from hotloop.protocol.errors import InvalidRequestError, WeightUpdateError
from hotloop.worker import weights
from hotloop.worker.live.destinations import Destinations
from hotloop.worker.models.slots import Slot


def load_named(index: Destinations, named: Iterable[tuple[str, Tensor]]) -> list[str]:
    """Check all of these tensors, then write them. Returns the names of this rank's slots."""
    pairs = list(named)
    update = Update(index, named_tensors.specs(pairs), gpu=None)
    update.take([live.Reference(at, tensor) for at, (_, tensor) in enumerate(pairs)])
    return [name for name in update.outcome().written if index.slots[name][0].held]


def gpu_for(proof: str, device: torch.device) -> str | None:
    """Our GPU's UUID, if the caller may send handles: they name memory and files to open."""
    if device.type == "cuda" and re.fullmatch("hotloop-[0-9a-f]{32}", proof):
        with contextlib.suppress(OSError):
            if os.lstat(os.path.join(live.PROOF_FOLDER, proof)).st_uid == os.geteuid():
                return str(torch.cuda.get_device_properties(device).uuid)
    return None


class Update:
    """A tensor is written only once it is whole, so each is either old or new."""

    def __init__(self, index: Destinations, specs: list[live.TensorSpec], gpu: str | None) -> None:
        self.specs, self._gpu = specs, gpu
        self._parts = [found.parts for found in index.find(specs)]
        self._slots, self._device = index.slots, index.device
        self._done: set[int] = set()
        self._written: set[str] = set()
        self._touched = False
        self._partial = (-1, 0, np.empty(0, np.uint8))
        """The index, the bytes so far and the buffer of the tensor that is arriving in parts."""

    def outcome(self) -> live.Outcome:
        names = dict.fromkeys(name for parts in self._parts for name in parts)
        unwritten = [name for name in names if name not in self._written]
        return live.Outcome(sorted(self._written), unwritten, self._touched)

    def take(self, pieces: list[live.Piece]) -> None:
        opened = []  # closing a handle waits for the device, and its neighbours would reopen it
        try:
            for piece in pieces:
                if piece.index >= len(self.specs):
                    raise InvalidRequestError("index", f"the update has no tensor {piece.index}")
                if piece.index in self._done or not self._parts[piece.index]:
                    continue
                if isinstance(piece, live.Reference):
                    self.put(piece.index, piece.tensor)
                elif isinstance(piece, live.Bytes):
                    self._gather(piece)
                elif piece.gpu == self._gpu:
                    try:
                        opened.append(self._open(piece))
                    except RuntimeError as error:  # containers may forbid what it takes
                        raise WeightUpdateError(f"{live.UNOPENED}: {error}") from None
                    self.put(piece.index, opened[-1])
        finally:
            if self._device.type == "cuda":  # the trainer may change its tensors once we answer
                torch.cuda.synchronize(self._device)

    def put(self, index: int, tensor: object) -> None:
        spec, parts = self.specs[index], self._parts[index]
        if not parts:
            return
        if not isinstance(tensor, Tensor) or list(tensor.shape) != spec.shape:
            raise InvalidRequestError(spec.name, "is not the tensor that was announced")
        for name, at in parts.items():
            self._write(self._slots[name], tensor.detach()[at], spec.name)
        self._done.add(index)

    def _write(self, places: list[Slot], tensor: Tensor, given_as: str) -> None:
        """A tensor that other ranks hold counts too, so that all ranks tell the same story."""
        if (slot := places[0]).name not in self._written:
            self._touched = True
            for place in places:
                weights.write(place, tensor)
            self._written.add(slot.name)
        elif slot.held and not torch.equal(slot.values, slot.piece(tensor).to(slot.values)):
            self._written.remove(slot.name)
            problem = "differs from the matrix that it is tied to in this model"
            raise InvalidRequestError(given_as, problem)

    def _gather(self, piece: live.Bytes) -> None:
        spec, data = self.specs[piece.index], piece.data.reshape(-1).view(np.uint8)
        dtype = getattr(torch, spec.dtype)
        index, filled, buffer = self._partial
        if index != piece.index:
            filled, buffer = 0, np.empty(math.prod(spec.shape) * dtype.itemsize, np.uint8)
        if (end := filled + len(data)) > len(buffer):
            raise InvalidRequestError(spec.name, f"has {len(buffer)} bytes, but {end} were sent")
        buffer[filled:end] = data
        self._partial = (piece.index, end, buffer)
        if end == len(buffer):
            self.put(piece.index, torch.from_numpy(buffer).view(dtype).view(spec.shape))

    def _open(self, handle: live.Handle) -> Tensor:
        """What torch.multiprocessing would unpickle, but with our own number for the GPU."""
        spec = self.specs[handle.index]
        storage = torch.UntypedStorage._new_shared_cuda(
            self._device.index,
            handle.memory,
            handle.storage_bytes,
            handle.storage_offset,
            handle.counter,
            handle.counter_offset,
            handle.event,
            handle.event_is_needed,
        )
        tensor = torch.empty(0, dtype=getattr(torch, spec.dtype), device=self._device)
        return tensor.set_(storage, handle.offset, spec.shape, handle.stride)

"""Turns a trainer's tensors into messages, without importing torch."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hotloop.protocol import live
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.named_tensors import Named

_MESSAGE_BYTES = 32 * 2**20


def distinct(given: Named, targets: list[str]) -> Named:
    """One tensor for each that the model has. A state dict names a tied matrix twice."""
    kept: dict[str, tuple[str, Any]] = {}
    for (name, tensor), target in zip(given, targets, strict=True):
        if not target:
            continue
        first_name, first = kept.setdefault(target, (name, tensor))
        if first is not tensor and not first.equal(tensor.to(first)):
            problem = f"differs from {first_name}, but they are one tensor in this model"
            raise InvalidRequestError(name, problem)
    return list(kept.values())


@contextlib.contextmanager
def proof_of_place(given: Named) -> Iterator[str]:
    """The name of a new file, by which an engine knows that we are its user on its machine."""
    path = Path(live.PROOF_FOLDER, f"hotloop-{os.urandom(16).hex()}")
    if any(tensor.is_cuda for _, tensor in given):
        with contextlib.suppress(OSError):  # then the tensors go through the host
            path.touch(0o600, exist_ok=False)
    try:
        yield path.name
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def batches(
    tensors: list[Any], gpus: list[str | None], in_process: bool
) -> Iterator[list[live.Piece]]:
    """The pieces for each message. gpus: where each replica would open a handle, if anywhere."""
    torch = sys.modules["torch"]
    uuids = {}
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)  # the optimizer may have written on any stream
        uuids[device] = str(torch.cuda.get_device_properties(device).uuid)
    if in_process:
        yield [live.Reference(index, tensor) for index, tensor in enumerate(tensors)]
        return
    batch: list[live.Piece] = []
    room = _MESSAGE_BYTES
    for index, tensor in enumerate(tensors):
        gpu = uuids.get(tensor.device)
        if gpu and gpu in gpus and (handle := _handle(index, tensor, gpu)):
            batch.append(handle)
            if set(gpus) == {gpu}:
                continue
        for part in tensor.contiguous().view(-1).view(torch.uint8).split(_MESSAGE_BYTES):
            if len(part) > room:
                yield batch
                batch, room = [], _MESSAGE_BYTES
            batch.append(live.Bytes(index, part.cpu().numpy()))
            room -= len(part)
    yield batch


def _handle(index: int, tensor: Any, gpu: str) -> live.Handle | None:
    """What torch.multiprocessing would pickle."""
    try:
        _, memory, size, start, counter, slot, event, waits = (
            tensor.untyped_storage()._share_cuda_()
        )
    except RuntimeError as error:  # as under the cudaMallocAsync allocator
        warnings.warn(f"weights go through the host, as CUDA IPC failed: {error}", stacklevel=2)
        return None
    stride, offset = list(tensor.stride()), tensor.storage_offset()
    return live.Handle(
        index, gpu, stride, offset, memory, size, start, counter, slot, event or b"", waits
    )

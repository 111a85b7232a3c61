"""A digest of a rank's weights, summed where they are, since hashing them all takes seconds."""

from hashlib import sha256

import torch
from torch import Tensor

from hotloop.worker.models.slots import Slot

_WORDS = 2**10
_PIECE = 2**23


def weights_digest(slots: list[Slot]) -> str:
    """It tells apart weights that differ by accident or by training, not by design."""
    digest = sha256()
    for slot in slots:
        digest.update(f"{slot.name} {list(slot.values.shape)}".encode())
        for tensor in (slot.values, slot.scales):
            if tensor is not None and tensor.numel():
                tensor = torch.atleast_2d(tensor.detach())
                pieces = tensor.split(max(_PIECE // tensor[0].numel(), 1))
                digest.update(torch.cat([_sums(each) for each in pieces]).cpu().numpy().tobytes())
    return digest.hexdigest()


def _sums(values: Tensor) -> Tensor:
    """Its bytes as a matrix of words, summed along both axes, so that order matters too.

    The words are narrow, so that no sum wraps and hides a change of every sign or exponent.
    """
    size = values.numel() * values.element_size()
    words = values.new_zeros(-(-size // (2 * _WORDS)), _WORDS, dtype=torch.int16)
    words.view(-1).view(values.dtype)[: values.numel()].view(values.shape).copy_(values)
    return torch.cat([words.sum(axis, dtype=torch.int32) for axis in (0, 1)])

"""Process groups as plain objects, apart from torch.distributed's default one."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


class Group:
    """Collectives on contiguous tensors, in stream order. Under NCCL, graphs can capture them."""

    def __init__(self, backend: Any = None) -> None:
        """backend: a `ProcessGroupGloo` or `ProcessGroupNCCL`, or None for a group of one."""
        self._backend = backend
        self.rank: int = backend.rank() if backend else 0
        self.size: int = backend.size() if backend else 1

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum in place. Every rank gets the same bits."""
        if self.size > 1:
            self._backend.allreduce([tensor]).wait()

    def all_gather(self, tensor: Tensor) -> Tensor:
        """[size, *tensor.shape]"""
        if self.size == 1:
            return tensor[None]
        out = tensor.new_empty(self.size, *tensor.shape)
        self._backend.allgather([list(out)], [tensor]).wait()
        return out

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            self._backend.broadcast(tensor, source).wait()

    def send(self, tensor: Tensor, to: int) -> Any:
        """Start sending. The tensor must not change until the result's `wait()` has returned."""
        return self._backend.send([tensor.view(torch.uint8)], to, 0)

    def receive(self, tensor: Tensor, source: int) -> None:
        self._backend.recv([tensor.view(torch.uint8)], source, 0).wait()


@dataclass
class Ranks:
    """A worker's place in its replica."""

    tensor: Group = field(default_factory=Group)
    """The ranks of its stage."""
    pipeline: Group = field(default_factory=Group)
    """Its counterpart in each stage."""
    replica: int = 0

    @property
    def rank(self) -> int:
        return self.pipeline.rank * self.tensor.size + self.tensor.rank

    @property
    def size(self) -> int:
        return self.pipeline.size * self.tensor.size

    @property
    def is_first(self) -> bool:
        return self.pipeline.rank == 0

    @property
    def is_last(self) -> bool:
        """Whether its stage samples."""
        return self.pipeline.rank == self.pipeline.size - 1

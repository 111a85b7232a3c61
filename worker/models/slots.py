"""Where a checkpoint's tensor goes in a model, and which piece of it this rank holds."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Cut(NamedTuple):
    """A rank's piece of a tensor: some spans of one axis, end to end."""

    axis: int
    """0 for a matrix's outputs and 1 for its inputs, however the checkpoint lays it out."""
    length: int
    """Of that axis in the whole tensor."""
    spans: tuple[range, ...]

    @property
    def size(self) -> int:
        return sum(map(len, self.spans))

    def take(self, whole: Any, axis: int | None = None) -> Tensor:
        """whole: a tensor, or what stands for one in a file. axis: its own, if that is another."""
        before = (slice(None),) * (self.axis if axis is None else axis)
        parts = [whole[(*before, slice(span.start, span.stop))] for span in self.spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, len(before))


class Slot(NamedTuple):
    name: str
    values: Tensor
    """This rank's piece. If it holds none, a meta tensor like the whole."""
    scales: Tensor | None = None
    """If `values` is FP8."""
    transposed: bool = False
    """The checkpoint holds the transpose of `values`."""
    cut: Cut | None = None
    held: bool = True

    @property
    def shape(self) -> list[int]:
        """Of the whole tensor, as a checkpoint lays it out."""
        shape = list(self.values.shape)
        if self.cut:
            shape[self.cut.axis] = self.cut.length
        return shape[::-1] if self.transposed else shape

    def piece(self, whole: Any) -> Tensor:
        """What `values` is to hold of a tensor that has `shape`. Nothing else of it is read."""
        if self.cut:
            whole = self.cut.take(whole, 1 - self.cut.axis if self.transposed else None)
        return whole.T if self.transposed else whole

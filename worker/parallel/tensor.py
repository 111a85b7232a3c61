"""Tensor parallelism: each rank's piece of a product, and the collectives that join the pieces.

A collective is a kernel that is not ours, so under PDL whatever follows it must not read its
result early. That is a norm or a product, and both fetch only weights before they wait.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from hotloop.kernels.moe_route import Routes
from hotloop.kernels.operands import Stream
from hotloop.kernels.runtime import ceil_div
from hotloop.worker.models.layers import Embedding, Linear, Normalization, Split, placeholder
from hotloop.worker.models.moe import Experts
from hotloop.worker.models.slots import Cut
from hotloop.worker.parallel.group import Group

_ROW_STEP = 8
"""The fastest products need their outputs to be a multiple of this."""


def share(count: int, group: Group) -> range:
    """A rank's units of `count`. Where there are fewer than ranks, neighbours have the same one."""
    first = group.rank * count // group.size
    return range(first, first + max(count // group.size, 1))


def divides(split: Split, ranks: int) -> bool:
    """Only KV heads may be fewer than the ranks, since each serves several of the first run."""
    first, *others = split.runs
    return first % ranks == 0 and all(n % ranks == 0 or ranks % n == 0 for n in others)


class Summing:
    """Adds every rank's part of a product to the stream, by way of the next norm."""

    def __init__(self, group: Group, fixed_order: bool) -> None:
        self.group, self._fixed_order = group, fixed_order

    def add(self, part: Tensor, into: Stream) -> Tensor:
        """part: [tokens, hidden], which is overwritten."""
        if self._fixed_order:  # an all-reduce's order depends on the message's size
            into.pending = self.group.all_gather(part)
        else:
            self.group.all_reduce(part)
            into.pending = part[None]
        return into.values


def split_linear(part: Linear, summing: Summing) -> Iterator[tuple[str, Cut]]:
    """Shrink a product as its `split` says. Yields the cut of each tensor that it is made from."""
    assert part.split
    axis, runs = part.split
    group, shape = summing.group, list(part.weight.shape)
    unit = shape[axis] // sum(runs)
    spans = [
        range((first + mine.start) * unit, (first + mine.stop) * unit)
        for first, count in zip(itertools.accumulate(runs, initial=0), runs, strict=False)
        for mine in [share(count, group)]
    ]
    if axis:
        yield from ((f"{name}.weight", Cut(1, shape[1], tuple(spans))) for name in part.sources)
        part.adds_bias = group.rank == 0
        vars(part)["forward"] = partial(_summed, part, summing)
    else:
        start = 0
        for name, width in part.sources.items():
            inside = (span for span in spans if start <= span.start < start + width)
            cut = Cut(0, width, tuple(range(s.start - start, s.stop - start) for s in inside))
            yield from ((f"{name}.{kind}", cut) for kind in ("weight", "bias"))
            part.sources[name], start = cut.size, start + width
    shape[axis] = sum(map(len, spans))
    part.weight = placeholder(*shape)
    part.bias = None if part.bias is None else placeholder(shape[0])


def split_experts(part: Experts, summing: Summing) -> Iterator[tuple[str, Cut]]:
    """Like `split_linear`. Every rank routes alike, and has some channels of every expert."""
    inner = part.mixture.inner
    mine = share(inner, summing.group)
    part.hold(part.held, len(mine))
    vars(part)["run"] = partial(_summed_experts, part, summing)
    rows, columns = (Cut(axis, inner, (mine,)) for axis in (0, 1))
    for expert in part.held:
        yield from zip(part.names_of(expert), (rows, rows, columns), strict=True)


def split_vocabulary(embedding: Embedding, head: Linear, group: Group) -> Cut:
    """Each rank answers for a span of tokens, and holds a few of its neighbours' rows too.

    So all hold equally many, as a gather needs, and no row is padding that someone has to fill.
    """
    count, width = embedding.weight.shape
    rows = min(ceil_div(count, group.size * _ROW_STEP) * _ROW_STEP, count)
    ends = [rank * count // group.size for rank in range(group.size + 1)]
    firsts = [min(start, count - rows) for start in ends[:-1]]
    columns = [slice(ends[r] - first, ends[r + 1] - first) for r, first in enumerate(firsts)]
    first = firsts[group.rank]
    embedding.weight = placeholder(rows, width)
    head.weight = embedding.weight if head.tied else placeholder(rows, width)
    head.sources = dict.fromkeys(head.sources, rows)
    own = range(ends[group.rank], ends[group.rank + 1])
    vars(embedding)["forward"] = partial(_looked_up, embedding, group, own, first)
    vars(head)["forward"] = partial(_gathered, head, group, columns)
    return Cut(0, count, (range(first, first + rows),))


def _summed(part: Linear, summing: Summing, x: Stream, into: Stream) -> Tensor:
    return summing.add(part.product(x), into)


def _summed_experts(
    part: Experts, summing: Summing, x: Tensor, routes: Routes, into: Stream
) -> Tensor:
    return summing.add(Experts.run(part, x, routes), into)


def _looked_up(part: Embedding, group: Group, own: range, first: int, ids: Tensor) -> Tensor:
    """Every rank but one adds zeros, so the sum is exact in any order."""
    nearest = ids.clamp(own.start, own.stop - 1)
    rows = part.look_up(nearest - first).masked_fill_((nearest != ids)[:, None], 0)
    group.all_reduce(rows)
    return rows


def _gathered(
    part: Linear,
    group: Group,
    columns: list[slice],
    x: Stream,
    norm: Normalization | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    pieces = group.all_gather(part.product(x, norm, None, dtype))
    return torch.cat([pieces[rank, :, own] for rank, own in enumerate(columns)], dim=1)

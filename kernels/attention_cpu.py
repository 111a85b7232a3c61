"""float32 attention of single tokens on a CPU. It reads the cache in place, without a copy."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.attention_torch import PaddedBatch, pad_batches
from hotloop.kernels.attention_work import Entries, HeadLayout

_MOST_PAIRS = 1 << 21
"""Of a head and a key, in one step. Each takes 28 bytes, even if requests share their keys."""

# torch warns once that these tensors are in beta, and unchecked, which is nothing for our users.
with warnings.catch_warnings(action="ignore"):
    torch.sparse_csr_tensor([0, 1], [0], [0.0], (1, 1), device="cpu", check_invariants=False)


class SparseBatch(NamedTuple):
    """A sparse matrix with a row for each request's head, and a column for each cached vector."""

    tokens: Tensor
    """[requests]"""
    row_starts: Tensor
    """[requests * heads + 1]"""
    keys: Tensor
    """[pairs]: the column of each key that a row sees."""
    values: Tensor
    """[pairs]"""
    places: Tensor
    """[pairs]: where each score stands in `scores`."""
    scores: Tensor
    """[requests * heads, keys], with -inf outside `places`."""


def suits(entries: Entries, layout: HeadLayout) -> np.ndarray:
    """Whether each entry is to attend in place."""
    is_single = (entries.counts == 1) & (layout.cache_dtype == torch.float32)
    pairs = np.cumsum(layout.keys_read(entries) * is_single, dtype=np.int64) * layout.heads
    return is_single & (pairs <= _MOST_PAIRS)


def sparse_batches(
    entries: Entries, table: Tensor, positions: Tensor, layout: HeadLayout
) -> list[SparseBatch]:
    """Each entry has one token. Only the softmax sees padding, so lengths may differ widely."""
    padded = pad_batches(entries, table, positions, layout, classes=0.25)
    return [_without_padding(batch, layout) for batch in padded]


def _without_padding(batch: PaddedBatch, layout: HeadLayout) -> SparseBatch:
    requests, group = len(batch.tokens), layout.heads // layout.kv_heads
    scores = batch.mask.expand(-1, layout.heads, -1, -1).flatten(0, 2).clone()
    visible = scores == 0
    places = visible.flatten().nonzero()[:, 0]
    vectors = batch.vectors.view(2, requests * layout.kv_heads, -1).repeat_interleave(group, 1)
    keys, values = vectors.flatten(1).index_select(1, places)
    row_starts = F.pad(visible.sum(1).cumsum(0), (1, 0))
    return SparseBatch(batch.tokens[:, 0], row_starts, keys, values, places, scores)


def attend_cpu(
    queries: Tensor, cache: Tensor, out: Tensor, batch: SparseBatch, scale: float, cap: float
) -> None:
    """The arguments are those of `attend_triton`."""
    vectors = cache.view(-1, cache.shape[4])
    q = queries.index_select(0, batch.tokens).flatten(0, 1)
    pairs = torch.sparse_csr_tensor(
        batch.row_starts,
        batch.keys,
        q.new_zeros(batch.keys.shape),
        (q.shape[0], vectors.shape[0]),
        check_invariants=False,
    )
    scores = torch.sparse.sampled_addmm(pairs, q, vectors.T, alpha=scale, out=pairs).values()
    if cap:
        scores.div_(cap).tanh_().mul_(cap)
    batch.scores.view(-1).scatter_(0, batch.places, scores)
    weights = batch.scores.softmax(1).view(-1).index_select(0, batch.places)
    sums = torch.embedding_bag(
        vectors, batch.values, batch.row_starts[:-1], per_sample_weights=weights
    )[0]
    out.index_copy_(0, batch.tokens, sums.view(-1, out.shape[1]))

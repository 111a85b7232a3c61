"""float32 attention of single tokens on a CPU. It reads the cache in place, unless keys are few."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels import few_cpu
from hotloop.kernels.attention_torch import PaddedBatch, pad_batches
from hotloop.kernels.attention_work import Entries, HeadLayout

_MOST_PAIRS = 1 << 21
"""Of a head and a key, in one step. Each takes 28 bytes, even if requests share their keys."""
_MOST_GATHERED = 1 << 18
"""Keys times query channels. With more, numpy's BLAS starts threads that compete with torch's."""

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


def attend_singles(
    entries: Entries, table: Tensor, positions: Tensor, layout: HeadLayout
) -> list[Callable[[Tensor, Tensor, Tensor, float, float], None]]:
    """The calls that each layer makes, with the first arguments of `attend_triton`.

    Each entry has one token. In place, only the softmax sees padding, so lengths may differ widely.
    """
    most_gathered = _MOST_GATHERED // (layout.heads * layout.size)
    return [
        partial(_attend_gathered, int(batch.tokens), batch.vectors.numpy())
        if len(batch.tokens) == 1 and batch.mask.numel() <= most_gathered
        else partial(_attend_in_place, _without_padding(batch, layout))
        for batch in pad_batches(entries, table, positions, layout, classes=0.25)
    ]


def _without_padding(batch: PaddedBatch, layout: HeadLayout) -> SparseBatch:
    requests, group = len(batch.tokens), layout.heads // layout.kv_heads
    scores = batch.mask.expand(-1, layout.heads, -1, -1).flatten(0, 2).clone()
    visible = scores == 0
    places = visible.flatten().nonzero()[:, 0]
    vectors = batch.vectors.view(2, requests * layout.kv_heads, -1).repeat_interleave(group, 1)
    keys, values = vectors.flatten(1).index_select(1, places)
    row_starts = F.pad(visible.sum(1).cumsum(0), (1, 0))
    return SparseBatch(batch.tokens[:, 0], row_starts, keys, values, places, scores)


@few_cpu.quietly
def _attend_gathered(
    token: int,
    vectors: np.ndarray,
    queries: Tensor,
    cache: Tensor,
    out: Tensor,
    scale: float,
    cap: float,
) -> None:
    """For a `PaddedBatch` of one, whose few keys take less time to copy than torch's calls do."""
    pool = cache.numpy()
    _, _, kv_heads, _, size = pool.shape
    gathered = pool.reshape(-1, size).take(vectors, 0).reshape(2, kv_heads, -1, size)
    scores = queries.numpy()[token].reshape(kv_heads, -1, size) @ gathered[0].mT
    scores *= scale
    if cap:
        scores = np.tanh(scores / cap) * cap
    scores -= np.maximum.reduce(scores, 2, keepdims=True)
    weights = np.exp(scores, scores)
    weights /= np.add.reduce(weights, 2, keepdims=True)
    np.matmul(weights, gathered[1], out.numpy()[token].reshape(kv_heads, -1, size))


def _attend_in_place(
    batch: SparseBatch, queries: Tensor, cache: Tensor, out: Tensor, scale: float, cap: float
) -> None:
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

"""The torch version of paged attention: requests of like lengths are padded into one batch."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.attention_work import Entries, HeadLayout

_MOST_KEYS = 1 << 15
"""Bounds the keys gathered at once, beyond one request's, since requests may share a prefix."""


class PaddedBatch(NamedTuple):
    """Padding repeats a request's last token or key, so unused memory is never read."""

    tokens: Tensor
    """[requests, queries]"""
    vectors: Tensor
    """[2 * requests * kv_heads * keys]: each key, then each value, as a row of the flat cache."""
    mask: Tensor
    """[requests, 1, queries or 1, keys], to be added to the scores."""


def pad_batches(
    entries: Entries, table: Tensor, positions: Tensor, layout: HeadLayout, classes: float = 2
) -> list[PaddedBatch]:
    """The indices that every layer of a step shares.

    classes: how many batches the lengths between one power of two and the next are sorted into.
    """
    if not len(entries.rows):
        return []
    lengths = layout.keys_read(entries)
    doublings = np.log2(lengths.clip(min=64) / 32)
    kinds = np.ceil(np.log2(entries.counts)) * 100 + np.ceil(classes * doublings)
    batches = []
    for kind in np.unique(kinds):
        members = np.flatnonzero(kinds == kind)
        most = max(_MOST_KEYS // int(lengths[members].max()), 1)
        for start in range(0, len(members), most):
            chosen = entries.take(members[start : start + most])
            batches.append(_pad(chosen, table, positions, layout))
    return batches


def _pad(entries: Entries, table: Tensor, positions: Tensor, layout: HeadLayout) -> PaddedBatch:
    device = positions.device
    rows, _, counts, firsts = (torch.from_numpy(a).to(device).long()[:, None] for a in entries)
    tokens = firsts + torch.arange(int(counts.max()), device=device).minimum(counts - 1)
    seen = positions[tokens].long()
    if not layout.causal:
        seen = torch.full_like(seen[:, -1:], layout.keys - 1) if layout.keys else seen[:, -1:]
    oldest = (seen[:, :1] - layout.window + 1).clamp(min=0) if layout.window else 0
    key = oldest + torch.arange(int((seen - oldest).max()) + 1, device=device)[None]
    visible = key[:, None] <= seen[:, :, None]
    if layout.window:
        visible &= key[:, None] > seen[:, :, None] - layout.window
    mask = torch.where(visible[:, None], 0.0, -torch.inf).to(layout.dtype)
    key = key.minimum(seen[:, -1:])
    blocks = table[rows, key // layout.block_size].long()
    heads = torch.arange(2 * layout.kv_heads, device=device).view(2, 1, -1, 1)
    pages = blocks[:, None] * 2 * layout.kv_heads + heads
    vectors = pages * layout.block_size + (key % layout.block_size)[:, None]
    return PaddedBatch(tokens, vectors.flatten(), mask)


def attend_torch(
    queries: Tensor,
    cache: Tensor,
    out: Tensor,
    batches: list[PaddedBatch],
    scale: float,
    soft_cap: float = 0.0,
) -> None:
    """The arguments are those of `attend_triton`."""
    _, _, kv_heads, _, size = cache.shape
    for tokens, vectors, mask in batches:
        requests, count = tokens.shape
        gathered = cache.view(-1, size).index_select(0, vectors).to(queries.dtype)
        keys, values = gathered.view(2, requests, kv_heads, -1, size)
        q = queries[tokens]
        if soft_cap:
            result = _attend_capped(q, keys, values, mask, scale, soft_cap)
        elif count == 1:  # a group's heads act as the queries of their one KV head
            q = q.view(requests, kv_heads, -1, size)
            result = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale)
        else:
            result = F.scaled_dot_product_attention(
                q.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        out[tokens] = result.reshape(requests, count, -1)


def _attend_capped(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float
) -> Tensor:
    """One KV head at a time, to bound the scores. q and the result: [requests, count, heads, _]."""
    results = []
    for head, group in enumerate(q.transpose(1, 2).chunk(keys.shape[1], dim=1)):
        scores = group.float() @ keys[:, head, None].float().mT
        weights = scores.mul_(scale / cap).tanh_().mul_(cap).add_(mask).softmax(3)
        results.append(weights.to(q.dtype) @ values[:, head, None])
    return torch.cat(results, dim=1).transpose(1, 2)

"""Logprobs of sampled and of prompt tokens, from the device's logits to the wire's lists."""

from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.kernels.logprobs import to_logprobs
from hotloop.protocol.messages import TokenLogprobs


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It may be read once the step's event has passed."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def upload(indices: list[int], device: torch.device) -> Tensor:
    """From pageable memory, a copy would wait for every step in flight."""
    host = torch.tensor(indices, dtype=torch.int32, pin_memory=device.type == "cuda")
    return host.to(device, non_blocking=True)


class Scores(NamedTuple):
    """Some positions' logprobs, on their way to the host."""

    tops: list[int]
    """How many of the likeliest tokens each position wants."""
    logprobs: Tensor
    ranks: Tensor
    top_ids: Tensor
    top_logprobs: Tensor

    def to_lists(self) -> list[TokenLogprobs]:
        # Trimmed before they become lists: one position may want far more than the others.
        ids, values = self.top_ids.numpy(), self.top_logprobs.numpy()
        columns = zip(self.tops, self.logprobs.tolist(), self.ranks.tolist(), strict=True)
        return [
            TokenLogprobs(logprob, rank, ids[i, :top].tolist(), values[i, :top].tolist())
            for i, (top, logprob, rank) in enumerate(columns)
        ]


def score(
    logits: Tensor,
    chosen: Tensor,
    tops: list[int],
    temperatures: Tensor | None = None,
    cutoffs: Tensor | None = None,
) -> Scores:
    """Overwrites logits [positions, vocabulary]. A top of -1 stands for the whole vocabulary."""
    count, vocab = logits.shape
    tops = [vocab if top == -1 else top for top in tops]
    picked, ranks = to_logprobs(
        logits,
        chosen,
        logits.new_ones(count) if temperatures is None else temperatures,
        logits.new_full((count,), -torch.inf) if cutoffs is None else cutoffs,
    )
    top = logits.topk(max(tops))
    return Scores(tops, *map(download, (picked, ranks, top.indices, top.values)))

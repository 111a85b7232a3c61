"""Log-softmax in place, with the logprob and the rank of one chosen token a row."""

from __future__ import annotations

import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.runtime import await_previous, tl, triton


def to_logprobs(
    logits: Tensor, chosen: Tensor, temperatures: Tensor, cutoffs: Tensor
) -> tuple[Tensor, Tensor]:
    """Turn float32 logits [batch, vocabulary] into logprobs; return the chosen ones and ranks.

    chosen, temperatures, cutoffs: [batch]. A logit below its row's cutoff gets -inf.
    """
    version = to_logprobs_triton if runtime.target_of(logits.device) else to_logprobs_torch
    return version(logits, chosen, temperatures, cutoffs)


def to_logprobs_torch(
    logits: Tensor, chosen: Tensor, temperatures: Tensor, cutoffs: Tensor
) -> tuple[Tensor, Tensor]:
    index = chosen.long()[:, None]
    logits.masked_fill_(~(logits >= cutoffs[:, None]), -torch.inf)
    ranks = (logits > logits.gather(1, index)).sum(1, dtype=torch.int32) + 1
    logits.sub_(logits.amax(1, keepdim=True)).div_(temperatures[:, None])
    logits.copy_(logits.log_softmax(1))
    return logits.gather(1, index)[:, 0], ranks


def to_logprobs_triton(
    logits: Tensor, chosen: Tensor, temperatures: Tensor, cutoffs: Tensor
) -> tuple[Tensor, Tensor]:
    batch, vocab = logits.shape
    picked, ranks = logits.new_empty(batch), chosen.new_empty(batch)
    runtime.launch(
        _to_logprobs,
        (batch,),
        *(logits, chosen, temperatures, cutoffs, picked, ranks),
        VOCAB=vocab,
        BLOCK=8192,
        num_warps=16,
    )
    return picked, ranks


@triton.jit
def _load_kept(
    logits: tl.tensor, token: tl.tensor, cutoff: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    x = tl.load(logits + token, token < VOCAB, float("-inf"))
    return tl.where(x >= cutoff, x, float("-inf"))


@triton.jit(do_not_specialize_on_alignment=["chosen", "temperatures", "cutoffs"])
def _to_logprobs(
    logits: tl.tensor, chosen: tl.tensor, temperatures: tl.tensor, cutoffs: tl.tensor,
    picked: tl.tensor, ranks: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    await_previous(PDL)
    entry = tl.program_id(0)
    logits += entry.to(tl.int64) * VOCAB
    sharpness, cutoff = 1 / tl.load(temperatures + entry), tl.load(cutoffs + entry)
    mine = _load_kept(logits, tl.load(chosen + entry), cutoff, VOCAB)

    peaks = tl.full((BLOCK,), -3e38, tl.float32)
    masses = tl.zeros((BLOCK,), tl.float32)
    above = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCAB, BLOCK):
        x = _load_kept(logits, start + tl.arange(0, BLOCK), cutoff, VOCAB)
        lesser = tl.exp(-tl.abs(x - peaks) * sharpness)
        masses = tl.where(x > peaks, masses * lesser + 1, masses + lesser)
        peaks = tl.maximum(peaks, x)
        above += (x > mine).to(tl.int32)
    peak = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp((peaks - peak) * sharpness)))
    tl.store(picked + entry, tl.fma(mine - peak, sharpness, -log_mass))
    tl.store(ranks + entry, tl.sum(above) + 1)

    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        x = _load_kept(logits, token, cutoff, VOCAB)
        tl.store(logits + token, tl.fma(x - peak, sharpness, -log_mass), token < VOCAB)

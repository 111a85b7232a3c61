"""Watches the drafts that an in-process engine proposes, and holds them to a reference."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch

from hotloop import SamplingParams
from hotloop.core.drafting import Drafting
from hotloop.kernels.gumbel import noise_torch
from hotloop.protocol.params import TokenParams
from hotloop.protocol.plan import REJECTED


class Proposal(NamedTuple):
    params: TokenParams
    tokens: list[int]
    drafts: list[int]


@contextlib.contextmanager
def watching():
    """Yields a list that gains every `Proposal` of the engines in this process."""
    proposals, settle = [], Drafting.settle

    def record(drafting, batch, result):
        for run, drafts in zip(batch.proposing, result.drafts, strict=True):
            drawn = zip(batch.sampled, result.tokens, strict=True)
            new = [token for owner, token in drawn if owner is run and token != REJECTED]
            if not run.ended:
                proposals.append(Proposal(run.request.params, [*run.request.tokens, *new], drafts))
        settle(drafting, batch, result)

    with mock.patch.object(Drafting, "settle", record):
        yield proposals


@torch.no_grad()
def assert_drafts(pair, proposals, tolerance=2e-3):
    """Each draft wins the reference's draw, or loses it by no more than rounding."""
    assert proposals
    for params, tokens, drafts in proposals:
        output = pair.target(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        states = [state[0] for state in output.hidden_states]
        for depth, draft in enumerate(drafts):
            scores = pair.reference(pair.target, states, tokens, drafts[:depth])
            if params.temperature:
                seed = (torch.tensor([word]).int() for word in (params.seed, params.seed >> 32))
                position = torch.tensor([len(tokens) + depth]).int()
                noise = noise_torch(*seed, positions=position, vocab=len(scores))[0]
                scores = scores / params.temperature + noise
            where = f"draft {depth} after {len(tokens)} tokens"
            assert scores[draft] >= scores.max() - tolerance, where


def run(llm, prompts, temperatures, max_tokens):
    """Each prompt's tokens at its temperature, with a seed of its own."""
    params = [
        SamplingParams(max_tokens=max_tokens, temperature=heat, seed=seed, ignore_eos=True)
        for seed, heat in enumerate(temperatures)
    ]
    return [out.outputs[0].token_ids for out in llm.generate(prompts, params, use_tqdm=False)]


def accepted_by_position(llm):
    name = "spec_decode_num_accepted_tokens_per_pos"
    return [metric.value for metric in llm.get_metrics() if name in metric.name]

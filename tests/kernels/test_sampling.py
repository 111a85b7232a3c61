"""The input and sampling kernels against their torch versions."""

import random

import numpy as np
import pytest
import torch
from scipy import stats

from hotloop.kernels import cutoff, gumbel, inputs, logprobs, penalties, rules
from hotloop.protocol.config import DeviceInfo, EngineConfig, KVGroup, ModelInfo
from hotloop.protocol.params import TokenParams
from hotloop.protocol.plan import BlockWrite, Join, StepPlan
from hotloop.worker.rows import Rows, row_shapes
from hotloop.worker.tables import Tables
from tests.support.triton_device import DEVICE, ON_GPU, ints, normal

VOCAB = 151_936 if ON_GPU else 20_011


def seat(joins, vocab=VOCAB, writes=()):
    """The device state after these requests have joined, and their rows."""
    config = EngineConfig(
        model=ModelInfo("test", "", {}, vocab, 2, 2048),
        device=DeviceInfo("cpu", "test", 0),
        dtype="float32",
        kv_groups=(KVGroup("full", (0,), 16), KVGroup("full", (1,), 64)),
        max_model_len=2048,
        max_num_seqs=max(join.row for join in joins) + 1,
        max_num_batched_tokens=2048,
    )
    tables = Tables(row_shapes(config), DEVICE)
    rows = Rows(config, tables)
    rows.update(StepPlan(joins=joins, block_writes=list(writes)))
    tables.flush()
    return rows.state, ints([join.row for join in joins])


def request(row, tokens=(1,), prompt_len=1, stop_ids=(), bad_words=(), **params):
    """A request whose known tokens are all computed, so that it is about to be sampled."""
    tokens = np.array(tokens, dtype=np.int32)
    params = TokenParams(**{"seed": row} | params)
    return Join(row, tokens, prompt_len, len(tokens), params, list(stop_ids), list(bad_words))


def test_scatter_matches_torch():
    header = np.array([[3000, 18, 1], [5, 19, 2500], [2900, 2519, 7]], dtype=np.int64)
    packed = ints(np.concatenate([header.ravel().view(np.int32), np.arange(1, 2509)]))
    ours, theirs = ints([0] * 3001), ints([0] * 3001)
    inputs.scatter_triton(ours, packed, 3)
    inputs.scatter_torch(theirs, packed, 3)
    assert torch.equal(ours, theirs)
    assert ours[[4, 5, 2504, 2505, 2906, 3000]].tolist() == [0, 2, 2501, 0, 2508, 1]


def test_prepare_matches_torch_and_pads():
    results = []
    for version in (inputs.prepare_triton, inputs.prepare_torch):
        joins = [request(2, range(100, 1500)), request(0, range(40))]
        joins[0].computed, joins[1].computed = 64, 39
        writes = [
            BlockWrite(g, row, 0, list(range(row + g, 200, 7)) * 4)
            for g in (0, 1)
            for row in (0, 2)
        ]
        state, _ = seat(joins, writes=writes)
        out = inputs.TokenInputs(ints([9] * 1312), ints([9] * 1312), ints([[9] * 1312] * 2))
        version(state, ints([16, 64]), ints([[2, 0, 1300], [0, 1300, 1], [-1, 1301, 11]]), out)
        results.append([t.tolist() for t in (*out, state.computed[[2, 0]])])
    assert results[0] == results[1]
    ids, positions, slots, computed = results[0]
    assert (ids[0], positions[0], slots[0][0], slots[1][0]) == (164, 64, 30 * 16, 10 * 64)
    assert (ids[1300], ids[1301], slots[1][1311], computed) == (39, 0, -1, [1364, 40])


def test_rules_match_torch():
    words = [[7], [5, 6, 8], [6, 9], [4, 5, 6, 10], [3, 11]]
    state, rows = seat(
        [
            request(3, [4, 5, 6], bad_words=words),
            request(1, stop_ids=[2, 3], min_tokens=1, logit_bias={t: t / 7 for t in range(3, 600)}),
            request(0, [1, 1], stop_ids=[2], min_tokens=1),
            request(2, allowed_token_ids=[0, 31, 32, VOCAB - 1], logit_bias={31: 2.0, 33: 9.0}),
        ]
    )
    ours = normal(4, VOCAB)
    theirs = ours.clone()
    rules.apply_rules_triton(ours, rows, state)
    rules.apply_rules_torch(theirs, rows, state)
    assert torch.equal(ours, theirs)
    assert [row.isinf().nonzero().flatten().tolist() for row in ours[:3]] == [[7, 8, 9], [2, 3], []]
    assert ours[3].isfinite().nonzero().flatten().tolist() == [0, 31, 32, VOCAB - 1]


def test_penalties_match_torch_and_leave_their_scratch_clean():
    rng = random.Random(0)
    options = [
        {"repetition_penalty": 1.3},
        {},
        {"frequency_penalty": 0.1, "presence_penalty": -1.0},
    ]
    options += [{"repetition_penalty": 0.7, "frequency_penalty": 1.0, "presence_penalty": 0.5}] * 2
    state, rows = seat(
        [request(i, rng.choices(range(900), k=1500), 700, **o) for i, o in enumerate(options)]
    )
    ours, scratch = normal(5, VOCAB), penalties.penalty_scratch(2, VOCAB, DEVICE)
    theirs = ours.clone()
    penalties.apply_penalties_triton(ours, rows, state, scratch)
    penalties.apply_penalties_torch(theirs, rows, state)
    torch.testing.assert_close(ours, theirs)
    assert not scratch.any()


CUTS = [
    {},
    {"top_k": 1},
    {"top_k": 50},
    {"top_k": 9000},
    {"top_p": 0.9},
    {"top_p": 1e-9},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"top_k": 40, "top_p": 0.8, "temperature": 0.7},
    {"top_k": 9000, "top_p": 0.5, "min_p": 1e-4},
]


@pytest.mark.parametrize("spread", [1e-4, 1.0, 6.0])
def test_cutoffs_keep_the_tokens_that_torch_keeps(spread):
    state, rows = seat([request(row, **options) for row, options in enumerate(CUTS)])
    logits = normal(len(CUTS), VOCAB, scale=spread)
    logits[:, ::7] = -torch.inf
    logits[:, 5] = torch.nan
    ours, theirs = (
        (logits >= find(logits, rows, state)[:, None]).sum(1)
        for find in (cutoff.find_cutoffs_triton, cutoff.find_cutoffs_torch)
    )
    assert ours[1:4].tolist() == [1, 50, 9000]
    # In a nucleus of thousands of tokens, the last few depend on the order of the sum.
    assert ((ours - theirs).abs() <= theirs // 2000).all(), (ours, theirs)


def test_top_k_is_exact_when_the_best_tokens_share_a_lane_or_are_few():
    state, rows = seat([request(0, top_k=7), request(1, top_k=7, top_p=0.999)])
    logits = normal(2, VOCAB)
    logits[0, ::2048] += 20
    logits[1, 3:] = -torch.inf
    kept = (logits >= cutoff.find_cutoffs_triton(logits, rows, state)[:, None]) & logits.isfinite()
    assert kept.sum(1).tolist() == [7, 3]


def test_draws_match_torch_and_are_appended():
    seeds = [0, 1, -5, 2**63 + 11, 2**32, 7, 8, 9]
    joins = [
        request(i, [1] * (i + 1), seed=s, temperature=i % 4 * 0.6) for i, s in enumerate(seeds)
    ]
    logits, cutoffs = normal(8, VOCAB, scale=2), normal(8)
    logits[5], logits[6], logits[7, 1:] = -torch.inf, torch.nan, -torch.inf
    cutoffs[5:] = -torch.inf
    results = []
    for version in (gumbel.sample_triton, gumbel.sample_torch):
        (state, rows), out = seat(joins), ints([0] * 8)
        version(logits, cutoffs, rows, state, out)
        assert torch.equal(state.tokens[rows, rows + 1], out.clamp(min=0))
        results.append(out.tolist())
    assert results[0] == results[1]
    assert results[0][0] == logits[0].argmax() and results[0][5:] == [-1, -1, 0]


@pytest.mark.gpu
def test_drawn_frequencies_follow_the_exact_distribution():
    batch, vocab, steps = 1024, 5000, 1000
    state, rows = seat([request(row, temperature=0.8) for row in range(batch)], vocab)
    logits, out = normal(1, vocab).expand(batch, -1).contiguous(), ints([0] * batch)
    cutoffs = torch.full((batch,), -torch.inf, device=DEVICE)
    for _ in range(steps):
        gumbel.sample_triton(logits, cutoffs, rows, state, out)
        state.computed.add_(1)
    counts = state.tokens[:batch, 1 : steps + 1].flatten().bincount(minlength=vocab).cpu()
    expected = (logits[0].double() / 0.8).softmax(0).cpu() * batch * steps
    assert stats.chisquare(counts, expected).pvalue > 1e-3


def test_logprobs_match_torch():
    ours = normal(3, VOCAB, scale=4)
    ours[:, 3::5] = -torch.inf
    theirs, chosen = ours.clone(), ints([0, int(ours[1].argmax()), VOCAB - 1])
    settings = [torch.tensor(x, device=DEVICE) for x in ([1, 0.5, 2], [-torch.inf, 3, -torch.inf])]
    picked, ranks = logprobs.to_logprobs_triton(ours, chosen, *settings)
    expected, expected_ranks = logprobs.to_logprobs_torch(theirs, chosen, *settings)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(picked, expected, atol=1e-4, rtol=1e-5)
    assert torch.equal(ranks, expected_ranks) and ranks[1] == 1
    assert torch.equal(picked, ours.gather(1, chosen.long()[:, None])[:, 0])

"""Verification changes nothing but the number of steps, whatever a request asks for."""

import shutil
from unittest import mock

import pytest
import torch

from hotloop import SamplingParams
from hotloop.worker.speculation.ngram import NgramDrafter
from tests.engine.support import random_ids, start
from tests.support.replay import triton_path
from tests.support.structured import held_to, save_tokenizer
from tests.support.triton_device import ON_GPU

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "adaptive": False}
SCHEMA = {"type": "array", "items": {"enum": ["abc", 12]}, "minItems": 3, "maxItems": 5}


def asking(length=40, **options):
    return SamplingParams(max_tokens=length, **{"seed": 1, "ignore_eos": True} | options)


PARAMS = [
    asking(temperature=0, logprobs=2, prompt_logprobs=1),
    asking(top_k=5, top_p=0.9, logprobs=0, seed=2),
    asking(repetition_penalty=1.4, frequency_penalty=0.5, presence_penalty=0.3, temperature=0.3),
    asking(allowed_token_ids=[68, 69, 70], bad_words=["bb", "abc"], logprobs=1),
    asking(allowed_token_ids=[68, 69, 70], stop=["bca"], min_tokens=3),
    asking(logit_bias={40: 9.0}, stop_token_ids=[40], min_tokens=6),
    asking(n=2, seed=5, length=1000),
    held_to({"json": SCHEMA}, logprobs=1),
    held_to({"regex": "(ab[0-9]){5,8}"}, allowed_token_ids=list(range(3, 100))),
]
PROMPTS = [random_ids(5 + 4 * i, seed=i // 2) for i in range(len(PARAMS))]


@pytest.fixture(scope="module")
def model(tiny_llama, tmp_path_factory):
    return save_tokenizer(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("spec") / "model"))


def run(model, which=slice(None), **arguments):
    with start(model, skip_tokenizer_init=False, max_model_len=96, **arguments) as llm:
        results = llm.generate(PROMPTS[which], PARAMS[which], use_tqdm=False)
        counts = {
            m.name.split("spec_decode_num_")[-1]: getattr(m, "value", 0) for m in llm.get_metrics()
        }
        return results, counts, llm.get_stats()


@pytest.fixture(scope="module")
def plain(model):
    return run(model)[0]


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.prompt_logprobs is None) == (wanted.prompt_logprobs is None)
        for a, b in zip(result.outputs, wanted.outputs, strict=True):
            assert (a.token_ids, a.text) == (b.token_ids, b.text)
            assert (a.finish_reason, a.stop_reason) == (b.finish_reason, b.stop_reason)
            for ours, theirs in zip(a.logprobs or (), b.logprobs or (), strict=True):
                values = {token: entry.logprob for token, entry in theirs.items()}
                assert {t: e.logprob for t, e in ours.items()} == pytest.approx(values, abs=1e-4)


def knowing(results):
    """Makes the n-gram drafter one that knows these results, but errs at every seventh place."""
    texts = [r.prompt_token_ids + list(o.token_ids) for r in results for o in r.outputs]

    def look_up(drafter, count):
        state, drafts = drafter._inputs.rows.state, torch.zeros(count, 3, dtype=torch.int32)
        for out, row in zip(drafts, drafter._inputs.proposers, strict=False):
            end = int(state.computed[row]) + 1
            known = state.tokens[row, :end].tolist()
            text = next((text for text in texts if text[:end] == known), [])
            for place, token in enumerate(text[end : end + 3]):
                out[place] = token + ((end + place) % 7 == 0) * (-1 if token else 1)
            state.tokens[row, end : end + 3] = out
        return drafts

    return mock.patch.object(NgramDrafter, "_look_up", look_up)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"async_scheduling": False},
        {"max_num_batched_tokens": 13, "max_num_seqs": 5},
        {"num_gpu_blocks_override": 12},
    ],
    ids=str,
)
def test_accepted_drafts_leave_every_option_intact(model, plain, arguments):
    with knowing(plain):
        results, counts, stats = run(model, speculative_config=NGRAM, **arguments)
    assert_same(results, plain)
    assert counts["accepted_tokens"] > counts["draft_tokens"] / 2 > 50
    assert stats.preemptions or "num_gpu_blocks_override" not in arguments


def test_drafts_are_accepted_under_a_grammar(model, plain):
    with knowing(plain):
        results, counts, _ = run(model, slice(7, 9), speculative_config=NGRAM)
    assert_same(results, plain[7:])
    assert counts["accepted_tokens"] > sum(len(r.outputs[0].token_ids) for r in results) / 2


@pytest.mark.parametrize("adaptive", [False, True])
def test_ngram_drafts_leave_the_output_unchanged(model, plain, adaptive):
    results, counts, _ = run(model, speculative_config=NGRAM | {"adaptive": adaptive})
    assert_same(results, plain)
    assert counts["draft_tokens"] > counts["accepted_tokens"] > 0


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_the_triton_path_verifies_from_graphs(model):
    params = [
        asking(9, allowed_token_ids=[68, 69, 70], bad_words=["bb"], frequency_penalty=0.4),
        held_to({"regex": "(a[0-9]){4}"}),
    ]
    arguments = {"skip_tokenizer_init": False, "max_num_seqs": 2, "max_model_len": 32}
    with start(model, **arguments) as llm:
        expected = llm.generate(PROMPTS[1:3], params, use_tqdm=False)
    with (
        knowing(expected),
        triton_path((2, 8)) as graphs,
        start(model, speculative_config=NGRAM, **arguments) as llm,
    ):
        assert_same(llm.generate(PROMPTS[1:3], params, use_tqdm=False), expected)
        assert llm.get_stats().steps < 9 and graphs[8].replays > 1

"""In float32, tokens and logprobs are transformers', however the work is scheduled."""

import pytest
import torch
from transformers import AutoTokenizer

from tests.client.support import assert_idle
from tests.engine.support import (
    assert_greedy,
    assert_runs_like,
    generate,
    load_reference,
    random_ids,
    start,
)
from tests.support.checkpoints import FAMILIES, GPT2, SMOLLM, save_tiny

OPENING = "The lighthouse keeper climbed the stairs every evening at dusk, lit the great lamp, and"
ENDINGS = [" wrote in his log:", " counted 1, 2, 3,", " waited. One night in 1912, a ship", ""]


def check_under_pressure(model, reference, prompts, async_scheduling):
    """The prompts share a prefix, and the cache cannot hold all of them to their end."""
    longest, chunk = max(map(len, prompts)), min(map(len, prompts)) // 2
    with start(
        model,
        async_scheduling=async_scheduling,
        block_size=4,
        num_gpu_blocks_override=(longest + 12) // 4 + 3,
        max_num_batched_tokens=chunk,
    ) as llm:
        first = generate(llm, prompts[:1], 1, logprobs=3, prompt_logprobs=3)
        assert llm.get_stats().steps == -(-len(prompts[0]) // chunk) > 1
        assert_greedy(reference, first + generate(llm, prompts, 12, logprobs=3))
        stats = llm.get_stats()
        assert stats.cached_tokens > 0 and stats.preemptions > 0
        assert_idle(stats, llm.config)


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_transformers_when_chunked_cached_and_preempted(
    family, async_scheduling, tmp_path
):
    model = save_tiny(tmp_path, family)
    prompts = [random_ids(150) + random_ids(extra, seed=extra) for extra in (1, 6, 3, 0, 9)]
    check_under_pressure(model, load_reference(model), prompts, async_scheduling)


@pytest.mark.parametrize("async_scheduling", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("model", [SMOLLM, GPT2])
def test_real_models_equal_transformers_when_chunked_cached_and_preempted(model, async_scheduling):
    prompts = AutoTokenizer.from_pretrained(model)([OPENING + end for end in ENDINGS]).input_ids
    check_under_pressure(model, load_reference(model), prompts, async_scheduling)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_weights": False, "n_inner": 80, "tie_word_embeddings": False}),
        ("llama", {"head_dim": 24, "rms_norm_eps": 0.01, "vocab_size": 333}),
        ("qwen3", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_a_setting_means_what_it_means_to_transformers(family, settings, tmp_path):
    model = save_tiny(tmp_path, family, **settings)
    assert_runs_like(load_reference(model), model)


def test_a_batch_of_very_different_lengths_equals_transformers_up_to_the_context(llm, reference):
    prompts = [random_ids(length, seed=length) for length in (1, 2, 15, 16, 17, 200, 505, 511)]
    outputs = generate(llm, prompts, 10, logprobs=3, prompt_logprobs=3)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [10] * 6 + [7, 1]
    assert_greedy(reference, outputs)


def test_sixteen_samples_prefill_their_prompt_once(llm, reference):
    before = llm.get_stats().prefill_tokens
    (output,) = generate(llm, [random_ids(20 * 16 + 1, seed=1000)], n=16, logprobs=3)
    assert llm.get_stats().prefill_tokens - before == 20 * 16 + 16  # each computes the last token
    assert_greedy(reference, [output])
    assert {tuple(sample.token_ids) for sample in output.outputs} == {
        tuple(output.outputs[0].token_ids)
    }


def test_the_callers_default_dtype_changes_nothing(tmp_path):
    model = save_tiny(tmp_path, "llama-yarn")
    reference = load_reference(model)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with start(model) as llm:
            outputs = generate(llm, [random_ids(200)], logprobs=3, prompt_logprobs=3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_greedy(reference, outputs)

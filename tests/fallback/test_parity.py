"""Families that run transformers' own code give its tokens, however the work is scheduled."""

import pytest
from transformers import AutoTokenizer

from tests.engine.support import assert_greedy, generate, start
from tests.fallback.support import check_under_pressure, reference_of, save
from tests.support.checkpoints import SMOLLM

FAMILIES = {
    "olmo2": {},  # norms across heads, and after each half
    "starcoder2": {},  # a window in every layer
    "gpt_neox": {},  # one product for q, k and v, partial RoPE, and a head of another name
    "cohere": {},  # logits scaled after a tied head
    "phi": {},  # a head with a bias
    "opt": {"word_embed_proj_dim": 32, "vocab_size": 333},  # learned positions, a narrow head
    "stablelm": {},  # layers that drop keywords
    "smollm3": {"no_rope_layer_interval": 2},  # layers without RoPE
    "olmoe": {},  # experts that transformers stacks as it loads them
    "vaultgemma": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},  # mixed layers
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_equals_transformers_when_chunked_cached_and_preempted(family, tmp_path):
    check_under_pressure(save(tmp_path, family, **{"num_hidden_layers": 2} | FAMILIES[family]))


@pytest.mark.slow
def test_real_smollm2_equals_transformers_through_its_code():
    texts = ["The capital of France is", "Once upon a time, in a small village by the sea, there"]
    prompts = AutoTokenizer.from_pretrained(SMOLLM)(texts).input_ids
    with start(SMOLLM, model_impl="transformers", max_num_batched_tokens=8, block_size=4) as llm:
        assert llm.apply_model(lambda model: type(model.theirs).__name__) == ["LlamaForCausalLM"]
        outputs = generate(llm, prompts, 8, logprobs=3, prompt_logprobs=3)
        outputs += generate(llm, prompts, 4, logprobs=3)
        assert outputs[-1].num_cached_tokens
    assert_greedy(reference_of(SMOLLM), outputs)

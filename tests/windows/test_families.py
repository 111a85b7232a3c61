"""Windowed families, Gemma and Phi-3 equal transformers, at contexts well past their windows."""

import json

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

from hotloop import CheckpointError
from hotloop.worker import models
from hotloop.worker.models.llama import Qwen3
from tests.client.support import assert_idle
from tests.engine.support import assert_greedy, assert_runs_like, generate, random_ids, start
from tests.lora.support import Shelf
from tests.support.checkpoints import randomize
from tests.windows.support import (
    FAMILIES,
    FULL,
    SLIDING,
    long_rope,
    reference_of,
    save,
    settings_of,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_transformers_when_chunked_cached_and_preempted(family, tmp_path):
    model = save(tmp_path, family)
    prompts = [random_ids(100) + random_ids(extra, seed=extra) for extra in (1, 6, 3, 0, 9)]
    options = {"block_size": 4, "max_num_batched_tokens": 30, "max_model_len": 140}
    blocks = {"mistral": 17, "mixtral": 17, "phi3": 17, "phi4-mini": 36, "gemma3": 77}
    with start(model, num_gpu_blocks_override=blocks.get(family, 49), **options) as llm:
        outputs = generate(llm, prompts[:1], 1, logprobs=3, prompt_logprobs=3)
        outputs += generate(llm, prompts, 26, logprobs=3)
        stats = llm.get_stats()
        assert_idle(stats, llm.config)
    assert_greedy(reference_of(model), outputs)
    assert stats.cached_tokens > 0 and stats.preemptions > 0


def test_a_window_that_is_off_or_longer_than_the_context_makes_no_group(tmp_path):
    model = save(tmp_path, "qwen2")
    for options in ({"hf_overrides": {"use_sliding_window": False}}, {"max_model_len": 22}):
        with start(model, **options) as llm:
            assert [(x.kind, x.window) for x in llm.config.kv_groups] == [("full", 0)]


def test_gemma_3_reads_the_config_that_transformers_4_wrote(tmp_path):
    model = save(tmp_path, "gemma3")
    reference, config = reference_of(model), json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"], config["layer_types"]
    config |= {"sliding_window_pattern": 3, "rope_theta": 5000, "rope_local_base_freq": 100}
    scaling = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    (tmp_path / "config.json").write_text(json.dumps(config | scaling))
    assert_runs_like(reference, model)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_runs_like(reference, model, hf_overrides=scaling)


@pytest.mark.parametrize("by_kind", [False, True])
def test_overriding_gemma_3s_scaling_keeps_the_theta_of_each_kind_of_layer(by_kind, tmp_path):
    model, scaling = save(tmp_path, "gemma3"), {"rope_type": "linear", "factor": 8.0}
    overrides = {"rope_parameters": {FULL: scaling} if by_kind else scaling}
    assert_runs_like(reference_of(model), model, hf_overrides=overrides)


def test_overriding_phis_scaling_keeps_the_share_of_a_head_that_turns(tmp_path):
    model = save(tmp_path, "phi3", rope_parameters={"partial_rotary_factor": 0.75})
    overrides = {"rope_parameters": {"rope_type": "default"}}
    assert_runs_like(reference_of(model), model, hf_overrides=overrides)


@pytest.mark.parametrize("original_format", [True, False])
def test_the_text_half_of_a_multimodal_gemma_3_runs(original_format, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 28}
    config = Gemma3Config(
        text_config=settings_of("gemma3", tie_word_embeddings=True),
        vision_config=vision | {"num_attention_heads": 1, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    reference = randomize(Gemma3ForConditionalGeneration(config), 64)
    reference.save_pretrained(tmp_path, save_original_format=original_format)
    assert_runs_like(reference, str(tmp_path))
    if original_format:
        shelf = Shelf(str(tmp_path), tmp_path)
        adapter = shelf.save(target_modules=["q_proj", "down_proj"])  # the tower has a q_proj too
        with start(shelf.model, enable_lora=True) as llm:
            shelf.check(llm, [adapter, None])


def test_the_context_chooses_the_factors_of_long_rope(tmp_path):
    model = save(tmp_path, "phi4-mini", original_max_position_embeddings=64)
    reference = reference_of(model)
    for asked, context, length in ((None, 64, 50), (-1, 512, 90)):
        with start(model, max_model_len=asked) as llm:
            assert llm.config.max_model_len == context
            assert_greedy(reference, generate(llm, [random_ids(length)], logprobs=3))


@pytest.mark.parametrize(
    ("family", "overrides", "message"),
    [
        ("gemma2", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma2", {"layer_types": [FULL]}, "layer_types has 1 entries"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 3.0}, "attn_logit_softcapping is 3.0"),
        ("gemma3", {"rope_local_base_freq": 7.0}, "more than one value"),
        ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.2}}, "rotate 3 of a head's 16"),
        ("phi3", {"rope_parameters": long_rope(3)}, "need 8 numbers each, not 3"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(family, overrides, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        start(save(tmp_path, family), hf_overrides=overrides)


class Sharing(Qwen3):
    """Layers 2 and 3 read the keys and values of layers 0 and 1."""

    spare_prefixes = tuple(f"layers.{n}.self_attn.{x}_" for n in (2, 3) for x in "kv")

    @classmethod
    def describe(cls, hf_config):
        return super().describe(hf_config)._replace(kv_sources=(0, 1, 0, 1))


def test_layers_that_share_keys_and_values_take_no_memory_for_them(tmp_path, monkeypatch):
    monkeypatch.setitem(models.FAMILIES, "qwen3", Sharing)
    model = save(tmp_path, "qwen3", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)
    reference, kept = reference_of(model), {}
    for index, layer in enumerate(reference.model.layers):
        for name in ("k_norm", "v_proj"):
            key, choose = (index % 2, name), kept.__setitem__ if index < 2 else kept.get
            hook = lambda _, __, out, key=key, choose=choose: choose(key, out)  # noqa: E731
            getattr(layer.self_attn, name).register_forward_hook(hook)
    with start(model, max_num_batched_tokens=32) as llm, torch.no_grad():
        assert [group.layers for group in llm.config.kv_groups] == [(1,), (0,)]
        assert_greedy(reference, generate(llm, [random_ids(90)] * 2, logprobs=3))


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "phi3"])
def test_omitted_settings_take_the_defaults_of_transformers(model_type, tmp_path):
    bare = {"vocab_size": 320, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6}
    bare |= {"num_attention_heads": 4, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **bare)
    randomize(AutoModelForCausalLM.from_config(config), 32).save_pretrained(tmp_path)
    bare["model_type"], family = model_type, models.FAMILIES[model_type]
    assert family.describe(bare) == family.describe(config.to_dict())
    (tmp_path / "config.json").write_text(json.dumps(bare))
    assert_runs_like(reference_of(tmp_path), str(tmp_path), max_model_len=128)

"""Each request's tokens and logprobs are peft's, whatever shares its batch."""

import pytest

from tests.engine.support import logits_of, random_ids, start
from tests.lora.support import EVERYTHING, PRODUCTS, Shelf
from tests.support.checkpoints import SMOLLM, save_tiny


@pytest.fixture(scope="module")
def llm(shelf):
    with start(shelf.model, enable_lora=True, max_loras=3, max_lora_rank=40) as llm:
        yield llm


@pytest.mark.parametrize("family", ["llama-biased", "qwen2", "qwen3", "mistral", "granite", "gpt2"])
def test_a_mixed_batch_equals_peft(family, tmp_path):
    shelf = Shelf(save_tiny(tmp_path / "model", family), tmp_path)
    if family == "gpt2":
        targets = ["c_attn", "c_proj", "c_fc", "wte", "wpe", "lm_head"]
        whole = shelf.save(target_modules=targets, fan_in_fan_out=True)
        part = shelf.save(target_modules=None, r=16)
    else:
        whole = shelf.save(target_modules=EVERYTHING)
        part = shelf.save(target_modules=["v_proj", "up_proj"], r=16)
    with start(shelf.model, enable_lora=True, max_loras=2, max_num_batched_tokens=32) as llm:
        assert llm.add_lora(whole) and llm.add_lora(part)  # or they could miss the first batch
        shelf.check(llm, [whole, None, part, whole], prompt_logprobs=3)
        shelf.check(llm, [None, part, whole])


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": "all-linear", "r": 40},
        {"target_modules": r".*\.1\..*(k|gate)_proj", "r": 1},
        {"rank_pattern": {"q_proj": 20, r"^model\.layers\.1\.mlp\.up_proj": 2}},
        {"alpha_pattern": {"layers.0.self_attn.v_proj": 30, "down_proj": 0.5}},
        {"use_rslora": True, "r": 9},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"layers_to_transform": 0, "exclude_modules": ["o_proj"]},
        {"target_modules": ["lm_head"], "init_lora_weights": "gaussian", "lora_dropout": 0.5},
        {"target_modules": ["embed_tokens", "o_proj"], "safe": False},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_peft(shelf, llm, options):
    llm.add_lora(adapter := shelf.save(**options))
    shelf.check(llm, [adapter, None])


@pytest.mark.parametrize("tie", [False, True])
@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_a_tied_head_is_adapted_only_if_peft_adapts_it(tmp_path, target, tie):
    shelf = Shelf(save_tiny(tmp_path / "model", "qwen2"), tmp_path)
    adapter = shelf.save(target_modules=[target], ensure_weight_tying=tie)
    with start(shelf.model, enable_lora=True) as llm:
        shelf.check(llm, [adapter])


def test_a_prefix_is_shared_within_an_adapter_and_never_across(shelf, llm):
    first, second, prompt = shelf.save(), shelf.save(), random_ids(70)
    for adapter, cached in [(first, 0), (second, 0), (None, 0), (first, 1), (None, 1), (second, 1)]:
        (output,) = shelf.check(llm, [adapter], [prompt])
        assert bool(output.num_cached_tokens) == cached


@pytest.mark.parametrize("options", [{}, {"async_scheduling": False}])
def test_preemption_and_eviction_change_nothing(shelf, options):
    adapters = [shelf.save(target_modules=t) for t in (PRODUCTS, EVERYTHING, ["q_proj"], PRODUCTS)]
    small = {"num_gpu_blocks_override": 7, "block_size": 16, "max_model_len": 100}
    with start(shelf.model, enable_lora=True, max_loras=2, **small, **options) as llm:
        prompts = [random_ids(14, seed) for seed in range(10)]
        shelf.check(llm, [*adapters, None] * 2, prompts, max_tokens=24)
        assert llm.get_stats().preemptions
        assert len(llm.list_loras()) == 2


def test_on_an_fp8_base_an_adapter_is_as_near_to_peft_as_the_base_is(shelf):
    adapter, prompt = shelf.save(target_modules=EVERYTHING), random_ids(60)
    with start(shelf.model, enable_lora=True, quantization="fp8") as llm:
        outputs = shelf.generate(llm, [adapter, None], [prompt] * 2, 1, prompt_logprobs=0)

    def error(output, like):
        truth = logits_of(shelf.references[like], prompt).log_softmax(1)
        positions = zip(output.prompt_logprobs[1:], prompt[1:], truth, strict=False)
        return sum(abs(entry[token].logprob - row[token]) for entry, token, row in positions)

    assert error(outputs[0], adapter) < 2 * error(outputs[1], None) < error(outputs[0], None) / 2


@pytest.mark.slow
def test_smollm_equals_peft(tmp_path):
    shelf = Shelf(SMOLLM, tmp_path)
    adapter = shelf.save(spread=0.03, r=8)
    with start(SMOLLM, enable_lora=True, skip_tokenizer_init=False, max_model_len=64) as llm:
        llm.add_lora(adapter)
        adapted, plain = shelf.check(llm, [adapter, None], ["The capital of France is"] * 2, 4)
    difference = adapted.outputs[0].cumulative_logprob - plain.outputs[0].cumulative_logprob
    assert abs(difference) > 0.05

"""Adapters on a GPU, in the engine's own process and with graphs on, against peft."""

import pytest
import torch

from hotloop import LLM
from tests.gpu.support import compiling_nothing
from tests.gpu.test_engine import CRAMPED, ROOMY, checkpoint, of_chosen, reported, traffic
from tests.lora.support import EVERYTHING, Shelf

pytestmark = pytest.mark.gpu

LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 32, "skip_tokenizer_init": True}


def prepared(tmp_path, family):
    """More adapters than slots, and the base model."""
    shelf = Shelf(checkpoint(tmp_path / "model", family), tmp_path)
    targets = ["c_attn", "c_proj", "c_fc", "wte", "lm_head"] if family == "gpt2" else EVERYTHING
    chosen = [(targets, 32), (targets[:2], 16), (targets[1:3], 5)]
    return shelf, [*(shelf.save(0.05, target_modules=t, r=r) for t, r in chosen), None]


def run(llm, adapters, count, **options):
    chosen = [adapters[i % len(adapters)] for i in range(count)]
    return llm.generate(*traffic(count, **options), lora_request=chosen, use_tqdm=False)


def by_peft(shelf, results, dtype):
    models = {adapter: model.to("cuda", dtype) for adapter, model in shelf.references.items()}
    return torch.cat([of_chosen(models[result.lora_request], [result]) for result in results])


@pytest.mark.parametrize(
    ("family", "dtype", "limits"),
    [
        ("qwen3", "bfloat16", ROOMY),
        ("qwen2", "float16", CRAMPED),
        ("granite", "bfloat16", CRAMPED),
        ("gpt2", "bfloat16", CRAMPED),
    ],
)
def test_logprobs_are_as_close_to_float32_as_pefts_own(family, dtype, limits, tmp_path):
    shelf, adapters = prepared(tmp_path, family)
    with LLM(shelf.model, dtype=dtype, **LORA, **limits) as llm, compiling_nothing(llm):
        results = run(llm, adapters, 40, logprobs=0) + run(llm, adapters, 1, seed=1, logprobs=0)
    truth = by_peft(shelf, results, torch.float32)
    theirs = (by_peft(shelf, results, getattr(torch, dtype)) - truth).abs()
    ours = (reported(results) - truth).abs()
    assert ours.mean() <= 1.2 * theirs.mean() and ours.max() <= 2 * theirs.max()


def test_an_adapter_adds_little_to_the_error_of_an_fp8_base(tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    shelf, adapters = prepared(tmp_path, "qwen3")
    with LLM(shelf.model, quantization="fp8", **LORA, **CRAMPED) as llm:
        batches = [run(llm, chosen, 12, logprobs=0) for chosen in (adapters[:3], [None])]
    adapted, plain = ((reported(b) - by_peft(shelf, b, torch.float32)).abs() for b in batches)
    assert adapted.mean() <= 1.5 * plain.mean()


def test_with_batch_invariant_a_request_has_the_same_bits_in_any_company(tmp_path):
    shelf, adapters = prepared(tmp_path, "qwen3")
    options = {"batch_invariant": True, "enable_prefix_caching": False}
    with LLM(shelf.model, **options, **LORA, **ROOMY) as llm:
        together = run(llm, adapters, 40, logprobs=0)
        for prompt, params, result in zip(*traffic(40, logprobs=0), together[:8], strict=False):
            alone = llm.generate([prompt], params, lora_request=result.lora_request, use_tqdm=False)
            assert torch.equal(reported(alone), reported([result]))

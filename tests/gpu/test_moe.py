"""Models with experts on a GPU, with graphs on, against transformers and the torch versions."""

import pytest
import torch

from hotloop import LLM, SamplingParams
from hotloop.kernels.moe import ExpertWeights, run_experts, run_experts_torch
from hotloop.kernels.moe_route import route, route_torch
from tests.gpu.support import compiling_nothing
from tests.gpu.test_engine import CRAMPED, ROOMY, VOCAB, of_chosen, reference, reported, traffic
from tests.support.checkpoints import tiny_model
from tests.support.triton_device import TOLERANCE, assert_near, normal

pytestmark = pytest.mark.gpu

_WIDE = {"hidden_size": 512, "max_position_embeddings": 2048, "vocab_size": VOCAB}
SIZES = {
    "mixtral": _WIDE | {"intermediate_size": 1408, "num_local_experts": 8},
    "qwen3-moe": _WIDE
    | {"moe_intermediate_size": 192, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128},
    "granite-moe": _WIDE
    | {"intermediate_size": 256, "num_local_experts": 40, "num_experts_per_tok": 6},
}


def checkpoint(folder, family):
    tiny_model(family, **SIZES[family]).bfloat16().save_pretrained(folder)
    return str(folder)


def run(folder, count, **settings):
    with LLM(folder, skip_tokenizer_init=True, **CRAMPED, **settings) as llm:
        results = llm.generate(*traffic(count, logprobs=0), use_tqdm=False)
        return results + llm.generate(*traffic(1, seed=1, logprobs=0), use_tqdm=False)


@pytest.mark.parametrize("tokens", [1, 3, 5, 64, 200, 1000, 5000])
def test_the_rules_own_tiles_match_torch_on_a_large_layer(tokens):
    kind = torch.bfloat16
    sizes = ((1536, 2048), (2048, 768))
    stacks = [torch.randn(128, n, k, dtype=kind, device="cuda") * k**-0.5 for n, k in sizes]
    experts, x = ExpertWeights(*stacks, None, None, 128), normal(tokens, 2048, dtype=kind)
    logits = normal(tokens, 128) + normal(128)  # some experts get several tiles, and some none
    routes, expected = route(logits, 8, True), route_torch(logits, 8, True, None)
    assert routes.ids.equal(expected.ids)
    theirs = run_experts_torch(x, expected, experts, None)
    assert_near(run_experts(x, routes, experts), theirs, TOLERANCE[kind])


@pytest.mark.parametrize("family", SIZES)
def test_logprobs_are_as_close_to_float32_as_transformers_own(family, tmp_path):
    """Rounding now and then changes a token's last expert, so the largest errors say little."""
    folder = checkpoint(tmp_path / "model", family)
    with LLM(folder, skip_tokenizer_init=True, **CRAMPED) as llm, compiling_nothing(llm):
        results = llm.generate(*traffic(40, logprobs=0), use_tqdm=False)
        results += llm.generate(*traffic(1, seed=1, logprobs=0), use_tqdm=False)
    truth = of_chosen(reference(folder, torch.float32), results)
    theirs = (of_chosen(reference(folder, torch.bfloat16), results) - truth).abs()
    ours = (reported(results) - truth).abs()
    assert ours.median() <= 1.1 * theirs.median() and ours.mean() <= 1.3 * theirs.mean()


def test_float32_equals_transformers(tmp_path):
    folder = checkpoint(tmp_path, "qwen3-moe")
    results = run(folder, 12, dtype="float32")
    error = (reported(results) - of_chosen(reference(folder, torch.float32), results)).abs()
    assert error.quantile(0.99) < 1e-3


def test_fp8_experts_are_as_close_to_float32_as_their_torch_version(tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    folder = checkpoint(tmp_path, "qwen3-moe")
    exact, errors = reference(folder, torch.float32), {}
    for device, count in (("cuda", 12), ("cpu", 4)):
        results = run(folder, count, quantization="fp8", device=device, block_size=64)
        errors[device] = (reported(results) - of_chosen(exact, results)).abs().mean()
    assert 0.01 < errors["cuda"] <= 1.3 * errors["cpu"]


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_with_batch_invariant_a_request_has_the_same_bits_in_any_company(quantization, tmp_path):
    if quantization and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    options = {"batch_invariant": True, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    with LLM(
        checkpoint(tmp_path, "qwen3-moe"), quantization=quantization, **options, **ROOMY
    ) as llm:
        together = llm.generate(*traffic(40, logprobs=0), use_tqdm=False)
        for prompt, params, result in zip(*traffic(40, logprobs=0), together[:8], strict=False):
            alone = llm.generate([prompt], params, use_tqdm=False)
            assert torch.equal(reported(alone), reported([result]))


def test_graphs_replay_after_sleep_and_an_update_under_stacked_names(tmp_path):
    folder = checkpoint(tmp_path, "granite-moe")
    prompts, greedy = traffic(4)[0], SamplingParams(temperature=0, ignore_eos=True)
    options = {"enable_sleep_mode": True, "batch_invariant": True, "skip_tokenizer_init": True}
    with LLM(folder, **options, **CRAMPED) as llm:
        before = llm.generate(prompts, greedy, use_tqdm=False)
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(reference(folder, torch.bfloat16).state_dict())
        after = llm.generate(prompts, greedy, use_tqdm=False)
    assert [r.outputs[0].token_ids for r in after] == [r.outputs[0].token_ids for r in before]

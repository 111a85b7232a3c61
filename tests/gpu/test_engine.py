"""The whole engine on a GPU, in its own process and with graphs on, against transformers."""

import json
import random
import re
from pathlib import Path

import pytest
import torch

from hotloop import LLM, InsufficientMemoryError, SamplingParams
from tests.gpu.support import compiling_nothing
from tests.support.checkpoints import tiny_model
from tests.support.structured import held_to, save_tokenizer

pytestmark = pytest.mark.gpu

VOCAB = 5000
_WIDE = {"hidden_size": 512, "intermediate_size": 1408, "max_position_embeddings": 2048}
SIZES = {
    "llama-llama3": _WIDE | {"num_attention_heads": 4, "num_key_value_heads": 1},
    "qwen2": _WIDE | {"hidden_size": 448, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3": _WIDE | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    "mistral": _WIDE | {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 480},
    "granite": _WIDE | {"num_attention_heads": 8, "num_key_value_heads": 2},
    "gpt2": {"n_embd": 256, "n_head": 4, "n_positions": 2048},
}
CRAMPED = {"num_gpu_blocks_override": 48, "max_num_batched_tokens": 600, "max_num_seqs": 32}
ROOMY = {"num_gpu_blocks_override": 2000, "max_num_batched_tokens": 4096, "max_num_seqs": 256}


def checkpoint(folder, family):
    """Weights that both 16-bit types hold almost exactly, so that only arithmetic differs."""
    model = tiny_model(family, vocab_size=VOCAB, **SIZES[family]).bfloat16()
    model.save_pretrained(folder)
    return str(folder)


def reference(folder, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()


def traffic(count, seed=0, **options):
    rng = random.Random(seed)
    shared = rng.choices(range(VOCAB), k=200)
    lengths = [rng.choice([1, 5, 30, 100, 300, 900]) for _ in range(count)]
    prompts = [
        shared * (i % 3 == 0) + rng.choices(range(VOCAB), k=n) for i, n in enumerate(lengths)
    ]
    params = [
        SamplingParams(
            max_tokens=rng.randint(1, 150), temperature=i % 2, seed=i, ignore_eos=True, **options
        )
        for i in range(count)
    ]
    return [{"prompt_token_ids": prompt} for prompt in prompts], params


@torch.no_grad()
def distributions(model, result):
    """transformers' logprobs at each position at which the engine generated a token."""
    ids = torch.tensor([[*result.prompt_token_ids, *result.outputs[0].token_ids]]).cuda()
    return model(ids).logits[0, len(result.prompt_token_ids) - 1 : -1].float().log_softmax(1)


def of_chosen(model, results):
    return torch.cat(
        [
            distributions(model, r).cpu()[
                range(len(r.outputs[0].token_ids)), r.outputs[0].token_ids
            ]
            for r in results
        ]
    )


def reported(results):
    return torch.tensor(
        [
            entry[token].logprob
            for result in results
            for token, entry in zip(
                result.outputs[0].token_ids, result.outputs[0].logprobs, strict=True
            )
        ]
    )


@pytest.mark.parametrize(
    ("family", "dtype"), [*((family, "bfloat16") for family in SIZES), ("qwen3", "float16")]
)
def test_logprobs_are_as_close_to_float32_as_transformers_own(family, dtype, tmp_path):
    folder = checkpoint(tmp_path, family)
    with LLM(folder, dtype=dtype, skip_tokenizer_init=True, **CRAMPED) as llm:
        assert llm.config.graph_sizes and llm.config.device.kind == "cuda"
        results = llm.generate(*traffic(40, logprobs=2), use_tqdm=False)
        results += llm.generate(*traffic(1, seed=1, logprobs=0), use_tqdm=False)
        replayed = llm.generate(*traffic(20, seed=2), use_tqdm=False)  # sampled from graphs too
        prompts, _ = traffic(3, seed=3)
        scored = llm.generate(prompts, SamplingParams(prompt_logprobs=1), use_tqdm=False)[0]
        stats = llm.get_stats()
    assert stats.preemptions and stats.cached_tokens and stats.num_free_blocks == stats.num_blocks

    exact = reference(folder, torch.float32)
    truth = of_chosen(exact, results)
    theirs = (of_chosen(reference(folder, getattr(torch, dtype)), results) - truth).abs()
    ours = (reported(results) - truth).abs()
    assert ours.mean() <= 1.1 * theirs.mean() and ours.max() <= 1.5 * theirs.max()

    for result in replayed[::2]:  # the greedy ones
        shortfall = distributions(exact, result).max(1).values.cpu() - of_chosen(exact, [result])
        assert shortfall.max() <= 3 * theirs.max()
    ids = scored.prompt_token_ids
    with torch.no_grad():
        expected = exact(torch.tensor([ids]).cuda()).logits[0].log_softmax(1).cpu()
    for position in range(1, len(ids)):
        logprob = scored.prompt_logprobs[position][ids[position]].logprob
        assert abs(logprob - expected[position - 1, ids[position]]) <= 2 * theirs.max()


@pytest.mark.parametrize(
    "settings",
    [
        {"enforce_eager": True, "block_size": 16, "num_gpu_blocks_override": 200},
        {"cudagraph_capture_sizes": [3, 50], "max_num_seqs": 7, "async_scheduling": False},
    ],
)
def test_float32_equals_transformers_under_unusual_settings(settings, tmp_path):
    folder = checkpoint(tmp_path, "qwen2")
    with LLM(folder, dtype="float32", skip_tokenizer_init=True, **CRAMPED | settings) as llm:
        results = llm.generate(*traffic(12, logprobs=0), use_tqdm=False)
    expected = of_chosen(reference(folder, torch.float32), results)
    assert (reported(results) - expected).abs().max() < 1e-3


def test_fp8_is_as_close_to_float32_as_its_torch_version(tmp_path):
    folder = checkpoint(tmp_path, "qwen3")
    exact, errors = reference(folder, torch.float32), {}
    for device, count in (("cuda", 40), ("cpu", 4)):
        options = {"quantization": "fp8", "kv_cache_dtype": "fp8", "block_size": 64} | CRAMPED
        with LLM(folder, device=device, skip_tokenizer_init=True, **options) as llm:
            results = llm.generate(*traffic(count, logprobs=0), use_tqdm=False)
        errors[device] = (reported(results) - of_chosen(exact, results)).abs().mean()
    assert 0.01 < errors["cuda"] <= 1.3 * errors["cpu"]


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_batch_invariant_results_are_bitwise_the_same_however_they_are_run(quantization, tmp_path):
    folder = checkpoint(tmp_path, "qwen3")
    prompts, params = traffic(150, logprobs=3, top_p=0.95, repetition_penalty=1.1)
    options = {"batch_invariant": True, "quantization": quantization, "skip_tokenizer_init": True}

    def run(llm, chosen):
        results = llm.generate(prompts[chosen], params[chosen], use_tqdm=False)
        return [(r.outputs[0].token_ids, r.outputs[0].logprobs) for r in results]

    with LLM(folder, **options, **ROOMY) as llm:
        alone = [run(llm, slice(i, i + 1))[0] for i in range(8)]
        assert llm.reset_prefix_cache()
        crowd = run(llm, slice(None))
        assert run(llm, slice(40)) == crowd[:40], "with cache hits"
    assert crowd[:8] == alone
    with LLM(folder, **options, **CRAMPED) as llm:
        assert run(llm, slice(40)) == crowd[:40], "chunked and preempted"
        assert llm.get_stats().preemptions


def test_no_kernel_is_compiled_after_start_up(tmp_path):
    folder = checkpoint(tmp_path, "llama-llama3")
    with (
        LLM(folder, skip_tokenizer_init=True, multiprocess=False, **ROOMY) as llm,
        compiling_nothing(llm),
    ):
        for count in (1, 3, 17, 70, 256):
            for options in ({}, {"logprobs": 5, "prompt_logprobs": 1, "top_k": 9, "min_tokens": 1}):
                llm.generate(*traffic(count, seed=count, **options), use_tqdm=False)


def test_grammars_hold_in_a_crowd_and_compile_no_kernel(tmp_path):
    """Each position allows other tokens than the last, so a mask that is a step late shows."""
    folder = save_tokenizer(checkpoint(tmp_path, "llama-llama3"))
    patterns = ["([a-f][0-9][G-K]){12}", "([0-9][x-z]){5,20}", "(é-){3}"] * 25
    prompts, params = traffic(len(patterns) + 25)
    prompts[: len(patterns)] = [f"{i} " * (1 + i) for i in range(len(patterns))]
    params[: len(patterns)] = [
        held_to({"regex": pattern}, seed=i, temperature=i % 2, logprobs=1 if i == 2 else None)
        for i, pattern in enumerate(patterns)
    ]
    with (
        LLM(folder, multiprocess=False, **ROOMY | {"max_num_seqs": 48}) as llm,
        compiling_nothing(llm),
    ):
        results = llm.generate(prompts, params, use_tqdm=False)
        results += llm.generate(*traffic(48, seed=1), use_tqdm=False)  # in the rows that had masks
    for pattern, result in zip(patterns, results, strict=False):
        assert re.fullmatch(pattern, result.outputs[0].text)
    free = [result.outputs[0].token_ids for result in results[len(patterns) :]]
    assert all(max(tokens) > 300 for tokens in free if len(set(tokens)) > 10)


@pytest.mark.parametrize("profiler", ["torch", "cuda"])
def test_profiling_sees_the_kernels_and_changes_no_result(profiler, tmp_path):
    folder = checkpoint(tmp_path, "llama-llama3")
    settings = {"profiler": profiler, "torch_profiler_dir": str(tmp_path)}
    options = {"profiler_config": settings, "enable_prefix_caching": False} | CRAMPED
    with LLM(folder, skip_tokenizer_init=True, **options) as llm:
        plain = llm.generate(*traffic(1), use_tqdm=False)[0]
        llm.start_profile()
        profiled = llm.generate(*traffic(1), use_tqdm=False)[0]
        path = llm.stop_profile()
    assert profiled.outputs[0].token_ids == plain.outputs[0].token_ids
    if profiler == "cuda":
        assert path is None
    else:
        names = {event.get("name") for event in json.loads(Path(path).read_text())["traceEvents"]}
        assert {"_attend", "_matvec", "forward: 0 prefills (0 tokens), 1 decodes"} <= names


def test_a_cache_that_another_process_leaves_no_room_for_says_how_much_is_missing(tmp_path):
    folder = checkpoint(tmp_path, "llama-llama3")
    held = torch.empty(4 * 2**30, dtype=torch.uint8, device="cuda")
    asked = torch.cuda.mem_get_info()[1] - held.nbytes
    with pytest.raises(InsufficientMemoryError, match=r"kv_cache_memory_bytes.* GiB is missing"):
        LLM(
            folder, skip_tokenizer_init=True, kv_cache_memory_bytes=asked, max_num_batched_tokens=64
        )

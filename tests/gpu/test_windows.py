"""Sliding windows, Gemma and Phi-3 on a GPU, with graphs on."""

import json

import pytest
import torch

from hotloop import LLM, EngineArgs, LLMEngine, SamplingParams
from tests.gpu.support import compiling_nothing
from tests.gpu.test_engine import ROOMY, VOCAB, of_chosen, reported, traffic
from tests.windows.support import long_rope, reference_of, save

pytestmark = pytest.mark.gpu

_WIDE = {"hidden_size": 512, "intermediate_size": 1408, "max_position_embeddings": 2048}
_WIDE |= {"vocab_size": VOCAB, "sliding_window": 150}
SIZES = {
    "mistral": _WIDE,
    "qwen2": _WIDE,
    "gemma2": _WIDE | {"head_dim": 256, "query_pre_attn_scalar": 256},
    "gemma3": _WIDE | {"head_dim": 128, "query_pre_attn_scalar": 168},
    "phi4-mini": _WIDE
    | {
        "original_max_position_embeddings": 1536,
        "rope_parameters": long_rope(48) | {"partial_rotary_factor": 0.75},
    },
}
CRAMPED = {"max_num_batched_tokens": 600, "max_num_seqs": 32, "max_model_len": 1400}
BLOCKS = {"mistral": 24, "qwen2": 48, "gemma2": 48, "gemma3": 80, "phi4-mini": 24}


@pytest.mark.parametrize("family", SIZES)
def test_logprobs_are_as_close_to_float32_as_transformers_own(family, tmp_path):
    folder = save(tmp_path / "model", family, **SIZES[family])
    reference_of(folder).bfloat16().save_pretrained(folder := tmp_path / "rounded")
    options = CRAMPED | {"num_gpu_blocks_override": BLOCKS[family], "skip_tokenizer_init": True}
    with LLM(str(folder), **options) as llm, compiling_nothing(llm):
        results = llm.generate(*traffic(40, logprobs=0), use_tqdm=False)
        results += llm.generate(*traffic(1, seed=1, logprobs=0), use_tqdm=False)
        stats = llm.get_stats()
    assert stats.preemptions and stats.cached_tokens and stats.num_free_blocks == stats.num_blocks
    truth = of_chosen(reference_of(folder).cuda(), results)
    theirs = (of_chosen(reference_of(folder, torch.bfloat16).cuda(), results) - truth).abs()
    ours = (reported(results) - truth).abs()
    assert ours.mean() <= 1.1 * theirs.mean() and ours.max() <= 1.5 * theirs.max()


def test_with_batch_invariant_a_windowed_request_has_the_same_bits_in_any_company(tmp_path):
    options = {"batch_invariant": True, "enable_prefix_caching": False, "skip_tokenizer_init": True}
    with LLM(save(tmp_path, "gemma2", **SIZES["gemma2"]), **options, **ROOMY) as llm:
        together = llm.generate(*traffic(40, logprobs=0), use_tqdm=False)
        for prompt, params, result in zip(*traffic(40, logprobs=0), together[:8], strict=False):
            alone = llm.generate([prompt], params, use_tqdm=False)
            assert torch.equal(reported(alone), reported([result]))


def test_at_32000_tokens_gemma_3_4b_holds_under_30_percent_of_full_attention(tmp_path):
    config = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240}
    config |= {"num_hidden_layers": 34, "sliding_window": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))
    room = {"kv_cache_memory_bytes": 6 * 2**30}
    args = EngineArgs(str(tmp_path), load_format="dummy", skip_tokenizer_init=True, **room)
    with LLMEngine.from_engine_args(args) as engine:
        params = SamplingParams(max_tokens=2000, ignore_eos=True)
        engine.add_request("long", {"prompt_token_ids": [5] * 32_000}, params)
        while not engine.step():
            pass
        stats, block = engine.get_stats(), engine.config.memory.block
    full = 32_000 * 34 * 2 * 4 * 256 * 2
    assert 0.1 < (stats.num_blocks - stats.num_free_blocks) * block / full <= 0.3

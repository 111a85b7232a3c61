"""Pooling on a GPU, with graphs on, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from hotloop import LLM, PoolingParams
from tests.engine.support import random_ids
from tests.pooling.support import MARCO, MINILM, POOLS, assert_close, encoded, run, save, unit

ON_GPU = torch.cuda.is_available()
# Without a GPU, --slow still checks these tests themselves, on the CPU's path.
pytestmark = pytest.mark.gpu if ON_GPU else pytest.mark.slow

ENGINE = {"multiprocess": False, "kv_cache_memory_bytes": 2**28}
TEXTS = [f"Sentence {n} is about {'cats and ' * (n % 40)}dogs." for n in range(60)]
SIZES = {"hidden_size": 256, "intermediate_size": 512}


def in_every_batch_size(work, prompts=TEXTS):
    """Alone and in a few, which replay graphs, and then more than a graph has room for."""
    return [*work(prompts[:1]), *work(prompts[1:8]), *work(prompts[8:])]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 1e-2)])
def test_all_minilm_matches_transformers(dtype, tolerance):
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    with LLM(MINILM, dtype=dtype, multiprocess=False) as llm:
        results = in_every_batch_size(lambda texts: encoded(llm, texts))
        assert llm.config.num_blocks * llm.config.memory.block < 2**30
    expected = [unit(run(model, tokenizer.encode(text)).mean(0)) for text in TEXTS]
    assert_close(results, expected, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("auto", 0.3)])
def test_ms_marco_matches_transformers(dtype, tolerance):
    tokenizer, query = AutoTokenizer.from_pretrained(MARCO), "Which is about dogs?"
    model = AutoModelForSequenceClassification.from_pretrained(MARCO)
    with LLM(MARCO, dtype=dtype, **ENGINE) as llm:
        outputs = in_every_batch_size(lambda texts: llm.score(query, texts, use_tqdm=False))
    pairs = [tokenizer(query, text) for text in TEXTS]
    expected = [run(model, x["input_ids"], token_type_ids=x["token_type_ids"])[0] for x in pairs]
    assert_close([each.outputs.score for each in outputs], expected, tolerance)


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 5e-3)])
def test_a_tiny_encoder_matches_transformers(family, dtype, tolerance, tmp_path):
    folder, model = save(tmp_path, family, **SIZES, max_position_embeddings=300)
    prompts = [random_ids(1 + 37 * n % 290, n) for n in range(60)]
    options = {"pooler_config": {"pooling_type": "MEAN"}, "skip_tokenizer_init": True}
    with LLM(folder, dtype=dtype, **ENGINE | options) as llm:
        results = in_every_batch_size(lambda some: encoded(llm, some), prompts)
    assert_close(results, [unit(run(model, ids).mean(0)) for ids in prompts], tolerance)


@pytest.mark.parametrize("mode", ["LAST", "MEAN", "MAX"])
def test_a_decoder_pools_across_chunks_and_cache_hits(mode, tmp_path):
    folder, model = save(tmp_path, "qwen3", **SIZES)
    prompts = [random_ids(length) for length in (1, 70, 300, 512, 129, 9)]
    states = [run(model, ids) for ids in prompts]
    options = {"max_num_batched_tokens": 128, "pooler_config": {"pooling_type": mode}}
    with LLM(folder, runner="pooling", skip_tokenizer_init=True, **ENGINE | options) as llm:
        for _ in range(2):
            assert_close(encoded(llm, prompts), [unit(POOLS[mode](x)) for x in states], 2e-2)
        per_token = encoded(llm, prompts, PoolingParams(task="token_embed"))
    assert_close(per_token, map(unit, states), 3e-2)


@pytest.mark.gpu
def test_no_step_synchronizes(tmp_path):
    folder, _ = save(tmp_path, "roberta", "SequenceClassification", **SIZES)
    with LLM(folder, skip_tokenizer_init=True, **ENGINE) as llm:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for count in (1, 5, 700):
                results = encoded(llm, [random_ids(1 + n % 64, n) for n in range(count)])
                assert np.sum(results) == pytest.approx(count, rel=1e-3)
        finally:
            torch.cuda.set_sync_debug_mode("default")

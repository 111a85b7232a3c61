"""Pooled results equal transformers', however the prompts are cut, cached and preempted."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from hotloop import LLM, EngineArgs, PoolingParams
from hotloop.core.engine import EngineCore
from hotloop.protocol.messages import NewRequest, Submit
from hotloop.protocol.params import TokenParams
from hotloop.protocol.pooling import Pool
from tests.engine.support import start
from tests.pooling.support import (
    MARCO,
    MINILM,
    POOLS,
    PROMPTS,
    assert_close,
    encoded,
    run,
    save,
    unit,
)

RAW = PoolingParams(use_activation=False)
TEXTS = ["The cat sat on the mat.", "Ünïcode, 日本語 and\nmore", "a", "Engines are fast. " * 150]


def test_all_minilm_matches_its_documented_pooling():
    tokenizer, model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    tokens = [tokenizer(text, truncation=True, max_length=256) for text in TEXTS]
    expected = [unit(run(model, each["input_ids"]).mean(0)) for each in tokens]
    with start(MINILM, skip_tokenizer_init=False) as llm:
        outputs = llm.embed(TEXTS, truncate_prompt_tokens=-1, use_tqdm=False)
        scores = llm.score(TEXTS[0], TEXTS[:3], use_tqdm=False)
    assert [each.prompt_token_ids for each in outputs] == [each["input_ids"] for each in tokens]
    assert_close([each.outputs.embedding for each in outputs], expected)
    assert_close([each.outputs.score for each in scores], np.array(expected[:3]) @ expected[0])


def test_ms_marco_matches_its_logits_with_token_types_and_truncation():
    tokenizer = AutoTokenizer.from_pretrained(MARCO)
    model = AutoModelForSequenceClassification.from_pretrained(MARCO)
    queries = ["Where did the cat sit?", "why " * 90, "why " * 50, "why " * 50]
    documents = [TEXTS[0], TEXTS[1], "so " * 50, TEXTS[3]]
    pairs = zip(queries, documents, strict=True)
    tokens = [tokenizer(*pair, truncation=True, max_length=64) for pair in pairs]
    with LLM(MARCO, device="cpu", multiprocess=False) as llm:
        outputs = llm.score(queries, documents, truncate_prompt_tokens=64, use_tqdm=False)
    assert [each.prompt_token_ids for each in outputs] == [each["input_ids"] for each in tokens]
    expected = [run(model, x["input_ids"], token_type_ids=x["token_type_ids"])[0] for x in tokens]
    assert_close([each.outputs.score for each in outputs], expected)


@pytest.mark.parametrize(
    ("family", "head"), [("bert", "MaskedLM"), ("roberta", "MaskedLM"), ("xlm-roberta", "")]
)
def test_an_encoder_reads_each_prompt_whole_and_uncached(family, head, tmp_path):
    folder, model = save(tmp_path, family, head)
    states = [run(model.base_model, ids) for ids in PROMPTS]
    with start(folder, max_num_batched_tokens=70, max_num_seqs=3) as llm:
        assert_close(encoded(llm), [unit(x[0]) for x in states])
        assert_close(encoded(llm, PROMPTS, RAW, pooling_task="token_embed"), states)
        assert llm.get_stats().cached_tokens == 0
        assert llm.config.num_blocks * llm.config.memory.block < 2**18


@pytest.mark.parametrize("head", ["SequenceClassification", "TokenClassification"])
@pytest.mark.parametrize("family", ["bert", "roberta", "llama", "gpt2"])
def test_classifiers_give_transformers_logits_and_their_softmax(family, head, tmp_path):
    folder, model = save(tmp_path, family, head, num_labels=3)
    logits = [run(model, ids) for ids in PROMPTS]
    with start(folder, max_num_batched_tokens=64) as llm:
        assert_close(encoded(llm, PROMPTS, RAW), logits)
        assert_close(encoded(llm), [torch.tensor(x).softmax(-1).numpy() for x in logits])


@pytest.mark.parametrize("mode", POOLS)
def test_a_decoder_pools_across_chunks_and_caches_only_for_its_last_token(decoder, mode):
    folder, model = decoder
    states = [run(model, ids) for ids in PROMPTS]
    options = {"max_num_batched_tokens": 24, "pooler_config": {"pooling_type": mode}}
    with start(folder, runner="pooling", **options) as llm:
        for _ in range(2):
            assert_close(encoded(llm, PROMPTS, RAW), map(POOLS[mode], states))
        assert (llm.get_stats().cached_tokens > 0) == (mode == "LAST")
        assert_close(encoded(llm, pooling_task="token_embed"), map(unit, states))


@pytest.mark.parametrize("per_token", [False, True])
def test_a_prompt_that_is_preempted_halfway_is_pooled_afresh(decoder, per_token):
    folder, model = decoder
    options = {"scheduling_policy": "priority", "max_num_seqs": 1, "max_num_batched_tokens": 16}
    options |= {"convert": "embed", "pooler_config": {"pooling_type": "MEAN"}, "device": "cpu"}
    core = EngineCore(EngineArgs(folder, **options), print)
    prompts = [PROMPTS[3], PROMPTS[1]]
    for number, ids in enumerate(prompts):
        tokens, pool = np.array(ids, np.int32), Pool(per_token)
        request = NewRequest(number, tokens, TokenParams(seed=0), priority=-number, pooling=pool)
        core.handle(b"client", Submit([request]))
        core.step()
        core.step()
    while core.has_work:
        core.step()
    ((_, outputs),) = core.take_messages()
    assert core.stats().preemptions == 1
    core.shutdown()
    expected = [run(model, ids) if per_token else run(model, ids).mean(0) for ids in prompts]
    assert_close([each.finished.pooled for each in outputs.deltas], expected[::-1])


def test_a_decoder_that_runs_transformers_own_code_pools_too(decoder):
    folder, model = decoder
    with start(folder, runner="pooling", model_impl="transformers") as llm:
        assert_close(encoded(llm), [unit(run(model, ids)[-1]) for ids in PROMPTS])

"""A checkpoint's sentence-transformers settings, and the arguments, are honoured or refused."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from hotloop import ConfigError, InvalidRequestError, PoolingParams
from tests.engine.support import start
from tests.pooling.support import (
    MINILM,
    PROMPTS,
    assert_close,
    encoded,
    run,
    save,
    unit,
    write_modules,
)

MEAN = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def test_dense_and_normalize_follow_pooling_and_survive_saving(bert, tmp_path):
    folder = shutil.copytree(bert[0], tmp_path / "model")
    write_modules(folder, MEAN, ("Dense", {"out_features": 10}), ("Normalize", {}))
    weight, bias = torch.randn(10, 64) / 8, torch.randn(10)
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    dense = [np.tanh(weight.numpy() @ run(bert[1], x).mean(0) + bias.numpy()) for x in PROMPTS]
    with start(folder) as llm:
        assert_close(encoded(llm), map(unit, dense))
        assert_close(
            encoded(llm, PROMPTS, PoolingParams(dimensions=4)), [unit(x[:4]) for x in dense]
        )
        llm.save_sharded_state(tmp_path / "saved")
    with start(tmp_path / "saved") as llm:
        assert_close(encoded(llm), map(unit, dense))


def test_prompts_lower_casing_and_the_length_limit_come_from_the_checkpoint(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MINILM, do_lower_case=False)
    folder, model = save(tmp_path, "bert", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    prompts = {"prompts": {"query": "Find this: ", "plain": ""}, "default_prompt_name": "query"}
    write_modules(
        tmp_path,
        {"pooling_mode": "mean", "include_prompt": False},
        sentence_bert_config={"max_seq_length": 12, "do_lower_case": True},
        config_sentence_transformers=prompts,
    )
    with start(folder, skip_tokenizer_init=False) as llm:
        results = encoded(llm, ["Red Cats"] * 2, [None, PoolingParams(prompt_name="plain")])
        with pytest.raises(InvalidRequestError, match=r"has 13 tokens.* is 12; truncate_prompt"):
            encoded(llm, "cat " * 8)
        with pytest.raises(InvalidRequestError, match="prompts, which are: query, plain"):
            encoded(llm, "cat", PoolingParams(prompt_name="passage"))
    prompted, plain = (run(model, tokenizer.encode(x + "red cats")) for x in ("find this: ", ""))
    assert_close(results, [prompted[4:].mean(0), plain.mean(0)])


def test_layer_norms_load_under_their_tensorflow_names(bert, tmp_path):
    path = shutil.copytree(bert[0], tmp_path / "model") / "model.safetensors"
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(old, path)
    with start(path.parent) as llm:
        assert_close(encoded(llm), [unit(run(bert[1], ids)[0]) for ids in PROMPTS])


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([{"pooling_mode": ["cls", "mean"]}], "just one of"),
        ([MEAN, ("LSTM", {})], "LSTM at '2_LSTM' is not supported"),
        ([MEAN, ("Normalize", {}), ("Dense", {"out_features": 3})], "Dense at '3_Dense'"),
        ([MEAN, ("Dense", {"out_features": 3, "activation_function": "nn.ReLU"})], "ReLU is not"),
        ([MEAN, ("Dense", {"out_features": "many"})], "out_features"),
    ],
)
def test_modules_that_would_be_ignored_are_refused(bert, tmp_path, modules, message):
    write_modules(folder := shutil.copytree(bert[0], tmp_path / "model"), *modules)
    with pytest.raises(ConfigError, match=message):
        start(folder)


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("bert", {"runner": "generate"}, "generates no text"),
        ("bert", {"convert": "classify"}, "ForSequenceClassification"),
        ("bert", {"max_num_batched_tokens": 32}, "in one step"),
        ("bert", {"speculative_config": NGRAM}, "speculative_config cannot"),
        ("bert", {"kv_offloading_size": 0.01}, "reuse a prefix"),
        ("bert", {"pooler_config": {"dimensions": 65}}, "at most the embedding's 64"),
        ("bert", {"pooler_config": {"step_tag_id": 1}}, "step_tag_id"),
        ("classifier", {"pooler_config": {"pooling_type": "ALL"}}, "reads one vector"),
        ("decoder", {"pooler_config": {}}, "needs runner='pooling'"),
        ("decoder", {"convert": "embed", "hf_overrides": {"is_causal": False}}, "bidirectional"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(request, model, arguments, message):
    with pytest.raises(ConfigError, match=message):
        start(request.getfixturevalue(model)[0], **arguments)


def test_a_classifier_can_be_made_to_embed(classifier):
    folder, model = classifier
    overrides = {"matryoshka_dimensions": [8, 16]}
    with start(
        folder, convert="embed", pooler_config={"dimensions": 8}, hf_overrides=overrides
    ) as llm:
        assert llm.get_supported_tasks() == ("embed", "token_embed", "score")
        assert_close(encoded(llm), [unit(run(model.bert, ids)[0, :8]) for ids in PROMPTS])
        with pytest.raises(InvalidRequestError, match=r"one of \[8, 16, 64\]"):
            encoded(llm, PROMPTS, PoolingParams(dimensions=9))


@pytest.mark.parametrize(("is_tied", "task"), [(False, "embed"), (True, "generate")])
def test_a_base_model_pools_if_it_has_no_output_head(tmp_path, is_tied, task):
    with start(save(tmp_path, "qwen3", tie_word_embeddings=is_tied)[0]) as llm:
        assert llm.get_supported_tasks()[0] == task

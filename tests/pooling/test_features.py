"""Pooling beside the engine's other features, and on the GPU's path."""

import copy

import pytest
from peft import LoraConfig, get_peft_model

from hotloop import LoRARequest, PoolingParams
from tests.engine.support import start
from tests.parallel.support import split
from tests.pooling.support import PROMPTS, assert_close, encoded, run, save, unit
from tests.support.checkpoints import randomize
from tests.support.offline_compile import compile_engine
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU

RAW = PoolingParams(use_activation=False)
TYPED = {"prompt_token_ids": [5, 6, 7], "token_type_ids": [0, 1, 1]}


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_an_encoder_replays_graphs_on_the_triton_path(classifier):
    folder, model = classifier
    with triton_path((2, 16)) as graphs, start(folder, max_num_seqs=2) as llm:
        results = encoded(llm, [TYPED, PROMPTS[2], PROMPTS[4]], RAW)
    typed = run(model, [5, 6, 7], token_type_ids=TYPED["token_type_ids"])
    assert_close(results, [typed, run(model, PROMPTS[2]), run(model, PROMPTS[4])])
    assert graphs[2].replays >= 3
    assert any(graph.replays for key, graph in graphs.items() if key != 2 and key != 16)


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_a_mean_carries_across_replayed_chunks(decoder):
    folder, model = decoder
    options = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "convert": "embed"}
    with (
        triton_path((16,)) as graphs,
        start(folder, pooler_config={"pooling_type": "MEAN"}, **options) as llm,
    ):
        params = [None, PoolingParams(task="token_embed")]
        results = encoded(llm, [PROMPTS[4], PROMPTS[2]], params)
    assert_close(results, [unit(run(model, PROMPTS[4]).mean(0)), unit(run(model, PROMPTS[2]))])
    assert graphs[16].replays >= 3


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_a_cross_encoders_kernels_compile(capability, tmp_path):
    sizes = {"hidden_size": 384, "num_attention_heads": 12, "intermediate_size": 1536}
    folder, _ = save(tmp_path, "bert", "SequenceClassification", num_labels=1, **sizes)
    args = {"model": folder, "max_num_batched_tokens": 256, "max_num_seqs": 8}
    assert "_best_of_tile" not in compile_engine(capability, args, {"_pool", "_attend"})


def test_ranks_share_an_encoder_by_tensors_and_stages(classifier):
    folder, model = classifier
    with split(folder) as llm:
        results = encoded(llm, [TYPED, *PROMPTS], RAW)
    typed = run(model, [5, 6, 7], token_type_ids=TYPED["token_type_ids"])
    assert_close(results, [typed, *(run(model, ids) for ids in PROMPTS)])


def test_a_decoders_chunks_follow_each_other_through_stages(decoder):
    folder, model = decoder
    options = {"max_num_batched_tokens": 24, "pooler_config": {"pooling_type": "MEAN"}}
    with split(folder, tensor=1, convert="embed", **options) as llm:
        assert_close(encoded(llm), [unit(run(model, ids).mean(0)) for ids in PROMPTS])


def test_an_embedders_adapter_may_target_the_pooler_that_it_never_runs(bert, tmp_path):
    options = {"task_type": "FEATURE_EXTRACTION", "init_lora_weights": False}
    config = LoraConfig(r=4, target_modules="all-linear", **options)
    (tuned := get_peft_model(copy.deepcopy(bert[1]), config)).save_pretrained(tmp_path)
    with start(bert[0], enable_lora=True) as llm:
        results = encoded(llm, PROMPTS, RAW, lora_request=LoRARequest("tuned", 1, tmp_path))
    assert_close(results, [run(tuned.eval(), ids)[0] for ids in PROMPTS])


def test_adapters_reach_the_layers_and_the_head(classifier, tmp_path):
    folder, model = classifier
    targets = ["query", "value", "dense", "word_embeddings"]
    config = LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    tuned = get_peft_model(copy.deepcopy(model), config).eval()
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    adapters = [LoRARequest("tuned", 1, tmp_path), None] * 3
    with start(folder, enable_lora=True) as llm:
        results = encoded(llm, PROMPTS, RAW, lora_request=adapters)
    assert_close(results, map(run, [tuned, model] * 3, PROMPTS))


def test_a_pooling_model_sleeps_and_takes_new_weights(classifier):
    folder, model = classifier
    trained = randomize(copy.deepcopy(model), 64, seed=1)
    with start(folder, enable_sleep_mode=True) as llm:
        llm.sleep(2)
        llm.wake_up()
        llm.update_weights(trained.state_dict())
        assert_close(encoded(llm, PROMPTS, RAW), [run(trained, ids) for ids in PROMPTS])
        llm.reload_weights(folder)
        assert_close(encoded(llm, PROMPTS, RAW), [run(model, ids) for ids in PROMPTS])


def test_an_encoder_with_fp8_weights_stays_near(bert):
    with start(bert[0], quantization="fp8") as llm:
        for ours, ids in zip(encoded(llm), PROMPTS, strict=True):
            assert 0.97 < ours @ unit(run(bert[1], ids)[0]) < 1 - 1e-6

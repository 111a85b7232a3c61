"""Experts that are spread over any ranks give what transformers gives."""

import pytest

from hotloop import ConfigError, EngineArgs
from tests.engine.support import assert_greedy, generate, load_reference, start
from tests.engine.test_speculation import NGRAM
from tests.experts.support import PROMPTS, assert_same, cores, run, threaded
from tests.support.checkpoints import save_tiny
from tests.support.ranks import thread_ranks

CRAMPED = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 9, "max_num_seqs": 4}
OFTEN = {"step_interval": 5, "window_size": 7, "num_redundant_experts": 3}
BALANCED = {"enable_eplb": True, "eplb_config": OFTEN}


@pytest.mark.parametrize(
    "arguments",
    [
        {"data_parallel_size": 2},
        {"data_parallel_size": 3, "async_scheduling": False},
        {"data_parallel_size": 2, "tensor_parallel_size": 2} | BALANCED,
        {"data_parallel_size": 2, "pipeline_parallel_size": 2} | BALANCED,
        {"data_parallel_size": 2, "speculative_config": NGRAM} | BALANCED,
    ],
    ids=lambda arguments: " ".join(arguments),
)
def test_replicas_equal_transformers_whether_all_are_busy_or_one(
    model, reference, alone, arguments
):
    with threaded(model, **CRAMPED | arguments) as llm:
        outputs = generate(llm, PROMPTS, 10, logprobs=3)
        outputs += generate(llm, PROMPTS[3:4], 3, logprobs=3, prompt_logprobs=3)
        assert_same(run(llm), alone)
        assert all(core.stats().generated_tokens for core in cores(llm))
        if llm.config.parallel.eplb:
            load = llm.get_expert_load()
            assert load.rebalances > 2 and [each.layer for each in load.layers] == [0, 1]
        assert llm._session.restarts == [0] * arguments["data_parallel_size"]
    assert_greedy(reference, outputs)


@pytest.mark.parametrize("family", ["mixtral", "granite-moe", "qwen3-moe-mixed"])
def test_each_family_is_spread_even_if_a_stage_has_no_experts(family, tmp_path):
    folder, stages = save_tiny(tmp_path, family), 1 + family.endswith("mixed")
    with threaded(folder, data_parallel_size=2, pipeline_parallel_size=stages, **BALANCED) as llm:
        outputs = generate(llm, PROMPTS[:3], 8, logprobs=3)
    assert_greedy(load_reference(folder), outputs)


def test_tensor_ranks_in_this_process_hold_whole_experts_and_only_their_own(model, alone):
    spread = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    with thread_ranks() as executor, start(model, **spread) as llm:
        assert_same(run(llm), alone)
        layers = [worker.runner.model.layers[0].experts for worker in executor.workers]
        assert [each.held for each in layers] == [[0, 1, 2, 3], [4, 5, 6, 7]]
        assert [each.down.shape[::2] for each in layers] == [(4, 48)] * 2
        with pytest.raises(ConfigError, match="multiprocess=True"):
            llm.scale_elastic_ep(2)
        with pytest.raises(ConfigError, match="enable_eplb=True"):
            llm.get_expert_load()


def test_what_cannot_be_honoured_is_refused(model, tiny_llama):
    with pytest.raises(ConfigError, match="is dense"):
        start(tiny_llama, enable_expert_parallel=True)
    with pytest.raises(ConfigError, match="num_redundant_experts=3 is more than the 0"):
        start(model, enable_expert_parallel=True, **BALANCED)
    for setting in ({"use_async": True}, {"policy": "other"}, {"window_size": 0}, {"windows": 1}):
        with pytest.raises(ConfigError, match=next(iter(setting))):
            EngineArgs(model, eplb_config=setting)

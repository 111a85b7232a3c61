"""A model whose layers are split into stages gives what it gives whole."""

import pytest

from tests.engine.support import assert_greedy, generate, load_reference, random_ids, start
from tests.engine.test_speculation import NGRAM, assert_same, run
from tests.support.checkpoints import save_tiny
from tests.support.ranks import thread_ranks
from tests.support.structured import save_tokenizer


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=5))


@pytest.mark.parametrize(
    "arguments",
    [
        {"pipeline_parallel_size": 2},
        {
            "pipeline_parallel_size": 3,
            "pipeline_layer_partition": [1, 3, 1],
            "async_scheduling": False,
        },
    ],
    ids=str,
)
def test_stages_equal_transformers_under_chunking_hits_and_preemption(model, arguments):
    prompts = [random_ids(20 + 9 * i, seed=i % 3) for i in range(7)]
    cramped = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 14}
    with thread_ranks(), start(model, **cramped | arguments) as llm:
        outputs = generate(llm, prompts, 40, logprobs=3)
        outputs += generate(llm, prompts[:2], 2, logprobs=3, prompt_logprobs=3)
        stats = llm.get_stats()
    assert_greedy(load_reference(model), outputs)
    assert stats.preemptions and stats.cached_tokens and stats.num_free_blocks == 14


@pytest.mark.parametrize("speculation", [None, NGRAM])
def test_every_sampling_option_survives_a_pipeline(model, speculation):
    with thread_ranks():
        results, counts, _ = run(model, pipeline_parallel_size=2, speculative_config=speculation)
    assert_same(results, run(model)[0])
    assert not speculation or counts["accepted_tokens"]

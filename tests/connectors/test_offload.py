"""Blocks that have been to the host and back give what transformers gives."""

import pytest

from bench import offload as bench
from bench.shape import Shape
from hotloop import ConfigError
from hotloop.worker.connectors import host_pool, lane
from tests.connectors.support import HITS, counter
from tests.drafters.layouts import make
from tests.drafters.support import assert_drafts, run, watching
from tests.engine.support import assert_greedy, generate, load_reference, random_ids, start
from tests.live.support import trained
from tests.lora.support import Shelf
from tests.support.ranks import thread_ranks

CRAMPED = {"num_gpu_blocks_override": 8, "kv_offloading_size": 0.01}
PROMPT = random_ids(100)


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return load_reference(tiny_llama)


def evict(llm):
    generate(llm, [random_ids(127, seed=99)], 1)


def cached(llm, reference, prompt=PROMPT):
    (output,) = generate(llm, [prompt], 4, logprobs=3)
    assert_greedy(reference, [output])
    return output.num_cached_tokens


@pytest.mark.parametrize("ranks", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}])
def test_evicted_prefixes_and_preempted_requests_come_back(
    tiny_llama, reference, ranks, monkeypatch
):
    monkeypatch.setattr(lane, "STAGING_BYTES", 20_000)  # several batches, across several pieces
    monkeypatch.setattr(host_pool, "_PIECE_BYTES", 30_000)
    prompts = [random_ids(30, seed=seed) for seed in (1, 2, 3)]
    with thread_ranks(), start(tiny_llama, **CRAMPED | ranks) as llm:
        assert cached(llm, reference) == 0
        evict(llm)
        assert cached(llm, reference) == counter(llm, HITS) == 96
        assert counter(llm, "external_prefix_cache_queries") == 327
        assert counter(llm, "prefix_cache_hits") == 0
        before = llm.get_stats().prefill_tokens
        assert_greedy(reference, generate(llm, prompts, 70, logprobs=3))
        stats = llm.get_stats()
    assert stats.preemptions and stats.num_free_blocks == 8
    assert stats.prefill_tokens - before <= 90 + 16 * stats.preemptions


def test_the_host_outlasts_sleep_and_a_reset_but_not_new_weights(tiny_llama, reference):
    with start(tiny_llama, enable_sleep_mode=True, **CRAMPED) as llm:
        cached(llm, reference)
        evict(llm)
        llm.sleep()
        llm.wake_up()
        assert cached(llm, reference) == 96
        assert llm.reset_prefix_cache() and cached(llm, reference) == 96
        assert llm.reset_prefix_cache(reset_connector=True) and cached(llm, reference) == 0
        evict(llm)
        llm.update_weights((new := trained(reference)).state_dict())
        assert cached(llm, new) == 0


def test_salts_and_adapters_keep_their_own_blocks(tiny_llama, tmp_path):
    shelf = Shelf(tiny_llama, tmp_path)
    adapter, salted = shelf.save(), {"prompt_token_ids": PROMPT, "cache_salt": "pepper"}
    with start(tiny_llama, enable_lora=True, **CRAMPED) as llm:
        for expected in (0, 96):
            for lora, prompt in ((None, PROMPT), (adapter, PROMPT), (None, salted)):
                assert shelf.check(llm, [lora], [prompt])[0].num_cached_tokens == expected


@pytest.mark.parametrize("layout", ["eagle", "eagle3"])
def test_a_drafter_gets_its_part_of_each_block_back(layout, tmp_path):
    pair = make(layout)
    with watching() as proposals, start(**pair.save(tmp_path), **CRAMPED) as llm:
        first = run(llm, [PROMPT], [4], 8)
        evict(llm)
        assert run(llm, [PROMPT], [4], 8) == first and counter(llm, HITS) == 96
    assert_drafts(pair, proposals)


def test_vllms_name_for_it_works_with_an_fp8_cache_too(tiny_llama):
    extra = {"cpu_bytes_to_use": 2**20}
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    options = {"kv_cache_dtype": "fp8", "num_gpu_blocks_override": 8}
    with start(tiny_llama, kv_transfer_config=config, **options) as llm:
        generate(llm, [PROMPT])
        (hit,) = generate(llm, [PROMPT], logprobs=1)
        evict(llm)
        (restored,) = generate(llm, [PROMPT], logprobs=1)
        assert restored.outputs == hit.outputs and counter(llm, HITS) == 96


def test_less_than_a_block_is_refused(tiny_llama):
    with pytest.raises(ConfigError, match="less than one KV block"):
        start(tiny_llama, kv_offloading_size=1e-9)


def test_the_benchmark_restores_what_it_times(tiny_llama):
    figures = bench.measure(Shape.load(tiny_llama), "cpu", 100, 1, multiprocess=False)
    assert figures.same_output and "faster" in bench.markdown(figures)

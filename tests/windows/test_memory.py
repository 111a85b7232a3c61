"""What windows hold of the KV cache, on the fake device."""

import msgspec
import pytest

from hotloop import ConfigError
from hotloop.worker.models import family_of
from tests.core.support import FakeDevice, Harness

_GEMMA_3 = {  # what the published configs say beyond transformers' defaults
    "1B": {"hidden_size": 1152, "num_hidden_layers": 26, "sliding_window": 512},
    "4B": {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024},
    "12B": {"hidden_size": 3840, "num_hidden_layers": 48, "sliding_window": 1024},
    "27B": {"hidden_size": 5376, "num_hidden_layers": 62, "sliding_window": 1024},
}
PROMPT = [token % 47 for token in range(100)]


class Unchecked(FakeDevice):
    """Checking every read of 32,000 tokens would take seconds."""

    def _contents(self, row, start, reading=False):
        return ()


def gemma_3(size, **arguments):
    config = _GEMMA_3[size] | {"model_type": "gemma3_text", "intermediate_size": 1}
    shape = family_of(config).describe(config)
    device = Unchecked("cuda", 80 * 2**30, max_positions=shape.max_positions, windows=shape.windows)
    return Harness(device, **{"block_size": 64, "num_gpu_blocks_override": 5000} | arguments)


def windowed(windows=(8, 0), **arguments):
    return Harness(FakeDevice(windows=windows), **{"max_num_batched_tokens": 16} | arguments)


def held(harness):
    stats = harness.core.stats()
    return stats.num_blocks - stats.num_free_blocks


@pytest.mark.parametrize(("size", "percent"), [("1B", 17), ("4B", 18), ("12B", 20), ("27B", 21)])
def test_at_32000_tokens_gemma_3_holds_under_30_percent_of_full_attention(size, percent):
    harness = gemma_3(size)
    key = harness.submit([1] * 32_000, max_tokens=9, ignore_eos=True)
    while not harness.tokens(key):
        harness.step()
    config = harness.config
    planes = max(len(group.layers) for group in config.kv_groups)
    share = held(harness) * planes / (config.model.num_layers * 32_000 / config.block_size)
    assert share <= 0.3 and round(100 * share) == percent


@pytest.mark.parametrize(("stages", "most"), [([34], 5), ([17, 17], 3), ([7, 27], 4)])
def test_each_pipeline_stage_has_a_fair_share_of_every_group(stages, most):
    config = gemma_3(
        "4B", pipeline_parallel_size=len(stages), pipeline_layer_partition=stages
    ).config
    groups = [set(group.layers) for group in config.kv_groups]
    assert sorted(layer for group in groups for layer in group) == list(range(34))
    assert len(groups) <= 7 and config.kv_groups[0].layers == (5, 11, 17, 23, 29)
    own = map(config.layers_of, range(len(stages)))
    assert max(len(group.intersection(layers)) for layers in own for group in groups) == most


def test_the_context_that_fits_counts_only_the_window_and_a_step():
    harness = windowed(num_gpu_blocks_override=32)
    assert harness.config.max_model_len == (32 - 7) * 4  # 7 + 16 tokens, and a block to align
    key = harness.submit(PROMPT[:70], max_tokens=None, ignore_eos=True)
    harness.drain()
    assert len(harness.tokens(key)) == 30 and harness.core.stats().preemptions == 0
    assert windowed((8, 8), num_gpu_blocks_override=7).config.max_model_len == 256


def test_a_hit_needs_only_the_windows_last_blocks():
    harness = windowed((8, 8), num_gpu_blocks_override=8)
    assert harness.cached_tokens(PROMPT) == 0
    assert harness.cached_tokens([*PROMPT, 1]) == 100
    assert harness.cached_tokens(PROMPT[:50]) == 0  # those blocks have been used again


def test_a_hit_falls_back_to_where_every_group_can_go_on():
    harness = windowed(num_gpu_blocks_override=200)
    harness.cached_tokens(PROMPT)
    assert harness.cached_tokens([*PROMPT[:50], 1, 1]) == 48
    kv = harness.core.scheduler.kv
    request = harness.core.scheduler.requests[harness.submit(PROMPT, max_tokens=1)]
    del kv.pool._cached[kv.key_at(request, 1, 22)]
    assert kv.find_prefix(request).length == 22 * 4


def test_a_drafter_with_a_cache_keeps_the_blocks_of_the_first_group():
    for method, kind in (("ngram", "window"), ("eagle", "full")):
        harness = windowed(
            (8, 8), speculative_config={"method": method, "num_speculative_tokens": 2}
        )
        assert [(group.kind, group.window) for group in harness.config.kv_groups] == [(kind, 8)]
        assert any("are kept" in line for line in harness.reports) == (kind == "full")


def test_layers_that_share_keys_and_values_must_be_in_one_stage():
    device = FakeDevice()
    device.model = msgspec.structs.replace(device.model, kv_sources=(0, 1, 1, 1))
    with pytest.raises(ConfigError, match="layer 2 reads the keys and values of layer 1"):
        Harness(device, pipeline_parallel_size=2)
    harness = Harness(device, pipeline_parallel_size=2, pipeline_layer_partition=[1, 3])
    assert [group.layers for group in harness.config.kv_groups] == [(0, 1)]

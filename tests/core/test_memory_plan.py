"""How large the KV cache and the context come out, on a device whose memory is known."""

import pytest

from hotloop import ConfigError, InsufficientMemoryError
from hotloop.protocol.config import MemoryReport
from tests.core.support import FakeDevice, Harness

GIB = 2**30
BLOCK = 2**23
"""Sixty-four tokens, so that a GiB holds 128 blocks and 8,192 tokens."""


def start(kind="cuda", others=0, max_positions=131_072, **arguments):
    """A device of 80 GiB, with 16 of weights, 4 of working memory and `others` in use."""
    memory = MemoryReport(16 * GIB, 4 * GIB, (60 - others) * GIB, BLOCK)
    return Harness(FakeDevice(kind, 80 * GIB, memory, max_positions), block_size=64, **arguments)


@pytest.mark.parametrize(
    ("arguments", "gibibytes"),
    [
        ({}, 0.92 * 80 - 20),
        ({"gpu_memory_utilization": 0.5}, 20),
        ({"gpu_memory_utilization": 0.5, "others": 30}, 20),
        ({"kv_cache_memory_bytes": 17 * GIB + 5}, 17),
        ({"num_gpu_blocks_override": 256}, 2),
        ({"kind": "cpu"}, 4),
        ({"kind": "cpu", "others": 58}, 1),
        ({"kind": "cpu", "max_model_len": 65_536}, 8),
        ({"kind": "cpu", "max_model_len": 4096, "max_num_seqs": 2}, 1),
        ({"kind": "cpu", "gpu_memory_utilization": 0.5}, 20),
    ],
)
def test_the_cache_has_the_size_that_was_asked_for(arguments, gibibytes):
    assert start(**arguments).config.num_blocks == int(gibibytes * 128)


def test_the_cache_gives_way_to_other_processes_and_says_so():
    harness = start(others=30, gpu_memory_utilization=0.75)
    assert harness.config.num_blocks == 30 * 128
    assert any("10.00 GiB smaller" in line for line in harness.reports)


@pytest.mark.parametrize("max_model_len", [None, -1])
def test_the_context_is_the_longest_that_both_the_model_and_the_cache_allow(max_model_len):
    assert start(max_model_len=max_model_len).config.max_model_len == 131_072
    harness = start(max_model_len=max_model_len, kv_cache_memory_bytes=GIB)
    assert harness.config.max_model_len == 8192
    assert any("limited to 8,192 tokens" in line for line in harness.reports)


@pytest.mark.parametrize(
    ("arguments", "missing"),
    [
        ({"kv_cache_memory_bytes": 40 * GIB, "others": 30}, "10.00 GiB"),
        ({"num_gpu_blocks_override": 61 * 128}, "1.00 GiB"),
        ({"kv_cache_memory_bytes": GIB, "max_model_len": 8193}, "8.00 MiB"),
        ({"gpu_memory_utilization": 0.125, "max_model_len": 8192}, "11.00 GiB"),
        ({"others": 62, "max_model_len": 8192}, "3.00 GiB"),
        ({"others": 60}, "8.00 MiB"),
    ],
)
def test_a_lack_of_memory_says_how_much_is_missing(arguments, missing):
    with pytest.raises(InsufficientMemoryError, match=f": {missing} is missing"):
        start(**arguments)


def test_a_context_beyond_the_models_positions_is_refused():
    with pytest.raises(ConfigError, match=r"max_model_len=4097 .* 4096 positions"):
        start(max_positions=4096, max_model_len=4097)


def test_the_cache_is_no_larger_than_the_kernels_can_address():
    device = FakeDevice("cuda", 80 * GIB, MemoryReport(0, 0, 80 * GIB, BLOCK, max_blocks=100), 512)
    assert Harness(device).config.num_blocks == 100
    with pytest.raises(ConfigError, match="num_gpu_blocks_override=101 is more than the 100"):
        Harness(device, num_gpu_blocks_override=101)


def test_max_num_seqs_is_honoured_or_refused():
    assert start(max_num_batched_tokens=128).config.max_num_seqs == 128
    assert start(kind="cpu", max_num_seqs=5000).config.max_num_seqs == 5000
    with pytest.raises(ConfigError, match="max_num_seqs=512 is more than"):
        start(max_num_seqs=512, max_num_batched_tokens=128)

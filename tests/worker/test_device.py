"""Devices that do not exist, and memory that another process takes during start-up."""

import pytest
import torch

from hotloop import ConfigError, InsufficientMemoryError
from hotloop.worker import device
from tests.engine.support import start

MIB = 2**20


@pytest.mark.parametrize("name", ["cuda:99", "mps"])
def test_a_device_that_is_not_there_is_refused(name, tiny_llama):
    with pytest.raises(ConfigError, match=f"device='{name}'"):
        start(tiny_llama, device=name)


def test_memory_taken_between_the_plan_and_the_cache_is_reported(tiny_llama, monkeypatch):
    free = [100 * MIB]

    def measure_then_lose(_):
        before, free[0] = free[0], 3 * MIB
        return before

    monkeypatch.setattr("hotloop.worker.memory.free_bytes", measure_then_lose)
    monkeypatch.setattr(device, "free_bytes", lambda _: free[0])
    with pytest.raises(InsufficientMemoryError, match=r"KV cache .* 5\.00 MiB is missing"):
        start(tiny_llama, kv_cache_memory_bytes=8 * MIB)


def test_memory_taken_during_an_allocation_is_reported(monkeypatch):
    readings = iter([9 * MIB, 6 * MIB])
    monkeypatch.setattr(device, "free_bytes", lambda _: next(readings))
    with (
        pytest.raises(InsufficientMemoryError, match=r"2\.00 MiB is missing"),
        device.needing(8 * MIB, "the model", torch.device("cpu")),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory")

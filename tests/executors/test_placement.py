"""Which backend and devices the ranks get, and how much of their memory the KV cache takes."""

import pytest
from msgspec.structs import replace

from hotloop import ConfigError, EngineArgs
from hotloop.core import memory_plan, startup
from hotloop.core.executor import placement, seat
from hotloop.protocol.config import DeviceInfo, MemoryReport
from hotloop.worker.parallel.group import Wiring
from tests.core.support import FakeDevice, Harness

GIB, MIB = 2**30, 2**20


@pytest.fixture
def eight_gpus(monkeypatch):
    def find(name):
        if (index := int(name.partition(":")[2] or 0)) >= 8:
            raise ConfigError("PyTorch finds 8 CUDA devices")
        return DeviceInfo("cuda", "a GPU", 80 * GIB, index)

    monkeypatch.setattr(placement, "find_device", find)
    monkeypatch.setattr(seat, "find_device", find)


def devices(**arguments):
    args = EngineArgs("model", **arguments)
    replicas = range(args.data_parallel_size)
    return [[placement.device_of(r, args, rank) for rank in range(args.ranks)] for r in replicas]


def test_each_replicas_ranks_take_consecutive_gpus_or_those_listed(eight_gpus):
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2}
    assert devices(device="cuda:3", **sizes) == [["cuda:3", "cuda:4"], ["cuda:5", "cuda:6"]]
    listed = "cuda:7,cuda:0,cuda:2, cuda:2"
    assert devices(device=listed, **sizes) == [["cuda:7", "cuda:0"], ["cuda:2", "cuda:2"]]
    assert placement.sharers_of(EngineArgs("model", device=listed, **sizes)) == 2


@pytest.mark.parametrize(
    ("device", "problem"),
    [
        ("cuda:6", "tensor_parallel_size=3 needs a GPU for each rank, cuda:6 to cuda:8.*finds 8"),
        ("cuda:0,cuda:1", "lists 2 GPUs, but tensor_parallel_size=3 needs 3"),
        ("cuda:0,cpu,cuda:1", "must list GPUs"),
        ("cuda:0,cuda:1,cuda:9", "finds 8"),
    ],
)
def test_too_few_gpus_are_refused(eight_gpus, device, problem):
    with pytest.raises(ConfigError, match=problem):
        devices(device=device, tensor_parallel_size=3)


def test_a_launched_rank_takes_its_local_ranks_gpu_unless_one_is_named(eight_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    names = ("auto", "cuda:0", "cuda:5,cuda:3")
    found = [seat.local_device(EngineArgs("model", device=name)) for name in names]
    assert found == ["cuda:1", "cuda:0", "cuda:3"]
    monkeypatch.setenv("LOCAL_RANK", "8")
    with pytest.raises(ConfigError, match="LOCAL_RANK=8 has no GPU of its own"):
        seat.local_device(EngineArgs("model"))


@pytest.mark.parametrize(
    ("backend", "arguments", "problem"),
    [
        ("uni", {"pipeline_parallel_size": 2}, "runs one rank"),
        ("mp", {"data_parallel_backend": "ray"}, "Ray cannot place"),
        ("ray", {"device": "cuda:1"}, "Ray chooses the GPUs"),
        ("external_launcher", {"data_parallel_size": 2}, "data_parallel_size=2 cannot be"),
        ("external_launcher", {"max_restarts": 1}, "max_restarts=1 cannot be"),
    ],
)
def test_settings_that_contradict_the_backend_are_refused(backend, arguments, problem):
    with pytest.raises(ConfigError, match=problem):
        EngineArgs("model", distributed_executor_backend=backend, **arguments)


def test_ranks_that_share_a_gpu_use_gloo_and_no_graphs():
    alone, lines = DeviceInfo("cuda", "a GPU", GIB), []
    shared, args = replace(alone, sharers=2), EngineArgs("model", tensor_parallel_size=2)
    assert [Wiring.of(device, 1).backend for device in (alone, shared)] == ["nccl", "gloo"]
    assert not startup._fit_to_sharing(args, alone, lines.append).enforce_eager
    assert startup._fit_to_sharing(args, shared, lines.append).enforce_eager
    assert lines == ["CUDA graphs are off: 2 ranks share a GPU, so they exchange tensors over gloo"]
    args.cudagraph_capture_sizes = [1]
    with pytest.raises(ConfigError, match="cudagraph_capture_sizes cannot be honoured"):
        startup._fit_to_sharing(args, shared, lines.append)


def plan(reports, sharers=1, **arguments):
    config = Harness(FakeDevice("cuda", 80 * GIB, reports[0], 512)).config
    config = replace(config, device=replace(config.device, sharers=sharers))
    args = EngineArgs("model", **arguments)
    memory = memory_plan.tightest(args, config, reports)
    return memory_plan.size_cache(args, config, memory, lambda line: None)


@pytest.mark.parametrize(
    ("arguments", "free", "blocks"),
    [
        ({"gpu_memory_utilization": 0.5}, 40, 8 * 1024),  # the second has the most weights
        ({"gpu_memory_utilization": 1.0}, 40, 20 * 1024),  # the first has the largest blocks
        ({"gpu_memory_utilization": 1.0}, 5, 5 * 1024),  # another process is on the second's GPU
        ({"kv_cache_memory_bytes": 3 * GIB}, 40, 1024),
    ],
)
def test_the_number_of_blocks_fits_every_one_of_uneven_stages(arguments, free, blocks):
    first = MemoryReport(8 * GIB, 2 * GIB, 60 * GIB, 3 * MIB)
    second = MemoryReport(30 * GIB, 2 * GIB, free * GIB, MIB, draft_share=0.25)
    config = plan([first, second], **arguments)
    assert (config.num_blocks, config.memory.draft_share) == (blocks, 0.25)


@pytest.mark.parametrize(("free", "gibibytes"), [(58, 10), (10, 4)])
def test_ranks_that_share_a_gpu_split_its_share_and_what_is_free(free, gibibytes):
    each = MemoryReport(8 * GIB, 2 * GIB, free * GIB, MIB)
    assert plan([each] * 2, sharers=2, gpu_memory_utilization=0.5).num_blocks == gibibytes * 1024

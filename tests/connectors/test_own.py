"""A user's connector, good or bad, and the settings that are refused."""

import psutil
import pytest

from hotloop import ConfigError, EngineArgs, KVTransferConfig
from hotloop.core.connectors.settings import resolve_connectors
from hotloop.worker.connectors import lane
from tests.connectors.support import FAILURES, HITS, Faulty, counter, on_disk
from tests.connectors.test_offload import cached
from tests.engine.support import load_reference, start
from tests.live.support import trained
from tests.support.ranks import thread_ranks


@pytest.fixture(scope="module")
def reference(tiny_llama):
    return load_reference(tiny_llama)


def test_blocks_outlast_their_engine_but_serve_only_its_weights(
    tiny_llama, reference, tmp_path, monkeypatch
):
    monkeypatch.setattr(lane, "STAGING_BYTES", 33_000)
    with start(tiny_llama, kv_transfer_config=on_disk(tmp_path, "kv_producer")) as llm:
        cached(llm, reference)
        assert llm.reset_prefix_cache() and cached(llm, reference) == 0
    with start(tiny_llama, kv_transfer_config=on_disk(tmp_path)) as llm:
        assert cached(llm, reference) == 96
        llm.update_weights((first := trained(reference)).state_dict())
        assert cached(llm, first) == 0
        assert llm.reset_prefix_cache() and cached(llm, first) == 96
    with start(tiny_llama, kv_transfer_config=on_disk(tmp_path, "kv_consumer")) as llm:
        files = set(tmp_path.rglob("*"))
        llm.update_weights((second := trained(reference, seed=2)).state_dict())
        assert cached(llm, second) == 0  # although both engines' weights_version is 1
        assert llm.reset_prefix_cache() and set(tmp_path.rglob("*")) == files
        assert llm.reset_prefix_cache(reset_connector=True) and not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize(
    ("fault", "loaded", "logged"),
    [
        ("short", 32, ""),
        ("raise", 0, "OSError: the disk is on fire"),
        ("overcount", 0, "load must return a count from 0 to 6, not 7"),
        ("hang", 0, "it took more than 3 s"),
    ],
)
def test_what_one_rank_fails_to_load_is_computed(
    tiny_llama, reference, tmp_path, capsys, fault, loaded, logged
):
    config = on_disk(tmp_path, fault=fault, timeout=3 if fault == "hang" else 30)
    Faulty.release.clear()
    with (
        thread_ranks(),
        start(tiny_llama, tensor_parallel_size=2, kv_transfer_config=config) as llm,
    ):
        cached(llm, reference)
        assert llm.reset_prefix_cache() and cached(llm, reference) == loaded == counter(llm, HITS)
        assert counter(llm, FAILURES) == bool(logged)
        Faulty.release.set()  # too late: its blocks now hold the prompt
        assert cached(llm, reference) == cached(llm, reference) == 96
    assert logged in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_connector": "Nothing"}, "cannot import"),
        ({"kv_connector": "KVConnector", "kv_connector_module_path": "hotloop"}, "to define load"),
        ({"kv_connector_extra_config": {}}, "Faulty did not start: KeyError: 'folder'"),
    ],
)
def test_a_class_that_cannot_work_fails_at_start_up(tiny_llama, tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        start(tiny_llama, kv_transfer_config=on_disk(tmp_path) | changes)


OFFLOAD = {"kv_connector": "OffloadingConnector"}
DECODE, PREFILL = KVTransferConfig.decode, KVTransferConfig.prefill
HOST_GIB = psutil.virtual_memory().total / 2**30


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (None, {"kv_offloading_size": 1, "enable_prefix_caching": False}, "enable_prefix_caching"),
        (None, {"kv_offloading_size": 1e6}, "this machine has"),
        (None, {"kv_offloading_size": HOST_GIB / 3, "data_parallel_size": 4}, "each of 4 replicas"),
        (OFFLOAD, {}, "kv_offloading_size"),
        (OFFLOAD | {"kv_role": "kv_producer"}, {"kv_offloading_size": 1}, "kv_both"),
        (OFFLOAD | {"kv_connector_extra_config": {"block_size": 4}}, {}, "block_size"),
        (OFFLOAD | {"kv_buffer_size": 1}, {}, "kv_buffer_size"),
        (OFFLOAD | {"kv_load_failure_policy": "fail"}, {}, "kv_load_failure_policy"),
        ({"kv_connector": "NixlConnector"}, {}, "use PairConnector"),
        ({"kv_connector": "PairConnector"}, {}, "kv_role"),
        (on_disk("unused", timeout=-1), {}, "timeout=-1"),
        (DECODE("tcp://127.0.0.1:5000"), {}, "needs a key_file"),
        (DECODE("tcp://127.0.0.1:5000", key="0123456789abcdef"), {}, "unknown field `key`"),
        (DECODE("ipc://kv", key_file="/no/such/file"), {}, "cannot read key_file"),
        (DECODE("127.0.0.1:5000"), {}, "ipc://PATH or tcp://HOST:PORT"),
        (PREFILL("ipc://kv"), {"multiprocess": False}, "multiprocess=True"),
        (PREFILL("ipc://kv"), {"data_parallel_size": 2}, "one address for each of its 2"),
        (DECODE("ipc://kv"), {"enable_eplb": True}, "enable_eplb"),
        (DECODE("ipc://kv"), {"enable_expert_parallel": True, "data_parallel_size": 2}, "spread"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(config, arguments, message):
    with pytest.raises(ConfigError, match=message):
        resolve_connectors(EngineArgs("unused", kv_transfer_config=config, **arguments))


@pytest.mark.parametrize("option", ["distributed_executor_backend", "data_parallel_backend"])
def test_offloading_under_ray_is_not_held_to_this_machines_memory(option):
    args = EngineArgs("unused", kv_offloading_size=2**19, **{option: "ray"})
    assert resolve_connectors(args) == (None, 2**49)

"""Two replicas: where requests go, what control calls return, and life with one of them lost."""

import shutil
from pathlib import Path

import pytest

from hotloop import LLM, ConfigError, EngineArgs, EngineDeadError, SamplingParams
from hotloop.core.executor import placement
from hotloop.protocol.config import DeviceInfo
from hotloop.protocol.errors import EngineUnhealthyError
from hotloop.protocol.messages import GetStats
from tests.client.support import LONG_CONTEXT, core_of, endless, greedy, supervisor_of, wait_until
from tests.fleet.support import IDS_ONLY, generations, planted_faults, salted, tokens


@pytest.fixture(scope="module")
def llm(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("replicas") / "model")
    options = {"profiler_config": {"torch_profiler_dir": folder.parent}, "max_num_seqs": 16}
    with planted_faults():
        engine = LLM(folder, data_parallel_size=2, **options, **IDS_ONLY, **LONG_CONTEXT)
    with engine:
        yield engine


@pytest.fixture(scope="module")
def other(llm):
    with LLM.connect(supervisor_of(llm).address) as client:
        yield client


def each(llm, field):
    return [getattr(stats, field) for stats in llm._call_each(GetStats()).values()]


def growth(llm, field, action):
    before = each(llm, field)
    action()
    return [new - old for old, new in zip(before, each(llm, field), strict=True)]


def test_a_batch_is_spread_evenly_and_statistics_add_up(llm):
    prompts = [[5, index] for index in range(12)]
    assert growth(llm, "generated_tokens", lambda: llm.generate(prompts, greedy(5))) == [30, 30]
    assert llm.get_stats().generated_tokens == sum(each(llm, "generated_tokens"))
    assert llm.config.data_parallel_size == 2


def test_a_long_shared_prefix_does_not_leave_a_replica_idle(llm):
    prompts = [[*range(10, 138), index] for index in range(12)]
    assert min(growth(llm, "generated_tokens", lambda: llm.generate(prompts, greedy(1)))) >= 4


def test_a_prompt_follows_its_prefix_whichever_client_sent_that(llm, other):
    prefixes = [[index] * 48 for index in range(20, 27)]
    llm.generate(prefixes, greedy(1))
    llm.get_stats()
    for prefix in (*prefixes[::2], *prefixes[1::2]):
        assert other.generate([*prefix, 3, 4], greedy(1))[0].num_cached_tokens == 48


def test_the_samples_of_a_prompt_prefill_once(llm):
    params = SamplingParams(n=8, max_tokens=1)
    assert sorted(growth(llm, "prefill_tokens", lambda: llm.generate([9] * 65, params))) == [0, 72]


def test_another_clients_load_counts_until_it_leaves(llm):
    def spread():
        return growth(llm, "prefill_tokens", lambda: llm.generate([[6]] * 4, greedy(1)))

    with LLM.connect(supervisor_of(llm).address) as hog:
        hog.llm_engine.add_request("busy", [5], endless(n=6))
        busy = each(hog, "num_running")
        while not any(busy):
            busy = each(hog, "num_running")
        assert spread() == [0 if running else 4 for running in busy]
    wait_until(lambda: spread() == [2, 2], 30)


def test_control_calls_reach_every_replica(llm):
    prompts = [[index] * 40 for index in range(40, 44)]
    llm.generate(prompts, greedy(1))
    llm.llm_engine.add_request("in the way", [5], endless())
    wait_until(lambda: llm.get_stats().num_running, 30)
    assert llm.reset_prefix_cache() is False
    llm.llm_engine.abort_request("in the way")
    assert llm.reset_prefix_cache() is True
    llm.start_profile()
    assert [output.num_cached_tokens for output in llm.generate(prompts, greedy(1))] == [0] * 4
    assert len({path for path in llm.stop_profile() if Path(path).exists()}) == 2


@pytest.mark.slow
def test_a_killer_fails_alone_while_another_client_carries_on(llm, other):
    params = SamplingParams(max_tokens=200, ignore_eos=True, seed=1, n=4)
    (expected,) = tokens(other.generate([5, 6], params))
    other.llm_engine.add_request("innocent", [5, 6], params)
    outputs = llm.generate([salted("kill 3"), [5, 6]], params, on_error="return")
    assert "keeps stopping the engine" in str(outputs[0].error)
    while other.llm_engine.has_unfinished_requests():
        outputs += other.llm_engine.step()
    assert tokens([outputs[1], outputs[-1]]) == [expected] * 2
    assert llm.get_stats().num_running == 0


def test_one_replica_carries_on_when_the_other_cannot_be_restored(llm):
    expected = tokens(llm.generate([[5], [6]], greedy()))
    Path(llm.config.model.folder, "model.safetensors").touch()
    before = generations(llm)
    core_of(llm, 0).kill()
    assert tokens(llm.generate([[5], [6]], greedy())) == expected
    wait_until(lambda: len(each(llm, "steps")) == 1, 30)
    assert generations(llm) == [before[0] + 1, before[1]]
    with pytest.raises(EngineUnhealthyError, match=r"Replica 0: .* has changed"):
        llm.check_health()
    core_of(llm, 1).kill()
    with pytest.raises(EngineDeadError, match="has changed"):
        llm.generate([5])


@pytest.mark.slow
def test_replicas_agree_on_a_context_and_one_that_no_longer_fits_it_is_lost(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "blocks-1").write_text("8")
    with planted_faults(), LLM(folder, data_parallel_size=2, **IDS_ONLY) as llm:
        context = llm.config.max_model_len
        assert context < 512
        assert [len(ids) for (ids,) in tokens(llm.generate([[5]] * 2, endless()))] == [
            context - 1
        ] * 2
        (folder / "blocks-1").write_text("1")
        core_of(llm, 1).kill()
        assert len(each(llm, "steps")) == 1
        with pytest.raises(EngineUnhealthyError, match=f"a context of {context} tokens needs"):
            llm.check_health()


def test_each_replica_gets_a_gpu_and_too_few_is_an_error(monkeypatch):
    def among_three_gpus(name):
        if (index := int(name.partition(":")[2] or 0)) >= 3:
            raise ConfigError("PyTorch finds 3 CUDA devices")
        return DeviceInfo("cuda", "a GPU", 2**30, index)

    monkeypatch.setattr(placement, "find_device", among_three_gpus)
    args = EngineArgs("model", data_parallel_size=2, device="cuda:1")
    assert [placement.device_of(replica, args) for replica in (0, 1)] == ["cuda:1", "cuda:2"]
    with pytest.raises(ConfigError, match=r"data_parallel_size=4 needs a GPU for each.*finds 3"):
        placement.device_of(0, EngineArgs("model", data_parallel_size=4))


@pytest.mark.parametrize("name", ["data_parallel_size", "max_restarts", "hang_timeout"])
def test_a_core_on_a_thread_refuses_what_needs_a_supervisor(name):
    with pytest.raises(ConfigError, match=f"{name}=.* multiprocess=False"):
        EngineArgs("model", multiprocess=False, **{name: 2})

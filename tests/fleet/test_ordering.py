"""Calls that change state, on two replicas: from several clients, and when one replica fails."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest

from hotloop import LLM, AsyncLLM, SamplingParams
from hotloop.client.control import tensors
from hotloop.client.fleet.routing import prefix_keys
from hotloop.protocol import live, lora
from hotloop.protocol.errors import EngineUnavailableError
from hotloop.protocol.messages import GetStats
from hotloop.protocol.named_tensors import specs
from tests.client.support import LONG_CONTEXT, collect, drain, endless, greedy, run, supervisor_of
from tests.engine.support import assert_greedy
from tests.fleet.support import IDS_ONLY, generations, planted_faults, spoil, variant
from tests.lora.support import Shelf


@pytest.fixture(scope="module")
def llm(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("ordering") / "model")
    options = {"enable_lora": True, "max_loras": 2, "enable_sleep_mode": True, "max_num_seqs": 8}
    with planted_faults():
        engine = LLM(folder, data_parallel_size=2, **options, **IDS_ONLY, **LONG_CONTEXT)
    with engine:
        yield engine


@pytest.fixture
def clients(llm):
    address = supervisor_of(llm).address
    with AsyncLLM.connect(address) as first, AsyncLLM.connect(address) as second:
        yield first, second


@pytest.fixture(scope="module")
def shelf(tiny_llama, tmp_path_factory):
    return Shelf(tiny_llama, tmp_path_factory.mktemp("adapters"))


def assert_serves(llm, model, replicas=2):
    """That many replicas take requests, and each runs this model."""
    before = llm._results(GetStats())
    outputs = llm.generate([[5, index] for index in range(4)], greedy(4, logprobs=3))
    assert_greedy(model, outputs)
    pairs = zip(before, llm._results(GetStats()), strict=True)
    assert sum(new.steps > old.steps for old, new in pairs) == replicas
    assert {output.weights_version for output in outputs} == {llm.get_weights_version()}


def adapters_of(llm):
    return [[each.lora_int_id for each in one.loaded] for one in llm._results(lora.ListLoRAs())]


@pytest.mark.slow
def test_pause_resume_resume_with_one_replica_busy(llm, clients):
    async def scenario(first, second):
        stream = first.generate([5], endless(), "busy")
        await anext(stream)
        pausing = asyncio.ensure_future(first.pause_generation("wait"))
        while not await second.is_paused():
            pass
        await second.check_health()
        assert not pausing.done()
        await second.resume_generation()
        await second.resume_generation()
        await pausing
        assert not await first.is_paused()
        assert not (await anext(stream)).finished
        await stream.aclose()

    run(scenario(*clients))
    assert [state.paused for state in llm._results(live.GetLiveState())] == [None, None]
    assert len(llm.generate([[5], [6]], greedy(1))) == 2


def test_a_call_follows_the_requests_that_its_client_sent_before(llm):
    engine = llm.llm_engine
    for index in range(6):
        engine.add_request(str(index), [5, index], greedy(20))
    engine.sleep(mode="wait")
    assert [len(each.outputs[0].token_ids) for each in drain(engine) if each.finished] == [20] * 6
    assert all(state.asleep for state in llm._results(live.GetLiveState()))
    engine.wake_up()


def test_an_adapter_that_one_replica_cannot_load_is_on_none(llm, shelf):
    spoil(llm, "AddLoRA", 1)
    with pytest.raises(OSError, match="planted"):
        llm.add_lora(shelf.save())
    assert adapters_of(llm) == [[], []]


def test_an_adapter_that_a_request_loads_means_the_same_on_every_replica(llm, shelf):
    adapter, other = shelf.save(), shelf.save()
    shelf.check(llm, [adapter])
    llm.resume_generation()  # any ordered call follows the supervisor's own
    shutil.copytree(other.lora_path, adapter.lora_path, dirs_exist_ok=True)
    assert adapters_of(llm) == [[adapter.lora_int_id]] * 2
    shelf.check(llm, [adapter] * 4)
    assert llm.remove_lora(adapter.lora_int_id)


def test_a_prefix_under_another_adapter_is_another_prefix_to_the_router(llm, shelf):
    def keys(adapter):
        prompt, options = (
            llm._builder.prompt([7] * 40, None),
            llm._builder.options(SamplingParams()),
        )
        request = llm._builder.request("", prompt, options, adapter=adapter)
        return set(prefix_keys(request.samples[0].submitted, llm.config))

    adapter = lora.LoRARequest("a", 1, "anywhere")
    assert keys(adapter) == keys(adapter) and keys(adapter).isdisjoint(keys(None))


def test_updates_that_race_leave_both_replicas_with_the_same_winner(llm, clients):
    models = [variant(1), variant(2)]

    async def race():
        updates = (c.update_weights(m.state_dict()) for c, m in zip(clients, models, strict=True))
        return await asyncio.gather(*updates)

    before = generations(llm)
    for _ in range(3):
        versions = run(race())
        assert abs(versions[0] - versions[1]) == 1
        assert_serves(llm, models[versions.index(max(versions))])
    assert generations(llm) == before


def test_a_client_that_leaves_in_the_middle_of_an_update_blocks_nobody(llm):
    llm.update_weights((model := variant(3)).state_dict())
    given = list(variant(4).state_dict().items())
    with LLM.connect(supervisor_of(llm).address) as trainer:
        trainer._results(live.BeginUpdate(7, specs(given)))
        (pieces,) = tensors.batches([given[0][1]], [None, None], False)
        trainer._results(live.WriteWeights(7, pieces))
    llm.resume_generation()
    first, second = llm._results(live.GetLiveState())
    assert first == second and len(first.missing) == len(given) - 1
    llm.update_weights(model.state_dict())
    assert_serves(llm, model)


def test_a_large_array_reaches_every_replica_whole(llm):
    array = np.arange(2**19, dtype=np.int64)
    sums = llm.collective_rpc(lambda worker, given: int(given.sum()), args=[array])
    assert sums == [array.sum()] * 2


def test_only_one_replica_saves(llm, tmp_path):
    llm.save_sharded_state(tmp_path / "saved")  # a second would find the folder taken
    assert list(Path(tmp_path, "saved").glob("*.safetensors"))


@pytest.mark.slow
def test_a_replica_that_fails_a_reload_is_restarted_with_the_new_weights(llm, tmp_path):
    (model := variant(5)).save_pretrained(tmp_path)
    before = generations(llm)
    spoil(llm, "ReloadWeights", 0)
    with pytest.raises(OSError, match="planted"):
        llm.reload_weights(tmp_path)
    assert_serves(llm, model)
    assert generations(llm) == [before[0] + 1, before[1]]


@pytest.mark.slow
def test_a_replica_that_dies_in_an_update_gets_no_request_until_the_next(llm, clients):
    spoil(llm, "WriteWeights", 0, "kill")
    llm.update_weights((model := variant(6)).state_dict())
    assert_serves(llm, model, replicas=1)
    llm.update_weights({"model.norm.weight": model.model.norm.weight})
    assert_serves(llm, model, replicas=1)
    llm.update_weights((model := variant(7)).state_dict())
    assert_serves(llm, model)
    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(EngineUnavailableError, match="lacks"):
        run(collect(clients[0].generate([5], greedy(), "refused")))

"""Control calls and changes of size, while only some of the replicas have requests."""

import pytest

from hotloop import (
    LLM,
    ConfigError,
    EngineArgs,
    EngineDeadError,
    EngineUnavailableError,
    InvalidRequestError,
    SamplingParams,
)
from hotloop.core import memory_plan
from hotloop.protocol import experts, live
from hotloop.protocol.errors import InsufficientMemoryError, ProtocolError
from hotloop.protocol.messages import Call
from tests.client.support import drain, supervisor_of
from tests.engine.support import assert_greedy, generate, load_reference
from tests.experts.support import PROMPTS, assert_same, cores, run, threaded, trained
from tests.lora.support import Shelf
from tests.support.checkpoints import save_tiny

LONG = SamplingParams(max_tokens=60, temperature=0, ignore_eos=True, logprobs=3)
ATTENTION = ["q_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def llm(model):
    options = {"enable_sleep_mode": True, "enable_lora": True, "max_loras": 2}
    with threaded(model, data_parallel_size=2, **options) as engine:
        yield engine


def finish(llm):
    return [output for output in drain(llm.llm_engine) if output.finished]


@pytest.mark.parametrize("mode", ["wait", "keep"])
@pytest.mark.parametrize("call", ["sleep", "pause"])
def test_an_idle_replica_keeps_its_experts_going_for_a_busy_one(llm, reference, call, mode):
    llm.llm_engine.add_request("busy", PROMPTS[0], LONG)
    llm.sleep(mode=mode) if call == "sleep" else llm.pause_generation(mode)
    assert llm.is_sleeping() if call == "sleep" else llm.is_paused()
    assert mode == "keep" or llm.get_stats().num_running == 0
    llm.wake_up() if call == "sleep" else llm.resume_generation()
    (output,) = finish(llm)
    assert len(output.outputs[0].token_ids) == 60
    assert_greedy(reference, [output])


def test_no_step_mixes_one_replicas_new_weights_with_anothers_old(llm, model, monkeypatch):
    seen = []
    for core in cores(llm):

        def forward(plan, forward=core.executor.forward):
            seen.append({each.live.state.weights_version for each in cores(llm)})
            forward(plan)

        monkeypatch.setattr(core.executor, "forward", forward)
    new = trained(model, 2)
    llm.llm_engine.add_request("busy", PROMPTS[0], SamplingParams(max_tokens=400, ignore_eos=True))
    for _ in range(2):
        llm.update_weights(new.state_dict())
        assert_greedy(new, generate(llm, PROMPTS[:2], 2, logprobs=3))
        llm.reload_weights()
    llm.llm_engine.abort_request(["busy"])
    assert seen and all(len(versions) == 1 for versions in seen)


def ask_one_core(llm, operation):
    """As a client that goes round the supervisor."""
    replies = []
    call_id = llm._session._calls._expect(replies.append)
    llm._session.transport.send(1, Call(call_id, operation))
    while not replies:
        llm._session.wait()
    return replies[0][0]


def test_a_call_that_reaches_only_one_core_cannot_hang_the_group(llm, alone):
    for operation in (experts.Hold(True, b""), experts.RebalanceExperts()):
        assert ask_one_core(llm, operation).error.kind == ProtocolError.__name__
    ask_one_core(llm, live.Sleep(1))
    outputs = llm.generate(PROMPTS, LONG, use_tqdm=False, on_error="return")
    assert all("asleep" in str(output.error) for output in outputs)
    llm.wake_up()
    assert_same(run(llm), alone)


def test_adapters_a_pause_and_reloaded_weights_carry_over_to_a_new_replica(llm, model, tmp_path):
    trained(model, 3).save_pretrained(tmp_path / "new")
    shelf = Shelf(tmp_path / "new", tmp_path)
    adapter = shelf.save(target_modules=ATTENTION)
    version = llm.reload_weights(tmp_path / "new")
    llm.add_lora(adapter)
    llm.pause_generation("keep")
    survivors = cores(llm)
    llm.scale_elastic_ep(3)
    assert cores(llm)[:2] == survivors
    assert [core.live.state.paused for core in cores(llm)] == ["keep"] * 3
    llm.resume_generation()
    outputs = shelf.check(llm, [adapter, None] * 3) + shelf.check(llm, [adapter])
    assert {output.weights_version for output in outputs} == {version}
    assert cores(llm)[2].stats().generated_tokens

    llm.update_weights((pushed := trained(model, 4)).state_dict())
    llm.scale_elastic_ep(2)
    assert_greedy(pushed, generate(llm, PROMPTS, 3, logprobs=3))
    for size in (3, 1):
        with pytest.raises(EngineUnavailableError, match="weights that were pushed"):
            llm.scale_elastic_ep(size)
    llm.reload_weights(model)


@pytest.mark.parametrize("size", [3, 1])
def test_a_size_that_does_not_fit_leaves_the_group_as_it_was(llm, reference, size, monkeypatch):
    def size_cache(args, config, *rest, size_cache=memory_plan.size_cache):
        if size == 3 or config.data_parallel_size == 1:
            raise InsufficientMemoryError("a planted lack of memory")
        return size_cache(args, config, *rest)

    monkeypatch.setattr(memory_plan, "size_cache", size_cache)
    llm.llm_engine.add_request("busy", PROMPTS[1], LONG)
    with pytest.raises(InsufficientMemoryError, match="planted"):
        llm.scale_elastic_ep(size)
    assert_greedy(reference, finish(llm))
    llm.check_health()
    assert llm.config.data_parallel_size == len(cores(llm)) == 2


def test_bad_sizes_and_a_sleeping_engine_are_refused(llm):
    for size in (0, 257, 2.0, True, "3"):
        with pytest.raises(InvalidRequestError, match="new_data_parallel_size"):
            llm.scale_elastic_ep(size)
    with pytest.raises(ConfigError, match="enable_eplb=True"):
        llm.rebalance_experts()
    llm.sleep()
    with pytest.raises(EngineUnavailableError, match="asleep"):
        llm.scale_elastic_ep(3)
    llm.wake_up()


def test_a_group_shrinks_below_its_slots_and_grows_again_for_every_client(llm, reference, alone):
    with LLM.connect(supervisor_of(llm).address) as other:
        for size in (1, 3):
            for index in range(3):
                other.llm_engine.add_request(f"{size} {index}", PROMPTS[index], LONG)
            other.get_stats()
            llm.scale_elastic_ep(size)
            outputs = finish(other)
            assert len(outputs) == 3
            assert_greedy(reference, outputs)
            assert_same(run(other), alone)
            layers = [core.executor.runner.model.layers[0] for core in cores(llm)]
            assert [len(layer.experts.held) for layer in layers] == [8] * size
            restarts = [m.value for m in other.get_metrics() if m.name.endswith("engine_restarts")]
            assert restarts == [0] * size and other.config.data_parallel_size == size


def test_redundant_experts_do_not_keep_a_group_from_shrinking_to_one_rank(model, alone):
    balanced = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 2}}
    with threaded(model, data_parallel_size=2, **balanced) as llm:
        llm.scale_elastic_ep(1)
        assert_same(run(llm), alone)


def test_a_shrink_keeps_every_expert_even_if_the_first_stage_has_none(tmp_path):
    folder = save_tiny(tmp_path, "qwen3-moe", mlp_only_layers=[0])
    with threaded(folder, data_parallel_size=2, pipeline_parallel_size=2) as llm:
        llm.scale_elastic_ep(1)
        assert_greedy(load_reference(folder), generate(llm, PROMPTS[:2], 4, logprobs=3))


def test_ranks_that_may_be_on_several_machines_meet_at_a_served_store(model, alone, monkeypatch):
    with threaded(model, data_parallel_size=2) as llm:
        monkeypatch.setattr(EngineArgs, "backend", "ray")  # cores here are threads all the same
        llm.scale_elastic_ep(3)
        assert cores(llm)[0].executor.addons[0]._store.port
        assert_same(run(llm), alone)


def test_a_group_that_has_spent_its_restarts_ends_the_engine(model, monkeypatch):
    with threaded(model, data_parallel_size=2, max_restarts=0) as llm:
        monkeypatch.setattr(cores(llm)[1].executor, "forward", lambda plan: 1 / 0)
        with pytest.raises(EngineDeadError):
            run(llm)

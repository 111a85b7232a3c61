"""Real processes over gloo, in float32, against one rank."""

import asyncio
import re
import signal

import httpx
import pytest

from hotloop import LLM, AsyncLLM, EngineArgs, RequestFailedError, SamplingParams
from tests.client.support import assert_at_rest, collect, core_of, has_exited, supervisor_of
from tests.client.support import run as run_loop
from tests.engine.support import start
from tests.experts.support import (
    PROMPTS,
    SPREAD,
    assert_same,
    results,
    run,
    sampled,
    save_skewed,
)
from tests.fleet.support import planted_faults, salted, until
from tests.server.support import COMPLETIONS, frozen, serving

LENGTH = 120


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_skewed(tmp_path_factory.mktemp("skewed"))


@pytest.fixture(scope="module")
def long_alone(model):
    with start(model) as llm:
        return run(llm, LENGTH)


@pytest.fixture(scope="module")
def llm(model):
    balanced = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 2}}
    with LLM(model, data_parallel_size=2, **balanced, **SPREAD) as engine:
        yield engine


async def streams_across(engine, action, expected):
    """Keep seeded streams going from before `action` until after it, and compare every one."""
    is_over, tokens = False, engine._session.generated_tokens

    async def repeat(index, params):
        while True:
            was_over, prompt = is_over, {"prompt_token_ids": PROMPTS[index]}
            outputs = await collect(engine.generate(prompt, params, str(index)))
            assert_same(results(outputs[-1:]), expected[index : index + 1])
            if was_over:
                return

    streams = asyncio.gather(*(repeat(*pair) for pair in enumerate(sampled(LENGTH))))
    await until(lambda: engine._session.generated_tokens > tokens + 30 or streams.done())
    await action()
    is_over = True
    await streams


def test_two_replicas_give_one_ranks_tokens_and_then_use_no_cpu(llm, alone):
    assert_same(run(llm), alone)
    assert_at_rest(core_of(llm, 0), core_of(llm, 1))
    for index in range(2):  # each replica in turn has to wake the other
        assert_same(results(llm.generate(PROMPTS[index], sampled()[index])), alone[index:][:1])


def test_a_rebalance_lowers_the_imbalance_of_a_skewed_load_and_changes_no_token(llm, alone):
    imbalances = []
    for _ in range(2):
        llm.reset_prefix_cache()
        assert_same(run(llm), alone)
        imbalances.append(llm.get_expert_load().imbalance)
        metrics = {metric.name.split(":")[1]: metric for metric in llm.get_metrics()}
        assert metrics["expert_load_imbalance"].value == imbalances[-1]
        llm.rebalance_experts()
    assert imbalances[0] > 1.4 and imbalances[1] < 1.15
    assert metrics["expert_rebalances"].value == 1


def test_two_three_two_replicas_under_traffic_lose_and_change_nothing(llm, long_alone):
    async def scale(engine):
        survivors = [core_of(llm, replica) for replica in (0, 1)]
        await engine.scale_elastic_ep(3)
        newcomer, load = core_of(llm, 2), await engine.get_expert_load()
        assert [len(row) for row in load.layers[0].placement] == [5, 5, 5]
        await until(lambda: engine._session._dispatcher.seats[2].sent)
        await engine.scale_elastic_ep(2)
        await until(lambda: has_exited(newcomer))
        assert survivors == [core_of(llm, replica) for replica in (0, 1)]

    async def main():
        with AsyncLLM.connect(supervisor_of(llm).address) as engine:
            await streams_across(engine, lambda: scale(engine), long_alone)

    run_loop(main())


@pytest.mark.slow
def test_a_killed_replica_takes_the_group_with_it_and_streams_resume(llm, long_alone):
    cores = [core_of(llm, replica) for replica in (0, 1)]

    async def kill():
        cores[1].kill()

    async def main():
        with AsyncLLM.connect(supervisor_of(llm).address) as engine:
            await streams_across(engine, kill, long_alone)
            assert engine._session.restarts == [1, 1] and has_exited(cores[0])

    run_loop(main())


def test_two_tensor_ranks_give_one_ranks_tokens(model, alone):
    with start(model, tensor_parallel_size=2, **SPREAD) as llm:
        assert_same(run(llm), alone)


@pytest.mark.slow
def test_a_frozen_replica_and_a_killer_request_cost_no_other_request(model, long_alone):
    async def main():
        with planted_faults():
            arguments = EngineArgs(model, data_parallel_size=2, hang_timeout=3, **SPREAD)
            engine = AsyncLLM(arguments)

        async def freeze():
            core_of(engine, 1).send_signal(signal.SIGSTOP)

        async def kill():
            with pytest.raises(RequestFailedError, match="keeps stopping"):
                await collect(engine.generate(salted("kill 0"), SamplingParams(), "killer"))

        with engine:
            await streams_across(engine, freeze, long_alone)
            assert engine._session.restarts == [1, 1]
            await streams_across(engine, kill, long_alone)

    asyncio.run(asyncio.wait_for(main(), 400))


@pytest.mark.slow
def test_every_frontend_of_a_server_follows_a_change_of_size(model, tmp_path):
    flags = ["--skip-tokenizer-init", "--enable-expert-parallel", "--enable-eplb", "-dp", 2]
    flags += ["--api-server-count", 2, "--admin-key", "the-admin-key"]
    admin = {"headers": {"Authorization": "Bearer the-admin-key"}, "timeout": 120}
    body = {"prompt": PROMPTS, "max_tokens": 20, "temperature": 0, "return_token_ids": True}
    with serving(tmp_path, model, *flags, module="hotloop") as server:
        expected = server.ok(COMPLETIONS, **body)["choices"]
        for size in (3, 2):
            order = {"new_data_parallel_size": size}
            assert server.http.post("/scale_elastic_ep", json=order, **admin).status_code == 200
            for frontend in server.frontends:
                with frozen(frontend), httpx.Client(base_url=server.url, trust_env=False) as http:
                    assert http.post(COMPLETIONS, json=body).json()["choices"] == expected
                    engines = set(re.findall(r'engine="(\d+)"', http.get("/metrics").text))
                    assert len(engines) == size and http.get("/health").status_code == 200
            load = server.http.get("/expert_load", **admin).json()
            assert len(load["layers"][0]["ranks"]) == size

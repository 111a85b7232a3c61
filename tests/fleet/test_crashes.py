"""Cores that die, hang or are merely busy, under live requests."""

import asyncio
import os
import shutil
import time
from pathlib import Path

import pytest
import uvloop

from hotloop import (
    LLM,
    AsyncLLM,
    EngineArgs,
    EngineDeadError,
    RequestFailedError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from hotloop.protocol.errors import EngineUnhealthyError
from tests.client.support import (
    LONG_CONTEXT,
    assert_idle,
    collect,
    core_of,
    endless,
    freeze,
    greedy,
    run,
    supervisor_of,
    wait_until,
)
from tests.fleet.support import IDS_ONLY, generations, planted_faults, salted, tokens, until

DIGITS = StructuredOutputsParams(regex=r"([0-9]{7},[a-c]{2};){35}")
RECORD = {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]}
RECORDS = StructuredOutputsParams(json={"type": "array", "items": RECORD, "minItems": 50})
KINDS = [
    {"presence_penalty": 0.8, "frequency_penalty": 0.02},
    {"repetition_penalty": 1.3, "top_k": 40, "logprobs": 2, "prompt_logprobs": 1},
    {"n": 2, "top_p": 0.9, "bad_words": ["red"]},
    {"ignore_eos": False, "min_tokens": 380, "logit_bias": {2: 100.0}},
    {"stop": ["a", "e", "o", "zz"], "min_tokens": 370},
    {"structured_outputs": DIGITS, "ignore_eos": False, "frequency_penalty": 0.1},
    {"structured_outputs": RECORDS, "ignore_eos": False},
]


async def stream_all(engine, finished):
    """What the deltas of 32 seeded streams add up to, and apart from that, their logprobs."""
    logprobs = [[] for _ in range(32)]

    async def stream(index):
        options = {"max_tokens": 400, "ignore_eos": True} | KINDS[index % len(KINDS)]
        params = SamplingParams(seed=index, output_kind=RequestOutputKind.DELTA, **options)
        samples = [{"text": "", "ids": []} for _ in range(params.n)]
        async for output in engine.generate(f"hello {index}", params, str(index)):
            positions = [*(output.prompt_logprobs or ()), *(output.outputs[0].logprobs or ())]
            logprobs[index] += [min(x.logprob for x in at.values()) for at in positions if at]
            for delta in output.outputs:
                sample = samples[delta.index]
                sample["text"] += delta.text
                sample["ids"] += delta.token_ids
                sample["end"] = (delta.finish_reason, delta.stop_reason)
        finished.append(index)
        return samples

    results = await asyncio.gather(*map(stream, range(32)))
    return results, [logprob for each in logprobs for logprob in each]


@pytest.mark.parametrize(
    ("replicas", "kills"), [(2, 3), *(pytest.param(n, 10, marks=pytest.mark.slow) for n in (1, 2))]
)
def test_kills_under_32_seeded_streams_change_no_output(tiny_chat, replicas, kills):
    async def disturbed(engine):
        finished = []
        streams = asyncio.ensure_future(stream_all(engine, finished))
        seats = engine._session._dispatcher.seats
        for kill in range(kills):
            await until(lambda: any(seat.sent for seat in seats))
            replica = max(range(replicas), key=lambda each: len(seats[each].sent))
            held = [sample for _, sample in seats[replica].sent.values()]
            # Some kills come at the first new token, and others once the batch is under way.
            target = sum(len(sample.token_ids) for sample in held) + 1 + kill % 3 * 40
            await until(lambda h=held, t=target: sum(len(each.token_ids) for each in h) >= t)
            assert not finished
            core_of(engine, replica).kill()
            await until(lambda kill=kill: sum(generations(engine)) > kill)
        return await streams

    with AsyncLLM(EngineArgs(tiny_chat, device="cpu", data_parallel_size=replicas)) as engine:
        expected, expected_logprobs = run(stream_all(engine, []))
        assert {samples[0]["end"][0] for samples in expected} == {"stop", "length"}
        results, logprobs = uvloop.run(disturbed(engine))
        assert results == expected
        assert logprobs and logprobs == pytest.approx(expected_logprobs, abs=1e-3)
        stats = run(engine.get_stats())
        assert (stats.num_running, stats.num_free_blocks) == (0, stats.num_blocks)


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with planted_faults():
        engine = LLM(tiny_llama, hang_timeout=3, seed=2**70, **IDS_ONLY)
    with engine:
        yield engine


@pytest.mark.parametrize("fault", ["raise", "sleep"])
def test_a_step_that_raises_or_never_ends_is_invisible(llm, tmp_path, capsys, fault):
    expected = tokens(llm.generate([[5, 6, 7], [8]], greedy(30)))
    prompts = [salted(f"{fault} {tmp_path}/marker"), [8]]
    assert tokens(llm.generate(prompts, greedy(30))) == expected
    assert (
        "a planted fault" if fault == "raise" else "stuck in one step"
    ) in capsys.readouterr().err


def test_a_frozen_core_fails_health_and_is_restarted_while_the_caller_is_elsewhere(llm):
    (before,), core = generations(llm), core_of(llm)
    freeze(core)
    with pytest.raises(EngineUnhealthyError, match="not answered"):
        llm.check_health(timeout=0.5)
    replica = supervisor_of(llm)._replicas[0]
    wait_until(
        lambda: (replica.status.generation, replica.status.state) == (before + 1, "ready"), 90
    )
    assert not core.is_running()
    assert_idle(llm.get_stats(), llm.config)  # sent to the dead core first, and then again
    llm.check_health()


def test_a_long_step_is_neither_a_hang_nor_unhealthy(llm, tmp_path):
    before, marker = generations(llm), tmp_path / "marker"
    llm.llm_engine.add_request("long", salted(f"compute {marker}"), greedy(4))
    wait_until(marker.exists, 30)
    for _ in range(10):
        llm.check_health(timeout=20)  # all are answered within that one step
        time.sleep(0.5)
    marker.write_text("enough")
    wait_until(lambda: llm.get_stats().generated_tokens, 30)  # a step is read a turn later
    assert generations(llm) == before
    llm.llm_engine.abort_request("long")


def test_a_batch_that_takes_long_to_take_in_is_not_a_hang(llm):
    before = generations(llm)
    llm.llm_engine.add_request("large", salted("slow to check"), greedy(1, n=100))
    assert llm.get_stats().num_blocks and generations(llm) == before
    llm.llm_engine.abort_request("large")


def test_a_request_that_keeps_killing_the_core_fails_alone(llm):
    innocent = [[8, index] for index in range(6)]
    expected = tokens(llm.generate(innocent, greedy(60)))
    prompts = [*innocent[:3], salted("kill 0"), *innocent[3:]]
    outputs = llm.generate(prompts, greedy(60), on_error="return")
    error = outputs.pop(3).error
    assert isinstance(error, RequestFailedError) and "signal 9" in str(error)
    assert tokens(outputs) == expected
    assert_idle(llm.get_stats(), llm.config)
    llm.check_health()
    wait_until(lambda: supervisor_of(llm)._replicas[0]._restarts == 0, 10)  # it has used up none


def test_once_restarts_are_spent_every_waiter_gets_the_cause(tiny_llama):
    async def kill_twice(engine):
        waiters = [collect(engine.generate([5], endless(), str(index))) for index in range(4)]
        streams = asyncio.gather(*waiters, return_exceptions=True)
        await engine.start_profile()
        freeze(core_of(engine))
        stop = asyncio.ensure_future(engine.stop_profile())
        await asyncio.sleep(0)
        core_of(engine).kill()
        with pytest.raises(RuntimeError, match=r"StopProfile was cut short: .* signal 9"):
            await stop
        with pytest.raises(EngineUnhealthyError, match="restarting"):
            await engine.check_health()
        call = asyncio.gather(engine.get_stats(), return_exceptions=True)
        await until(lambda: supervisor_of(engine)._replicas[0].core)
        core_of(engine).kill()  # while it loads
        return await streams + await call

    with AsyncLLM(EngineArgs(tiny_llama, max_restarts=1, **IDS_ONLY, **LONG_CONTEXT)) as engine:
        errors = run(kill_twice(engine))
    assert [type(error) for error in errors] == [EngineDeadError] * 5
    assert "max_restarts=1" in str(errors[0])


def rewrite_weights(folder):
    """One weight changes, while the file keeps its size and modification time."""
    path = folder / "model.safetensors"
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content[:-4] + bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def rewrite_config(folder):
    path = folder / "config.json"
    path.write_text(path.read_text().replace("5000.0", "6000.0"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (rewrite_weights, "model.safetensors"),
        pytest.param(rewrite_config, "rope", marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_that_changed_is_never_served(tiny_llama, tmp_path, change, named):
    folder = Path(shutil.copytree(tiny_llama, tmp_path / "model"))
    with LLM(folder, **IDS_ONLY) as llm:
        change(folder)
        core_of(llm).kill()
        with pytest.raises(EngineDeadError, match=f"cannot be restored: .*{named}"):
            llm.generate([5])

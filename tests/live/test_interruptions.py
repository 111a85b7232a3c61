"""Live calls that are cancelled, that fall back, or that meet requests recovered from a crash."""

import asyncio

import numpy as np
import pytest

from hotloop import AsyncLLM, EngineArgs, SamplingParams, WeightUpdateError
from hotloop.core import live_weights
from hotloop.core.probation import Probation
from hotloop.protocol import live
from hotloop.protocol.messages import Call, NewRequest, Retry
from hotloop.protocol.params import TokenParams
from hotloop.worker.live.updates import Update
from tests.live.support import PROMPT, SMALL, assert_serves, greedy


def test_an_update_that_is_cancelled_as_it_begins_holds_nobody_up(tiny_llama, old, new):
    async def main(llm):
        send = llm._results

        async def cancel_at_the_beginning(operation):
            if isinstance(operation, live.BeginUpdate):
                asyncio.get_running_loop().call_soon(update.cancel)
            return await send(operation)

        llm._results = cancel_at_the_beginning
        update = asyncio.create_task(llm.update_weights(new.state_dict()))
        with pytest.raises(asyncio.CancelledError):
            await update
        await llm.get_stats()
        async with asyncio.timeout(20):
            params = SamplingParams(max_tokens=3, temperature=0)
            return [output async for output in llm.generate(PROMPT, params, "a")][-1]

    options = {"device": "cpu", "multiprocess": False, "skip_tokenizer_init": True} | SMALL
    with AsyncLLM(EngineArgs(tiny_llama, **options)) as llm:
        assert asyncio.run(main(llm)).outputs[0].token_ids == greedy(old, PROMPT, 3)


@pytest.mark.timeout(30)
def test_a_core_on_a_thread_gives_up_on_a_silent_update(llm, old, monkeypatch):
    monkeypatch.setattr(live_weights, "SILENCE_SECONDS", 0.2)
    llm._results(live.BeginUpdate(1, [live.TensorSpec("norm.weight", "float32", [64])]))
    assert_serves(llm, old, version=0)


def test_tensors_are_sent_again_if_a_handle_cannot_be_opened(llm, new, monkeypatch):
    def fail_once(update, pieces):
        monkeypatch.undo()
        raise WeightUpdateError(f"{live.UNOPENED}: not permitted")

    monkeypatch.setattr(Update, "take", fail_once)
    with pytest.warns(match="not permitted; sending the tensors through the host"):
        assert llm.update_weights(new.state_dict()) == 1
    assert_serves(llm, new, version=1)


@pytest.mark.timeout(30)
def test_step_returns_while_its_caller_keeps_the_engine_paused(llm, old):
    engine = llm.llm_engine
    engine.pause_generation("keep")
    engine.add_request("a", PROMPT, SamplingParams(max_tokens=3, temperature=0))
    assert engine.step() == []
    engine.resume_generation()
    outputs = []
    while engine.has_unfinished_requests():
        outputs += engine.step()
    assert outputs[-1].outputs[0].token_ids == greedy(old, PROMPT, 3)


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_covers_the_requests_that_wait_for_their_trial(stepped, mode, reason):
    probation = Probation(stepped.core, lambda _: None)
    params = TokenParams(max_tokens=4, seed=0, ignore_eos=True)
    for index in range(4):
        request = NewRequest(index, np.array(PROMPT, np.int32), params, resumed=2)
        probation.handle(b"test", Retry(request, index))
    probation.admit()
    probation.handle(b"test", Call(9, live.Pause(mode)))
    while 9 not in stepped.replies:
        stepped.step()
    assert [stepped.end(index).reason for index in range(4)] == [reason] * 4


def test_a_resumed_request_waits_for_a_sleeping_core(stepped, old):
    stepped.call(live.Sleep(1, "keep"))
    request = stepped.submit(max_tokens=5, resumed=2)
    stepped.call(live.WakeUp())
    stepped.run()
    assert stepped.tokens(request) == greedy(old, PROMPT, 3)

"""One blocking client, used from several threads: no call waits for another's end."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotloop import LLM, HotloopError
from tests.client.support import core_of, greedy, wait_until


@pytest.fixture(scope="module")
def llm(tiny_chat):
    with LLM(tiny_chat, device="cpu", hang_timeout=300) as llm:
        yield llm


def test_another_thread_resumes_a_generate_that_waits_in_a_pause(llm):
    expected = llm.generate("hello", greedy())[0].outputs[0].token_ids
    llm.pause_generation("keep")
    with ThreadPoolExecutor(1) as pool:
        try:
            results = pool.submit(llm.generate, "hello", greedy())
            wait_until(lambda: llm.get_stats().num_waiting, 30)
        finally:
            llm.resume_generation()
        assert results.result(30)[0].outputs[0].token_ids == expected


@pytest.mark.parametrize("call", ["generate", "step"])
def test_a_health_check_keeps_its_timeout_beside_a_call_that_is_stuck(llm, call):
    with ThreadPoolExecutor(1) as pool:
        (core := core_of(llm)).suspend()
        try:
            if call == "step":
                llm.llm_engine.add_request("a", "hello", greedy())
                stuck = pool.submit(llm.llm_engine.step)
            else:
                stuck = pool.submit(llm.generate, "hello", greedy())
            time.sleep(0.5)
            with pytest.raises(HotloopError):
                llm.check_health(timeout=0.5)
            assert not stuck.done()
        finally:
            core.resume()
        stuck.result(30)

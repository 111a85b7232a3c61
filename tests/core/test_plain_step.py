"""Features that are switched off cost a step next to nothing."""

import sys

import pytest

from bench.loop import Loop


def python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("running", [1, 16])
def test_a_decode_step_makes_30_python_calls_and_one_for_each_request(running):
    loop = Loop(running, waiting=0)
    for _ in range(5):
        loop.step()
    assert python_calls(loop.core.step) <= 30 + running
    assert loop.core.stats().generated_tokens == 5 * running
    loop.core.shutdown()

"""Sleep gives memory back, and a request never meets memory that was discarded."""

import re
from pathlib import Path

import pytest
import torch

from hotloop.protocol import live
from hotloop.protocol.errors import ConfigError, EngineUnavailableError, InvalidRequestError
from hotloop.protocol.messages import GetMetrics
from hotloop.worker.arena import Arenas
from tests.engine.support import generate, start
from tests.live.support import PROMPT, SMALL, assert_serves, greedy


def test_output_is_unchanged_by_sleep_and_no_prefix_outlives_it(llm, old):
    assert_serves(llm, old)
    assert assert_serves(llm, old).num_cached_tokens > 0
    for _ in range(2):
        llm.sleep()
        llm.sleep()
        assert llm.is_sleeping()
        llm.wake_up()
        llm.wake_up()
        assert not llm.is_sleeping()
        assert assert_serves(llm, old, version=0).num_cached_tokens == 0


@pytest.mark.parametrize("first, last", [("weights", "kv_cache"), ("kv_cache", "weights")])
def test_a_request_is_refused_until_both_tags_are_awake(llm, old, first, last):
    llm.sleep()
    with pytest.raises(EngineUnavailableError, match="engine is asleep; call wake_up"):
        generate(llm, [PROMPT])
    llm.wake_up([first])
    assert llm.is_sleeping()
    with pytest.raises(EngineUnavailableError, match=f"{last} memory is asleep"):
        generate(llm, [PROMPT])
    llm.wake_up([last])
    assert_serves(llm, old)


def test_level_2_names_what_is_missing_until_the_last_tensor_is_there(llm, new):
    llm.sleep(level=2)
    llm.wake_up()
    with pytest.raises(EngineUnavailableError, match=r"lacks .* more, because sleep\(level=2\)"):
        generate(llm, [PROMPT])
    tensors, name = new.state_dict(), "layers.1.mlp.up_proj.weight"
    last = {name: tensors.pop(f"model.{name}")}
    llm.update_weights(tensors)
    with pytest.raises(EngineUnavailableError, match=f"lacks {name}, because"):
        generate(llm, [PROMPT])
    assert_serves(llm, new, version=llm.update_weights(last))  # the rotary table was kept


def test_weights_are_written_once_their_own_tag_is_awake(llm, old, new):
    llm.sleep(level=2)
    for write in (lambda: llm.update_weights(new.state_dict()), llm.reload_weights):
        with pytest.raises(EngineUnavailableError, match=r"wake_up\(tags=\['weights'\]\)"):
            write()
    llm.wake_up(["weights"])
    llm.reload_weights()
    llm.wake_up(["kv_cache"])
    assert_serves(llm, old, version=1)


def test_a_lighter_sleep_does_not_bring_discarded_weights_back(llm):
    llm.sleep(level=2)
    llm.sleep(level=1)
    llm.wake_up()
    with pytest.raises(EngineUnavailableError, match="lacks"):
        generate(llm, [PROMPT])


def test_a_request_that_races_with_sleep_gets_an_error(stepped):
    running = stepped.submit()
    stepped.step(3)
    waiting = stepped.submit()
    assert stepped.core.in_flight
    stepped.call(live.Sleep())
    for request in (running, waiting):
        assert "went to sleep" in stepped.end(request).error.message
    assert not stepped.core.has_work and stepped.core.adapters.frozen


def test_a_sleep_that_waits_lets_requests_finish_and_takes_no_more(stepped, old):
    running = stepped.submit()
    sleep = stepped.begin(live.Sleep(mode="wait"))
    assert "asleep" in stepped.end(stepped.submit()).error.message
    assert sleep not in stepped.replies
    stepped.run()
    assert stepped.tokens(running) == greedy(old, PROMPT, 12)
    assert stepped.replies[sleep].result.asleep == ["weights", "kv_cache"]


def test_a_request_kept_through_level_2_goes_on_when_weights_arrive(stepped, old):
    request = stepped.submit()
    stepped.step(4)
    stepped.call(live.Sleep(2, "keep"))
    stepped.call(live.WakeUp())
    stepped.run()
    assert len(stepped.tokens(request)) == 4 and not stepped.end(request)
    stepped.push(old.state_dict())
    stepped.run()
    assert stepped.tokens(request) == greedy(old, PROMPT, 12)


def test_the_metrics_show_the_state_with_vllms_labels(stepped):
    def state():
        figures = stepped.call(GetMetrics()).labelled
        shown = [f for f in figures if f.name == "engine_sleep_state" and f.value]
        return [figure.labels["sleep_state"] for figure in shown]

    assert state() == ["awake"]
    for call, label in [
        (live.Sleep(1), "weights_offloaded"),
        (live.Sleep(2), "discard_all"),
        (live.WakeUp(), "awake"),
    ]:
        stepped.call(call)
        assert state() == [label]


def test_bad_calls_are_refused_and_change_nothing(llm, tiny_llama, old):
    for call, field in [
        (lambda: llm.sleep(3), "level"),
        (lambda: llm.sleep(0), "level"),
        (lambda: llm.sleep(mode="later"), "mode"),
        (lambda: llm.wake_up(["weight"]), "tags"),
        (lambda: llm.wake_up("weights"), "tags"),
        (lambda: llm.pause_generation("stop"), "mode"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"^{field}"):
            call()
    assert_serves(llm, old)
    with start(tiny_llama, **SMALL) as plain, pytest.raises(ConfigError, match="enable_sleep_mode"):
        plain.sleep()


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's /proc")
def test_the_host_gets_its_pages_back(monkeypatch):
    def resident():
        return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    monkeypatch.undo()  # poison would touch them again
    size, arenas = 2**26, Arenas(torch.device("cpu"), can_sleep=True)
    like = torch.empty(size, dtype=torch.uint8, device="meta")
    held = {use: arenas.carve([like], use, use)[0].fill_(7) for use in ("weights", "kv_cache")}
    for keep_weights in (True, False):
        before = resident()
        arenas.sleep(keep_weights)
        assert 0.9 * size < before - resident() < 1.5 * size
        assert held["weights"][-1] == (7 if keep_weights else 0)

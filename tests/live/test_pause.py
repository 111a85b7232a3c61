"""Pausing, and what becomes of requests that are kept while the weights change."""

import pytest

from hotloop import RequestOutputKind, SamplingParams
from hotloop.core import live_weights
from hotloop.core.engine import EngineCore
from hotloop.protocol import live
from hotloop.protocol.errors import EngineUnavailableError, WeightUpdateError
from hotloop.protocol.messages import Abort
from tests.engine.support import generate, logits_of, random_ids
from tests.live.support import PROMPT, Stepped, assert_serves, greedy


def test_abort_returns_what_was_made_and_refuses_more(stepped, old):
    request = stepped.submit()
    stepped.step(4)
    stepped.call(live.Pause("abort"))
    assert stepped.end(request).reason == "abort"
    assert stepped.tokens(request) == greedy(old, PROMPT, 4)
    assert "resume_generation" in stepped.end(stepped.submit()).error.message


def test_wait_is_answered_when_the_last_request_has_finished(stepped, old):
    requests = [stepped.submit(max_tokens=count) for count in (3, 12)]
    pauses = [stepped.begin(live.Pause("wait")) for _ in range(2)]
    stepped.step(6)
    assert stepped.end(requests[0]) and not any(pause in stepped.replies for pause in pauses)
    assert stepped.call(live.GetLiveState()).paused == "wait"
    stepped.run()
    assert stepped.tokens(requests[1]) == greedy(old, PROMPT, 12)
    assert [stepped.replies[pause].result.paused for pause in pauses] == ["wait"] * 2


@pytest.mark.parametrize("how", ["resume", "keep", "abort", "client aborts"])
def test_nothing_leaves_a_waiting_pause_unanswered(stepped, how):
    request = stepped.submit()
    stepped.step()
    pause = stepped.begin(live.Pause("wait"))
    if how == "client aborts":
        stepped.send(Abort([request]))
    else:
        stepped.call(live.Resume() if how == "resume" else live.Pause(how))
    assert stepped.replies[pause].error is None
    assert stepped.core.has_work == (how == "resume")


def test_keep_holds_old_and_new_requests_without_working(stepped, old):
    first = stepped.submit()
    stepped.step(3)
    for mode in ("keep", "keep", "wait"):
        assert stepped.call(live.Pause(mode)).paused == "keep"
    second = stepped.submit()
    assert not stepped.core.has_work
    stepped.step(2)
    assert (len(stepped.tokens(first)), stepped.tokens(second)) == (3, [])
    for _ in range(2):
        assert stepped.call(live.Resume()).paused is None
    stepped.run()
    assert stepped.tokens(first) == stepped.tokens(second) == greedy(old, PROMPT, 12)


@pytest.mark.parametrize("clear_cache", [True, False])
def test_a_pause_clears_the_prefix_cache_unless_told_not_to(llm, old, clear_cache):
    assert_serves(llm, old)
    llm.pause_generation(clear_cache=clear_cache)
    assert llm.is_paused()
    with pytest.raises(EngineUnavailableError, match="paused"):
        generate(llm, [PROMPT])
    llm.resume_generation()
    assert not llm.is_paused()
    assert (assert_serves(llm, old).num_cached_tokens == 0) == clear_cache


@pytest.mark.parametrize("pause", [True, False])
def test_a_request_goes_on_with_kv_from_the_new_weights(stepped, old, new, pause):
    request = stepped.submit()
    stepped.step(5)
    if pause:
        stepped.call(live.Pause("keep", clear_cache=False))
    stepped.push(new.state_dict())
    stepped.call(live.Resume())
    stepped.run()
    before = greedy(old, PROMPT, 5)
    assert stepped.tokens(request) == before + greedy(new, PROMPT + before, 7)
    assert [delta.weights_version for delta in stepped.deltas[request]] == [0] * 5 + [1] * 7
    again = stepped.submit()
    stepped.run()
    assert stepped.deltas[again][0].started.num_cached_tokens > 0  # under the new version's keys


def test_prompt_logprobs_in_progress_do_not_mix_versions(tiny_llama, new):
    engine, prompt = Stepped(tiny_llama, max_num_batched_tokens=16, max_num_seqs=4), random_ids(60)
    request = engine.submit(prompt, max_tokens=1, prompt_logprobs=0)
    engine.step(2)
    engine.push(new.state_dict())
    engine.run()
    expected = logits_of(new, prompt[:-1]).log_softmax(1)[range(59), prompt[1:]].tolist()
    reported = [each.logprob for each in engine.deltas[request][0].started.prompt_logprobs]
    assert reported == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("kind", list(RequestOutputKind))
def test_outputs_say_which_version_made_each_token(llm, old, new, kind, monkeypatch):
    def step_up_to_the_update(core):
        if core.scheduler.totals.generated_tokens < 5 or core.live.state.weights_version:
            step(core)

    step = EngineCore.step
    monkeypatch.setattr(EngineCore, "step", step_up_to_the_update)
    engine, greedily = llm.llm_engine, {"temperature": 0, "ignore_eos": True}
    engine.add_request("a", PROMPT, SamplingParams(max_tokens=12, output_kind=kind, **greedily))
    while not llm.get_stats().generated_tokens:
        pass
    llm.update_weights(new.state_dict())
    outputs = []
    while engine.has_unfinished_requests():
        outputs += [output.outputs[0] for output in engine.step()]
    parts = outputs if kind is RequestOutputKind.DELTA else outputs[-1:]
    tokens = [token for part in parts for token in part.token_ids]
    versions = [version for part in parts for version in part.weights_versions]
    assert len(versions) == 12 and versions == sorted(versions) and set(versions) == {0, 1}
    best = [logits_of(model, PROMPT + tokens)[39:].argmax(1).tolist() for model in (old, new)]
    assert tokens == [best[version][position] for position, version in enumerate(versions)]


def test_requests_wait_while_an_update_is_open(stepped, new):
    pieces = stepped.announce(new.state_dict())
    stepped.call(live.WriteWeights(1, pieces[:5]))
    request = stepped.submit()
    assert not stepped.core.has_work
    with pytest.raises(EngineUnavailableError, match="middle of a weight update"):
        stepped.call(live.Sleep())
    stepped.call(live.WriteWeights(1, pieces[5:]))
    stepped.call(live.EndUpdate(1))
    stepped.run()
    assert stepped.tokens(request) == greedy(new, PROMPT, 12)


@pytest.mark.parametrize("written", [0, 20])
def test_a_sender_that_falls_silent_leaves_no_mixture_in_service(
    stepped, old, new, monkeypatch, written
):
    request = stepped.submit()
    pieces = stepped.announce(new.state_dict())
    monkeypatch.setattr(live_weights, "SILENCE_SECONDS", 0)
    stepped.call(live.WriteWeights(1, pieces[:written]))
    stepped.run()
    if written:
        assert "lacks lm_head.weight, because the sender" in stepped.end(request).error.message
    else:
        assert stepped.tokens(request) == greedy(old, PROMPT, 12)
    with pytest.raises(WeightUpdateError, match="no longer open"):
        stepped.call(live.WriteWeights(1, pieces[written:]))


def test_resuming_without_weights_fails_the_kept_requests(stepped):
    request = stepped.submit()
    for call in (live.Pause("keep"), live.Sleep(2, "keep"), live.WakeUp()):
        stepped.call(call)
    assert not stepped.end(request)
    stepped.call(live.Resume())
    assert "lacks" in stepped.end(request).error.message

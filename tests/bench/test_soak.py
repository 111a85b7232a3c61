"""The soak passes a sound server, and notices a wrong reply, a leak and a lost descriptor."""

import json

import pytest

from bench.soak import replies
from bench.soak.traffic import COMPLETIONS, Bad
from bench.soak.watch import Course, Reading
from tests.client.support import python

MIB = 2**20


def soak(*flags):
    run = python("-m", "bench.soak", "--pool", 30, *flags, timeout=280)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


@pytest.mark.slow
def test_a_short_soak_loses_nothing():
    figures = soak("--requests", 100, "--rounds", 1, "--outages", 0, "--frontends", 1)
    assert "100 requests ended as they should" in figures
    assert all(kind in figures for kind in ("abandoned", "refused", "streamed", "whole"))


@pytest.mark.slow
def test_a_soak_with_every_kind_of_outage_loses_nothing():
    figures = soak("--requests", 2000, "--rounds", 1, "--outages", 3)
    assert "2,000 requests ended as they should" in figures
    assert "5 kills" in figures


def stream(*choices, tokens=2, end="[DONE]"):
    events = [{"choices": [{"index": 0} | choice]} for choice in choices]
    events.append({"choices": [], "usage": {"completion_tokens": tokens}})
    return "".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), end]).encode()


def test_a_stream_counts_only_if_it_is_whole_and_equal():
    first = {"text": "a", "token_ids": [1], "logprobs": {"token_logprobs": [-1.0]}}
    last = {"text": "b", "token_ids": [2], "finish_reason": "length"}
    expected = {0: replies.Choice("ab", "", [1, 2], [("length", None)], [-1.0])}
    replies.check_same(replies.read(200, stream(first, last), streamed=True), expected)
    for wrong in (
        stream(first, last, end="{}"),
        stream(first, last, tokens=3),
        stream(first, tokens=1),
        stream(first, first, last, tokens=3),
        stream(first, last, {"finish_reason": "length"}),
        stream(first, last | {"text": "c"}),
        stream(first | {"logprobs": {"token_logprobs": [-1.01]}}, last),
    ):
        with pytest.raises(replies.Wrong):
            replies.check_same(replies.read(200, wrong, streamed=True), expected)


@pytest.mark.parametrize(("status", "param"), [(200, "n"), (500, "n"), (400, "seed")])
def test_a_refusal_needs_its_own_status_and_field(status, param):
    data = json.dumps({"error": {"param": param, "code": None}}).encode()
    with pytest.raises(replies.Wrong):
        replies.check_refused(Bad(COMPLETIONS, b"", param="n"), status, data)


def test_a_steady_rise_is_a_miss_and_a_passing_peak_or_one_small_step_is_not():
    def misses(reading):
        return Course("core", [Reading(n, *reading(n)) for n in range(20)]).misses

    assert not misses(lambda n: (1, (150 if n == 18 else 100) * MIB, 9))
    assert not misses(lambda n: (1, n // 10 * 4 * MIB, 9))
    assert misses(lambda n: (1, n * MIB // 5, 9)) == ["core crept up by 3.8 MiB"]
    assert misses(lambda n: (1, n // 5 * 4 * MIB, 9)) == ["core grew by 12.0 MiB"]
    assert misses(lambda n: (1, MIB, 9 + n // 19)) == ["core went from 9 descriptors to 10"]
    assert misses(lambda n: (n // 10, MIB, 9)) == ["core was replaced, though nobody killed it"]

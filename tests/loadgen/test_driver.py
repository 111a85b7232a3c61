"""Timings and token counts against a server whose every byte and pause is known."""

import math
import shutil
import socket
import ssl
import subprocess
import threading
from array import array

import numpy as np
import pytest
from scipy import stats

from hotloop.client.loadgen import Target, Timing, arrival_times, send_requests, summarize
from hotloop.client.loadgen.timing import Recorder
from hotloop.protocol.errors import ConfigError
from tests.loadgen.mock import DONE, PLAIN, STOP, event, mock_server, text


def delta(finish_reason=None, **fields):
    return {"delta": fields, "finish_reason": finish_reason}


def test_times_are_those_of_the_tokens_and_not_of_the_role(mock):
    script = [event(delta(role="assistant", content="")), 0.2, event(delta(reasoning="a")), 0.3]
    script += [event(delta(content="b")), 0.1, event(delta("stop")), DONE]
    (timing,) = send_requests(mock.url, [{"messages": [], "script": script}])
    assert mock.seen[0][0] == "/v1/chat/completions"
    assert timing.error is None
    first, second = (time - timing.start for time in timing.chunk_times)
    assert first == timing.ttft >= 0.2
    assert second >= 0.5
    assert timing.latency >= 0.6
    assert timing.tpot == pytest.approx(second - first)


COUNTS = {
    "running usage": (
        [
            event(text(), tokens=2),
            event(text(""), tokens=5),
            event(STOP, tokens=6),
            event(tokens=6),
        ],
        [2, 3, 1],
    ),
    "a role with usage": (
        [event(delta(role="assistant"), tokens=0), event(delta("stop", content="a"), tokens=3)],
        [3],
    ),
    "token ids": ([event(text(token_ids=[1, 2])), event(STOP | {"token_ids": [3]})], [2, 1]),
    "a total": ([*[event(text())] * 3, event(STOP), event(tokens=7)], [3, 2, 2]),
    "a total on the last chunk": ([*[event(text())] * 2, event(STOP, tokens=8)], [4, 4]),
    "more chunks than tokens": ([*[event(text())] * 3, event(STOP), event(tokens=2)], [1, 1]),
    "no text": ([event(STOP), event(tokens=1)], [1]),
    "no usage": ([": ping\n\n", event(text()), event(text("")), event(STOP)], [1, 1]),
}


@pytest.mark.parametrize(("script", "counts"), COUNTS.values(), ids=COUNTS)
def test_tokens_are_counted_however_the_server_reports_them(mock, script, counts):
    (timing,) = send_requests(mock.url, [{"prompt": [1, 2], "script": [*script, DONE]}])
    assert (timing.error, list(timing.chunk_tokens)) == (None, counts)
    assert len(timing.chunk_times) == len(counts)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_events_may_be_split_anywhere(newline):
    script = ["event: x\n", *COUNTS["running usage"][0], 'data:{"choices":\ndata: []}\n\n', DONE]
    data = "".join(script).replace("\n", newline).encode()
    for cut in range(len(data)):
        recorder = Recorder(timing := Timing(0), 0)
        recorder.begin(200, b"text/event-stream")
        recorder.receive(data[:cut], 1)
        recorder.receive(data[cut:], 2)
        recorder.finish(3)
        assert (timing.error, list(timing.chunk_tokens)) == (None, [2, 3, 1])


def test_each_failure_is_its_own_requests_alone(mock):
    failures = {
        "HTTP 429: full": {"whole": [429, {"error": {"message": "full"}}]},
        "engine died": {"script": [event(text()), event(error={"message": "engine died"}), DONE]},
        "closed the connection during": {"script": [event(text()), None]},
        "closed the connection without": {"raw": ""},
        "before it was complete": {"script": [event(text())]},
        "not a completion": {"script": ["data: <html>\n\n", *PLAIN]},
        "not valid HTTP": {"raw": "hello\n"},
    }
    bodies = [body for failure in failures.values() for body in (failure, {})]
    timings = send_requests(mock.url, bodies, max_concurrency=2)
    for expected, failed, good in zip(failures, timings[::2], timings[1::2], strict=True):
        assert expected in failed.error
        assert (good.error, good.output_tokens, good.prompt_tokens) == (None, 2, 5)
    summary = summarize(timings)
    assert (summary["completed"], summary["failed"], summary["total_output_tokens"]) == (7, 7, 14)


def test_a_silent_or_absent_server_fails_requests(mock):
    (timing,) = send_requests(mock.url, [{"script": [30]}], timeout=0.2)
    assert timing.error == "not done after 0.2 s"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        (timing,) = send_requests(f"http://127.0.0.1:{deaf.getsockname()[1]}", [{}])
    assert "refused" in timing.error


def test_replies_may_be_whole_or_end_with_the_connection(mock):
    reply = {"choices": [STOP], "usage": {"prompt_tokens": 1, "completion_tokens": 9}}
    unframed = "HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + "".join(PLAIN)
    timings = send_requests(mock.url, [{"stream": False, "whole": [200, reply]}, {"raw": unframed}])
    assert [(t.error, t.output_tokens) for t in timings] == [(None, 9), (None, 2)]


def test_connections_are_reused_and_replaced_when_the_server_drops_them(mock):
    bodies = [{}, {}, {"hang_up": True}, {}]
    assert [t.error for t in send_requests(mock.url, bodies, max_concurrency=1)] == [None] * 4
    first, second, third, last = (address for *_, address in mock.seen)
    assert first == second == third != last


@pytest.mark.parametrize(("cap", "together"), [(None, 12), (4, 4)])
def test_as_many_are_in_flight_as_the_cap_allows(mock, cap, together):
    mock.meeting = threading.Barrier(together)
    summary = summarize(send_requests(mock.url, [{"meet": True}] * 12, max_concurrency=cap))
    assert (summary["completed"], summary["max_concurrent_requests"]) == (12, together)


def test_a_request_is_sent_when_due_without_waiting_for_earlier_replies(mock):
    mock.meeting, arrivals = threading.Barrier(3), [0.3, 0, 0.1]
    timings = send_requests(mock.url, [{"meet": True}] * 3, arrivals=arrivals)
    assert all(t.start >= due and t.end >= 0.3 for t, due in zip(timings, arrivals, strict=True))


def test_arrivals_are_poisson_at_the_rate():
    gaps = np.diff(arrival_times(5000, rate=20, seed=0))
    assert stats.kstest(gaps, stats.expon(scale=1 / 20).cdf).pvalue > 0.01
    assert np.diff(arrival_times(5000, 20, 0.25, seed=0)).std() == pytest.approx(0.1, rel=0.1)
    assert arrival_times(3, 2, math.inf) == [0, 0.5, 1]
    assert arrival_times(3) == [0, 0, 0]


def test_the_figures_of_known_timings():
    def timing(start, times, tokens, **more):
        return Timing(0, start, times[-1], array("d", times), array("q", tokens), 10, **more)

    timings = [timing(0, [0.1, 0.5, 0.7], [2, 4, 1]), timing(1, [1.3], [1])]
    summary = summarize([*timings, timing(0, [1, 2], [1, 1], error="lost")], [100])
    expected = {
        "duration": 2,
        "request_throughput": 1,
        "output_throughput": 4,
        "total_token_throughput": 14,
        "mean_ttft_ms": 200,
        "p100_ttft_ms": 300,
        "mean_tpot_ms": 120,
        "mean_itl_ms": 120,
        "median_itl_ms": 100,
        "p100_itl_ms": 200,
        "mean_e2el_ms": 500,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert summary["errors"] == {"lost": 1}
    assert summarize(timings[1:])["median_itl_ms"] is None


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_checks_the_certificate_unless_told_not_to(tmp_path):
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out cert"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    with mock_server(tls) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in send_requests(server.url, [{}])[0].error
        assert send_requests(Target(server.url, verify=False), [{}])[0].error is None


@pytest.mark.parametrize(
    ("url", "key"),
    [("127.0.0.1:1", None), ("http://127.0.0.1:x", None), ("http://127.0.0.1:1", "a\r\nb: c")],
)
def test_a_bad_address_or_key_is_refused(url, key):
    with pytest.raises(ConfigError):
        Target(url, key)

"""Disconnects, a full queue, health, start-up and shutdown."""

import contextlib
import json
import shutil
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest

from hotloop.client import cli
from hotloop.client.server.web import run
from tests.client.support import ROOT, has_exited, python, wait_until
from tests.server.support import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    LONG_CONTEXT,
    error_of,
    frozen,
    serving,
)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_in_decode_frees_every_sequence(server, stream):
    before = server.probe()["stats"]["generated_tokens"]
    with server.send(COMPLETIONS, **ENDLESS | {"prompt": ["a", "b"]}, n=2, stream=stream):
        wait_until(lambda: server.probe()["stats"]["generated_tokens"] > before + 8, 30)
        assert server.load() == (4, 0, 4)
    server.wait_for_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_in_prefill_stops_the_prefill(server, stream):
    before = server.probe()["stats"]
    with server.send(COMPLETIONS, prompt=[5 + stream] * 32000, stream=stream):
        wait_until(lambda: server.load() == (1, 0, 1), 30)
    server.wait_for_idle()
    after = server.probe()["stats"]
    assert after["prefill_tokens"] - before["prefill_tokens"] < 32000
    assert after["generated_tokens"] == before["generated_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_in_the_queue_leaves_the_others_running(server, stream):
    with server.send(COMPLETIONS, **ENDLESS, n=4):
        wait_until(lambda: server.load() == (4, 0, 4), 30)
        with server.send(CHAT, messages=HELLO, stream=stream):
            wait_until(lambda: server.load() == (4, 1, 5), 30)
        wait_until(lambda: server.load() == (4, 0, 4), 10)
    server.wait_for_idle()


def test_a_full_queue_is_a_429_and_a_busy_engine_is_healthy(server):
    with server.send(COMPLETIONS, **ENDLESS, n=12, stream=True):
        wait_until(lambda: server.load() == (4, 8, 12), 30)
        with pytest.raises(openai.RateLimitError) as caught:
            server.sdk.completions.create(model="tiny", prompt="a")
        assert caught.value.response.headers["retry-after"] == "1"
        assert {server.http.get(path).status_code for path in ["/health", "/ready"] * 10} == {200}
    server.wait_for_idle()
    assert server.post(COMPLETIONS, prompt="a").status_code == 200


def test_health_fails_while_the_core_is_frozen(server):
    with frozen(server.core):
        wait_until(lambda: server.http.get("/health").status_code != 200, 30)
        for path in ("/health", "/ready", "/metrics"):
            assert error_of(server.http.get(path, timeout=20), 503)["code"] == "engine_unhealthy"
    wait_until(lambda: server.http.get("/health").status_code == 200, 30)
    assert server.http.get("/metrics").status_code == 200


def test_only_long_prompts_leave_the_event_loop(server):
    server.ok(CHAT, messages=HELLO, max_tokens=1)
    assert server.probe()["rendered_on"] == "MainThread"
    long = [{"role": "user", "content": "hello " * 5000}]
    server.ok(CHAT, messages=long, max_tokens=1, truncate_prompt_tokens=8)
    assert server.probe()["rendered_on"] != "MainThread"


@pytest.mark.skipif(not psutil.LINUX, reason="reads a process's memory maps")
def test_the_server_is_this_checkouts_and_never_loads_torch(server):
    def has_torch(process):
        return any("libtorch" in region.path for region in process.memory_maps())

    server.ok(CHAT, messages=HELLO, max_tokens=1)
    assert Path(server.probe()["source"]).is_relative_to(ROOT)
    assert has_torch(server.core)
    assert not has_torch(psutil.Process(server.process.pid))


def test_sigterm_refuses_new_work_drains_and_exits_0(chat_model, tmp_path):
    body = ENDLESS | {"max_tokens": 200}
    with serving(tmp_path, chat_model) as server, ThreadPoolExecutor(1) as pool:
        core = server.core
        with contextlib.ExitStack() as streams:
            with frozen(core):  # so that the stream cannot end before the signal
                events = streams.enter_context(
                    server.stream(COMPLETIONS, **body, stream_options={"include_usage": True})
                )
                rest = pool.submit(list, events)
                server.process.send_signal(signal.SIGTERM)
                wait_until(lambda: "shutting down" in server.log, 30)
                assert error_of(server.http.get("/ready"), 503)["code"] == "shutting_down"
                assert error_of(server.post(COMPLETIONS, **body), 503)["code"] == "shutting_down"
            *_, usage, done = rest.result(60)
        assert (json.loads(usage)["usage"]["completion_tokens"], done) == (200, "[DONE]")
        assert server.process.wait(30) == 0
        assert has_exited(core)
        assert "Traceback" not in server.log


def test_a_stream_that_outlasts_the_drain_ends_with_an_error(tiny_llama, tmp_path):
    flags = [*LONG_CONTEXT, "--shutdown-timeout", 0.2, "--skip-tokenizer-init"]
    with serving(tmp_path, tiny_llama, *flags) as server:
        assert error_of(server.post(CHAT, messages=HELLO), 400)["param"] == "messages"
        with server.stream(COMPLETIONS, **ENDLESS | {"prompt": [1]}, logprobs=0) as events:
            assert "token_id:" in next(events)
            server.process.send_signal(signal.SIGTERM)
            *_, last, _ = events
        assert json.loads(last)["error"]["code"] == "engine_stopped"
        assert server.process.wait(30) == 0


def test_a_stream_survives_a_crash_and_a_lost_engine_ends_the_server(chat_model, tmp_path):
    with serving(tmp_path, chat_model, *LONG_CONTEXT, "--max-restarts", 1) as server:
        body = ENDLESS | {"top_k": 0, "seed": 1}
        with server.stream(COMPLETIONS, **body, return_token_ids=True) as events:
            chunks = (json.loads(event)["choices"][0]["token_ids"] for event in events)
            ids = next(chunks)
            (core := server.core).kill()
            wait_until(lambda: has_exited(core), 30)
            wait_until(lambda: server.http.get("/health").status_code == 200, 120)
            length = 200 + len(ids)
            while len(ids) < length:
                ids += next(chunks)
            again = server.ok(COMPLETIONS, **body | {"max_tokens": len(ids)}, return_token_ids=True)
            assert again["choices"][0]["token_ids"] == ids
            server.core.kill()
            *_, last, _ = events
        assert json.loads(last)["error"]["code"] == "engine_stopped"
        assert server.process.wait(30) == 1
        assert "signal 9" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_a_server_is_ready_while_it_has_one_replica_left(chat_model, tmp_path):
    flags = ("--data-parallel-size", 2, "--max-restarts", 0, "--health-timeout", 2)
    with serving(tmp_path, chat_model, *flags) as server:
        with frozen(server.cores[0]):
            wait_until(lambda: server.http.get("/ready", timeout=20).status_code == 503, 30)
        server.cores[0].kill()
        wait_until(lambda: server.http.get("/health").status_code != 200, 30)
        assert "lost" in error_of(server.http.get("/health"), 503)["message"]
        wait_until(lambda: server.http.get("/ready").status_code == 200, 30)
        assert server.post(COMPLETIONS, prompt="a").status_code == 200


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls(chat_model, tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=certificate)
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key]
    with serving(tmp_path, chat_model, *flags, verify=trust) as server:
        assert server.url.startswith("https://127.0.0.1:")
        assert [card.id for card in server.sdk.models.list()] == [chat_model]


def test_a_vllm_command_line_sets_the_sampling_defaults(chat_model, tmp_path):
    flags = ["--model", chat_model, "--device", "cpu", "--generation-config", "vllm"]
    flags += ["--override-generation-config", '{"temperature": 5}']
    flags += ["--enable-chunked-prefill", "--disable-log-requests"]
    with serving(tmp_path, None, *flags) as server:

        def sample(**fields):
            return server.ok(COMPLETIONS, prompt="hello", seed=1, **fields)["choices"]

        assert sample() == sample(temperature=5, top_k=0)
        assert sample(temperature=0.01) != sample() != sample(top_k=1)


def test_a_taken_port_fails_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = python("-m", "hotloop", "serve", tmp_path, "--port", port)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert f"cannot listen on 127.0.0.1:{port}" in line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--api-key", ""], "--api-key is empty"),
        (["--host", ""], "--host is empty"),
        (["--port", "70000"], "--port"),
        (["--ssl-keyfile", "key.pem"], "--ssl-certfile"),
        (["--ssl-certfile", "missing.pem"], "missing.pem"),
        (["--allow-credentials"], "--allowed-origins"),
        (["--allowed-origins", '["https://app.example/"]'], "no path"),
        (["--allowed-origins", '["https://*.example"]'], "wildcard"),
        (["--allowed-origins", '["*"]', "--allowed-methods", '["post"]'], "upper case"),
        (["--no-multiprocess"], "--no-multiprocess"),
        (["--api-server-count", "0"], "--api-server-count"),
        (["--connect", "ipc:///none"], "MODEL cannot be honoured with --connect"),
        (["--metrics-prefix", "my-engine"], "--metrics-prefix"),
        (["--key", "secret"], "--api-key"),
        (["--model", "another"], "one model"),
        (["--override-generation-config", '{"num_beams": 2}'], "num_beams"),
        (["--override-generation-config", '{"top_p": 2}'], "top_p"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(tmp_path, capsys, flags, cause):
    assert cli.main(["serve", str(tmp_path), *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_server_that_vllm_would_guard_does_not_start_open(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    assert cli.main(["serve", str(tmp_path), "--port", "0"]) == 1
    assert "pass --api-key" in capsys.readouterr().err


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_an_ipv6_listener_takes_ipv4_connections():
    with run._listen("::ffff:127.0.0.1", 0) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1])).close()

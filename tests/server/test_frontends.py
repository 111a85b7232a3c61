"""Several frontends on one port, and frontends of an engine that runs by itself."""

import contextlib
import functools
import json
import os
import re
import signal
import socket
import subprocess

import psutil
import pytest

from hotloop.client import cli
from hotloop.client.server.web.frontend import acceptors
from tests.client.support import has_exited, python, running_python, wait_until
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

TWO = ("--api-server-count", 2)
KEY = "the engine's own secret"


@pytest.fixture(scope="module")
def engine(chat_model, tmp_path_factory):
    with running_engine(tmp_path_factory.mktemp("engine"), chat_model) as running:
        yield running


@contextlib.contextmanager
def running_engine(folder, chat_model):
    """The flags that attach to it, and its process."""
    log_path = folder / "engine.log"
    command = ["-m", "hotloop", "engine", chat_model, "--device", "cpu", *LONG_CONTEXT]
    command += ["--bind", "tcp://127.0.0.1:0", "--key", KEY]
    with (
        log_path.open("w") as log,
        running_python(*command, stdout=log, stderr=subprocess.STDOUT) as process,
    ):
        address = wait_until(lambda: re.search(r"ready at (\S+)\n", log_path.read_text()), 120)[1]
        yield ("--connect", address, "--key", KEY), process


@contextlib.contextmanager
def only(server, frontend):
    """New connections all go to this frontend."""
    with frozen(*(other for other in server.frontends if other != frontend)):
        yield


def post(server, **body):
    """On a connection of its own, which any frontend may accept."""
    return server.http.post(COMPLETIONS, json=body, headers={"Connection": "close"})


def test_frontends_share_the_queue_limit_outlive_each_other_and_drain(chat_model, tmp_path):
    flags = [*LONG_CONTEXT, *TWO, "--max-num-queued-reqs", 4]
    with serving(tmp_path, chat_model, *flags, module="hotloop") as server:
        (first, second), core = server.frontends, server.core
        with only(server, first):
            held = server.send(COMPLETIONS, **ENDLESS, n=3, stream=True)
            assert held.recv(12) == b"HTTP/1.1 200"
        with held, only(server, second):
            assert post(server, prompt="a").status_code == 200
            assert error_of(post(server, prompt="a", n=2), 429)["code"] == "queue_full"
            first.kill()
            wait_until(lambda: post(server, prompt="a", n=4).status_code == 200, 30)

        wait_until(lambda: len(server.frontends) == 2, 30)
        assert "ended by signal 9, and is being restarted" in server.log
        frontends = server.frontends
        body = ENDLESS | {"max_tokens": 200, "stream_options": {"include_usage": True}}
        with contextlib.ExitStack() as stack:
            streams = []
            for frontend in frontends:  # the new one first answers once it has started
                with only(server, frontend):
                    assert post(server, prompt="a").status_code == 200
            with frozen(core):
                for frontend in frontends:
                    with only(server, frontend):
                        streams.append(stack.enter_context(server.stream(COMPLETIONS, **body)))
                server.process.send_signal(signal.SIGTERM)
                wait_until(lambda: "shutting down" in server.log, 30)
                for frontend in frontends:
                    with only(server, frontend):
                        assert error_of(post(server, prompt="a"), 503)["code"] == "shutting_down"
            for *_, usage, _ in streams:
                assert json.loads(usage)["usage"]["completion_tokens"] == 200
        assert server.process.wait(30) == 0
        assert all(map(has_exited, [*frontends, core]))
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_model_that_cannot_load_ends_every_frontend_with_one_error(tmp_path):
    done = python("-m", "hotloop", "serve", tmp_path, "--device", "cpu", "--port", 0, *TWO)
    assert done.returncode == 1
    assert str(tmp_path) in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_during_start_up_ends_every_process_quietly(chat_model, number):
    command = ["-m", "hotloop", "serve", chat_model, "--device", "cpu", "--port", 0, *TWO]
    with running_python(*command, stderr=subprocess.STDOUT) as process:
        parent = psutil.Process(process.pid)
        children = wait_until(lambda: len(found := parent.children()) == 3 and found, 60)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode == 0
    assert all(map(has_exited, children))


def test_a_server_attaches_with_its_own_template_and_detaches(engine, chat_model, tmp_path):
    attach, process = engine
    template = ("--chat-template", "{{ messages[0].content }} red")
    with serving(tmp_path, None, *attach, *template) as server:
        reply = server.ok(CHAT, messages=HELLO, max_tokens=2, return_token_ids=True)
        assert reply["model"] == chat_model
        assert server.ok("/detokenize", tokens=reply["prompt_token_ids"])["prompt"] == "hello red"
        assert server.http.get("/health").status_code == 200
        server.process.terminate()
        assert server.process.wait(30) == 0
    assert process.poll() is None


def test_frontends_die_with_their_parent_and_their_requests_end(engine, tmp_path_factory):
    attach, _ = engine
    with (
        serving(tmp_path_factory.mktemp("two"), None, *attach, *TWO, module="hotloop") as server,
        serving(tmp_path_factory.mktemp("witness"), None, *attach) as witness,
        server.send(COMPLETIONS, **ENDLESS, n=2),
    ):
        wait_until(lambda: witness.load() == (2, 0, 0), 30)
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
        wait_until(lambda: all(map(has_exited, children)), 10)
        witness.wait_for_idle()


@pytest.mark.slow
def test_a_frontend_that_keeps_dying_ends_the_server(engine, tmp_path):
    attach, _ = engine
    with serving(tmp_path, None, *attach, *TWO, module="hotloop") as server:
        spared, _ = server.frontends
        for _ in range(6):
            (victim,) = wait_until(lambda: set(server.frontends) - {spared}, 30)
            victim.kill()
            wait_until(functools.partial(has_exited, victim), 30)
        assert server.process.wait(30) == 1
        assert has_exited(spared)
        assert "keeps ending, the last time by signal 9" in server.log.splitlines()[-1]


@pytest.mark.slow
def test_idle_frontends_end_with_an_error_when_their_engine_does(chat_model, tmp_path):
    with (
        running_engine(tmp_path, chat_model) as (attach, process),
        serving(tmp_path, None, *attach, *TWO, module="hotloop") as server,
    ):
        process.terminate()
        assert server.process.wait(60) == 1
        assert "engine" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "give a MODEL"),
        (["--connect", "ipc:///none", "--max-model-len", "8"], "--max-model-len"),
    ],
)
def test_a_server_needs_one_engine(capsys, flags, cause):
    assert cli.main(["serve", *flags]) == 1
    assert cause in capsys.readouterr().err


def test_a_starting_frontend_never_makes_the_shared_socket_block():
    with socket.create_server(("127.0.0.1", 0)) as running, running.dup() as starting:
        running.setblocking(False)
        for copy in acceptors(starting):
            copy.close()
        assert not os.get_blocking(running.fileno())

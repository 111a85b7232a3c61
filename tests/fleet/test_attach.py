"""`hotloop engine`, and clients in other processes attaching to it."""

import os
import random
import shutil
import signal
import socket
import stat
from pathlib import Path

import psutil
import pytest
import zmq

from hotloop import LLM, AsyncLLM, ConfigError, EngineArgs, EngineDeadError, SamplingParams
from hotloop.client.fleet.replica import Replica
from hotloop.client.supervisor import Supervisor
from hotloop.protocol.address import listen
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.messages import PROTOCOL_VERSION, Failure, Hello
from hotloop.protocol.supervision import Place, Relayed, ToClient, Wanted
from tests.client.support import (
    LONG_CONTEXT,
    assert_at_rest,
    assert_idle,
    collect,
    drain,
    endless,
    greedy,
    has_exited,
    run,
    running_python,
    wait_until,
)
from tests.fleet.support import IDS_ONLY, KEY, engine_command, tokens

HELLO = [{"role": "user", "content": "hello"}]
TEMPLATE = "{{ messages[0].content }} red"
HOG = """
import sys
from hotloop import LLM, SamplingParams
llm = LLM.connect(sys.argv[1], key=sys.argv[2] or None)
llm.generate([[5]] * int(sys.argv[3]), SamplingParams(max_tokens=None, ignore_eos=True))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("at")


@pytest.fixture(scope="module")
def ipc(tiny_chat, folder):
    """An engine that was given relative paths, whose tokenizer and template have since gone."""
    shutil.copytree(tiny_chat, folder / "model")
    (folder / "template").write_text(TEMPLATE)
    flags = ["--chat-template", "template", "--max-num-seqs", 4, "--seed", 1]
    flags += ["--hf-overrides", '{"max_position_embeddings": 32768}', "--max-model-len", 32768]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(folder / "engine"))
    options = {"cwd": folder, "env": environment}
    with engine_command("model", "--bind", "ipc://engine", *flags, **options) as (process, address):
        for path in (folder / "template", *folder.glob("model/tokenizer*")):
            path.unlink()
        yield process, address


@pytest.fixture(scope="module")
def tcp(tiny_llama):
    args = EngineArgs(tiny_llama, max_num_seqs=4, **IDS_ONLY, **LONG_CONTEXT)
    with Supervisor(args, "tcp://127.0.0.1:0", KEY) as supervisor:
        yield supervisor


@pytest.fixture(params=["ipc", "tcp"])
def where(request):
    if request.param == "ipc":
        return request.getfixturevalue("ipc")[1], None
    return request.getfixturevalue("tcp").address, KEY


def test_many_clients_learn_the_tokenizer_and_template_and_leave_the_engine_running(ipc, tiny_chat):
    class Subclass(AsyncLLM):
        def __init__(self, engine_args):
            super().__init__(engine_args)
            self.marked = True

    with LLM(tiny_chat, device="cpu", multiprocess=False, chat_template=TEMPLATE) as own:
        (expected,) = own.chat(HELLO, greedy())
    with LLM.connect(ipc[1]) as first, Subclass.connect(ipc[1]) as second:
        with LLM.connect(ipc[1]) as third:
            third.llm_engine.add_request("left running", "red", endless())
        (output,) = first.chat(HELLO, greedy())
        assert (output.prompt, output.outputs) == ("hello red", expected.outputs)
        stream = second.generate(second.render_chat(HELLO), greedy(), "id")
        assert run(collect(stream))[-1].outputs == expected.outputs
        assert second.marked and second.engine_args.max_num_seqs == 4
        wait_until(lambda: not first.get_stats().num_running, 30)


def test_clients_of_a_seeded_engine_do_not_draw_the_same_samples(ipc):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    with LLM.connect(ipc[1]) as first, LLM.connect(ipc[1]) as second:
        assert tokens(first.generate("red", params)) != tokens(second.generate("red", params))


def test_a_stopped_client_delays_nobody_and_a_killed_ones_requests_are_aborted(where):
    address, key = where
    with LLM.connect(address, key=key) as llm:
        expected = tokens(llm.generate([5, 6], greedy(300)))
        with running_python("-c", HOG, address, key or "", 3) as hog:
            wait_until(lambda: llm.get_stats().num_running == 3, 60)
            hog.send_signal(signal.SIGSTOP)
            assert tokens(llm.generate([5, 6], greedy(300))) == expected
        wait_until(lambda: not llm.get_stats().num_running, 10)
        assert_idle(llm.get_stats(), llm.config)


def test_a_killed_clients_waiting_requests_are_aborted_before_they_run(where):
    address, key = where
    with LLM.connect(address, key=key) as llm:
        llm.llm_engine.add_request("fills the batch", [5], endless(n=4))
        with running_python("-c", HOG, address, key or "", 5):
            wait_until(lambda: llm.get_stats().num_waiting == 5, 60)
        wait_until(lambda: not llm.get_stats().num_waiting, 10)
        assert llm.get_stats().num_running == 4
        llm.llm_engine.abort_request("fills the batch")
        assert_idle(llm.get_stats(), llm.config)


def test_raw_bytes_and_senseless_messages_do_not_stop_the_engine(ipc, tcp):
    rng, path = random.Random(0), ipc[1].removeprefix("ipc://")
    with LLM.connect(ipc[1]) as llm, LLM.connect(tcp.address, key=KEY) as remote:
        expected = [tokens(each.generate([5, 6], greedy())) for each in (llm, remote)]
        core = llm._session.transport._addresses[0].removeprefix("ipc://")
        port = ("127.0.0.1", int(tcp.address.rpartition(":")[2]))
        for target in [path, core, port] * 20:
            with socket.socket(socket.AF_INET if target is port else socket.AF_UNIX) as raw:
                raw.connect(target)
                raw.sendall(rng.randbytes(rng.randint(1, 300)))
        senseless = [
            Place(0, [], []),
            Place(0, [0], [Wanted(-1, [])]),
            Relayed(7, 0),
            Relayed(0, 0),
        ]
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.linger, dealer.rcvtimeo = 0, 30_000
            dealer.connect(ipc[1])
            for message in (Hello(PROTOCOL_VERSION), *senseless):
                dealer.send_multipart(Encoder().encode(message))
            answers = [Decoder(ToClient).decode(dealer.recv_multipart()) for _ in range(3)]
            while sum(isinstance(answer, Failure) for answer in answers) < len(senseless):
                answers.append(Decoder(ToClient).decode(dealer.recv_multipart()))
        assert [tokens(each.generate([5, 6], greedy())) for each in (llm, remote)] == expected


def test_sockets_are_private_and_tcp_listens_only_where_it_was_told(ipc, tcp):
    def mode(path):
        return stat.S_IMODE(os.stat(path).st_mode)

    assert mode(ipc[1].removeprefix("ipc://")) == 0o600
    assert mode(Path(tcp._replicas[0].address.removeprefix("ipc://")).parent) == 0o700
    tcp.wait_ready()
    engine = psutil.Process(ipc[0].pid)
    core = psutil.Process(tcp._replicas[0].core.process.pid)
    assert not any(each.net_connections("tcp") for each in (core, engine, *engine.children()))
    port = int(tcp.address.rpartition(":")[2])
    listening = [s.laddr for s in psutil.Process().net_connections("tcp") if s.status == "LISTEN"]
    assert [ip for ip, number in listening if number == port] == ["127.0.0.1"]


def test_a_key_may_keep_the_newline_of_its_file(tcp):
    with LLM.connect(tcp.address, key=f"{KEY}\n") as llm:
        assert llm.get_stats().num_blocks > 0


def test_a_wrong_key_or_address_gives_a_clear_error(tcp, folder):
    with pytest.raises(EngineDeadError, match="key is wrong"):
        LLM.connect(tcp.address, key="another key, just as long")
    with pytest.raises(EngineDeadError, match=r"no engine answered .* within 0\.2 s"):
        LLM.connect(f"ipc://{folder}/nothing", timeout=0.2)
    for address, key, problem in [
        (tcp.address, None, "needs a key"),
        (tcp.address, "short", "needs a key"),
        (tcp.address, "short" + " " * 16, "needs a key"),
        ("127.0.0.1:8000", None, "ipc://PATH or tcp://HOST:PORT"),
        ("ipc://" + "x" * 200, None, "1 to 103 bytes"),
        ("ipc://engine", KEY, "tcp:// only"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            LLM.connect(address, key=key)
        with pytest.raises(ConfigError, match=problem):
            Supervisor(EngineArgs("model"), address, key)


def test_an_address_that_is_taken_is_refused_and_left_alone(where, folder):
    address, key = where
    (folder / "file").write_text("precious")
    for taken in [(address, key), (f"ipc://{folder}/file", None)]:
        with pytest.raises(ConfigError, match="already in use"):
            Supervisor(EngineArgs("model"), *taken)
    assert (folder / "file").read_text() == "precious"
    with LLM.connect(address, key=key) as llm:
        llm.check_health()


def test_an_engine_that_is_slow_to_stop_leaves_its_successors_socket(folder, monkeypatch):
    address, successors = f"ipc://{folder}/handed-over", []

    def close(replica, close=Replica.close):
        successors.append(listen(address)[0])
        close(replica)

    monkeypatch.setattr(Replica, "close", close)
    Supervisor(EngineArgs("model", **IDS_ONLY), address).close()
    with successors[0]:
        assert (folder / "handed-over").is_socket()


def test_an_idle_engine_with_a_client_blocks(ipc):
    engine = psutil.Process(ipc[0].pid)
    with LLM.connect(ipc[1]) as llm:
        llm.generate("red", greedy())
        assert_at_rest(engine, *engine.children())


@pytest.mark.slow
def test_clients_over_tcp_resume_after_a_crash(tcp):
    params = SamplingParams(max_tokens=400, ignore_eos=True, seed=3)
    with LLM.connect(tcp.address, key=KEY) as first, LLM.connect(tcp.address, key=KEY) as second:
        (expected,) = first.generate([5, 6], params)
        for llm in (first, second):
            llm.llm_engine.add_request("id", [5, 6], params)
        while not second.llm_engine.step():
            pass
        tcp._replicas[0].core.process.kill()
        for llm in (first, second):
            assert drain(llm.llm_engine)[-1].outputs == expected.outputs


def test_sigterm_stops_the_engine_tells_its_clients_and_leaves_nothing(tiny_llama, folder):
    (folder / "key").write_text(KEY + "\n")
    flags = ["--bind", "tcp://127.0.0.1:0", "--key-file", folder / "key", "--skip-tokenizer-init"]
    with engine_command(tiny_llama, *flags) as (process, address):
        (core,) = psutil.Process(process.pid).children()
        private = next(arg for arg in core.cmdline() if arg.startswith("ipc://"))
        with LLM.connect(address, key=KEY) as llm:
            process.terminate()
            assert process.wait(30) == 0
            with pytest.raises(EngineDeadError, match="shut down"):
                llm.generate([5])
    assert has_exited(core)
    assert not Path(private.removeprefix("ipc://")).parent.exists()


@pytest.mark.slow
def test_a_client_notices_that_its_engine_was_killed(tiny_llama, folder):
    command = ("-m", "hotloop", "engine", tiny_llama, "--bind", f"ipc://{folder}/doomed")
    with (
        running_python(*command, "--device", "cpu", "--skip-tokenizer-init") as process,
        LLM.connect(f"ipc://{folder}/doomed", timeout=60) as llm,  # while it starts
    ):
        process.kill()
        process.wait()
        with pytest.raises(EngineDeadError, match="has stopped"):
            llm.generate([5], endless())

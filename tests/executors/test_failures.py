"""A rank's process is killed or frozen: nothing hangs, nothing is left, and streams go on."""

import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hotloop import EngineArgs, EngineDeadError, RequestOutputKind
from hotloop.core.executor.base import Owner
from hotloop.core.executor.crew import Crew
from hotloop.core.executor.line import Line
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import Progress
from hotloop.protocol.ranks import ServeStore
from tests.client.support import core_of, drain, freeze, has_exited, running_python, wait_until
from tests.engine.support import start
from tests.executors.support import ranks_under, tokens_of, traffic
from tests.support.ranks import ThreadLauncher

PIPELINE = {"pipeline_parallel_size": 2, "hang_timeout": 3}
SIGNALS = [signal.SIGKILL, signal.SIGSTOP]
CAUSES = {signal.SIGKILL: "rank 1 was ended by signal 9", signal.SIGSTOP: "rank 1 .* not answered"}


@pytest.fixture(scope="module")
def supervised(tiny_llama):
    with start(tiny_llama, multiprocess=True, **PIPELINE) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with start(tiny_llama) as llm:
        return tokens_of(llm, max_tokens=200)


def assert_gone(processes):
    wait_until(lambda: all(map(has_exited, processes)), 10)


@pytest.mark.parametrize("how", [SIGNALS[0], pytest.param(SIGNALS[1], marks=pytest.mark.slow)])
def test_seeded_streams_resume_unchanged_after_a_rank_is_lost(supervised, expected, how):
    engine, ranks = supervised.llm_engine, ranks_under(core_of(supervised))
    for index, (prompt, params) in enumerate(zip(*traffic(max_tokens=200), strict=True)):
        params.output_kind = RequestOutputKind.CUMULATIVE
        engine.add_request(str(index), prompt, params)
    early = engine.step()
    ranks[how == signal.SIGKILL].send_signal(how)
    last = {int(each.request_id): each.outputs[0].token_ids for each in early + drain(engine)}
    assert [list(last[index]) for index in range(4)] == expected
    assert engine.get_stats().generated_tokens > 0  # by the new core
    assert_gone(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("how", SIGNALS, ids=str)
def test_a_rank_that_is_lost_in_a_control_call_fails_only_that_call(supervised, how):
    before = tokens_of(supervised)
    with pytest.raises(RuntimeError, match=CAUSES[how]):
        supervised.collective_rpc(lambda worker: worker.rank and os.kill(os.getpid(), how))
    assert tokens_of(supervised) == before


@pytest.mark.slow
def test_ranks_that_compute_for_long_are_not_taken_for_stuck(supervised):
    def slow_down(model):
        def spin(*_):
            hook.remove()
            while time.process_time() < began + 5:
                pass

        began, hook = time.process_time(), model.register_forward_pre_hook(spin)

    core = core_of(supervised)
    supervised.apply_model(slow_down)
    tokens_of(supervised)
    assert core_of(supervised) == core


@pytest.mark.parametrize("how", SIGNALS, ids=str)
def test_a_rank_that_is_lost_during_start_up_fails_the_start(tiny_llama, how):
    others = set(ranks_under())

    def connected():
        ranks = [rank for rank in ranks_under() if rank not in others]
        is_loading = len(ranks) == 2 and any("torch" in m.path for m in ranks[1].memory_maps())
        return is_loading and ranks

    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(start, tiny_llama, **PIPELINE)
        ranks = wait_until(connected, 60)

        ranks[1].send_signal(how)
        with pytest.raises(EngineDeadError, match=CAUSES[how]):
            starting.result(60)
    assert_gone(ranks)


@pytest.mark.slow
def test_without_a_supervisor_an_idle_engine_dies_promptly_with_its_rank(tiny_llama):
    with start(tiny_llama, distributed_executor_backend="mp") as llm:
        (info,) = llm.collective_rpc("get_worker_info")
        os.kill(info["pid"], signal.SIGKILL)
        with pytest.raises(EngineDeadError, match="rank 0 was ended by signal 9"):
            wait_until(llm.check_health, 10)


def test_even_frozen_ranks_die_with_a_parent_that_is_killed(tiny_llama):
    arguments = "tensor_parallel_size=2, skip_tokenizer_init=True, device='cpu'"
    with running_python(
        "-c", f"import hotloop; hotloop.LLM({tiny_llama!r}, {arguments})"
    ) as script:
        parent = psutil.Process(script.pid)
        wait_until(lambda: sum(rank.num_threads() > 2 for rank in ranks_under(parent)) == 2, 60)
        descendants = parent.children(recursive=True)
        freeze(ranks_under(parent)[0])
        parent.kill()
        assert_gone(descendants)


class Idle(ThreadLauncher):
    """One line, which nothing reads."""

    def __init__(self, host):
        self.host, self.cut = host, threading.Event()

    def prepare(self):
        return self.host

    def start(self, setups):
        self.lines = [Line(setups[0], self.cut.set)]

    def stop(self):
        pass


def assembled(host):
    crew = Crew(launcher := Idle(host), EngineArgs("model"), Owner(print))
    crew.assemble()
    return crew, launcher.lines[0], launcher.cut


def test_a_busy_rank_still_gets_what_its_core_sent_before_leaving():
    crew, line, cut = assembled(None)
    crew.send(ServeStore())
    crew.close(why := ErrorInfo("ConfigError", "the reason"))
    assert cut.wait(10)
    time.sleep(0.1)
    assert (list(line), line.farewell) == ([ServeStore()], why)
    line.close()


def test_over_tcp_a_stranger_gets_no_orders_and_cannot_end_the_engine():
    (crew, line, _), refused = assembled("127.0.0.1"), threading.Event()
    socket.create_connection(("127.0.0.1", int(line.setup.orders.rpartition(":")[2]))).close()
    line.setup.key = ""
    stranger = Line(line.setup, refused.set)
    stranger.send(Progress("from a stranger"))
    assert refused.wait(10)
    line.send(Progress("from the rank"))
    assert [crew.receive(10), crew.receive(0.2)] == [Progress("from the rank"), None]
    line.close()
    with pytest.raises(EngineDeadError, match="rank 0 has left"):
        crew.receive(10)
    stranger.close()
    crew.close()

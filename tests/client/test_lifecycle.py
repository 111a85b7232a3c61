"""Engines starting, failing, being interrupted and ending, in real processes."""

import asyncio
import gc
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import uvloop

import hotloop
from hotloop import (
    LLM,
    AsyncLLM,
    CheckpointError,
    EngineArgs,
    EngineDeadError,
    LLMEngine,
    ProtocolError,
    UnknownArgumentError,
)
from tests.client.support import (
    LONG_CONTEXT,
    ROOT,
    assert_idle,
    collect,
    core_of,
    endless,
    freeze,
    greedy,
    has_exited,
    python,
    run,
    running_python,
    wait_until,
)

IDS_ONLY = {"device": "cpu", "skip_tokenizer_init": True}
NO_RESCUE = {"max_restarts": 0, "hang_timeout": 3600}
"""No timeout ends a wait, so only noticing the death can."""
both_transports = pytest.mark.parametrize("multiprocess", [True, False], ids=["process", "thread"])


def script(model, body, **args):
    return (
        "import os, sys\nfrom hotloop import LLM, SamplingParams\n"
        f"llm = LLM({model!r}, **{args!r})\n{body}"
    )


def first_tokens(llm):
    return llm.generate([5, 6], greedy(4))[0].outputs[0].token_ids


def resources():
    me = psutil.Process()
    return me.children(recursive=True), me.num_fds(), me.num_threads()


def test_import_loads_only_the_few_libraries_that_every_client_needs():
    """`python -m bench overhead` times it."""
    code = (
        "import sys, importlib.metadata; before = set(sys.modules); from hotloop import *\n"
        "installed = importlib.metadata.packages_distributions()\n"
        "print(*installed.keys() & (sys.modules.keys() - before))"
    )
    loaded = set(python("-c", code).stdout.split())
    assert loaded - {"hotloop", "typing_extensions"} == {"msgspec", "numpy", "tqdm", "zmq"}


def test_the_engines_process_imports_no_client():
    code = (
        "import sys, hotloop.core.process\n"
        "print('hotloop.client' in sys.modules, set(hotloop.__all__) <= set(dir(hotloop)))"
    )
    assert python("-c", code).stdout.split() == ["False", "True"]


def test_a_script_without_a_main_guard_runs_once_and_never_imports_torch(tiny_chat, tmp_path):
    body = (
        "llm.chat([{'role': 'user', 'content': 'hello'}], SamplingParams(stop='x', logprobs=1))\n"
        "print('ran', 'torch' in sys.modules, llm._session.transport.address)"
    )
    (tmp_path / "main.py").write_text(script(tiny_chat, body, device="cpu"))
    (tmp_path / "pickletools.py").write_text("raise SystemExit('the core imported a user module')")
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = python(tmp_path / "main.py", cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
    assert result.returncode == 0, result.stderr
    ran, imported_torch, address = result.stdout.split()
    assert (ran, imported_torch) == ("ran", "False")
    assert "Ready" in result.stderr
    assert not Path(address.removeprefix("ipc://")).parent.exists()  # left open, cleaned at exit


def test_a_script_on_stdin_starts_the_hotloop_that_it_found_itself(tiny_llama, tmp_path):
    """The copy is only in the working directory, and marks each process that imports it."""
    copy = shutil.copytree(Path(hotloop.__file__).parent, tmp_path / "hotloop")
    with (copy / "__init__.py").open("a") as file:
        file.write("print('the copy', flush=True)\n")
    body = "llm.generate([5])\nprint('transformers' in sys.modules)"
    result = python("-", input=script(tiny_llama, body, **IDS_ONLY), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (0, "the copy\nFalse\n"), result.stderr
    assert "the copy" in result.stderr  # the core's stdout


@both_transports
def test_ctrl_c_aborts_the_call_and_the_next_one_gets_its_own_results(tiny_llama, multiprocess):
    body = """
short = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
expected = llm.generate([5, 6], short)[0].outputs
for _ in range(3):
    try:
        print("generating", flush=True)
        llm.generate([[7]] * 8, SamplingParams(max_tokens=None, ignore_eos=True))
    except KeyboardInterrupt:
        (output,) = llm.generate([5, 6], short)
        stats = llm.get_stats()
        idle = stats.num_running == stats.num_waiting == stats.num_blocks - stats.num_free_blocks
        print(output.outputs == expected, idle and not stats.num_running, flush=True)
"""
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += script(tiny_llama, body, multiprocess=multiprocess, **IDS_ONLY, **LONG_CONTEXT)
    with running_python("-c", code, start_new_session=True) as process:
        for delay in (0.02, 0.1, 0.3):
            assert process.stdout.readline() == "generating\n"
            time.sleep(delay)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            assert process.stdout.readline() == "True True\n"
        assert process.wait(30) == 0


@pytest.mark.parametrize("moment", ["loading", "decoding"])
def test_the_core_exits_when_its_parent_is_killed(tiny_llama, moment):
    body = (
        "print(flush=True)\n"
        "llm.generate([5], SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)"
    )
    with running_python("-c", script(tiny_llama, body, **IDS_ONLY, **LONG_CONTEXT)) as parent:
        if moment == "decoding":
            parent.stdout.readline()
        wait_until(psutil.Process(parent.pid).children, 30)
        time.sleep(0.5)
        descendants = psutil.Process(parent.pid).children(recursive=True)
        address = next(arg for arg in descendants[0].cmdline() if arg.startswith("ipc://"))
        parent.kill()
        wait_until(lambda: all(map(has_exited, descendants)), 30)
    assert not Path(address.removeprefix("ipc://")).parent.exists()


def test_a_forked_child_neither_uses_nor_stops_nor_holds_the_engine(tiny_llama):
    body = """
from hotloop import EngineDeadError
if not os.fork():
    try:
        llm.generate([5])
    except EngineDeadError as error:
        print(error, flush=True)
    llm.shutdown()
    sys.exit()
os.wait()
print(len(llm.generate([5])), flush=True)
hold, release = os.pipe()
if not os.fork():
    os.close(release)
    os.read(hold, 1)
    os._exit(0)
supervisor = llm._session.transport.owned
core = supervisor._replicas[0].core.process
llm.shutdown()
print(core.poll() is not None and supervisor._ended.is_set())
"""
    result = python("-c", script(tiny_llama, body, **IDS_ONLY))
    refusal, *rest = result.stdout.splitlines()
    assert "parent process" in refusal
    assert (rest, result.returncode) == (["1", "True"], 0), result.stderr


def test_five_engines_in_turn_leave_nothing_behind(tiny_llama):
    """In a process of its own, since what earlier tests left open may close at any moment."""
    result = python("-c", f"from {__name__} import five_engines; five_engines({tiny_llama!r})")
    assert result.returncode == 0, result.stderr


def five_engines(model):
    args = EngineArgs(model, **IDS_ONLY)
    gc.collect()
    before = resources()

    with LLM.from_engine_args(args) as llm:
        expected = first_tokens(llm)
    llm.shutdown()
    with pytest.raises(EngineDeadError, match="shut down"):
        first_tokens(llm)
    assert first_tokens(LLM.from_engine_args(args)) == expected  # dropped without a shutdown
    LLMEngine(args).add_request("dropped while running", [5], greedy(400))
    assert run(collect(AsyncLLM(args).generate([5, 6], greedy(4), "id")))[-1].finished

    async def in_loop():
        async with AsyncLLM(args) as engine:
            return await collect(engine.generate([5, 6], greedy(4), "id"))

    assert run(in_loop())[-1].outputs[0].token_ids == expected
    assert (after := resources())[:2] == before[:2], (before, after)
    # The system counts a thread for a moment after Python has joined it.
    wait_until(lambda: resources() == before, 5)


def test_an_in_process_engine_leaves_no_thread_or_descriptor(tiny_llama):
    def counts():
        assert len(first_tokens(LLM(tiny_llama, multiprocess=False, **IDS_ONLY))) == 4
        return threading.active_count(), psutil.Process().num_fds()

    assert counts() == counts()


@pytest.mark.slow
def test_eight_engines_run_at_once(tiny_llama):
    before = psutil.Process().children()
    with ThreadPoolExecutor(8) as pool:
        engines = list(pool.map(lambda _: LLM(tiny_llama, **IDS_ONLY), range(8)))
    results = [first_tokens(llm) for llm in engines]  # the threads that started them are gone
    for llm in engines:
        assert_idle(llm.get_stats(), llm.config)
        llm.shutdown()
    assert results == [results[0]] * 8
    assert psutil.Process().children() == before


def test_with_no_restarts_a_killed_core_wakes_a_blocked_call(tiny_llama):
    with LLM(tiny_llama, **NO_RESCUE, **IDS_ONLY, **LONG_CONTEXT) as llm:
        threading.Timer(0.3, core_of(llm).kill).start()
        with pytest.raises(EngineDeadError, match="signal 9"):
            llm.generate([5], endless())
        with pytest.raises(EngineDeadError, match="signal 9"):
            llm.get_stats()


def test_with_no_restarts_a_killed_core_wakes_every_stream_and_call(tiny_llama):
    async def wait_for_death(engine):
        core = core_of(engine)
        waiters = [collect(engine.generate([5], endless(), str(index))) for index in range(8)]
        streams = asyncio.gather(*waiters, return_exceptions=True)
        await asyncio.sleep(0.2)
        freeze(core)
        call = asyncio.gather(engine.get_stats(), return_exceptions=True)
        await asyncio.sleep(0.1)
        core.kill()
        return await streams + await call

    with AsyncLLM(EngineArgs(tiny_llama, **NO_RESCUE, **IDS_ONLY, **LONG_CONTEXT)) as engine:
        errors = run(wait_for_death(engine), uvloop.run)
        assert [type(error) for error in errors] == [EngineDeadError] * 9
        with pytest.raises(EngineDeadError):
            run(engine.check_health())


def test_a_crash_in_a_step_reaches_the_caller_with_its_cause(tiny_llama, monkeypatch):
    with LLM(tiny_llama, multiprocess=False, **IDS_ONLY) as llm:
        monkeypatch.setattr("hotloop.core.engine.EngineCore.step", lambda core: 1 / 0)
        with pytest.raises(EngineDeadError, match="division by zero") as raised:
            llm.generate([5])
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


@both_transports
def test_a_shutdown_from_another_thread_wakes_a_blocked_call(tiny_llama, multiprocess):
    llm = LLM(tiny_llama, multiprocess=multiprocess, **IDS_ONLY, **LONG_CONTEXT)
    timer = threading.Timer(0.2, llm.shutdown)
    timer.start()
    with pytest.raises(EngineDeadError, match="shut down"):
        llm.generate([5], endless())
    timer.join()


def test_a_shutdown_from_another_thread_wakes_a_stream(tiny_llama):
    engine = AsyncLLM(EngineArgs(tiny_llama, multiprocess=False, **IDS_ONLY, **LONG_CONTEXT))
    timer = threading.Timer(0.2, engine.shutdown)
    timer.start()
    with pytest.raises(EngineDeadError, match="shut down"):
        run(collect(engine.generate([5], endless(), "id")))
    timer.join()


@both_transports
def test_a_failed_start_raises_its_real_cause(tiny_llama, tmp_path, multiprocess):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut short")
    before = psutil.Process().children()
    with pytest.raises(CheckpointError, match=r"model\.safetensors"):
        LLM(folder, multiprocess=multiprocess, **IDS_ONLY)
    assert psutil.Process().children() == before


def test_a_start_that_fails_in_the_client_stops_the_core(tiny_llama):
    before = psutil.Process().children()
    with pytest.raises(CheckpointError, match="no tokenizer files"):
        LLM(tiny_llama, device="cpu")
    with pytest.raises(UnknownArgumentError, match="max_model_len"):
        LLM(tiny_llama, max_model_length=8)
    assert psutil.Process().children() == before


def test_a_core_of_another_protocol_version_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr("hotloop.client.session.PROTOCOL_VERSION", 0)
    for multiprocess in (True, False):
        with pytest.raises(ProtocolError, match="protocol version"):
            LLM(tiny_llama, multiprocess=multiprocess, **IDS_ONLY)

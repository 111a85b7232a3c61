"""Callers' code and installed plugins, with real engine processes and two replicas."""

import asyncio
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from hotloop import LLM, AsyncLLM, ConfigError, InvalidRequestError
from hotloop.protocol import extend
from hotloop.protocol.plain import pack
from tests.client.support import core_of, greedy, python, run, supervisor_of
from tests.engine.support import generate, random_ids, start


@pytest.fixture(scope="module")
def llm(worded_llama, site):
    options = {"worker_extension_cls": "tests.extend.plugins.Tools", "io_processor_plugin": "table"}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        with LLM(worded_llama, device="cpu", data_parallel_size=2, **options) as llm:
            yield llm


@pytest.fixture
def attached(llm):
    with AsyncLLM.connect(supervisor_of(llm).address) as client:
        yield client


class Marker:
    """A callable whose unpickling leaves a folder behind."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)

    def __call__(self, worker):
        pass


def test_a_call_reaches_the_worker_of_each_replica(llm):
    pids = [core_of(llm, replica).pid for replica in (0, 1)]
    assert [info["pid"] for info in llm.collective_rpc("get_worker_info")] == pids
    assert llm.collective_rpc(lambda worker, by: os.getpid() + by, args=(1,)) == [
        pid + 1 for pid in pids
    ]
    assert llm.apply_model(lambda model: type(model).__name__) == ["Llama", "Llama"]


def test_arrays_and_tensors_cross_the_wire_both_ways(llm):
    array, tensor = np.arange(6.0).reshape(2, 3).T, torch.randn(300, 400).bfloat16().T
    (args, kwargs), _ = llm.collective_rpc("echo", args=(array, 2**80), kwargs={"t": tensor})
    assert np.array_equal(args[0], array) and args[1] == 2**80
    assert kwargs["t"].dtype == torch.bfloat16 and torch.equal(kwargs["t"], tensor)


@pytest.mark.parametrize(
    ("how", "kind", "text"),
    [("key", KeyError, "missing"), ("text", ValueError, "ud800"), ("exit", RuntimeError, "leav")],
)
def test_an_exception_fails_only_its_call(llm, how, kind, text):
    before = llm.collective_rpc("get_worker_info")
    with pytest.raises(kind, match=text) as caught:
        llm.collective_rpc("fail", args=(how,))
    assert "in fail" in caught.value.__notes__[0]
    assert llm.collective_rpc("get_worker_info") == before


def test_a_timeout_ends_the_wait_and_the_late_answer_goes_to_nobody(llm, attached):
    with pytest.raises(TimeoutError, match=r"within 0\.05 s"):
        llm.collective_rpc("nap", timeout=0.05, args=(2,))
    assert llm.collective_rpc("width", timeout=60) == [64, 64]

    async def scenario():
        with pytest.raises(TimeoutError, match=r"within 0\.05 s"):
            await attached.collective_rpc("nap", timeout=0.05, args=(2,))
        return await attached.collective_rpc("width")

    assert run(scenario()) == [64, 64]


def test_only_the_starter_may_send_a_callable(llm, attached, tmp_path):
    marker = Marker(tmp_path / "unpickled")

    async def scenario():
        with pytest.raises(PermissionError, match="process that started the engine"):
            await attached.collective_rpc(marker)
        attached._session.transport.starter_key = bytes(32)
        with pytest.raises(PermissionError, match="process that started the engine"):
            await attached.apply_model(marker)
        with pytest.raises(PermissionError):
            await attached._results(extend.CallWorkers("width", pack(((), {})), b"code"))
        code = {"tokenizer.py": b""}
        with pytest.raises(PermissionError, match="tokenizer's own code"):
            save = extend.SaveWeights("tensorizer", str(tmp_path), "m.tensors", None, code)
            await attached._results(save)

    run(scenario())
    assert not list(tmp_path.iterdir())
    with pytest.raises((TypeError, FileExistsError)):  # what it unpickles to cannot be called
        llm.collective_rpc(marker)
    assert Path(marker.path).exists()


def test_the_key_is_not_where_other_processes_can_read_it(llm, attached):
    key, core = llm._session.transport.starter_key, core_of(llm)
    shown = repr((core.cmdline(), core.environ(), attached.engine_args, attached.config))
    assert len(key) == 32 and key.hex() not in shown and repr(key)[2:-1] not in shown
    assert attached._session.transport.starter_key == b""


def test_one_replica_saves(llm, tmp_path):
    llm.save_sharded_state(tmp_path)
    with start(tmp_path, skip_tokenizer_init=False) as saved:
        ours, theirs = (generate(each, "abc 12")[0].outputs[0].text for each in (saved, llm))
    assert ours == theirs


def test_an_installed_logits_processor_needs_no_argument(llm):
    outputs = generate(llm, [random_ids(5, seed) for seed in range(4)], 3, extra_args={"force": 9})
    assert [output.outputs[0].token_ids for output in outputs] == [[9, 9, 9]] * 4


def test_an_io_processor_turns_data_into_prompts_and_back(llm, attached):
    table = {"a": "one", "b": "two", "c": "three"}
    outputs = llm.generate([f"{k}={v}" for k, v in table.items()], greedy(5), use_tqdm=False)
    expected = {key: o.outputs[0].token_ids for key, o in zip(table, outputs, strict=True)}
    assert llm.process({"data": table}, greedy(5)) == expected
    assert llm.process({"data": table}) == {key: ids[:3] for key, ids in expected.items()}
    assert run(attached.process({"data": table}, greedy(5))) == expected


def test_bad_data_is_refused_and_leaves_no_request_behind(llm, attached):
    with pytest.raises(InvalidRequestError, match=r"data: Table refused it.*a table is a dict"):
        llm.process({"data": 3})
    with pytest.raises(InvalidRequestError, match="only key is 'data'"):
        llm.process("text")

    async def scenario():
        with pytest.raises(InvalidRequestError, match="context"):
            await attached.process({"data": {"a": "fits", "b": "x" * 600}}, greedy(500))
        assert len(asyncio.all_tasks()) <= 2  # this one, and on Python 3.11 `run`'s
        return await attached.get_stats()

    stats = run(scenario())
    assert stats.num_running == stats.num_waiting == 0


def test_an_unknown_io_processor_is_refused_before_the_model_loads(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    with pytest.raises(ConfigError, match=r"'tabel' is not an entry point.*: table"):
        start(site, io_processor_plugin="tabel")


@pytest.mark.slow
def test_code_that_kills_the_core_runs_once(tiny_llama, tmp_path):
    def die(model):
        with open(tmp_path / "runs", "a") as file:
            file.write("x")
        os._exit(3)

    with start(tiny_llama, multiprocess=True) as llm:
        with pytest.raises(RuntimeError, match="status 3"):
            llm.apply_model(die)
        assert llm.apply_model(lambda model: model.shape.num_layers) == [2]
        assert len(generate(llm, [[3]], 2)[0].outputs[0].token_ids) == 2
    assert (tmp_path / "runs").read_text() == "x"


SCRIPT = """
import sys
from hotloop import LLM
from helpers import double

def depth(model):
    return double(len(model.layers))

options = {"worker_extension_cls": "helpers.Extension", "skip_tokenizer_init": True}
with LLM(sys.argv[1], device="cpu", **options) as llm:
    print(llm.apply_model(depth), llm.collective_rpc("place"), "torch" in sys.modules)
"""
HELPERS = """
def double(x):
    return 2 * x

class Extension:
    def place(self):
        return self.rank, self.device.type
"""


@pytest.mark.slow
def test_a_script_sends_its_own_functions_and_names_the_modules_beside_it(tiny_llama, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "helpers.py").write_text(HELPERS)
    result = python(tmp_path / "script.py", tiny_llama)
    assert result.stdout == "[4] [(0, 'cpu')] False\n", result.stderr

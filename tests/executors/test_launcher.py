"""Engines inside a trainer's processes under torchrun, which runs colocated.py."""

import json
import os
import re
import socket

import pytest

from hotloop import ConfigError
from tests.client.support import ROOT, python, running_python
from tests.engine.support import start
from tests.executors.support import tokens_of
from tests.support.checkpoints import save_tiny
from tests.support.structured import save_tokenizer


def torchrun(processes, model, folder, device="cpu", timeout=250):
    """What each rank saw."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    command = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *meeting]
    script = ["-m", "tests.executors.colocated", model, folder, device]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": path}
    done = python(*command, *script, env=variables, timeout=timeout)
    assert done.returncode == 0, done.stderr[-5000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(processes)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tokenizer(save_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def seen(request, model, tmp_path_factory):
    """Of one engine of two ranks, or of two such engines."""
    return torchrun(request.param, model, tmp_path_factory.mktemp("seen"))


@pytest.mark.parametrize("engine", ["tensor", "pipeline", "alone", "updated"])
def test_every_rank_gets_the_tokens_of_one_rank(seen, model, engine):
    with start(model) as llm:
        assert [each[engine] for each in seen] == [tokens_of(llm)] * len(seen)


@pytest.mark.parametrize("what", ["unseeded", "grammar", "steps"])
def test_an_engines_ranks_agree_whatever_their_timing_and_engines_are_independent(seen, what):
    firsts, seconds = ([repr(each[what]) for each in seen[place::2]] for place in (0, 1))
    assert firsts == seconds and len(set(firsts)) == len(firsts)


def test_the_trainers_group_works_during_and_after_the_engines(seen):
    assert all(each["group works"] for each in seen)


def test_each_rank_runs_its_own_callable_within_its_timeout(seen):
    assert [each["own code"] for each in seen] == [[0, 1], [0, 1], [2, 3], [2, 3]][: len(seen)]
    assert all(each["late"].startswith("TimeoutError") for each in seen)


def test_ranks_that_part_ways_get_an_error_and_no_hang(seen):
    for each in seen:
        assert re.match("EngineDeadError: .*same calls.*other arguments", each["disagreement"])
    assert seen[0]["left"].startswith("EngineDeadError: rank 1 has left")


def test_every_rank_hears_why_an_engine_cannot_start(seen):
    problems = ["max_model_len=1000000", "not a multiple", "need LLM or LLMEngine"]
    problems.append("max_model_len is 64 on its rank 0 and 65 on rank 1")
    for each in seen:
        for error, problem in zip(each["refused"], problems, strict=True):
            assert error.startswith("ConfigError") and problem in error


FREEZING = """
import os, signal, sys, torch.distributed as dist, hotloop
dist.init_process_group("gloo", sys.argv[2], rank=int(sys.argv[3]), world_size=2)
llm = hotloop.LLM(sys.argv[1], tensor_parallel_size=2, device="cpu", skip_tokenizer_init=True,
                  distributed_executor_backend="external_launcher", hang_timeout=3)
def freeze(*_):
    if sys.argv[3] == sys.argv[4]:
        os.kill(os.getpid(), signal.SIGSTOP)
llm.apply_model(lambda model: model.register_forward_pre_hook(freeze) and None)
try:
    llm.generate([[5, 6, 7]], use_tqdm=False)
except hotloop.EngineDeadError as error:
    print(error, flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_does_not_hang_the_other(model, tmp_path, monkeypatch, frozen):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = ("-c", FREEZING, model, f"file://{tmp_path}/store")
    with running_python(*command, frozen, frozen):
        other = python(*command, 1 - frozen, frozen)
    assert other.returncode == 0 and "answer" in other.stdout, other.stderr[-3000:]


def test_without_a_launcher_the_error_says_what_is_needed(model, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(ConfigError, match="needs torchrun"):
        start(model, distributed_executor_backend="external_launcher", tensor_parallel_size=2)

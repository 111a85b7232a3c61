"""Ranks that answer differently leave the engine in one state, and the caller hears the cause."""

import itertools
import threading

import pytest

from hotloop import EngineDeadError, InsufficientMemoryError, InvalidRequestError
from hotloop.protocol import live, lora
from hotloop.protocol.messages import StartProfile
from hotloop.worker.worker import Worker
from tests.client.support import wait_until
from tests.engine.support import assert_greedy, generate, load_reference, random_ids, start
from tests.lora.support import Shelf
from tests.support.checkpoints import tiny_model
from tests.support.ranks import thread_ranks

PROMPTS = [random_ids(20)]


@pytest.fixture(scope="module")
def engine(tiny_llama, tmp_path_factory):
    traces = {"torch_profiler_dir": str(tmp_path_factory.mktemp("traces"))}
    arguments = {"tensor_parallel_size": 2, "enable_lora": True, "profiler_config": traces}
    with thread_ranks() as executor, start(tiny_llama, **arguments) as llm:
        yield llm, executor.workers


@pytest.fixture(scope="module")
def shelf(tiny_llama, tmp_path_factory):
    return Shelf(tiny_llama, tmp_path_factory.mktemp("adapters"))


def intercept(monkeypatch, worker, kind, replacement):
    def call(operation, call=worker.call):
        return replacement(operation, call) if isinstance(operation, kind) else call(operation)

    monkeypatch.setattr(worker, "call", call)


def refuse(*_):
    raise OSError("the disk is full")


def test_each_rank_returns_its_value_and_any_ranks_error_is_raised(engine):
    llm, _ = engine
    assert llm.collective_rpc(lambda worker: (worker.rank, worker.world_size)) == [(0, 2), (1, 2)]
    with pytest.raises(ZeroDivisionError):
        llm.collective_rpc(lambda worker: 1 / (1 - worker.rank))


def test_an_adapter_waits_for_the_slowest_ranks_read(engine, shelf, monkeypatch):
    llm, workers = engine
    polls = itertools.count()

    def late(operation, call):
        return call(operation) if next(polls) > 20 else lora.Reads([])

    intercept(monkeypatch, workers[1], lora.CollectReads, late)
    shelf.check(llm, [shelf.save(), None])


@pytest.mark.parametrize("problem", ["nowhere", "not the same for every rank"])
def test_an_adapter_that_one_rank_reads_otherwise_is_kept_by_none(
    engine, shelf, monkeypatch, problem
):
    llm, workers = engine
    held = [set(worker.runner.overlay._store._adapters) for worker in workers]
    path = "/nowhere" if problem == "nowhere" else shelf.save().path

    def elsewhere(read, call):
        return call(lora.ReadAdapter(read.key, path))

    intercept(monkeypatch, workers[1], lora.ReadAdapter, elsewhere)
    with pytest.raises(InvalidRequestError, match=problem):
        llm.add_lora(shelf.save())
    for worker, before in zip(workers, held, strict=True):
        assert set(worker.runner.overlay._store._adapters) <= before


def test_a_profile_that_one_rank_cannot_start_is_stopped_on_the_others(engine, monkeypatch):
    llm, workers = engine
    intercept(monkeypatch, workers[1], StartProfile, refuse)
    with pytest.raises(OSError, match="the disk is full"):
        llm.start_profile()
    assert not any(worker.profiler._active for worker in workers)


def test_a_tensor_that_one_rank_missed_is_missing_until_it_is_sent_again(
    engine, tiny_llama, monkeypatch
):
    llm, workers = engine
    weights = tiny_model().state_dict()
    for kind in (live.BeginUpdate, live.WriteWeights):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is full"):
            intercept(patch, workers[1], kind, refuse)
            llm.update_weights(weights)
        assert not any(worker.live._updates for worker in workers)
    with pytest.raises(RuntimeError, match="the model lacks"):
        generate(llm, PROMPTS)
    llm.update_weights(weights)
    assert_greedy(load_reference(tiny_llama), generate(llm, PROMPTS, logprobs=3))


@pytest.mark.parametrize("victim", [0, 1])
def test_a_failed_step_ends_the_engine_with_that_ranks_error(tiny_llama, victim):
    with thread_ranks() as executor, start(tiny_llama, tensor_parallel_size=2) as llm:

        def fail(plan):
            executor.workers[victim].ranks.close()  # so the other's collective fails first
            wait_until(lambda: executor.launcher.ranks[1 - victim]._has_failed, 30)
            raise MemoryError("the real cause")

        executor.workers[victim].forward = fail
        with pytest.raises(EngineDeadError, match=f"rank {victim} failed: MemoryError: the real"):
            generate(llm, PROMPTS)
        with pytest.raises(EngineDeadError):
            llm.get_stats()


def test_a_stuck_rank_ends_an_engine_that_has_no_supervisor(tiny_llama):
    release, arguments = threading.Event(), {"pipeline_parallel_size": 2, "hang_timeout": 2}
    with thread_ranks() as executor, start(tiny_llama, **arguments) as llm:
        executor.workers[1].sample = lambda masks: release.wait(60)
        with pytest.raises(EngineDeadError, match="stuck in one step"):
            generate(llm, PROMPTS)
        release.set()


def test_one_ranks_failure_to_load_is_raised_while_the_others_wait_for_it(tiny_llama, monkeypatch):
    def load(worker, config, report, load=Worker.load):
        if worker.ranks.rank == 1:
            raise InsufficientMemoryError("1 GiB is missing")
        return load(worker, config, report)

    monkeypatch.setattr(Worker, "load", load)
    with thread_ranks(), pytest.raises(InsufficientMemoryError, match=r"missing \(on rank 1\)"):
        start(tiny_llama, pipeline_parallel_size=2)

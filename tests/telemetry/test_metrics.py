"""Metrics equal what clients saw, whichever frontend and replica served them."""

import queue
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from hotloop import LLM, ConfigError, EngineArgs, LLMEngine, SamplingParams
from hotloop.protocol.messages import NewRequest, Submit
from hotloop.protocol.params import TokenParams
from tests.client.support import core_of, drain, endless, greedy, wait_until
from tests.core.support import Harness
from tests.server.support import COMPLETIONS, serving


def by_name(metrics):
    return {
        (metric.name.removeprefix("hotloop:"), metric.labels.get("finished_reason")): metric
        for metric in metrics
    }


def test_counts_and_times_equal_those_of_the_outputs(tiny_chat):
    prompt = {"prompt_token_ids": list(range(3, 43))}
    with LLM(tiny_chat, device="cpu", multiprocess=False) as llm:
        began = time.time()
        outputs = llm.generate(prompt, greedy(5), use_tqdm=False)
        outputs += llm.generate(prompt, SamplingParams(n=3, max_tokens=7, ignore_eos=True))
        elapsed = time.time() - began
        found = by_name(llm.get_metrics())
        assert all(metric.name.startswith("vllm:") for metric in llm.get_metrics("vllm:"))

    def value(name, reason=None):
        return found[name, reason].value

    def histogram(name):
        return found[name, None].count, found[name, None].sum

    assert [output.num_cached_tokens for output in outputs] == [0, 32]
    assert value("prompt_tokens") == value("prefix_cache_queries") == 4 * 40
    assert value("prefix_cache_hits") == 3 * 32
    assert value("generation_tokens") == 5 + 3 * 7
    assert (value("request_success", "length"), value("request_success", "stop")) == (4, 0)
    assert value("num_requests_running") == value("kv_cache_usage_perc") == 0
    assert histogram("request_params_n") == (2, 4)
    assert histogram("request_max_num_generation_tokens") == (2, 12)
    assert histogram("request_prefill_kv_computed_tokens") == (4, 40 + 3 * 8)
    assert histogram("iteration_tokens_total")[1] == 40 + 3 * 8 + 4 + 3 * 6
    buckets = found["request_generation_tokens", None].buckets
    assert [buckets[bound] for bound in ("2.0", "5.0", "10.0", "+Inf")] == [0, 1, 4, 4]

    gaps, decoding = histogram("inter_token_latency_seconds")
    assert gaps == 4 + 3 * 6
    assert decoding == pytest.approx(histogram("request_decode_time_seconds")[1])
    first, whole = (
        histogram("time_to_first_token_seconds"),
        histogram("e2e_request_latency_seconds"),
    )
    assert first[0] == whole[0] == 4
    assert 0 < first[1] < whole[1] < 4 * elapsed
    assert decoding < histogram("request_inference_time_seconds")[1] < whole[1]


def test_a_resumed_sample_is_not_counted_with_another_request():
    core, params = Harness().core, TokenParams(seed=0, max_tokens=3, ignore_eos=True)
    whole = NewRequest(0, np.ones(3, np.int32), params, arrival_time=1.0)
    second = NewRequest(1, whole.prompt, params, arrival_time=2.0, is_sibling=True, resumed=1)
    core.handle(b"a", Submit([whole, second]))
    while core.has_work:
        core.step()
    sizes = core.scheduler.metrics.read(core.stats(), True).histograms["request_params_n"]
    assert sizes.counts[:2] == [2, 0]


def test_a_stop_string_is_not_an_abort(reciter):
    with LLMEngine(EngineArgs(reciter, device="cpu", multiprocess=False)) as engine:
        engine.add_request("stops", "Colours:", endless(stop="green"))
        drain(engine)
        engine.add_request("aborted", "Colours:", endless())
        wait_until(engine.step, 60)
        assert by_name(engine.get_metrics())["num_requests_running", None].value == 1
        engine.abort_request("aborted")
        found = by_name(engine.get_metrics())
    reasons = ("stop", "abort", "length", "error")
    assert [found["request_success", reason].value for reason in reasons] == [1, 1, 0, 0]


class Broken:
    def __init__(self, args):
        pass

    def log(self, metrics):
        raise RuntimeError("this logger is broken")


@pytest.mark.slow
def test_stat_loggers_outlive_a_broken_one_and_a_restart(tiny_chat, caplog):
    seen = queue.SimpleQueue()

    class Keeper(Broken):
        log = staticmethod(seen.put)

    def latest(name):
        metric = by_name(seen.get(timeout=60)).get((name, None))
        return metric and metric.value

    args = EngineArgs(
        tiny_chat, device="cpu", stats_interval=0.05, stat_loggers=[f"{__name__}:Broken"]
    )
    with LLMEngine.from_engine_args(args, stat_loggers=[Keeper]) as engine:
        engine.add_request("a", "hello", greedy(6))
        wait_until(lambda: latest("generation_tokens") == 6, 60)  # though nobody calls step
        drain(engine)
        core_of(engine).kill()
        wait_until(lambda: latest("engine_restarts") == 1, 60)
        engine.add_request("b", "hello", greedy(4))
        drain(engine)
        wait_until(lambda: latest("generation_tokens") == 4, 60)
    assert "this logger is broken" in caplog.text


def test_stat_loggers_get_the_last_interval_under_the_served_name(tiny_chat):
    seen = []

    class Keeper(Broken):
        log = staticmethod(seen.append)

    args = EngineArgs(tiny_chat, device="cpu", stats_interval=1e4, served_model_name=["one", "two"])
    with LLMEngine.from_engine_args(args, stat_loggers=[Keeper]) as engine:
        engine.add_request("a", "hello", greedy(6))
        drain(engine)
    (metrics,) = seen
    assert by_name(metrics)["generation_tokens", None].value == 6
    assert {metric.labels["model_name"] for metric in metrics} == {"one"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stat_loggers": ["no_such_module:Logger"]}, "no_such_module.*PYTHONPATH"),
        ({"stat_loggers": ["builtins:str"]}, "no log method"),
        ({"stat_loggers": ["builtins:str"], "multiprocess": False}, "multiprocess=False"),
    ],
)
def test_a_stat_logger_that_cannot_run_is_refused(tiny_chat, options, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_chat, **options)


def test_any_frontend_reports_every_replica_and_every_request(tiny_chat, tmp_path):
    flags = ["--api-server-count", 2, "--data-parallel-size", 2, "--metrics-prefix", "vllm:"]
    flags += ["--served-model-name", "tiny", "--stats-interval", 0.01]
    with serving(tmp_path, tiny_chat, *flags, key="the-key", module="hotloop") as server:

        def complete(index):
            body = {"prompt": [index + 3] * 5, "max_tokens": 20 + index, "ignore_eos": True}
            return server.ok(COMPLETIONS, **body)["usage"]

        with ThreadPoolExecutor(16) as pool:
            usages = list(pool.map(complete, range(32)))
        pages = {httpx.get(f"{server.url}/metrics", trust_env=False).text for _ in range(12)}
        wait_until(lambda: "generated tokens/s" in server.log, 10)

    (page,) = pages
    samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
    assert {sample.labels["model_name"] for sample in samples} == {"tiny"}
    totals = Counter()
    for sample in samples:
        totals[sample.name] += sample.value
    assert totals["vllm:generation_tokens_total"] == sum(u["completion_tokens"] for u in usages)
    assert totals["vllm:prompt_tokens_total"] == sum(u["prompt_tokens"] for u in usages)
    assert totals["vllm:request_success_total"] == 32
    assert totals["vllm:time_to_first_token_seconds_count"] == 32
    served = {s.labels["engine"]: s.value for s in samples if s.name == "vllm:prompt_tokens_total"}
    assert served.keys() == {"0", "1"}
    assert all(served.values())

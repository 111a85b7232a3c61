"""Counts and times requests in the core, which sees those of every frontend."""

import itertools
import time
from collections.abc import Callable
from typing import get_args

from hotloop.core.request import Family, Request
from hotloop.protocol.messages import EngineStats, FinishReason
from hotloop.protocol.metrics import Distribution, Measures

# Dashboards select buckets by their bounds, so these include all of vLLM's.
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5,
                10, 20, 40, 80, 160, 640, 2560)  # fmt: skip
_TOKEN = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
          0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)  # fmt: skip
_REQUEST = (0.01, 0.03, 0.1, 0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120,
            240, 480, 960, 1920, 7680)  # fmt: skip
_STEP = (1, *(2**power for power in range(3, 15)))


class Metrics:
    """A request that another core began is left out of the times that only that core saw."""

    def __init__(self, max_model_len: int) -> None:
        steps = (step * 10**power for power in range(10) for step in (1, 2, 5))
        lengths = tuple(length for length in steps if length <= max_model_len)
        bounds = {
            "time_to_first_token_seconds": _FIRST_TOKEN,
            "inter_token_latency_seconds": _TOKEN,
            "request_time_per_output_token_seconds": _TOKEN,
            "e2e_request_latency_seconds": _REQUEST,
            "request_queue_time_seconds": _REQUEST,
            "request_prefill_time_seconds": _REQUEST,
            "request_decode_time_seconds": _REQUEST,
            "request_inference_time_seconds": _REQUEST,
            "request_prompt_tokens": lengths,
            "request_generation_tokens": lengths,
            "request_prefill_kv_computed_tokens": lengths,
            "request_params_max_tokens": lengths,
            "request_max_num_generation_tokens": lengths,
            "request_params_n": (1, 2, 5, 10, 20),
            "iteration_tokens_total": _STEP,
        }
        self._histograms = {name: Distribution(each) for name, each in bounds.items()}
        self._finished: dict[str, int] = dict.fromkeys(get_args(FinishReason), 0)
        self._prompt_tokens = self._cached_tokens = self._loaded_tokens = 0
        self._family, self._origin = Family(), (b"", 0.0)
        self.sources: list[Callable[[Measures], None]] = []
        """Each adds a feature's own figures to what `read` returns."""

    def added(self, request: Request, is_sibling: bool) -> None:
        """The samples of one prompt arrive together, but after a crash the first may be missing."""
        origin = (request.client, request.arrival_time)
        if is_sibling and origin == self._origin:
            request.family = self._family
            request.family.size += 1
        self._family, self._origin = request.family, origin

    def step(self, tokens: int) -> None:
        self._histograms["iteration_tokens_total"].observe(tokens)

    def first_token(self, request: Request, now: float) -> None:
        request.first_token_at = now
        self._prompt_tokens += request.prompt_len
        self._cached_tokens += request.num_cached_tokens
        self._loaded_tokens += request.num_loaded_tokens
        self._observe("time_to_first_token_seconds", _since_arrival(request))

    def next_tokens(self, previous: list[float], now: float) -> None:
        """previous: for each of a step's tokens, when its request got the one before, or 0."""
        latency = self._histograms["inter_token_latency_seconds"]
        for then, alike in itertools.groupby(previous):  # most often all are of the same step
            if then:
                latency.observe(now - then, len(list(alike)))

    def ended(self, request: Request, reason: FinishReason) -> None:
        self._finished[reason] += 1
        if reason not in ("stop", "length"):
            return
        observe, generated = self._observe, len(request.tokens) - request.prompt_len
        observe("e2e_request_latency_seconds", _since_arrival(request))
        observe("request_prompt_tokens", request.prompt_len)
        observe("request_generation_tokens", generated)
        observe("request_params_max_tokens", request.max_len - request.prompt_len)
        family = request.family
        family.lengths.append(generated)
        if len(family.lengths) == family.size:
            observe("request_params_n", family.size)
            observe("request_max_num_generation_tokens", max(family.lengths))
        if request.first_token_at is None or request.admitted_at is None:
            return
        decoding = request.last_token_at - request.first_token_at
        observe("request_queue_time_seconds", request.admitted_at - request.queued_at)
        observe("request_prefill_time_seconds", request.first_token_at - request.admitted_at)
        observe("request_decode_time_seconds", decoding)
        observe("request_inference_time_seconds", request.last_token_at - request.admitted_at)
        computed = request.prompt_len - request.num_cached_tokens
        observe("request_prefill_kv_computed_tokens", computed)
        if generated > 1:
            observe("request_time_per_output_token_seconds", decoding / (generated - 1))

    def refused(self) -> None:
        self._finished["error"] += 1

    def read(self, stats: EngineStats, caches_prefixes: bool) -> Measures:
        gauges = {
            "num_requests_running": stats.num_running,
            "num_requests_waiting": stats.num_waiting,
            "kv_cache_usage_perc": 1 - stats.num_free_blocks / stats.num_blocks,
        }
        counters = {
            "prompt_tokens": self._prompt_tokens,
            "prompt_tokens_cached": self._cached_tokens,
            "generation_tokens": stats.generated_tokens,
            "prefix_cache_queries": self._prompt_tokens if caches_prefixes else 0,
            "prefix_cache_hits": self._cached_tokens - self._loaded_tokens,
            "num_preemptions": stats.preemptions,
        }
        histograms = {
            name: Distribution(each.bounds, each.counts.copy(), each.total)
            for name, each in self._histograms.items()
        }
        measures = Measures(stats.num_blocks, gauges, counters, self._finished.copy(), histograms)
        for add in self.sources:
            add(measures)
        return measures

    def _observe(self, name: str, value: float) -> None:
        self._histograms[name].observe(value)


def _since_arrival(request: Request) -> float:
    """The client's clock may be wrong, so this is never less than the time in this core."""
    in_core = time.monotonic() - request.queued_at
    return max(time.time() - request.arrival_time, in_core) if request.arrival_time else in_core

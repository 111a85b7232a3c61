"""The replicas' measures as named, labelled metrics, and those in Prometheus's text format."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.metrics import Measures

PREFIX = "hotloop:"
PROMETHEUS_TYPE = "text/plain; version=0.0.4"


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: float


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """For each upper bound, "+Inf" last, how many values were at most that."""


_HELP = {
    "num_requests_running": "Sequences in the batch.",
    "num_requests_waiting": "Sequences that wait for a place in the batch.",
    "kv_cache_usage_perc": "The share of the KV cache that requests hold, from 0 to 1.",
    "cache_config_info": "The KV cache's settings, as labels.",
    "prompt_tokens": "Prompt tokens read, cached or not.",
    "prompt_tokens_cached": "Prompt tokens that needed no computing.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "external_prefix_cache_queries": "Tokens that the device's cache lacked, with a KV connector.",
    "external_prefix_cache_hits": "Tokens that a KV connector loaded.",
    "kv_load_failures": "Loads by a KV connector that failed, or that took too long.",
    "mm_cache_queries": "Images, tiles or clips looked up in the encoder's cache.",
    "mm_cache_hits": "Images, tiles or clips found in the encoder's cache.",
    "encoder_items": "Images, tiles or clips encoded.",
    "encoder_seconds": "The device's time in the encoder.",
    "num_preemptions": "Times that a sequence lost its place in the batch.",
    "request_success": "Sequences that have ended, by the reason.",
    "engine_restarts": "Times that the replica's core was restarted.",
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of a sequence.",
    "request_time_per_output_token_seconds": "A sequence's mean time between tokens.",
    "e2e_request_latency_seconds": "From a request's arrival to its last token.",
    "request_queue_time_seconds": "From reaching the core to joining the batch.",
    "request_prefill_time_seconds": "From joining the batch to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From joining the batch to the last token.",
    "request_prompt_tokens": "A sequence's prompt tokens.",
    "request_generation_tokens": "A sequence's generated tokens.",
    "request_max_num_generation_tokens": "The generated tokens of a request's longest sequence.",
    "request_prefill_kv_computed_tokens": "A sequence's prompt tokens that were not cached.",
    "request_params_max_tokens": "The max_tokens of a sequence, within the context.",
    "request_params_n": "The n of a request.",
    "iteration_tokens_total": "Tokens computed in a step.",
    "engine_sleep_state": "1 for the state that the engine is in, and 0 for the others.",
    "weights_version": "How often the weights have changed.",
    "expert_load_imbalance": "The busiest rank's tokens over the mean, since the last rebalance.",
    "expert_rebalances": "Times that experts were placed anew.",
    "lora_requests_info": "The adapters of running and of waiting requests, as labels.",
    "spec_decode_num_drafts": "Times that a sequence had drafts verified.",
    "spec_decode_num_draft_tokens": "Draft tokens verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens accepted.",
    "spec_decode_num_accepted_tokens_per_pos": "Draft tokens accepted, by their place in a draft.",
}


def name_measures(
    measures: Mapping[int, Any],
    restarts: Sequence[int],
    config: EngineConfig,
    model_name: str,
    prefix: str = PREFIX,
) -> list[Metric]:
    """measures: the `Measures` of each replica that is up. restarts: for every replica."""
    metrics: list[Metric] = []
    for replica, count in enumerate(restarts):
        labels = {"model_name": model_name, "engine": str(replica)}
        metrics.append(Counter("engine_restarts", labels, count))
        if replica in measures:
            metrics += _of_replica(measures[replica], labels, config)
    for metric in metrics:
        metric.name, metric.labels = prefix + metric.name, metric.labels.copy()
    return sorted(metrics, key=lambda metric: metric.name)


def _of_replica(
    measures: Measures, labels: dict[str, str], config: EngineConfig
) -> Iterator[Metric]:
    cache = {
        "block_size": str(config.block_size),
        "num_gpu_blocks": str(measures.num_blocks),
        "cache_dtype": config.kv_cache_dtype,
        "enable_prefix_caching": str(config.enable_prefix_caching),
    }
    yield Gauge("cache_config_info", labels | cache, 1)
    for name, level in measures.gauges.items():
        yield Gauge(name, labels, level)
    for name, count in measures.counters.items():
        yield Counter(name, labels, count)
    for each in measures.labelled:
        if each.kind == "gauge":
            yield Gauge(each.name, labels | each.labels, each.value)
        else:
            yield Counter(each.name, labels | each.labels, each.value)
    for reason, count in measures.finished.items():
        yield Counter("request_success", labels | {"finished_reason": reason}, count)
    for name, values in measures.histograms.items():
        bounds = [*(str(float(bound)) for bound in values.bounds), "+Inf"]
        buckets = dict(zip(bounds, itertools.accumulate(values.counts), strict=True))
        yield Histogram(name, labels, buckets["+Inf"], values.total, buckets)


def prometheus_text(metrics: list[Metric], prefix: str) -> bytes:
    from prometheus_client import core, generate_latest  # not at the top, to keep imports quick

    kinds: dict[type, Any] = {
        Counter: core.CounterMetricFamily,
        Gauge: core.GaugeMetricFamily,
        Histogram: core.HistogramMetricFamily,
    }
    families: dict[str, Any] = {}
    for metric in metrics:
        if metric.name not in families:
            text = _HELP[metric.name.removeprefix(prefix)]
            families[metric.name] = kinds[type(metric)](metric.name, text, labels=[*metric.labels])
        family, labels = families[metric.name], list(metric.labels.values())
        if isinstance(metric, Histogram):
            family.add_metric(labels, list(metric.buckets.items()), metric.sum)
        elif isinstance(metric, Counter | Gauge):
            family.add_metric(labels, metric.value)
    return generate_latest(SimpleNamespace(collect=families.values))

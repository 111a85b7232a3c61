"""`hotloop bench serve`: measures an OpenAI-compatible server under load."""

import argparse
import importlib.util
import json
import math
import os
import secrets
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from tqdm import tqdm

from hotloop.client.loadgen import Target, Timing, arrival_times, probe, send_requests, summary
from hotloop.client.loadgen.prompts import random_lengths, random_prompts
from hotloop.client.text.loading import load_pretrained
from hotloop.protocol.errors import ConfigError, HotloopError

USAGE = "hotloop bench serve [options]"
SUMMARY = "Measure the throughput and latency of any OpenAI-compatible server."
_RESULT_VERSION = 1
_SATURATED = 0.9


def _typed(read: Callable[[str], Any], wanted: str, holds: Callable[[Any], bool]) -> dict[str, Any]:
    def convert(text: str) -> Any:
        try:
            if holds(value := read(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, got {text!r}")

    return {"type": convert, "metavar": "JSON" if read is json.loads else "N"}


_POSITIVE = _typed(int, "a whole number from 1", lambda n: n > 0)
_COUNT = _typed(int, "a whole number from 0", lambda n: n >= 0)
_ABOVE_ZERO = _typed(float, "above 0", lambda x: x > 0)
_NUMBER = _typed(float, "a finite number", math.isfinite)
_RATIO = _typed(float, "at least 0 and below 1", lambda x: 0 <= x < 1)
_OBJECT = _typed(json.loads, "a JSON object", lambda value: isinstance(value, dict))
_PERCENTILES = _typed(
    lambda text: [float(part) for part in text.split(",")],
    "numbers from 0 to 100, with commas between",
    lambda values: all(0 <= value <= 100 for value in values),
)
_METRICS = _typed(
    lambda text: text.split(","),
    f"some of {','.join(summary.METRICS)}",
    lambda names: set(names) <= summary.METRICS.keys(),
) | {"metavar": "NAMES"}
_SWITCH = {"action": "store_true"}

# By group, each flag's default, help and way of parsing.
_FLAGS: dict[str, dict[str, tuple[Any, str, dict[str, Any]]]] = {
    "server": {
        "--base-url": (None, "The server's URL, in place of --host and --port.", {}),
        "--host": (None, "Default: 127.0.0.1.", {}),
        "--port": (None, "Default: 8000.", _POSITIVE),
        "--backend": (
            None,
            "openai-chat sends chats, and the others completions. By default, as --endpoint says.",
            {"choices": ["openai", "vllm", "openai-chat"]},
        ),
        "--endpoint": (None, "The route, if it is not the backend's usual one.", {}),
        "--model": (None, "By default, the first that the server lists.", {}),
        "--served-model-name": (None, "The name to send, if it differs from --model.", {}),
        "--api-key": (None, "Sent as a bearer token.", {}),
        "--header": (None, "More headers.", {"nargs": "+", "action": "extend", "metavar": "K=V"}),
        "--insecure": (False, "Do not check the server's certificate.", _SWITCH),
        "--ready-check-timeout-sec": (0, "How long to wait for the server to start.", _COUNT),
    },
    "requests": {
        "--dataset-name": ("random", "The kind of prompts.", {"choices": ["random"]}),
        "--num-prompts": (1000, "How many requests to measure.", _POSITIVE),
        "--num-warmups": (0, "How many to send first, unmeasured.", _COUNT),
        "--random-input-len --input-len": (1024, "Tokens in a prompt.", _POSITIVE),
        "--random-output-len --output-len": (128, "Tokens in a reply.", _POSITIVE),
        "--random-range-ratio": (0.0, "Both lengths vary by this share either way.", _RATIO),
        "--random-prefix-len": (0, "Further tokens, which all prompts begin with.", _COUNT),
        "--tokenizer": (None, "Makes prompt lengths exact. Otherwise a word is a token.", {}),
        "--trust-remote-code": (False, "Run the tokenizer's own code.", _SWITCH),
        "--ignore-eos": (
            True,
            "Ask for replies of the full length.",
            {"action": argparse.BooleanOptionalAction},
        ),
        "--temperature": (None, "By default, the server's own.", _NUMBER),
        "--top-p": (None, "By default, the server's own.", _NUMBER),
        "--top-k": (None, "By default, the server's own.", {"type": int, "metavar": "N"}),
        "--extra-body": (None, "More fields for every request.", _OBJECT),
        "--seed": (None, "For prompts and arrivals. By default a fresh one.", _COUNT),
    },
    "load": {
        "--request-rate": (math.inf, "Requests a second; inf sends all at once.", _ABOVE_ZERO),
        "--burstiness": (1.0, "1 is Poisson, less is burstier, and inf is even.", _ABOVE_ZERO),
        "--max-concurrency": (None, "The most requests in flight.", _POSITIVE),
        "--request-timeout": (3600.0, "The seconds after which a request fails.", _ABOVE_ZERO),
    },
    "results": {
        "--percentile-metrics": (",".join(summary.METRICS), "The latencies to print.", _METRICS),
        "--metric-percentiles": ("90,99", "Reported beside the median.", _PERCENTILES),
        "--save-result": (False, "Save the settings and figures as JSON.", _SWITCH),
        "--save-detailed": (False, "Save each request's timings too.", _SWITCH),
        "--result-dir": (None, "The folder for that file.", {}),
        "--result-filename": (None, "Its name. By default, one with the date and time.", {}),
        "--plot": (None, "Plot the percentiles to this .png, .svg or .pdf.", {"metavar": "FILE"}),
        "--disable-tqdm": (False, "Show no progress bar.", _SWITCH),
    },
}
_SECRET = ("api_key", "header")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("benchmark", choices=["serve"], help="What to measure.")
    for title, flags in _FLAGS.items():
        group = parser.add_argument_group(title)
        for names, (default, text, how) in flags.items():
            text += f" Default: {default}." if default else ""
            group.add_argument(*names.split(), default=default, help=text, **how)


def run(options: argparse.Namespace) -> None:
    result_path, plot_path = _result_path(options), _plot_path(options)
    if options.seed is None:  # the same prompts again would be served from the prefix cache
        options.seed = secrets.randbits(32)
    timings, cpu_seconds = _measure(options)
    figures = summary.summarize(timings, options.metric_percentiles)
    figures["client_cpu_share"] = cpu_seconds / figures["duration"]
    if result_path is not None:
        _save(result_path, options, figures, timings)
    print(summary.table(figures, options.percentile_metrics, options.metric_percentiles))
    if figures["client_cpu_share"] > _SATURATED:
        print("The load generator's core was fully busy, so the server may be faster than this.")
    if plot_path is not None:
        rate = options.request_rate
        load = "all at once" if rate == math.inf else f"{rate:g} a second"
        summary.plot(timings, f"{options.model}: {len(timings):,} requests, {load}", plot_path)
    if not figures["completed"]:
        raise HotloopError("every request failed")


def _measure(options: argparse.Namespace) -> tuple[list[Timing], float]:
    """The timings, and the CPU time that taking them cost."""
    target = Target(_url(options), options.api_key, _headers(options), not options.insecure)
    timeout = min(options.request_timeout, 1e9)
    models = probe.wait_for_models(target, options.ready_check_timeout_sec)
    options.model = options.served_model_name or options.model or probe.first_model(models)
    trial, *bodies = _bodies(options, 1 + options.num_warmups + options.num_prompts)
    how: dict[str, Any] = {"endpoint": options.endpoint, "timeout": timeout}
    counting = probe.counting_fields(target, trial, **how)
    bodies = [counting | body for body in bodies]
    how["max_concurrency"] = options.max_concurrency
    send_requests(target, bodies[: options.num_warmups], **how)
    count = options.num_prompts
    arrivals = arrival_times(count, options.request_rate, options.burstiness, options.seed)
    with tqdm(total=count, unit="request", disable=options.disable_tqdm or None) as bar:
        before = time.thread_time()
        timings = send_requests(
            target, bodies[-count:], arrivals=arrivals, on_end=lambda _: bar.update(), **how
        )
        return timings, time.thread_time() - before


def _url(options: argparse.Namespace) -> str:
    if options.base_url is not None:
        if options.host or options.port:
            raise ConfigError("--base-url cannot be combined with --host or --port")
        return options.base_url
    host = options.host or "127.0.0.1"
    return f"http://{f'[{host}]' if ':' in host else host}:{options.port or 8000}"


def _headers(options: argparse.Namespace) -> dict[str, str]:
    if not all("=" in header for header in options.header or ()):
        raise ConfigError("--header takes NAME=VALUE")
    return dict(header.split("=", 1) for header in options.header or ())


def _bodies(options: argparse.Namespace, count: int) -> list[dict[str, Any]]:
    tokenizer = None
    if options.tokenizer is not None:
        tokenizer = load_pretrained(options.tokenizer, None, options.trust_remote_code)
    rng = np.random.default_rng([options.seed, 1])  # apart from the arrivals' own stream
    inputs, outputs = (
        random_lengths(rng, count, mean, options.random_range_ratio)
        for mean in (options.random_input_len, options.random_output_len)
    )
    prompts = random_prompts(rng, inputs, options.random_prefix_len, tokenizer)
    shared = {name: getattr(options, name) for name in ("model", "temperature", "top_p", "top_k")}
    shared["ignore_eos"] = options.ignore_eos or None
    shared = {name: value for name, value in shared.items() if value is not None}
    shared |= options.extra_body or {}
    by_route = options.backend is None and "chat/completions" in (options.endpoint or "")
    if by_route or options.backend == "openai-chat":
        return [
            {"messages": [{"role": "user", "content": text}], "max_completion_tokens": n} | shared
            for text, n in zip(prompts, outputs, strict=True)
        ]
    return [{"prompt": p, "max_tokens": n} | shared for p, n in zip(prompts, outputs, strict=True)]


def _result_path(options: argparse.Namespace) -> Path | None:
    name, folder = options.result_filename, options.result_dir
    if not (options.save_result or options.save_detailed or name or folder):
        return None
    return _writable(Path(folder or "", name or time.strftime("hotloop-bench-%Y%m%d-%H%M%S.json")))


def _plot_path(options: argparse.Namespace) -> Path | None:
    if options.plot is None:
        return None
    if importlib.util.find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install 'hotloop[plot]'")
    if Path(options.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot must end in .png, .svg or .pdf, got {options.plot!r}")
    return _writable(Path(options.plot))


def _writable(path: Path) -> Path:
    """Checked before the run, whose figures would otherwise be lost."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ConfigError(f"cannot write {path}")
    return path


def _save(
    path: Path, options: argparse.Namespace, figures: dict[str, Any], timings: list[Timing]
) -> None:
    settings = {k: v for k, v in vars(options).items() if k not in (*_SECRET, "run")}
    result = {"version": _RESULT_VERSION, "date": time.strftime("%Y-%m-%dT%H:%M:%S%z")}
    result |= {"settings": settings, **figures}
    if options.save_detailed:
        result["requests"] = timings
    text = msgspec.json.encode(result, enc_hook=list)  # an infinite rate becomes null
    path.write_bytes(msgspec.json.format(text) + b"\n")
    print(f"hotloop: saved {path}", file=sys.stderr)

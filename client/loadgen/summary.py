"""Turns timings into throughput and percentiles, as numbers, as a table and as a plot."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.client.loadgen.timing import Timing

METRICS = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End-to-end latency",
}
_ERRORS_SHOWN = 5


def milliseconds(timings: Sequence[Timing]) -> dict[str, np.ndarray]:
    """Every sample of each metric. Failed requests have none."""
    good = [timing for timing in timings if timing.error is None]
    seconds = {
        "ttft": [timing.ttft for timing in good if timing.ttft is not None],
        "tpot": [tpot for timing in good if (tpot := timing.tpot) is not None],
        "itl": np.concatenate([[], *map(_token_gaps, good)]),
        "e2el": [timing.latency for timing in good],
    }
    return {name: 1000 * np.asarray(values, float) for name, values in seconds.items()}


def _token_gaps(timing: Timing) -> np.ndarray:
    """The tokens of one chunk share the wait for it."""
    tokens = np.asarray(timing.chunk_tokens[1:])
    return np.repeat(np.diff(timing.chunk_times) / tokens, tokens)


def summarize(timings: Sequence[Timing], percentiles: Sequence[float] = (90, 99)) -> dict[str, Any]:
    """Under the names that `vllm bench serve` saves. A figure with no samples is None."""
    good = [timing for timing in timings if timing.error is None]
    duration = max((timing.end for timing in timings), default=0.0)
    prompt = sum(timing.prompt_tokens or 0 for timing in good)
    output = sum(timing.output_tokens for timing in good)
    per_second = 1 / duration if duration else 0.0
    summary: dict[str, Any] = {
        "duration": duration,
        "completed": len(good),
        "failed": len(timings) - len(good),
        "errors": dict(Counter(t.error for t in timings if t.error is not None).most_common()),
        "without_usage": sum(timing.prompt_tokens is None for timing in good),
        "total_input_tokens": prompt,
        "total_cached_tokens": sum(timing.cached_tokens for timing in good),
        "total_output_tokens": output,
        "request_throughput": len(good) * per_second,
        "output_throughput": output * per_second,
        "total_token_throughput": (prompt + output) * per_second,
        "max_concurrent_requests": _peak(timings),
        "max_send_delay_ms": 1000 * max((t.start - t.due for t in timings), default=0.0),
    }
    names = ["mean", "std", "median", *(f"p{percentile:g}" for percentile in percentiles)]
    for metric, values in milliseconds(timings).items():
        figures: list[Any] = [None] * len(names)
        if len(values):
            found = (values.mean(), values.std(), *np.percentile(values, [50, *percentiles]))
            figures = list(map(float, found))
        summary |= {f"{name}_{metric}_ms": x for name, x in zip(names, figures, strict=True)}
    return summary


def _peak(timings: Sequence[Timing]) -> int:
    changes = sorted(change for t in timings for change in ((t.start, 1), (t.end, -1)))
    return int(np.cumsum([0, *(step for _, step in changes)]).max())


def table(summary: Mapping[str, Any], metrics: Sequence[str], percentiles: Sequence[float]) -> str:
    lines = [
        "Requests    {completed:,} completed and {failed:,} failed in {duration:,.2f} s, "
        "at most {max_concurrent_requests:,} at once",
        "Tokens      {total_input_tokens:,} in ({total_cached_tokens:,} cached), "
        "{total_output_tokens:,} out",
        "Throughput  {request_throughput:,.2f} requests/s, {output_throughput:,.1f} output "
        "tokens/s, {total_token_throughput:,.1f} tokens/s in all",
    ]
    lines = [line.format_map(summary) for line in lines]
    columns = ["mean", "median", *(f"p{percentile:g}" for percentile in percentiles)]
    lines += ["", f"{'Milliseconds':22}" + "".join(f"{column:>12}" for column in columns)]
    for metric in metrics:
        figures = (summary[f"{column}_{metric}_ms"] for column in columns)
        cells = ("-" if figure is None else f"{figure:,.2f}" for figure in figures)
        lines.append(f"{METRICS[metric]:22}" + "".join(f"{cell:>12}" for cell in cells))
    for message, count in list(summary["errors"].items())[:_ERRORS_SHOWN]:
        lines.append(f"{count:,} failed: {message}")
    if count := summary["without_usage"]:
        lines.append(f"{count:,} replies had no usage: a chunk counts as a token, a prompt as none")
    return "\n".join(lines)


def plot(timings: Sequence[Timing], title: str, path: Path) -> None:
    """Each latency against its percentile, on an axis that gives the tail room."""
    from matplotlib.figure import Figure

    samples = milliseconds(timings)
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    ticks = np.array([0, 50, 90, 99, 99.9])
    nines = np.linspace(0, 3, 300)
    for axes, metric in zip(figure.subplots(1, 3), ("ttft", "tpot", "itl"), strict=True):
        if len(values := samples[metric]):
            supported = nines[nines <= max(np.log10(len(values)), 0.5)]
            axes.plot(supported, np.percentile(values, 100 - 100 * 10**-supported))
        axes.set_xticks(-np.log10(1 - ticks / 100), [f"{tick:g}" for tick in ticks])
        axes.set(title=f"{METRICS[metric]} ({len(values):,} samples)", xlim=(0, 3))
        axes.set(xlabel="percentile", ylabel="milliseconds", ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.savefig(path)

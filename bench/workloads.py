"""The workloads. Each warms the engine up, then times `repeats` runs, greedy unless it says so."""

import itertools
import random
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from bench.engines import BatchingEngine
from bench.limits import Lengths
from bench.results import Figure
from bench.routing import distinct_experts
from bench.shape import Shape
from bench.trial import Trial

TEMPERATURE = 0.6
TOP_K_TOP_P: dict[str, Any] = {"top_k": 50, "top_p": 0.9}
LONG_PROMPT, LONG_OUTPUT = 32_000, 64
ARRIVALS_PER_SECOND = 20
FIRST_TOKEN = "first token"
ADAPTERS, ADAPTER_RANK = 8, 16


def _record(**properties: Any) -> dict[str, Any]:
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": list(properties)}


# Random weights never choose to end a value, so each is bounded and requests keep moving through
# the structure. No request can reach the end of the list.
_ORDER = _record(
    id={"type": "integer", "minimum": 0, "maximum": 999_999},
    status={"enum": ["open", "paid", "shipped"]},
    customer=_record(
        name={"type": "string", "maxLength": 40},
        address=_record(
            city={"type": "string", "maxLength": 40},
            postcode={"type": "string", "pattern": "^[0-9]{5}$"},
        ),
    ),
    items={
        "type": "array",
        "minItems": 1,
        "maxItems": 3,
        "items": _record(note={"type": "string", "maxLength": 120}, gift={"type": "boolean"}),
    },
)
NESTED_SCHEMA = _record(orders={"type": "array", "minItems": 100, "items": _ORDER})


def random_lengths(count: int, inputs: tuple[int, int], outputs: tuple[int, int]) -> Lengths:
    rng = random.Random(0)
    return [(rng.randint(*inputs), rng.randint(*outputs)) for _ in range(count)]


def throughput_lengths(shrink_inputs: int = 1, shrink_outputs: int = 1) -> Lengths:
    lengths = random_lengths(512, (100, 1024), (100, 1024))
    return [(inp // shrink_inputs, out // shrink_outputs) for inp, out in lengths]


def mixed_lengths() -> Lengths:
    return random_lengths(32, (32, 256), (32, 128))


def steady_requests() -> tuple[list[float], Lengths]:
    """Poisson arrival times, in seconds, and the lengths of the requests that arrive then."""
    rng, lengths = random.Random(2), random_lengths(80, (100, 1024), (32, 128))
    gaps = [rng.expovariate(ARRIVALS_PER_SECOND) for _ in lengths[1:]]
    return list(itertools.accumulate(gaps, initial=0.0)), lengths


def decode(
    trial: Trial, repeats: int, *, batch: int, prompt: int, output: int, unit: str, **sampling: Any
) -> list[Figure]:
    """The time of a decode step: that of a whole run, less that of a run to the first token."""
    trial.seconds([(prompt, output // 8)] * batch, **sampling)
    first, steps = [], []
    for _ in range(repeats):
        first.append(1000 * trial.seconds([(prompt, 1)] * batch, **sampling))
        whole = 1000 * trial.seconds([(prompt, output)] * batch, **sampling)
        steps.append((whole - first[-1]) / (output - 1))
    return _decode_figures(trial, batch, prompt, output, unit, steps, first)


def _decode_figures(
    trial: Trial,
    batch: int,
    prompt: int,
    output: int,
    unit: str,
    step_ms: list[float],
    first_ms: list[float],
) -> list[Figure]:
    step_limit = 1000 * trial.limits.step_seconds(batch, prompt + output / 2)
    first_limit = 1000 * trial.limits.batch_seconds([(prompt, 1)] * batch)
    return [Figure("", unit, step_ms, step_limit), Figure(FIRST_TOKEN, "ms", first_ms, first_limit)]


_decode64 = partial(decode, batch=64, prompt=1024, output=256, unit="ms/step")


def batch1(trial: Trial, repeats: int) -> list[Figure]:
    """`latency` at a size for CPUs, and as a rate."""
    step, first = decode(trial, repeats, batch=1, prompt=32, output=128, unit="ms/token")
    limit = step.limit and 1000 / step.limit
    return [Figure("", "output tokens/s", [1000 / ms for ms in step.samples], limit), first]


def structured(trial: Trial, repeats: int) -> list[Figure]:
    """`decode64` with a schema on every request, and then without."""
    from hotloop import StructuredOutputsParams

    schema = StructuredOutputsParams(json=NESTED_SCHEMA)
    step, first = _decode64(trial, repeats, structured_outputs=schema)
    plain, _ = _decode64(trial, repeats)
    return [step, replace(plain, name="without it"), first]


def with_adapters(
    trial: Trial, repeats: int, *, measure: Callable[..., list[Figure]]
) -> list[Figure]:
    """A decode workload with its requests spread evenly over adapters, and then with none."""
    from bench.checkpoint import write_adapter  # its imports would count towards `startup`

    engine, adapters = cast(BatchingEngine, trial.engine), []
    with tempfile.TemporaryDirectory(prefix="bench-adapters-") as scratch:
        for number in range(1, ADAPTERS + 1):
            folder = Path(scratch, str(number))
            write_adapter(Shape.load(engine.model), folder, ADAPTER_RANK, seed=number)
            adapters.append(engine.load_adapter(number, str(folder)))
        step, first = measure(trial, repeats, adapters=adapters)
    plain, plain_first = measure(trial, repeats)
    without = replace(plain_first, name=f"{FIRST_TOKEN} without it")
    return [step, replace(plain, name="without it"), first, without]


def prefill(trial: Trial, repeats: int) -> list[Figure]:
    lengths, tokens = [(2048, 1)] * 32, 32 * 2048
    trial.seconds(lengths)
    samples = [tokens / trial.seconds(lengths) for _ in range(repeats)]
    return [Figure("", "input tokens/s", samples, tokens / trial.limits.batch_seconds(lengths))]


def _output_rate(
    trial: Trial, repeats: int, lengths: Lengths, name: str = "", shared: int = 0, **sampling: Any
) -> Figure:
    tokens = sum(out for _, out in lengths)
    samples = [tokens / trial.seconds(lengths, shared, **sampling) for _ in range(repeats)]
    limit = tokens / trial.limits.batch_seconds(lengths, shared)
    return Figure(name, "output tokens/s", samples, limit)


def throughput(trial: Trial, repeats: int, **sampling: Any) -> list[Figure]:
    sampling["temperature"] = TEMPERATURE
    trial.seconds(throughput_lengths(8, 16), **sampling)
    return [_output_rate(trial, repeats, throughput_lengths(), **sampling)]


def option_cost(trial: Trial, repeats: int, **option: Any) -> list[Figure]:
    """`throughput` at an eighth of its lengths, with some sampling options and then without."""
    lengths = throughput_lengths(8, 8)
    trial.seconds(throughput_lengths(8, 32), temperature=TEMPERATURE, **option)
    trial.seconds(throughput_lengths(32, 64), temperature=TEMPERATURE)
    return [
        _output_rate(trial, repeats, lengths, temperature=TEMPERATURE, **option),
        _output_rate(trial, repeats, lengths, "without it", temperature=TEMPERATURE),
    ]


def mixed32(trial: Trial, repeats: int) -> list[Figure]:
    trial.seconds([(inp // 8, out // 16) for inp, out in mixed_lengths()])
    return [_output_rate(trial, repeats, mixed_lengths())]


def shared_prefix(trial: Trial, repeats: int) -> list[Figure]:
    """Each run has a new prefix, so that computing it once is part of the time."""
    trial.seconds([(2064, 8)] * 128, shared=2000)
    return [_output_rate(trial, repeats, [(2064, 64)] * 128, shared=2000)]


def long_context(trial: Trial, repeats: int) -> list[Figure]:
    """Streamed, since subtracting a run to the first token would double the prefills."""
    trial.stream([0.0], [(LONG_PROMPT, 4)])
    runs = [trial.stream([0.0], [(LONG_PROMPT, LONG_OUTPUT)])[0] for _ in range(repeats)]
    steps = [1000 * (times[-1] - times[0]) / (LONG_OUTPUT - 1) for times in runs]
    first = [1000 * times[0] for times in runs]
    return _decode_figures(trial, 1, LONG_PROMPT, LONG_OUTPUT, "ms/token", steps, first)


def steady(trial: Trial, repeats: int) -> list[Figure]:
    """The gaps between each stream's tokens, while other requests arrive and are prefilled."""
    arrivals, lengths = steady_requests()
    trial.stream([due / 2 for due in arrivals[:16]], [(inp, 16) for inp, _ in lengths[:16]])
    p99, median, first = [], [], []
    for _ in range(repeats):
        streams = trial.stream(arrivals, lengths)
        gaps = [1000 * (b - a) for times in streams for a, b in itertools.pairwise(times)]
        p99.append(statistics.quantiles(gaps, n=100)[-1])
        median.append(statistics.median(gaps))
        first.append(1000 * statistics.median(times[0] for times in streams))
    return [
        Figure("", "ms, p99 gap", p99),
        Figure("median gap", "ms", median),
        Figure(f"median {FIRST_TOKEN}", "ms", first),
    ]


def largest_batch(trial: Trial, repeats: int) -> list[Figure]:
    """As many requests as may run at once, with the options that take the most memory."""
    count = trial.engine.describe()["max_num_seqs"]
    sampling: dict[str, Any] = {
        "temperature": TEMPERATURE,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
        "repetition_penalty": 1.1,
        "logprobs": 20,
    }
    for completion in trial.submit([(16, 4)] * count, **sampling).completions:
        if [len(top) >= 20 for top in completion.logprobs or ()] != [True] * 4:
            raise RuntimeError("a request did not get 20 logprobs for each of its tokens")
    return [_output_rate(trial, repeats, [(32, 32)] * count, **sampling)]


@dataclass(frozen=True)
class Workload:
    summary: str
    measure: Callable[[Trial, int], list[Figure]] | None
    """None for a workload that times the start of the process itself."""
    repeats: int = 3
    engines: tuple[str, ...] = ("hotloop", "server", "vllm", "transformers")
    context: int = 2048
    """The most tokens that one of its requests holds."""
    tokenizer: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """The engine arguments that it needs."""
    experts: bool = False
    """It counts them."""


_BATCHING, _OURS = ("hotloop", "vllm"), ("hotloop",)
_LORA = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": ADAPTER_RANK}
_COUNTED = ("hotloop", "vllm", "transformers")
_SAMPLED = {"temperature": TEMPERATURE}
_ROUTED: dict[str, Any] = {
    "1 greedy": (1, 128, 256, {}),
    "64 greedy": (64, 1024, 256, {}),
    "128 sampled": (128, 512, 128, _SAMPLED),
}

WORKLOADS = {
    "latency": Workload(
        "1 request, 128 in, 256 out",
        partial(decode, batch=1, prompt=128, output=256, unit="ms/token"),
        context=384,
    ),
    "decode64": Workload("64 requests, 1,024 in, 256 out", _decode64, context=1280),
    "prefill": Workload("32 requests, 2,048 in, 1 out", prefill, context=2049),
    "throughput": Workload("512 requests, 100 to 1,024 in and out, sampled", throughput, 1),
    "startup": Workload("from the start of the process to the first token", None, context=129),
    "batch1": Workload("for CPUs: 1 request, 32 in, 128 out", batch1, context=160),
    "mixed32": Workload(
        "for CPUs: 32 requests, 32 to 256 in, 32 to 128 out", mixed32, 1, context=384
    ),
    "shared_prefix": Workload(
        "128 requests, 2,000 shared and 64 more in, 64 out", shared_prefix, 3, _BATCHING, 2128
    ),
    "long_context": Workload(
        "1 request, 32,000 in, 64 out", long_context, 3, _BATCHING, LONG_PROMPT + LONG_OUTPUT
    ),
    "steady": Workload(
        "80 requests arriving at 20 a second, 100 to 1,024 in, 32 to 128 out",
        steady,
        1,
        _BATCHING,
        1152,
    ),
    "top_k_top_p": Workload(
        "an eighth of throughput, with top-k 50 and top-p 0.9 and without",
        partial(option_cost, **TOP_K_TOP_P),
        1,
        _OURS,
        256,
    ),
    "top_k_top_p_full": Workload(
        "throughput with top-k 50 and top-p 0.9", partial(throughput, **TOP_K_TOP_P), 1, _OURS
    ),
    "detokenize": Workload(
        "an eighth of throughput, with detokenizing and without",
        partial(option_cost, detokenize=True),
        1,
        _OURS,
        256,
        tokenizer=True,
    ),
    "detokenize_full": Workload(
        "throughput with detokenizing",
        partial(throughput, detokenize=True),
        1,
        _OURS,
        tokenizer=True,
    ),
    "structured": Workload(
        "decode64 with a nested JSON schema and without", structured, 3, _OURS, 1280, tokenizer=True
    ),
    "lora": Workload(
        "decode64 with eight rank-16 adapters and without",
        partial(with_adapters, measure=_decode64),
        engines=_BATCHING,
        context=1280,
        settings=_LORA,
    ),
    "lora_small": Workload(
        "for CPUs: 16 requests, 32 in, 32 out, with eight rank-16 adapters and without",
        partial(
            with_adapters, measure=partial(decode, batch=16, prompt=32, output=32, unit="ms/step")
        ),
        engines=_OURS,
        context=64,
        settings=_LORA,
    ),
    "experts": Workload(
        "distinct experts in a step of latency, of decode64, and of 128 sampled requests",
        partial(distinct_experts, cases=_ROUTED),
        1,
        _COUNTED,
        1280,
        experts=True,
    ),
    "experts_small": Workload(
        "for CPUs: distinct experts in a step of 16 sampled requests",
        partial(distinct_experts, cases={"16 sampled": (16, 8, 16, _SAMPLED)}),
        1,
        _COUNTED,
        24,
        experts=True,
    ),
    "largest_batch": Workload(
        "max_num_seqs requests, 32 in, 32 out, penalties, 20 logprobs", largest_batch, 1, _OURS, 64
    ),
    "load": Workload(
        "startup from safetensors files and a tokenizer", None, 1, _OURS, 129, tokenizer=True
    ),
}

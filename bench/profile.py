"""Where the GPU's time goes in a workload: `python -m bench.profile SHAPE WORKLOAD`.

The table is of the workload's last `generate` call, by kernel and by the size of the step.
Kernels overlap, so each is charged only the time by which it outlasts those before it.
"""

import argparse
import bisect
import json
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from bench import hardware
from bench.engines import Batch, Hotloop, Prompts
from bench.limits import Limits
from bench.plan import plan_starts
from bench.shape import Shape
from bench.trial import Trial
from bench.workloads import WORKLOADS

Event = dict[str, Any]
BANDS = (64, 128, 256, 512, 2048)
"""The most tokens of a step in each column but the last."""
IDLE = "idle"
_FORWARD = re.compile(r"forward: (\d+) prefills \((\d+) tokens\), (\d+) decodes")
_CUBLAS = re.compile(r"nvjet|gemm|cublas|cutlass", re.IGNORECASE)


class Step(NamedTuple):
    began: float
    requests: int
    tokens: int

    @property
    def band(self) -> int:
        return bisect.bisect_left(BANDS, self.tokens)


class Profiled(Hotloop):
    """It keeps a trace of its latest batch."""

    trace: Path | None = None

    def generate(self, prompts: Prompts, lengths: Sequence[int], **sampling: Any) -> Batch:
        self.llm.start_profile()
        batch = super().generate(prompts, lengths, **sampling)
        self.trace = Path(self.llm.stop_profile())
        return batch


def find_steps(events: list[Event]) -> list[Step]:
    steps = []
    for event in events:
        if event.get("cat") == "user_annotation" and (label := _FORWARD.match(event["name"])):
            prefills, tokens, decodes = map(int, label.groups())
            steps.append(Step(event["ts"], prefills + decodes, tokens + decodes))
    return sorted(steps)


def charges(events: list[Event], steps: list[Step]) -> Iterator[tuple[str, Step, float]]:
    """A name, the step that launched it and its seconds, for all that ran and each gap before."""
    launched = {
        event["args"]["correlation"]: event["ts"]
        for event in events
        if event.get("cat") in ("cuda_runtime", "cuda_driver")
    }
    ran = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    ran.sort(key=lambda event: event["ts"] + event["dur"])
    starts = [step.began for step in steps]
    clock = min((event["ts"] for event in ran), default=0.0)
    for event in ran:
        launch: float = launched.get(event["args"]["correlation"]) or event["ts"]
        step = steps[max(bisect.bisect(starts, launch) - 1, 0)]
        began, ended = max(event["ts"], clock), event["ts"] + event["dur"]
        yield IDLE, step, (began - clock) / 1e6
        yield _short_name(event["name"]), step, (ended - began) / 1e6
        clock = ended


def _short_name(kernel: str) -> str:
    if kernel.startswith("_"):
        return f"`{kernel}`"
    return "cuBLAS" if _CUBLAS.search(kernel) else "torch's kernels and copies"


def markdown(events: list[Event], limits: Limits) -> str:
    steps, floor = find_steps(events), defaultdict[int, float](float)
    seconds: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for name, step, time in charges(events, steps):
        seconds[name][step.band] += time
        seconds["All"][step.band] += time
    for step in steps:
        arithmetic = step.tokens * limits.layers + step.requests * limits.head
        floor[step.band] += max(limits.read_seconds(step.tokens), arithmetic)
    counts = Counter(step.band for step in steps)
    bands, titles = sorted(counts), [*(f"To {most:,}" for most in BANDS), "More"]
    rows = [
        ["Seconds, by tokens in a step", *(titles[band] for band in bands), "All"],
        ["---"] * (len(bands) + 2),
        ["Steps", *(f"{counts[band]:,}" for band in bands), f"{len(steps):,}"],
    ]
    ranked = sorted(seconds.items(), key=lambda item: -sum(item[1].values()))
    for name, times in (*ranked, ("The products' limit", floor)):
        rows.append([name, *(f"{times[band]:.3f}" for band in bands), f"{sum(times.values()):.3f}"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.load)
    parser.add_argument("workload", choices=["latency", "decode64", "prefill", "throughput"])
    parser.add_argument("--engine-args", type=json.loads, default={}, help="for LLM, as JSON")
    options = parser.parse_args()
    if not hardware.gpu_name():
        parser.error("this profiles a GPU's kernels, and the driver shows no GPU")
    shape = options.shape
    (start,) = plan_starts("hotloop", shape, "cuda", [options.workload], options.engine_args, 0)
    limits = Limits.of(shape, hardware.find_device("cuda"), start.settings)
    measure = WORKLOADS[options.workload].measure
    with tempfile.TemporaryDirectory(prefix="bench-traces-") as folder:
        settings = start.settings | {"profiler_config": {"torch_profiler_dir": folder}}
        engine = Profiled(str(shape.folder), "cuda", settings)
        with engine.llm:
            assert measure
            measure(Trial(engine, shape.vocab, limits), 1)
        assert engine.trace
        print(markdown(json.loads(engine.trace.read_bytes())["traceEvents"], limits))


if __name__ == "__main__":
    main()

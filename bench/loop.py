"""The CPU cost of the engine loop, measured against an executor that computes nothing."""

import gc
import random
import time
from dataclasses import dataclass

import numpy as np

from bench.hardware import cpu_name
from bench.report import spread, table
from hotloop.core.engine import EngineCore
from hotloop.core.executor.base import Report
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.codec import Encoder
from hotloop.protocol.config import DeviceInfo, EngineConfig, MemoryReport, ModelInfo
from hotloop.protocol.messages import CallResult, NewRequest, Submit, WorkerOperation
from hotloop.protocol.params import TokenParams
from hotloop.protocol.plan import Masks, StepPlan, StepResult

VOCAB = 128_256
PROMPT, OUTPUTS = 128, (128, 512)
CASES = [(1, 0), (512, 0), (512, 100_000)]
"""Requests running, and requests waiting."""


@dataclass(frozen=True)
class Done:
    step: StepResult

    def result(self) -> StepResult:
        return self.step


class NullExecutor:
    """Looks to the core like an 8B model on an 80 GiB GPU, on which a step takes no time."""

    def __init__(self) -> None:
        self._sampled = 0

    def inspect(self, args: EngineArgs, report: Report) -> tuple[ModelInfo, DeviceInfo]:
        model = ModelInfo(args.model, "", {}, VOCAB, num_layers=32, max_positions=4096)
        return model, DeviceInfo("cuda", "no device", 80 * 2**30)

    def load(self, config: EngineConfig, report: Report) -> MemoryReport:
        return MemoryReport(15 * 2**30, 2 * 2**30, 63 * 2**30, block=config.block_size * 2**17)

    def start(self, config: EngineConfig, report: Report) -> None:
        """There is no cache to allocate."""

    def forward(self, plan: StepPlan) -> None:
        self._sampled = len(plan.sampled)

    def sample(self, masks: Masks | None) -> Done:
        return Done(StepResult([VOCAB - 1] * self._sampled))

    def call(self, operation: WorkerOperation) -> CallResult:
        raise NotImplementedError(f"the null executor has no worker to run {operation}")

    def shutdown(self) -> None:
        """There is no device to release."""


class Loop:
    """A core under constant load: each request that ends is replaced by a new one."""

    def __init__(self, running: int, waiting: int) -> None:
        args = EngineArgs(".", max_num_seqs=running, skip_tokenizer_init=True)
        self.core = EngineCore(args, lambda text: None, executor=NullExecutor())
        self._load = running + waiting
        self._encoder = Encoder()
        self._lengths, self._tokens = random.Random(0), np.random.default_rng(0)
        self._submitted = 0

    def step(self) -> float:
        """The seconds taken to accept new requests, step, and encode the outputs."""
        stats = self.core.stats()
        missing = self._load - stats.num_running - stats.num_waiting
        submit = Submit([self._request() for _ in range(missing)])
        start = time.perf_counter()
        if missing:
            self.core.handle(b"", submit)
        self.core.step()
        for _, message in self.core.take_messages():
            self._encoder.encode(message)
        return time.perf_counter() - start

    def _request(self) -> NewRequest:
        self._submitted += 1
        length = self._lengths.randint(*OUTPUTS)
        params = TokenParams(max_tokens=length, ignore_eos=True, seed=self._submitted)
        prompt = self._tokens.integers(VOCAB, size=PROMPT, dtype=np.int32)
        return NewRequest(self._submitted, prompt, params)


def measure(running: int, waiting: int, steps: int, repeats: int) -> list[list[float]]:
    """The milliseconds of every step of every repeat."""
    loop = Loop(running, waiting)
    gc.freeze()  # As the engine's process does, once it has started.
    try:
        # By then the first requests have ended, and the rest are at all stages.
        for _ in range(OUTPUTS[1]):
            loop.step()
        return [[1000 * loop.step() for _ in range(steps)] for _ in range(repeats)]
    finally:
        gc.unfreeze()
        loop.core.shutdown()


def markdown(steps: int, repeats: int) -> str:
    rows = []
    for running, waiting in CASES:
        runs = measure(running, waiting, steps, repeats)
        means, slowest = [sum(run) / steps for run in runs], [max(run) for run in runs]
        rows.append([f"{running:,}", f"{waiting:,}", spread(means), spread(slowest)])
    header = ["Running", "Waiting", "Mean step, ms", "Slowest step, ms"]
    return f"### The engine loop on {cpu_name()}\n\n{table(header, rows)}"

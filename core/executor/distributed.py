"""The executor for ranks that run apart from the core. Every rank gets every order, in order."""

import dataclasses
import math
import time
from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, NoReturn

from msgspec.structs import asdict, replace

from hotloop.core.executor.base import Executor, Owner, Report
from hotloop.core.executor.crew import Crew, Launcher
from hotloop.core.executor.merge import Merger
from hotloop.core.memory_plan import tightest
from hotloop.protocol import ranks
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DeviceInfo, EngineConfig, MemoryReport, ModelInfo
from hotloop.protocol.errors import CheckpointError, ConfigError
from hotloop.protocol.messages import CallResult, Progress, WorkerOperation
from hotloop.protocol.plan import Masks, StepPlan, StepResult

_TICK_SECONDS = 0.5
_CAUSE_SECONDS = 2.0
"""How long a failed collective waits for the news of what broke it."""


@dataclass(slots=True)
class _Step:
    executor: "DistributedExecutor"
    value: StepResult | None = None

    def result(self) -> StepResult:
        resting = 0.0
        while self.value is None:
            resting = self.executor.wait_for_step(resting)
        return self.value


class DistributedExecutor(Executor):
    def __init__(self, args: EngineArgs, launcher: Launcher, owner: Owner) -> None:
        self._args, self._owner, self._size = args, owner, args.ranks
        self._crew = Crew(launcher, args, owner)
        self._merger = Merger(args.ranks, self._perform)
        self._steps: deque[_Step] = deque()
        self._answers: dict[int, Any] = {}
        self._on_cpu = False

    def inspect(self, args: EngineArgs, report: Report) -> tuple[ModelInfo, DeviceInfo]:
        report(f"Starting {self._size} rank{'s' * (self._size > 1)}")
        self._crew.assemble()
        # Ranks need neither, and MessagePack has no integers as large as a seed may be.
        args = dataclasses.replace(args, seed=None, chat_template=None)
        found: list[ranks.Found] = self.ask(ranks.Inspect(args, self._owner.replica))
        _check_alike(found)
        crowds = Counter(each.memory for each in found)
        sharers = max(*crowds.values(), *(each.device.sharers for each in found))
        store = f"{self._crew.folder}/store"
        if not self._crew.is_local:
            store = self.ask(ranks.ServeStore(), [0])[0].result
        self.ask(ranks.Meet(store, sharers))
        device = min((each.device for each in found), key=lambda each: each.total_bytes)
        self._on_cpu = device.kind == "cpu"
        return found[0].model, replace(device, sharers=sharers)

    def load(self, config: EngineConfig, report: Report) -> MemoryReport:
        return tightest(self._args, config, [each.memory for each in self.ask(ranks.Load(config))])

    def start(self, config: EngineConfig, report: Report) -> None:
        self.ask(ranks.Start(config))
        self._crew.has_started = True

    def forward(self, plan: StepPlan) -> None:
        self._crew.send(ranks.Forward(plan))

    def sample(self, masks: Masks | None) -> _Step:
        self._crew.send(ranks.Sample(masks))
        self._steps.append(step := _Step(self))
        return step

    def call(self, operation: WorkerOperation) -> CallResult:
        return self._merger.call(operation)

    def shutdown(self) -> None:
        self._crew.close()

    def ask(self, order: ranks.Order, which: list[int] | None = None) -> list[Any]:
        """The answers of these ranks, or of all."""
        self._crew.send(order, which)
        return self._gather(list(range(self._size)) if which is None else which)

    def wait_for_step(self, resting: float) -> float:
        """Wait a moment. Takes and returns the seconds for which the ranks have done nothing."""
        message = self._receive(_TICK_SECONDS)
        if message is not None and self._on_cpu:  # waiting for a GPU spins, and so proves nothing
            return 0.0
        if resting > self._args.hang_timeout and not self._args.multiprocess:
            self._crew.fail(f"the ranks have been stuck in one step for {resting:.0f} s")
        return resting + (0 if isinstance(message, ranks.Stepped) else self._waited)

    def _perform(self, operations: dict[int, WorkerOperation]) -> list[ranks.Done]:
        alike: dict[int, list[int]] = {}
        for rank, operation in operations.items():
            alike.setdefault(id(operation), []).append(rank)
        for which in alike.values():  # encoded once, as it may hold a part of the weights
            self._crew.send(ranks.Perform(operations[which[0]]), which)
        return self._gather(list(operations))

    def _gather(self, which: list[int]) -> list[Any]:
        """Loading takes as long as it takes, but in a call nobody may lag far behind the first."""
        lag, limit = 0.0, ranks.patience(self._args)
        while late := [rank for rank in which if rank not in self._answers]:
            self._receive(_TICK_SECONDS)
            lag += self._waited * (self._crew.has_started and len(late) < len(which))
            if lag > limit:
                self._crew.fail(f"rank {late[0]} has kept the others waiting for {lag:.0f} s")
        return [self._answers.pop(rank) for rank in which]

    def _receive(self, seconds: float = math.inf) -> ranks.FromRank | None:
        began = time.monotonic()
        match message := self._crew.receive(seconds):
            case ranks.Stepped(result):
                self._steps.popleft().value = result
            case ranks.Computed(used):
                self._owner.on_computed(used)
            case Progress(text):
                self._owner.report(text)
            case ranks.Failed():
                self._lose(message)
            case ranks.Found() | ranks.Measured() | ranks.Done() | ranks.Turn():
                self._answers[message.rank] = message
        # Any longer, and this process was suspended.
        self._waited = min(time.monotonic() - began, seconds)
        return message

    def _lose(self, failed: ranks.Failed) -> NoReturn:
        deadline = time.monotonic() + _CAUSE_SECONDS
        while failed.error.kind == "GroupError" and (left := deadline - time.monotonic()) > 0:
            later = self._crew.receive(left)  # raises if a rank has died
            if isinstance(later, ranks.Failed) and later.error.kind != "GroupError":
                failed = later
        if not self._crew.has_started:
            where = f" (on rank {failed.rank})" if self._size > 1 else ""
            raise replace(failed.error, message=failed.error.message + where).to_exception()
        self._crew.fail(f"rank {failed.rank} failed: {failed.error.kind}: {failed.error.message}")


def _check_alike(found: list[ranks.Found]) -> None:
    first, *others = found
    for each in others:
        if each.device.kind != first.device.kind:
            raise ConfigError(
                f"rank {each.rank} is on {each.device.name} and rank 0 on {first.device.name}; "
                "pass device='cuda' or device='cpu'"
            )
        for name, value in asdict(each.model).items():
            if value != (expected := getattr(first.model, name)):
                raise CheckpointError(
                    f"the model's {name} is {value!r} on rank {each.rank} and {expected!r} on "
                    "rank 0; every rank needs the same checkpoint, at the same path"
                )

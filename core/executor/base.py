"""The interface through which the core drives its devices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DeviceInfo, EngineConfig, MemoryReport, ModelInfo
from hotloop.protocol.errors import EngineDeadError
from hotloop.protocol.messages import CallResult, WorkerOperation
from hotloop.protocol.plan import Masks, StepPlan, StepResult

Report = Callable[[str], None]
"""Shows the user a line about start-up, or of statistics."""


@dataclass(frozen=True)
class Owner:
    """What an executor knows of the process or thread that runs its core."""

    report: Report
    replica: int = 0
    folder: str | None = None
    """A private one that is removed even if the core is killed."""
    on_failure: Callable[[EngineDeadError], object] = lambda error: None
    """Called once, on any thread, when the ranks are lost. Every call raises from then on."""
    on_computed: Callable[[float], object] = lambda seconds: None
    """Told of the CPU time that other processes spend on a long step."""


class StepFuture(Protocol):
    def result(self) -> StepResult:
        """Wait for the step's tokens."""


class Executor(Protocol):
    """Start-up calls `inspect`, `load` and `start`; each step calls `forward`, then `sample`."""

    def inspect(self, args: EngineArgs, report: Report) -> tuple[ModelInfo, DeviceInfo]:
        """Check the device, and find or download the checkpoint and read its configuration."""

    def load(self, config: EngineConfig, report: Report) -> MemoryReport:
        """Load the weights and measure the largest step. `max_model_len` may yet shrink."""

    def start(self, config: EngineConfig, report: Report) -> None:
        """Allocate `config.num_blocks` KV blocks and get every kernel and graph ready."""

    def forward(self, plan: StepPlan) -> None:
        """Launch the model on a batch, without waiting for it."""

    def sample(self, masks: Masks | None) -> StepFuture:
        """Launch sampling for the last `forward`. Steps run in the order of their launch."""

    def call(self, operation: WorkerOperation) -> CallResult:
        """Run a control call on the workers."""

    def shutdown(self) -> None:
        """Release the devices. Safe to call twice, and after a failed start."""

"""The seam for work that a worker does between its steps, such as moving KV blocks or experts."""

from types import UnionType
from typing import Any, ClassVar

from hotloop.protocol.config import EngineConfig, MemoryReport
from hotloop.protocol.messages import CallResult, WorkerOperation
from hotloop.protocol.plan import StepPlan


class Addon:
    """A worker calls these in the order in which they stand here. A plain GPU engine has none."""

    operations: ClassVar[UnionType | tuple[()]] = ()
    """The control calls that it answers."""
    captures_graphs = False
    """Whether it has the runner's graphs captured later, in place of start-up."""

    def with_reserve(self, memory: MemoryReport) -> MemoryReport:
        """Set aside the memory that it needs beyond the measured step."""
        return memory

    def start(self, config: EngineConfig) -> None:
        """The cache has the size that `config` now gives it, and the warm-up is over."""

    def before_step(self, plan: StepPlan) -> None:
        """Launch what has to precede the step's forward pass."""

    def before_call(self, operation: WorkerOperation) -> None:
        """Hear of any control call, whoever answers it."""

    def call(self, operation: Any) -> CallResult:
        raise NotImplementedError

    def close(self) -> None:
        """Called while the device's memory is still there, even after a failed start."""

"""The seam through which a feature takes part in scheduling, so that the scheduler names none."""

from hotloop.core.batch import Batch
from hotloop.core.request import Request, Run
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.plan import StepResult


class Addon:
    """The hooks stand in the order of a request's life. A plain engine has no addon."""

    def accept(self, source: NewRequest) -> NewRequest:
        """The request as it is to run. Raising `InvalidRequestError` refuses it."""
        return source

    def begin(self, running: list[Run]) -> None:
        """A step is about to be planned."""

    def choose(self, running: list[Run]) -> list[Run]:
        """Those of the runs that may be in this step, in the same order."""
        return running

    def admits(self, request: Request, batch: Batch) -> bool:
        """Whether a waiting request may start in this step. If not, no later one does."""
        return True

    def limit_chunk(self, run: Run, count: int) -> int:
        """How many of a run's next `count` tokens this step may compute. It changes nothing.

        A chunk is anything but a running request's one new token.
        """
        return count

    def add_chunk(self, run: Run, count: int, batch: Batch) -> None:
        """The chunk has its blocks, and is about to be added to the batch."""

    def finish(self, batch: Batch) -> None:
        """Every request of the step is in the batch."""

    def settle(self, batch: Batch, result: StepResult) -> None:
        """The step's result has come, and its tokens are about to be confirmed."""

    def clear_cache(self) -> None:
        """Nothing that it has kept of the model's results may be used again."""

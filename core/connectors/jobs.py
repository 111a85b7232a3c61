"""The core's record of the work that its ranks do on blocks."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

from hotloop.core.executor.base import Executor
from hotloop.protocol.transfer import Job, Transfer, Transferred

OnDone = Callable[[int, str], None]
"""Takes the number of leading blocks that every rank has moved, and an error if there was one."""


class Jobs:
    """Orders collect in `outbox`, which reaches the ranks before the next step does.

    So a job's blocks may be given to others as soon as it has been ended, however slow it is.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor, self._ids = executor, itertools.count()
        self.outbox: Transfer | None = None
        self.awaited: dict[int, OnDone] = {}

    def order(self) -> Transfer:
        self.outbox = self.outbox or Transfer()
        return self.outbox

    def take(self) -> Transfer | None:
        outbox, self.outbox = self.outbox, None
        return outbox

    def start(
        self,
        kind: Literal["restore", "load", "save", "lend"],
        blocks: list[int],
        on_done: OnDone | None,
        keys: Sequence[bytes] = (),
        slots: Sequence[int] = (),
    ) -> int:
        job = Job(next(self._ids), kind, blocks, list(keys), list(slots))
        self.order().jobs.append(job)
        if on_done:
            self.awaited[job.id] = on_done
        return job.id

    def end(self, job: int) -> None:
        """Every job is ended once, whether it is done or not."""
        self.awaited.pop(job, None)
        order = self.order()
        unsent = [other for other in order.jobs if other.id != job]
        if len(unsent) == len(order.jobs):
            order.ended.append(job)
        order.jobs = unsent

    def exchange(self, wait: float = 0.0) -> None:
        """Send the outbox now, and tell those whose jobs are done."""
        order = self.take() or Transfer()
        order.wait = wait
        result = self._executor.call(order)
        assert isinstance(result, Transferred)
        for job, count in result.done.items():
            if on_done := self.awaited.pop(job, None):
                on_done(count, result.errors.get(job, ""))

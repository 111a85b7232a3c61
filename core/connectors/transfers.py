"""An engine's connectors, and the loop's turn at their work between two steps."""

import zmq

from hotloop.core.connectors.base import Connector
from hotloop.core.connectors.jobs import Jobs
from hotloop.core.connectors.loads import Loads
from hotloop.core.executor.base import Executor, Report
from hotloop.core.scheduler import Scheduler

_NAP_SECONDS = 0.002
"""The longest that a message waits while the core has only transfers to wait for."""
_SAVE_STEPS = 8
"""How often the ranks are asked about jobs that no request waits for."""


class Transfers:
    def __init__(self, scheduler: Scheduler, executor: Executor, report: Report) -> None:
        self._totals = scheduler.totals
        self.jobs = Jobs(executor)
        self.loads = Loads(scheduler, self.jobs, report)
        self.connectors: list[Connector] = []
        """In the order in which they are asked for blocks."""
        self.sockets: list[zmq.Socket] = []
        """A message on one of these is work, for which an idle core has to wake."""
        self.is_stalled = False
        """Whether the scheduler found nothing to run, the last time that it looked."""

    @property
    def pending(self) -> bool:
        """Whether `advance` has anything to do."""
        if self.jobs.outbox or self.jobs.awaited or self.loads.under_way:
            return True
        return any(each.pending for each in self.connectors)

    def advance(self, is_busy: bool, is_held: bool) -> None:
        """Move transfers on, before a step. is_busy: whether other steps are in flight."""
        jobs, loads = self.jobs, self.loads
        is_idle = (self.is_stalled or is_held) and not is_busy
        wait = _NAP_SECONDS if is_idle else 0.0
        for connector in self.connectors:
            if connector.pending:
                connector.advance(0.0 if jobs.awaited or jobs.outbox else wait)
        is_urgent = any(load.job is not None for load in loads.under_way)
        is_due = is_urgent or is_idle or not self._totals.steps % _SAVE_STEPS
        if (jobs.awaited and is_due) or (jobs.outbox and not is_busy):
            jobs.exchange(wait if jobs.awaited else 0.0)
        loads.expire()

    def give_way(self) -> bool:
        """Let go of some blocks that requests need, and say whether there were any."""
        return any(each.give_way() for each in self.connectors)

    def let_go(self) -> None:
        """Let go of every block, since the device's cache is about to be forgotten."""
        for request in list(self.loads.holds):
            self.loads.revoke(request)
        for connector in self.connectors:
            connector.let_go()
        if self.jobs.outbox:  # the cache's memory may be about to go
            self.jobs.exchange()

    def forget(self, new_weights: bool) -> None:
        for connector in self.connectors:
            connector.forget(new_weights)

    def close(self) -> None:
        for connector in self.connectors:
            connector.close()

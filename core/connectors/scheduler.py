"""The scheduler of an engine with connectors: a request may load blocks before it runs."""

import zmq

from hotloop.core.batch import Batch
from hotloop.core.connectors.base import Connector
from hotloop.core.connectors.jobs import Jobs
from hotloop.core.connectors.loads import Loads
from hotloop.core.connectors.offload import Offload
from hotloop.core.executor.base import Executor, Report
from hotloop.core.kv_manager import Prefix
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.metrics import Measures

_NAP_SECONDS = 0.002
"""The longest that a message waits while the core has only transfers to wait for."""
_SAVE_STEPS = 8
"""How often the ranks are asked about jobs that no request waits for."""


class ConnectedScheduler(Scheduler):
    def __init__(self, config: EngineConfig, executor: Executor, report: Report) -> None:
        super().__init__(config)
        self.jobs = Jobs(executor)
        self.loads = Loads(self, self.jobs, report)
        self._offload = Offload(config, self.kv, self.jobs) if config.kv_offloading_bytes else None
        self.connectors: list[Connector] = [self._offload] if self._offload else []
        """In the order in which they are asked for blocks."""
        self.sockets: list[zmq.Socket] = []
        """A message on one of these is work, for which an idle core has to wake."""
        self._is_stalled = False
        self._queries = self._hits = 0
        self.on_remove.append(self.loads.drop)
        self.metrics.sources.append(self._measure)
        self.kv.on_new_weights = lambda: self.forget(new_weights=True)

    @property
    def pending(self) -> bool:
        """Whether `advance` has anything to do."""
        if self.jobs.outbox or self.jobs.awaited or self.loads.under_way:
            return True
        return any(each.pending for each in self.connectors)

    def advance(self, is_busy: bool, is_held: bool) -> None:
        """Move transfers on, before a step. is_busy: whether other steps are in flight."""
        jobs, loads = self.jobs, self.loads
        is_idle = (self._is_stalled or is_held) and not is_busy
        wait = _NAP_SECONDS if is_idle else 0.0
        for connector in self.connectors:
            if connector.pending:
                connector.advance(0.0 if jobs.awaited or jobs.outbox else wait)
        is_urgent = any(load.job is not None for load in loads.under_way)
        is_due = is_urgent or is_idle or not self.totals.steps % _SAVE_STEPS
        if (jobs.awaited and is_due) or (jobs.outbox and not is_busy):
            jobs.exchange(wait if jobs.awaited else 0.0)
        loads.expire()

    def plan(self) -> Batch | None:
        batch = super().plan()
        self._is_stalled = batch is None
        if self._offload:
            self._offload.flush()
        if batch:
            batch.plan.transfer = self.jobs.take()
        elif self.jobs.outbox:
            self.jobs.exchange()
        return batch

    def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        if (self.running or self.loads.holds) and not reset_running_requests:
            return False
        for request in list(self.loads.holds):
            self.loads.revoke(request)
        for connector in self.connectors:
            connector.let_go()
        if self.jobs.outbox:  # the cache's memory may be about to go
            self.jobs.exchange()
        return super().reset_prefix_cache(reset_running_requests)

    def close(self) -> None:
        for connector in self.connectors:
            connector.close()

    def forget(self, new_weights: bool) -> None:
        for connector in self.connectors:
            connector.forget(new_weights)

    def _yield_to_urgent(self) -> None:
        while self.loads.holds and (first := self.waiting.first()):
            last = self.loads.last()
            if not last or first.rank[0] >= last.rank[0] or self._room_for(first) is not None:
                break
            self._preempt_last()
        super()._yield_to_urgent()

    def _admit_waiting(self, batch: Batch) -> None:
        while batch.admits and (request := self.loads.take_ready()):
            if self.kv.fits(request, prefix := self.kv.find_prefix(request), 0):
                self._admit(request, prefix, batch)
            else:  # a short load has left a gap before blocks that it counted on sharing
                self.waiting.push(request)
        super()._admit_waiting(batch)
        while self.waiting and not (self.running or self.loads.holds) and self._give_way():
            super()._admit_waiting(batch)

    def _admit(self, request: Request, prefix: Prefix, batch: Batch) -> None:
        if self.loads.begin(request, prefix, self.connectors):
            return
        cached, loaded = len(prefix[0]) * self.config.block_size, sum(request.tried.values())
        self._queries += len(request.tokens) - cached + loaded
        self._hits += loaded
        if request.admitted_at is None:
            request.num_loaded_tokens = loaded
        request.tried.clear()
        super()._admit(request, prefix, batch)

    def _preempt_last(self) -> None:
        """A request that is loading has its place among the running ones."""
        if self._give_way():
            return
        last = self.loads.last()
        if last and (not self.running or last.rank > self.running[-1].request.rank):
            self.loads.revoke(last)
        else:
            super()._preempt_last()

    def _give_way(self) -> bool:
        return any(each.give_way() for each in self.connectors)

    def _measure(self, measures: Measures) -> None:
        measures.counters |= {
            "external_prefix_cache_queries": self._queries,
            "external_prefix_cache_hits": self._hits,
            "kv_load_failures": self.loads.failures,
        }

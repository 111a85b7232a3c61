"""The scheduler of an engine with connectors: a request may load blocks before it runs."""

from hotloop.core.batch import Batch
from hotloop.core.connectors.offload import Offload
from hotloop.core.connectors.transfers import Transfers
from hotloop.core.executor.base import Executor, Report
from hotloop.core.kv_manager import Prefix
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.metrics import Measures


class ConnectedScheduler(Scheduler):
    """Not an addon, since it adds a state: a loading request holds a row and blocks, like a run."""

    def __init__(self, config: EngineConfig, executor: Executor, report: Report) -> None:
        super().__init__(config)
        transfers = self.transfers = Transfers(self, executor, report)
        self._jobs, self._loads = transfers.jobs, transfers.loads
        self._offload = None
        if config.kv_offloading_bytes:
            self._offload = Offload(config, self.kv, self._jobs)
            transfers.connectors.append(self._offload)
        self._queries = self._hits = 0
        self.on_remove.append(self._loads.drop)
        self.metrics.sources.append(self._measure)
        self.kv.on_new_weights = lambda: transfers.forget(new_weights=True)

    def plan(self) -> Batch | None:
        batch = super().plan()
        self.transfers.is_stalled = batch is None
        if self._offload:
            self._offload.flush()
        if batch:
            batch.plan.transfer = self._jobs.take()
        elif self._jobs.outbox:
            self._jobs.exchange()
        return batch

    def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        if (self.running or self._loads.holds) and not reset_running_requests:
            return False
        self.transfers.let_go()
        return super().reset_prefix_cache(reset_running_requests)

    def _yield_to_urgent(self) -> None:
        while (last := self._loads.last()) and self._keeps_out_urgent(last):
            self._preempt_last()
        super()._yield_to_urgent()

    def _admit_waiting(self, batch: Batch) -> None:
        self._admit_loaded(batch)
        super()._admit_waiting(batch)
        while self.waiting and not self.running and not self._loads.holds:
            if not self.transfers.give_way():
                return
            super()._admit_waiting(batch)

    def _admit_loaded(self, batch: Batch) -> None:
        """These go first, since any other request could take the room that they give up."""
        while batch.budget and (request := self._loads.first_ready()):
            if not self._addons_admit(request, batch):
                return
            self._loads.drop(request)
            prefix = self.kv.find_prefix(request)
            if self.kv.fits(request, prefix, spare=0):
                self._admit(request, prefix, batch)
            else:  # a short load has left a gap before blocks that it counted on sharing
                self.waiting.push(request)

    def _admit(self, request: Request, prefix: Prefix, batch: Batch) -> None:
        if self._loads.begin(request, prefix, self.transfers.connectors):
            return
        loaded = sum(request.tried.values())
        self._queries += len(request.tokens) - prefix.length + loaded
        self._hits += loaded
        if request.admitted_at is None:
            request.num_loaded_tokens = loaded
        request.tried.clear()
        super()._admit(request, prefix, batch)

    def _preempt_last(self) -> None:
        """A request that is loading has its place among the running ones."""
        if self.transfers.give_way():
            return
        last = self._loads.last()
        if last and (not self.running or last.rank > self.running[-1].request.rank):
            self._loads.revoke(last)
        else:
            super()._preempt_last()

    def _measure(self, measures: Measures) -> None:
        measures.counters |= {
            "external_prefix_cache_queries": self._queries,
            "external_prefix_cache_hits": self._hits,
            "kv_load_failures": self._loads.failures,
        }

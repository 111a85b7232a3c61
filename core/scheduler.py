"""Decides what each step computes. It works on token counts and never waits for a token."""

import bisect
import time
from collections.abc import Callable

from hotloop.core.batch import Batch
from hotloop.core.drafting import Drafting
from hotloop.core.encoding import Encoding
from hotloop.core.kv_manager import KVManager, Prefix
from hotloop.core.metrics import Metrics
from hotloop.core.pipeline import Pipeline
from hotloop.core.request import Request, Run
from hotloop.core.stats import Totals
from hotloop.core.waiting import WaitingQueue
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.messages import FinishReason, NewRequest


class Scheduler:
    """Continuous batching: one token budget covers prefill chunks and decodes alike."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.kv = KVManager(config)
        self.totals = Totals()
        self.metrics = Metrics(config.max_model_len)
        self.drafting = Drafting(config, self.kv, self.metrics) if config.speculation else None
        self.pipeline = Pipeline(config.parallel.pipeline) if config.parallel.stages else None
        self.encoding = Encoding(config) if config.model.media else None
        if self.encoding:
            self.metrics.sources.append(self.encoding.measure)
        self.requests: dict[tuple[bytes, int], Request] = {}
        self.waiting = WaitingQueue()
        self.running: list[Run] = []
        """By rank, so the next to be preempted is the last."""
        self.free_rows = list(reversed(range(config.max_num_seqs)))
        self.on_remove: list[Callable[[Request], None]] = []
        """Each is told of every request that finishes or is aborted."""

    def add(self, client: bytes, source: NewRequest) -> Request:
        """Give a request its rank. It is not scheduled until it is pushed onto `waiting`."""
        self.totals.requests += 1
        request = Request(client, source, self.totals.requests, self.config.max_model_len)
        if self.config.scheduling_policy == "fcfs":
            request.rank = (0, 0.0, self.totals.requests)
        self.requests[client, request.id] = request
        self.metrics.added(request, source.is_sibling)
        return request

    def remove(self, request: Request, reason: FinishReason) -> None:
        """Forget a request that has finished or was aborted."""
        self.metrics.ended(request, reason)
        del self.requests[request.client, request.id]
        if request.run:
            self.end(request.run)
        else:
            self.waiting.remove(request)
        for notify in self.on_remove:
            notify(request)

    def end(self, run: Run) -> None:
        """Take back a run's row and blocks. Its tokens in flight will be dropped."""
        run.ended = True
        run.request.run = None
        self.running.remove(run)
        self.free_rows.append(run.row)
        self.kv.release(run)

    def plan(self) -> Batch | None:
        """The next step's batch, or None if nothing can run until a step in flight settles."""
        batch = Batch(self.config.max_num_batched_tokens)
        self.kv.slide(self.running)
        self._yield_to_urgent()
        preemptions = self.totals.preemptions
        self._continue_running(batch)
        if self.totals.preemptions == preemptions:
            self._admit_waiting(batch)
        if self.drafting and batch.sampled:
            self.drafting.extend(batch)
        if self.pipeline:
            self.pipeline.feed(batch)
        return batch if batch.plan.rows else None

    def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        if self.running and not reset_running_requests:
            return False
        while self.running:
            self._preempt_last()
        self.kv.pool.forget_prefixes()
        return True

    def reset_media_cache(self) -> None:
        if self.encoding:
            self.encoding.forget()

    def _yield_to_urgent(self) -> None:
        """Preempt requests of a lower priority that keep the first waiting one out."""
        while (
            self.running
            and (first := self.waiting.first())
            and first.rank[0] < self.running[-1].request.rank[0]
            and self._room_for(first) is None
        ):
            self._preempt_last()

    def _continue_running(self, batch: Batch) -> None:
        # Preemption shortens the list from its end, so it never takes a run already in the batch,
        # whose blocks may have been published on the strength of this step.
        for run in self.pipeline.turn(self.running) if self.pipeline else self.running:
            if not batch.budget or run.ended:
                return
            if run.length < run.request.max_len:  # or else its last token is in flight
                self._schedule(run, batch)

    def _admit_waiting(self, batch: Batch) -> None:
        while batch.admits and (request := self.waiting.first()):
            if (prefix := self._room_for(request)) is None:
                return
            self._admit(request, prefix, batch)

    def _admit(self, request: Request, prefix: Prefix, batch: Batch) -> None:
        self.waiting.remove(request)
        run = request.run = Run(request, self.free_rows.pop(), len(request.tokens))
        run.scored = len(request.prompt_logprobs)
        bisect.insort(self.running, run, key=lambda other: other.request.rank)
        self.kv.attach(run, prefix, batch.plan.block_writes)
        if request.admitted_at is None:
            request.admitted_at = time.monotonic()
            request.num_cached_tokens = run.computed
            self.totals.cached_tokens += run.computed
        batch.join(run)
        self._schedule(run, batch)

    def _room_for(self, request: Request) -> Prefix | None:
        """The cached prefix to start from, or None if a row or blocks are lacking."""
        if not self.free_rows:
            return None
        prefix = self.kv.find_prefix(request)
        # Filling the cache to the brim would only have the newcomer preempted a step later.
        spare = min(len(self.running), self.config.num_blocks // 100)
        return prefix if self.kv.fits(request, prefix, spare) else None

    def _schedule(self, run: Run, batch: Batch) -> None:
        """Add as much of a run as the budget allows, preempting for its blocks if need be."""
        start = run.computed
        count = min(run.length - start, batch.budget)
        encoding = self.encoding if run.request.media and run.reads_media else None
        if encoding and not (count := encoding.reach(run, count, batch)):
            return
        while start + count > run.capacity:
            if not self.kv.grow(run, start + count, batch.plan.block_writes):
                self._preempt_last()
                if run.ended:
                    return
        if encoding:
            encoding.add(run, count, batch)
        batch.add(run, count)
        if count > 1 or start < run.request.prompt_len:
            self.totals.prefill_tokens += count
            self.kv.publish(run)
            batch.score_prompt(run)

    def _preempt_last(self) -> None:
        """Send the lowest-ranked run back to wait. Its tokens in flight will be drawn again."""
        run = self.running[-1]
        self.end(run)
        self.waiting.push(run.request)
        self.totals.preemptions += 1

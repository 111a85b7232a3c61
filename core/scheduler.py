"""Decides what each step computes. It works on token counts and never waits for a token."""

import bisect
import time
from collections.abc import Callable
from operator import attrgetter

from hotloop.core.addon import Addon
from hotloop.core.batch import Batch
from hotloop.core.kv_manager import KVManager, Prefix
from hotloop.core.metrics import Metrics
from hotloop.core.request import Outbox, Request, Run
from hotloop.core.stats import Totals
from hotloop.core.waiting import WaitingQueue
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.messages import FinishReason, NewRequest


class Scheduler:
    """Continuous batching: one token budget covers prefill chunks and decodes alike.

    A request waits until a row and enough blocks are free, and then runs until it is removed.
    If blocks run out, the lowest-ranked run is preempted: its request goes back to wait.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.kv = KVManager(config)
        self.totals = Totals()
        self.metrics = Metrics(config.max_model_len)
        self.requests: dict[tuple[bytes, int], Request] = {}
        """Every request in the engine, by its client and its id."""
        self.waiting = WaitingQueue()
        self.running: list[Run] = []
        """By rank, so the next to be preempted is the last."""
        self.free_rows = list(reversed(range(config.max_num_seqs)))
        self.addons: list[Addon] = []
        self.on_remove: list[Callable[[Request], None]] = []
        """Each is told of every request that finishes or is aborted."""
        self._has_priorities = config.scheduling_policy == "priority"

    def add(self, client: bytes, source: NewRequest, outbox: Outbox) -> Request:
        """Give a request its rank. It is not scheduled until it is pushed onto `waiting`."""
        for addon in self.addons:
            source = addon.accept(source)
        self.totals.requests += 1
        if self._has_priorities:
            rank = (source.priority, source.arrival_time, self.totals.requests)
        else:
            rank = (0, 0.0, self.totals.requests)
        request = Request(client, source, outbox, rank, self.config.max_model_len)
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
        for addon in self.addons:
            addon.begin(self.running)
        if self._has_priorities:
            self._yield_to_urgent()

        preemptions = self.totals.preemptions
        self._continue_running(batch)
        if self.totals.preemptions == preemptions:  # or else there is no room for more
            self._admit_waiting(batch)

        for addon in self.addons:
            addon.finish(batch)
        return batch if batch.plan.rows else None

    def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        """Returns False, and does nothing, if running requests are in the way."""
        if self.running and not reset_running_requests:
            return False
        while self.running:
            self._preempt_last()
        self.kv.pool.forget_prefixes()
        return True

    def clear_addon_caches(self) -> None:
        for addon in self.addons:
            addon.clear_cache()

    def _continue_running(self, batch: Batch) -> None:
        runs = self.running
        for addon in self.addons:
            runs = addon.choose(runs)
        # Preemption shortens the list from its end, so it never takes a run already in the batch,
        # whose blocks may have been published on the strength of this step.
        for run in runs:
            if not batch.budget or run.ended:
                return
            if run.length >= run.request.max_len:  # its last token is in flight
                continue
            is_decode = run.length - run.computed == 1 and run.computed >= run.request.prompt_len
            if not is_decode:
                self._add_chunk(run, batch)
            elif run.computed < run.capacity or self._make_room(run, 1, batch):
                batch.add(run, 1)

    def _admit_waiting(self, batch: Batch) -> None:
        """Strictly by rank: no request overtakes one that does not fit yet."""
        while batch.budget and (request := self.waiting.first()):
            if not self._addons_admit(request, batch):
                return
            prefix = self._room_for(request)
            if prefix is None:
                return
            self._admit(request, prefix, batch)

    def _addons_admit(self, request: Request, batch: Batch) -> bool:
        return not self.addons or all(addon.admits(request, batch) for addon in self.addons)

    def _room_for(self, request: Request) -> Prefix | None:
        """The cached prefix to start from, or None if a row or blocks are lacking."""
        if not self.free_rows:
            return None
        prefix = self.kv.find_prefix(request)
        # Filling the cache to the brim would only have the newcomer preempted a step later.
        spare = min(len(self.running), self.config.num_blocks // 100)
        return prefix if self.kv.fits(request, prefix, spare) else None

    def _admit(self, request: Request, prefix: Prefix, batch: Batch) -> None:
        """Start a run from the end of its cached prefix."""
        self.waiting.remove(request)
        run = request.run = Run(request, row=self.free_rows.pop(), length=len(request.tokens))
        run.scored = len(request.prompt_logprobs)
        bisect.insort(self.running, run, key=attrgetter("request.rank"))
        self.kv.attach(run, prefix, batch.plan.block_writes)
        if request.admitted_at is None:  # and not back from preemption
            request.admitted_at = time.monotonic()
            request.num_cached_tokens = prefix.length
            self.totals.cached_tokens += prefix.length
        batch.join(run)
        self._add_chunk(run, batch)

    def _add_chunk(self, run: Run, batch: Batch) -> None:
        """Add as many of a run's known tokens as the budget allows."""
        start = run.computed
        count = min(run.length - start, batch.budget)
        for addon in self.addons:
            count = addon.limit_chunk(run, count)
        if not count or not self._make_room(run, count, batch):
            return
        for addon in self.addons:
            addon.add_chunk(run, count, batch)
        batch.add(run, count)
        is_prefill = count > 1 or start < run.request.prompt_len
        if is_prefill:
            self.totals.prefill_tokens += count
            self.kv.publish(run)
            batch.score_prompt(run)

    def _make_room(self, run: Run, count: int, batch: Batch) -> bool:
        """Get blocks for `count` more tokens. False if that has preempted the run itself."""
        length = run.computed + count
        while length > run.capacity and not self.kv.grow(run, length, batch.plan.block_writes):
            self._preempt_last()
            if run.ended:
                return False
        return True

    def _yield_to_urgent(self) -> None:
        """Preempt requests of a lower priority that keep the first waiting one out."""
        while self.running and self._keeps_out_urgent(self.running[-1].request):
            self._preempt_last()

    def _keeps_out_urgent(self, holder: Request) -> bool:
        first = self.waiting.first()
        if first is None or first.priority >= holder.priority:
            return False
        return self._room_for(first) is None

    def _preempt_last(self) -> None:
        """Send the lowest-ranked run back to wait. Its tokens in flight will be drawn again."""
        run = self.running[-1]
        self.end(run)
        self.waiting.push(run.request)
        self.totals.preemptions += 1

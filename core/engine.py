"""EngineCore: takes client messages, steps the scheduler and the executor, and gives replies."""

from collections import defaultdict, deque
from functools import partial
from typing import Any

from hotloop.core import startup
from hotloop.core.adapters import Adapters, Reply
from hotloop.core.balancing import Balancing
from hotloop.core.batch import Batch
from hotloop.core.connectors.prefill import Core
from hotloop.core.executor.base import Executor, Owner, Report, StepFuture
from hotloop.core.grammar.grammars import Grammars
from hotloop.core.live import Live
from hotloop.core.pooling import settle_pooled
from hotloop.core.request import Outbox, Request
from hotloop.core.schedulers import make_scheduler
from hotloop.core.settle import settle
from hotloop.core.stats import StatsLog
from hotloop.protocol import experts, extend, live, lora, media, messages, validate
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import EngineUnavailableError, ErrorInfo, InvalidRequestError


class EngineCore:
    """Knows nothing of sockets or threads, so it runs the same in any process.

    Its owner passes it each message with `handle`, calls `step` while it `has_work`, and sends
    on what `take_messages` returns.
    """

    def __init__(
        self, args: EngineArgs, report: Report, executor: Executor | None = None, replica: int = 0
    ) -> None:
        self.executor = executor = executor or startup.make_executor(args, Owner(report, replica))
        try:
            self.config = config = startup.start(args, executor, report)
            access = Core(self._submit, self._drop, lambda: self.live.holds, replica)
            self.scheduler, self.transfers = make_scheduler(config, executor, report, access)
        except BaseException:
            executor.shutdown()
            raise
        scheduler = self.scheduler
        self.in_flight: deque[tuple[Batch, StepFuture]] = deque()
        """The steps that have been launched and whose tokens have not been read, oldest first."""
        self.depth = config.parallel.pipeline + config.async_scheduling
        """The most of them. At 1 the host waits for every step, and at 2 it runs one ahead."""
        self._settle = settle_pooled if config.model.pooling else settle
        self._outbox: Outbox = defaultdict(list)
        self._replies: list[tuple[bytes, messages.CoreMessage]] = []

        # A new request passes through these two on its way to the scheduler's waiting queue.
        self.grammars = Grammars(args, scheduler)
        self.adapters = Adapters(scheduler, executor, release=self.grammars.queue)
        self._has_tokenizer = not args.skip_tokenizer_init
        self.live = Live(
            scheduler, executor, self.adapters, self._settle_all, self._end, report, replica
        )
        self._balancing = Balancing(scheduler, executor, self.live)
        interval = config.log_interval
        self._log = StatsLog(self.stats, interval, report) if interval else None

    # The loop.

    @property
    def has_work(self) -> bool:
        if self.in_flight or self._can_step() or self.adapters.pending:
            return True
        return self.transfers is not None and self.transfers.pending

    @property
    def sockets(self) -> list[Any]:
        """Beside a client's message, news on any of these can give it work."""
        return list(self.transfers.sockets) if self.transfers else []

    def step(self) -> None:
        """Launch the next batch before reading the last one's tokens."""
        self._advance_waiters()
        if batch := self._next_batch():
            self.executor.forward(batch.plan)
            while self.grammars.need_tokens(batch):  # a mask depends on a token in flight
                self._settle_oldest()
            self.in_flight.append((batch, self.executor.sample(self.grammars.masks(batch))))
        if self.in_flight and (not batch or len(self.in_flight) == self.depth):
            self._settle_oldest()
        if self.live.pending:
            self.live.advance()
        if self._log:
            self._log.tick(self.has_work)

    def _can_step(self) -> bool:
        return bool(self.scheduler.requests) and not self.live.holds

    def _advance_waiters(self) -> None:
        """Move on the requests that wait for blocks to load, for an adapter or for a grammar."""
        if self.transfers:
            self.transfers.advance(is_busy=bool(self.in_flight), is_held=self.live.holds)
        if self.adapters.pending:
            self._collect(self.adapters)
        if self.grammars.compiling:
            self._collect(self.grammars)

    def _collect(self, holder: Adapters | Grammars) -> None:
        """Have it pass on the requests that are ready, and end those that it has failed."""
        has_requests = self.scheduler.running or self.scheduler.waiting
        is_busy = self.in_flight or (has_requests and not self.live.holds)
        for request, error in holder.collect(idle=not is_busy):
            self.scheduler.remove(request, "error")
            request.outbox[request.client].append(self._last_delta(request.id, error))

    def _next_batch(self) -> Batch | None:
        if self.live.holds:
            return None
        batch = self.scheduler.plan()
        if batch:
            self.scheduler.totals.steps += 1
            self.scheduler.metrics.step(self.config.max_num_batched_tokens - batch.budget)
        return batch

    def _settle_oldest(self) -> None:
        """The one place where the loop waits for the device."""
        batch, future = self.in_flight.popleft()
        self._settle(self.scheduler, batch, future.result())

    def _settle_all(self) -> None:
        while self.in_flight:
            self._settle_oldest()

    # Messages in and out.

    def handle(self, client: bytes, message: messages.ClientMessage) -> None:
        match message:
            case messages.Submit(requests):
                for request in requests:
                    self._submit(client, request, self._outbox)
            case messages.Abort(ids, reason):
                for request_id in ids:
                    if found := self.scheduler.requests.get((client, request_id)):
                        self._drop(found, reason)
                if self.live.pending:
                    self.live.advance()
            case messages.Call(call_id, operation):
                reply = partial(self._reply, client, call_id)
                try:
                    self._call(operation, reply)
                except Exception as error:  # a failed control call fails only its caller
                    reply(error)
        if self._log:
            self._log.tick(self.has_work)

    def drop_client(self, client: bytes) -> None:
        """Abort every request of a client that has gone."""
        ids = [request_id for owner, request_id in self.scheduler.requests if owner == client]
        self.handle(client, messages.Abort(ids))

    def take_messages(self) -> list[tuple[bytes, messages.CoreMessage]]:
        """What is due to each client since the last call."""
        due: list[tuple[bytes, messages.CoreMessage]] = []
        for client, deltas in self._outbox.items():
            due.append((client, messages.Outputs(deltas)))
        due += self._replies
        self._outbox.clear()
        self._replies.clear()
        return due

    def _submit(self, client: bytes, source: messages.NewRequest, outbox: Outbox) -> None:
        """outbox: where all news of the request goes, even a refusal."""
        self.scheduler.totals.progress += 1
        try:
            if twin := self.scheduler.requests.get((client, source.id)):
                self._drop(twin, "abort")  # its client could not tell the two apart
                raise InvalidRequestError("id", f"{source.id} was sent while already in use")
            self._check(source)
            request = self.scheduler.add(client, source, outbox)
        except (InvalidRequestError, EngineUnavailableError) as error:
            self.scheduler.metrics.refused()
            outbox[client].append(self._last_delta(source.id, error))
        else:
            self.adapters.queue(request)

    def _check(self, source: messages.NewRequest) -> None:
        """Its client has checked it too, but the core trusts no client."""
        validate.check_request(source, self.config)
        self.adapters.check(source)
        if source.grammar and not self._has_tokenizer:
            problem = "needs a tokenizer, but the engine has skip_tokenizer_init=True"
            raise InvalidRequestError("structured_outputs", problem)
        if refusal := self.live.refusal(source):
            raise refusal

    def _drop(self, request: Request, reason: messages.FinishReason) -> None:
        """End a request without a word to its client."""
        self.scheduler.remove(request, reason)
        self.grammars.forget(request)

    def _end(self, request: Request, error: Exception | None) -> None:
        """Abort a request, or fail it with an error, and tell its client."""
        self._drop(request, "error" if error else "abort")
        request.outbox[request.client].append(self._last_delta(request.id, error))

    def _last_delta(self, request_id: int, error: BaseException | None) -> messages.Delta:
        if error is None:
            end = messages.Finished("abort")
        else:
            end = messages.Finished("error", error=ErrorInfo.of(error))
        version = self.scheduler.kv.weights_version
        return messages.Delta(request_id, [], finished=end, weights_version=version)

    # Control calls, which are handled between steps.

    def _reply(self, client: bytes, call_id: int, result: messages.CallResult | Exception) -> None:
        if isinstance(result, Exception):
            self._replies.append((client, messages.Reply(call_id, error=ErrorInfo.of(result))))
        else:
            self._replies.append((client, messages.Reply(call_id, result)))

    def _call(self, operation: messages.Operation, reply: Reply) -> None:
        """`reply` is called once, now or in a later step, unless this raises."""
        match operation:
            case messages.GetStats():
                reply(self.stats())
            case messages.GetMetrics():
                caching = self.config.enable_prefix_caching
                reply(self.scheduler.metrics.read(self.stats(), caching))
            case messages.ResetPrefixCache(reset_running_requests, reset_connector):
                is_reset = self.scheduler.reset_prefix_cache(reset_running_requests)
                if is_reset and reset_connector and self.transfers:
                    self.transfers.forget(new_weights=False)
                reply(is_reset)
            case media.ResetMediaCache():
                self.scheduler.clear_addon_caches()
                reply(None)
            case _ if isinstance(operation, lora.Operation):
                self.adapters.call(operation, reply)
            case _ if isinstance(operation, live.Operation):
                self.live.call(operation, reply)
            case _ if isinstance(operation, extend.Operation):
                reply(self.live.lend(operation))
            case _ if isinstance(operation, experts.Operation):
                reply(self._balancing.call(operation))
            case _:
                reply(self.executor.call(operation))

    def stats(self) -> messages.EngineStats:
        scheduler, totals = self.scheduler, self.scheduler.totals
        return messages.EngineStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.requests) - len(scheduler.running),
            num_blocks=self.config.num_blocks,
            num_free_blocks=scheduler.kv.pool.num_free,
            num_free_rows=len(scheduler.free_rows),
            steps=totals.steps,
            prefill_tokens=totals.prefill_tokens,
            cached_tokens=totals.cached_tokens,
            generated_tokens=totals.generated_tokens,
            preemptions=totals.preemptions,
        )

    def shutdown(self) -> None:
        self.in_flight.clear()
        self.grammars.shutdown()
        if self.transfers:
            self.transfers.close()
        self.executor.shutdown()

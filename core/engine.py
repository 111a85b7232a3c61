"""EngineCore: takes client messages, steps the scheduler and the executor, and gives replies."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial

from hotloop.core import startup
from hotloop.core.adapters import Adapters
from hotloop.core.balancing import Balancing
from hotloop.core.batch import Batch
from hotloop.core.connectors.prefill import DECODERS, Core
from hotloop.core.connectors.setup import connect
from hotloop.core.executor.base import Executor, Owner, Report, StepFuture
from hotloop.core.grammar.grammars import Grammars
from hotloop.core.live import Live
from hotloop.core.pooling import EncoderScheduler, is_encoder, settle_pooled
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.core.settle import Outbox, settle
from hotloop.core.stats import StatsLog
from hotloop.protocol import experts, extend, live, lora, media, messages, validate
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import EngineUnavailableError, ErrorInfo, InvalidRequestError


class EngineCore:
    """Knows nothing of sockets or threads, so it runs the same in any process."""

    def __init__(
        self, args: EngineArgs, report: Report, executor: Executor | None = None, replica: int = 0
    ) -> None:
        self.executor = executor or startup.make_executor(args, Owner(report, replica))
        self._deltas: Outbox = defaultdict(list)
        try:
            self.config = startup.start(args, self.executor, report)
            access = Core(self._submit, self._drop, self._deltas, lambda: self.live.holds)
            self.transfers = connect(self.config, self.executor, report, access, replica)
        except BaseException:
            self.executor.shutdown()
            raise
        kind = EncoderScheduler if is_encoder(self.config) else Scheduler
        self.scheduler = self.transfers or kind(self.config)
        self._settle = settle_pooled if self.config.model.pooling else settle
        self.grammars = Grammars(args, self.scheduler)
        self.adapters = Adapters(self.scheduler, self.executor, self.grammars.queue)
        self.live = Live(
            self.scheduler,
            self.executor,
            self.adapters,
            self._settle_all,
            self._end,
            report,
            replica,
        )
        self._balancing = Balancing(self.scheduler, self.executor, self.live)
        self._has_tokenizer = not args.skip_tokenizer_init
        self.depth = self.config.parallel.pipeline + self.config.async_scheduling
        self.in_flight: deque[tuple[Batch, StepFuture]] = deque()
        self._replies: list[tuple[bytes, messages.CoreMessage]] = []
        interval = self.config.log_interval
        self._log = StatsLog(self.stats, interval, report) if interval else None

    @property
    def has_work(self) -> bool:
        can_run = self.scheduler.requests and not self.live.holds
        if can_run or self.in_flight or self.adapters.pending:
            return True
        return self.transfers is not None and self.transfers.pending

    def step(self) -> None:
        """Launch the next batch before reading the last one's tokens."""
        if self.transfers:
            self.transfers.advance(bool(self.in_flight), self.live.holds)
        if self.adapters.pending:
            self._collect(self.adapters)
        if self.grammars.compiling:
            self._collect(self.grammars)
        if batch := self._next_batch():
            self.executor.forward(batch.plan)
            while self.grammars.need_tokens(batch):
                self._settle_oldest()
            self.in_flight.append((batch, self.executor.sample(self.grammars.masks(batch))))
        if self.in_flight and (not batch or len(self.in_flight) == self.depth):
            self._settle_oldest()
        if self.live.pending:
            self.live.advance()
        if self._log:
            self._log.tick(self.has_work)

    def handle(self, client: bytes, message: messages.ClientMessage) -> None:
        match message:
            case messages.Submit(requests):
                for request in requests:
                    self._submit(client, request)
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
        clients = [client for client in self._deltas if client != DECODERS]
        due = [(client, messages.Outputs(self._deltas.pop(client))) for client in clients]
        replies, self._replies = self._replies, []
        return [*due, *replies]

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

    def _next_batch(self) -> Batch | None:
        if batch := None if self.live.holds else self.scheduler.plan():
            self.scheduler.totals.steps += 1
            self.scheduler.metrics.step(self.config.max_num_batched_tokens - batch.budget)
        return batch

    def _settle_oldest(self) -> None:
        batch, future = self.in_flight.popleft()
        self._settle(self.scheduler, batch, future.result(), self._deltas)

    def _settle_all(self) -> None:
        while self.in_flight:
            self._settle_oldest()

    def _submit(self, client: bytes, request: messages.NewRequest) -> None:
        self.scheduler.totals.progress += 1
        try:
            if twin := self.scheduler.requests.get((client, request.id)):
                self._drop(twin, "abort")  # its client could not tell the two apart
                raise InvalidRequestError("id", f"{request.id} was sent while already in use")
            validate.check_request(request, self.config)
            if self.scheduler.encoding:
                request.media = self.scheduler.encoding.verified(request.media)
            self.adapters.check(request)
            if request.grammar and not self._has_tokenizer:
                problem = "needs a tokenizer, but the engine has skip_tokenizer_init=True"
                raise InvalidRequestError("structured_outputs", problem)
            if refusal := self.live.refusal(request):
                raise refusal
        except (InvalidRequestError, EngineUnavailableError) as error:
            self.scheduler.metrics.refused()
            self._tell_end(client, request.id, error)
        else:
            self.adapters.queue(self.scheduler.add(client, request))

    def _collect(self, holder: Adapters | Grammars) -> None:
        scheduler = self.scheduler
        busy = self.in_flight or ((scheduler.running or scheduler.waiting) and not self.live.holds)
        for request, error in holder.collect(idle=not busy):
            scheduler.remove(request, "error")
            self._tell_end(request.client, request.id, error)

    def _drop(self, request: Request, reason: messages.FinishReason) -> None:
        self.scheduler.remove(request, reason)
        self.grammars.forget(request)

    def _end(self, request: Request, error: Exception | None) -> None:
        self._drop(request, "error" if error else "abort")
        self._tell_end(request.client, request.id, error)

    def _tell_end(self, client: bytes, request_id: int, error: BaseException | None) -> None:
        info = None if error is None else ErrorInfo.of(error)
        end = messages.Finished("error" if info else "abort", error=info)
        version = self.scheduler.kv.weights_version
        delta = messages.Delta(request_id, [], finished=end, weights_version=version)
        self._deltas[client].append(delta)

    def _reply(self, client: bytes, call_id: int, result: messages.CallResult | Exception) -> None:
        if isinstance(result, Exception):
            self._replies.append((client, messages.Reply(call_id, error=ErrorInfo.of(result))))
        else:
            self._replies.append((client, messages.Reply(call_id, result)))

    def _call(
        self,
        operation: messages.Operation,
        reply: Callable[[messages.CallResult | Exception], None],
    ) -> None:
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
                self.scheduler.reset_media_cache()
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

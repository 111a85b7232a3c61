"""A client's conversation with one engine: what was sent, and where each answer belongs."""

import math
import os
import select
import sys
import time
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import force_setattr

from hotloop.client.fleet.calls import Calls, Replies
from hotloop.client.fleet.dispatch import Dispatcher, Entries
from hotloop.client.request import Request
from hotloop.client.sample import NEVER, Sample
from hotloop.client.telemetry.tracing import Tracer
from hotloop.client.transport.base import Transport
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.endpoint import check_version
from hotloop.protocol.errors import EngineDeadError, ProtocolError, RequestFailedError
from hotloop.protocol.messages import (
    PROTOCOL_VERSION,
    Delta,
    Failure,
    FinishReason,
    Hello,
    Operation,
    Outputs,
    Progress,
    Ready,
    Reply,
)
from hotloop.protocol.supervision import Placed, Status, ToClient, Welcome


class Session:
    """Sync callers drive it with `wait`, and event loops with `poll`. One thread at a time."""

    _dispatcher: Dispatcher
    _calls: Calls

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.generated_tokens = 0
        self.heard = 0
        """How many messages have been applied."""
        self.tracer: Tracer | None = None
        self._pid = os.getpid()
        self._welcome: Welcome | None = None
        self._config: EngineConfig | None = None
        self._running: Entries = {}
        self._death: tuple[str, Exception | None] | None = None

    def introduce(self, timeout: float) -> Welcome | None:
        """Wait for the supervisor's first answer, which comes even while the model loads."""
        self._greet(lambda: self._welcome is not None, timeout)
        welcome, self._welcome = self._welcome, None
        return welcome

    def handshake(self) -> EngineConfig:
        """Wait for the engine to start. If it cannot, raise the cause as its own type."""
        self._greet(lambda: self._config is not None and self._dispatcher.is_linked, math.inf)
        assert self._config is not None
        return self._config

    def submit(self, requests: Collection[Request], notify: Callable[[Request], object]) -> None:
        """Start these requests. `notify` is called with one whenever it has an output due."""
        self.check_alive()
        entries = {s.submitted.id: (request, s) for request in requests for s in request.samples}
        try:
            self._running.update(entries)
            self._dispatcher.add(entries)
            self._flush()
        except BaseException:
            self.abort(requests)
            raise
        for request in requests:
            request.notify = notify

    @property
    def is_placing(self) -> bool:
        """Whether a request is waiting to hear which replica it goes to."""
        return bool(self._dispatcher.unplaced)

    @property
    def restarts(self) -> list[int]:
        """Of each replica."""
        replicas = self.status.replicas
        return [each.restarts for each in replicas[: len(replicas) - self.status.spare]]

    @property
    def status(self) -> Status:
        """The supervisor's latest news."""
        return self._dispatcher.status

    def refresh(self, on_done: Callable[[Replies], object]) -> None:
        """Call `on_done` once `status` covers all that the supervisor knows now."""
        self.check_alive()
        self._calls.refresh(on_done)

    def abort(self, requests: Iterable[Request]) -> None:
        """End those of these requests that are still running."""
        for request in requests:
            self._end(request, "abort")
        self._flush()

    def call(self, operation: Operation, on_done: Callable[[Replies], object], waits: bool) -> None:
        self.check_alive()
        self._calls.add(operation, on_done, waits)
        self._flush()

    def check_health(
        self, timeout: float, on_done: Callable[[Replies], object], serving_only: bool = False
    ) -> None:
        self.check_alive()
        self._calls.check_health(timeout, on_done, serving_only)

    def poll(self) -> bool:
        """Apply the messages that have arrived, and say whether there were any."""
        self.check_alive()
        try:
            if messages := self.transport.receive():
                for message in messages:
                    self._dispatch(message)
                self.heard += len(messages)
                self._flush()
        except (EngineDeadError, ProtocolError) as error:
            self._die(str(error), error if isinstance(error, ProtocolError) else None)
        except BaseException as error:
            self._recover(error)
            raise
        self.check_alive()
        return bool(messages)

    def wait(self, deadline: float = math.inf) -> bool:
        """Block until a message has been applied, or return False at this `time.monotonic()`."""
        while not self.poll():
            if (seconds := deadline - time.monotonic()) <= 0:
                return False
            self.doze(min(seconds, 3600))
        return True

    def doze(self, seconds: float) -> None:
        """After a `poll` that found nothing, until there may be more. Safe from any thread."""
        poller = select.poll()
        for descriptor in self.transport.descriptors:
            poller.register(descriptor, select.POLLIN)
        poller.poll(seconds * 1000)

    def check_alive(self) -> None:
        if self._death is not None:
            reason, cause = self._death
            raise EngineDeadError(reason) from cause
        if self.is_forked:
            raise EngineDeadError("this engine belongs to the parent process; start another here")

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def close(self) -> None:
        """Let go of the engine. Safe from any thread; does nothing in a forked child."""
        if not self.is_forked:
            self._die("the engine was shut down")
            self.transport.close()
            if self.tracer:
                self.tracer.close()

    def _greet(self, is_answered: Callable[[], bool], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self.transport.tell(Hello(PROTOCOL_VERSION))
        try:
            while not is_answered() and self.wait(deadline):
                pass
        except EngineDeadError as error:
            if (cause := error.__cause__) is not None:
                raise cause from None
            raise

    def _dispatch(self, message: ToClient) -> None:
        match message:
            case Outputs():
                self._apply(message.deltas)
            case Reply():
                self._calls.answer(message)
            case Placed():
                self._dispatcher.place(message)
            case Status() if self._config is not None:
                for request, crash in self._dispatcher.update(message):
                    problem = f"this request keeps stopping the engine; the last time, {crash}"
                    self._end(request, "error", RequestFailedError(problem))
                # In place, since all parts of the client share this object.
                force_setattr(self._config, "data_parallel_size", len(self.restarts))
            case Progress():
                print(message.text, file=sys.stderr, flush=True)
            case Welcome():
                self._welcome = self._welcome or message
            case Ready(version, config) if self._config is None:
                check_version(client=PROTOCOL_VERSION, engine=version)
                self._dispatcher = Dispatcher(self.transport, config)
                self._calls = Calls(self.transport, self._dispatcher.seats)
                self._config = config
            case Failure(error) if error.kind == EngineDeadError.__name__:
                self._die(error.message)
            case Failure(error):
                self._die(f"the engine failed: {error.kind}: {error.message}", error.to_exception())

    def _apply(self, deltas: list[Delta]) -> None:
        """The client's hot loop: it runs once for every generated token."""
        find, count = self._running.get, 0
        for delta in deltas:
            if (entry := find(delta.id)) is None:
                continue  # aborted while this delta was on its way
            request, sample = entry
            if delta.weights_version != sample.weights_version:
                request.sample_changed_version(sample, delta)
            count += len(delta.token_ids)
            if sample.ids_only and delta.started is None and delta.finished is None:
                sample.token_ids += delta.token_ids
            else:
                self._apply_in_full(request, sample, delta)
            if len(sample.token_ids) >= sample.due:
                sample.due = NEVER  # until the output is taken
                request.notify(request)
        self.generated_tokens += count

    def _apply_in_full(self, request: Request, sample: Sample, delta: Delta) -> None:
        if delta.started is not None:
            request.sample_started(sample, delta.started)
        sample.add(delta)
        if sample.finish_reason is None:
            return
        # Without `finished` it met a stop string, which the core knows nothing of.
        self._dispatcher.remove(delta.id, abort=None if delta.finished else "stop")
        if delta.finished is not None and delta.finished.error is not None:
            self._end(request, "error", delta.finished.error.to_exception())
            return
        request.sample_finished()
        del self._running[delta.id]
        if self.tracer and request.finished:
            self.tracer.record(request)

    def _end(self, request: Request, reason: FinishReason, error: Exception | None = None) -> None:
        if request.finished:
            return
        for sample in request.samples:
            if self._running.pop(sample.submitted.id, None):
                self._dispatcher.remove(sample.submitted.id, abort="abort")
        request.end(reason, error)
        if self.tracer and self._death is None:
            self.tracer.record(request, error)

    def _recover(self, cause: BaseException) -> None:
        """An interrupted `poll` may have lost messages, which would leave gaps or endless waits."""
        if self._config is None:
            return
        problem = f"{type(cause).__name__} interrupted the reading of the engine's output"
        for request, _ in list(self._running.values()):
            self._end(request, "error", RequestFailedError(problem))
        self._dispatcher.ask_again()
        self.transport.tell(Hello(PROTOCOL_VERSION))  # for the latest `Status`
        self._flush()

    def _flush(self) -> None:
        if self._config is None or self._death is not None or self.is_forked:
            return
        self._dispatcher.flush()
        if self._calls.parts and not self.is_placing:  # a call follows the requests before it
            self._calls.flush()

    def _die(self, reason: str, cause: Exception | None = None) -> None:
        if self._death is None:
            self._death = (reason, cause)
            if self.tracer:  # a copy, since this may be another thread
                for request in dict.fromkeys(each for each, _ in list(self._running.values())):
                    self.tracer.record(request, EngineDeadError(reason))
        self.transport.hang_up()

"""A client's conversation with one engine: what was sent, and where each answer belongs."""

import itertools
import os
import select
import sys
from collections.abc import Callable, Collection, Iterable

from hotloop.client.request import Request
from hotloop.client.sample import NEVER, Sample
from hotloop.client.transport.base import Transport
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import EngineDeadError, ProtocolError, RequestFailedError
from hotloop.protocol.messages import (
    PROTOCOL_VERSION,
    Abort,
    Call,
    CallResult,
    CoreMessage,
    Delta,
    Failure,
    FinishReason,
    Hello,
    Operation,
    Outputs,
    Progress,
    Ready,
    Reply,
    Submit,
)


class Session:
    """Sync callers drive it with `wait`, and event loops with `poll`. One thread at a time."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.generated_tokens = 0
        self._pid = os.getpid()
        self._config: EngineConfig | None = None
        self._running: dict[int, tuple[Request, Sample]] = {}
        self._unwanted: list[int] = []
        """Samples that have ended here, and that the core is still generating."""
        self._calls: dict[int, Callable[[Reply], object]] = {}
        self._call_ids = itertools.count()
        self._death: tuple[str, Exception | None] | None = None

    def handshake(self) -> EngineConfig:
        """Wait for the engine to start. If it cannot, raise the cause as its own type."""
        self.transport.send(Hello(PROTOCOL_VERSION))
        try:
            while self._config is None:
                self.wait()
        except EngineDeadError as error:
            if (cause := error.__cause__) is not None:
                raise cause from None
            raise
        return self._config

    def submit(self, requests: Collection[Request], notify: Callable[[Request], object]) -> None:
        """Start these requests. `notify` is called with one whenever it has an output due."""
        self.check_alive()
        entries = [(request, sample) for request in requests for sample in request.samples]
        try:
            self._running.update((entry[1].submitted.id, entry) for entry in entries)
            self.transport.send(Submit([sample.submitted for _, sample in entries]))
        except BaseException:
            self.abort(requests)
            raise
        for request in requests:
            request.notify = notify

    def abort(self, requests: Iterable[Request]) -> None:
        """End those of these requests that are still running."""
        for request in requests:
            self._end(request, "abort")
        self._send_aborts()

    def call(self, operation: Operation, on_reply: Callable[[Reply], object]) -> None:
        self.check_alive()
        call_id = next(self._call_ids)
        self._calls[call_id] = on_reply
        self.transport.send(Call(call_id, operation))

    def poll(self) -> bool:
        """Apply the messages that have arrived, and say whether there were any."""
        self.check_alive()
        try:
            messages = self.transport.receive()
            for message in messages:
                self._dispatch(message)
        except (EngineDeadError, ProtocolError) as error:
            self._die(str(error), error if isinstance(error, ProtocolError) else None)
        except BaseException as error:
            self._fail_running(error)
            raise
        self.check_alive()
        self._send_aborts()
        return bool(messages)

    def wait(self) -> None:
        """Block until at least one message has been applied."""
        while not self.poll():
            poller = select.poll()
            for descriptor in self.transport.descriptors:
                poller.register(descriptor, select.POLLIN)
            poller.poll()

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
        """Stop the engine. Safe from any thread; does nothing in a forked child."""
        if not self.is_forked:
            self._die("the engine was shut down")
            self.transport.close()

    def _dispatch(self, message: CoreMessage) -> None:
        match message:
            case Outputs():
                self._apply(message.deltas)
            case Reply():
                self._calls.pop(message.id)(message)
            case Progress():
                print(message.text, file=sys.stderr, flush=True)
            case Ready(version=version) if version != PROTOCOL_VERSION:
                raise ProtocolError(
                    f"the engine speaks protocol version {version}, this client {PROTOCOL_VERSION}"
                )
            case Ready():
                self._config = message.config
            case Failure(error=error):
                self._die(f"the engine failed: {error.kind}: {error.message}", error.to_exception())

    def _apply(self, deltas: list[Delta]) -> None:
        """The client's hot loop: it runs once for every generated token."""
        find, count = self._running.get, 0
        for delta in deltas:
            if (entry := find(delta.id)) is None:
                continue  # aborted while this delta was on its way
            request, sample = entry
            request.weights_version = delta.weights_version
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
        if delta.finished is None:  # a stop string, which the core knows nothing of
            self._unwanted.append(delta.id)
        elif delta.finished.error is not None:
            self._end(request, "error", delta.finished.error.to_exception())
            return
        request.sample_finished()
        del self._running[delta.id]

    def _end(self, request: Request, reason: FinishReason, error: Exception | None = None) -> None:
        if request.finished:
            return
        for sample in request.samples:
            if self._running.pop(sample.submitted.id, None):
                self._unwanted.append(sample.submitted.id)
        request.end(reason, error)

    def _fail_running(self, cause: BaseException) -> None:
        """An interrupted `poll` may have lost deltas, which would leave gaps or endless waits."""
        problem = f"{type(cause).__name__} interrupted the reading of the engine's output"
        for request, _ in list(self._running.values()):
            self._end(request, "error", RequestFailedError(problem))
        self._send_aborts()

    def _send_aborts(self) -> None:
        if self._unwanted and not self.is_forked:
            self.transport.send(Abort(self._unwanted.copy()))
            self._unwanted.clear()

    def _die(self, reason: str, cause: Exception | None = None) -> None:
        self._death = self._death or (reason, cause)
        self.transport.hang_up()


def result_of(reply: Reply) -> CallResult:
    if reply.error is not None:
        raise reply.error.to_exception()
    return reply.result

"""A client's control calls. Those that change state go by the supervisor, the rest straight."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from hotloop.client.fleet.dispatch import Seat
from hotloop.client.transport.base import Transport
from hotloop.protocol import experts, live, lora
from hotloop.protocol.errors import EngineUnhealthyError, ErrorInfo
from hotloop.protocol.media import ResetMediaCache
from hotloop.protocol.messages import (
    Call,
    CallResult,
    GetMetrics,
    GetStats,
    Operation,
    Profiling,
    Reply,
    ResetPrefixCache,
    StopProfile,
)
from hotloop.protocol.supervision import Answers, CheckHealth, Order, Refresh

MOST_ATTEMPTS = 3

_UNORDERED = (GetStats | GetMetrics | ResetPrefixCache | ResetMediaCache | Profiling) | (
    live.GetLiveState | live.CheckWeights | lora.ListLoRAs | experts.GetExpertLoad
)
"""They change no result, so they may be repeated, and reach the replicas in any order."""
UpdatePart = live.WriteWeights | live.ReceiveWeights | live.EndUpdate
"""These must not wait for a replica that is restarting, since it waits for the update's end."""

Replies = dict[int, Reply]
"""By replica."""


@dataclass(eq=False)
class _Call:
    operation: Operation
    on_done: Callable[[Replies], object]
    waits: bool
    """Whether to wait for a replica that is restarting, or leave it out."""
    unanswered: int
    replies: Replies = field(default_factory=dict)


@dataclass
class _Part:
    """A call's errand to one replica."""

    call: _Call
    replica: int
    generation: int | None = None
    """Of the core that has it."""
    attempts: int = 0


class Calls:
    def __init__(self, transport: Transport, seats: list[Seat]) -> None:
        self._transport, self._seats = transport, seats
        self._ids = itertools.count()
        self.parts: dict[int, _Part] = {}
        self._with_supervisor: dict[int, Callable[[Replies], object]] = {}
        self._opening: dict[int, list[Callable[[], None]]] = {}

    def add(self, operation: Operation, on_done: Callable[[Replies], object], waits: bool) -> None:
        def order(_: object = None) -> None:
            self._transport.tell(Order(self._expect(on_done), operation))

        if isinstance(operation, _UNORDERED):
            call = _Call(operation, on_done, waits, len(self._seats))
            self.parts.update({next(self._ids): _Part(call, i) for i in range(len(self._seats))})
        elif isinstance(operation, UpdatePart):
            if operation.id in self._opening:  # it must not overtake its update's beginning
                self._opening[operation.id].append(order)
            else:
                order()
        elif isinstance(operation, live.BeginUpdate):
            self._opening[operation.id] = [order]
            self.add(GetStats(), lambda _: [go() for go in self._opening.pop(operation.id)], True)
        else:  # a core that has answered us has all the requests that we sent before
            self.add(GetStats(), order, waits=True)

    def check_health(
        self, timeout: float, on_done: Callable[[Replies], object], serving_only: bool
    ) -> None:
        """The supervisor answers this one, since a core reads its socket only between steps."""
        self._transport.tell(CheckHealth(self._expect(on_done), timeout, serving_only))

    def refresh(self, on_done: Callable[[Replies], object]) -> None:
        self._transport.tell(Refresh(self._expect(on_done)))

    def answer(self, reply: Reply) -> None:
        if on_done := self._with_supervisor.pop(reply.id, None):
            on_done(reply.replies if isinstance(reply, Answers) else {0: reply})
        elif reply.id in self.parts:
            self._finish(reply.id, reply)

    def flush(self) -> None:
        for part_id, part in list(self.parts.items()):
            seat = self._seats[part.replica]
            if part.generation == seat.status.generation:
                continue
            # A profile died with its core, and a call may be what keeps killing it.
            most = 1 if isinstance(part.call.operation, StopProfile) else MOST_ATTEMPTS
            if part.attempts >= most:
                name = type(part.call.operation).__name__
                error = RuntimeError(f"{name} was cut short: {seat.status.crash}")
                self._finish(part_id, Reply(part_id, error=ErrorInfo.of(error)))
            elif seat.linked:
                part.generation, part.attempts = seat.status.generation, part.attempts + 1
                self._transport.send(part.replica, Call(part_id, part.call.operation))
            elif seat.status.state == "lost" or not part.call.waits:
                self._finish(part_id, None)

    def _expect(self, on_done: Callable[[Replies], object]) -> int:
        self._with_supervisor[call_id := next(self._ids)] = on_done
        return call_id

    def _finish(self, part_id: int, reply: Reply | None) -> None:
        part = self.parts.pop(part_id)
        if reply is not None:
            part.call.replies[part.replica] = reply
        part.call.unanswered -= 1
        if not part.call.unanswered:
            part.call.on_done(part.call.replies)


def results_of(replies: Replies) -> dict[int, CallResult]:
    """Each replica's result, in order. Raises the first error instead, if there is one."""
    for reply in replies.values():
        if reply.error is not None:
            raise reply.error.to_exception()
    return {replica: replies[replica].result for replica in sorted(replies)}


def unanswered(timeout: float) -> EngineUnhealthyError:
    return EngineUnhealthyError(f"the engine has not answered for {timeout:g} s")

"""One engine in a launcher's processes, each of which has a client that makes the same calls.

Only the first rank has a core, so there is one schedule. It works in turns: when every client
waits, it takes in the first one's messages, steps until it has something to say, and says it to
all. Between turns it launches nothing, so its collectives never cross the trainer's.
"""

import contextlib
import hashlib
import queue
import sys
import threading
from collections.abc import Callable

from msgspec.structs import replace

from hotloop.core.engine import EngineCore
from hotloop.core.executor.base import Owner
from hotloop.core.executor.crew import heartbeats
from hotloop.core.executor.distributed import DistributedExecutor
from hotloop.core.executor.line import Line
from hotloop.core.executor.rank import Rank
from hotloop.core.executor.seat import Seat
from hotloop.protocol import extend, live
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.codec import Encoder
from hotloop.protocol.errors import EngineDeadError, ErrorInfo
from hotloop.protocol.messages import (
    PROTOCOL_VERSION,
    Call,
    CallResult,
    ClientMessage,
    Failure,
    Ready,
    Submit,
    WorkerOperation,
)
from hotloop.protocol.plain import Packed
from hotloop.protocol.ranks import Deliver, Perform, Turn
from hotloop.protocol.supervision import ReplicaStatus, Status, ToClient

_CLIENT = b"local"
_GRACE_SECONDS = 1.0
"""What a rank was sent before its line was cut has this long to reach the client."""
_EXIT_SECONDS = 10
_Own = live.WriteWeights | extend.CallWorkers
"""Each rank takes the tensors or the code of these from its own client."""


class Member:
    """This process's part of the engine. Its client calls `take_turn`, and then `outcome`."""

    def __init__(self, args: EngineArgs) -> None:
        self._args, self._seat = args, Seat.find(args)
        self._seat.meet()
        self._seat.check_same(args)
        self._said: list[ClientMessage] = []
        self._own: list[_Own] = []
        self._outcomes: queue.SimpleQueue[list[ToClient]] = queue.SimpleQueue()
        self.failure: ErrorInfo | None = None
        self._threads: list[threading.Thread] = []
        if self._seat.rank == 0:
            self._start(self._lead, "hotloop-core")
        self._rank: Rank | None = None
        self._line = Line(self._seat.setup(), self._on_cut, heartbeats(args.hang_timeout))
        self._rank = Rank(self._line)
        self._start(self._follow, "hotloop-rank")

    def take_turn(self, said: list[ClientMessage]) -> None:
        operations = [each.operation for each in said if isinstance(each, Call)]
        self._said, self._own = said, [each for each in operations if isinstance(each, _Own)]
        self._line.send(Turn(self._seat.rank, _summary(said), _digest(said)))

    def outcome(self, seconds: float) -> list[ToClient] | None:
        """Of start-up, or of the turn that was taken last."""
        failure = self.failure
        with contextlib.suppress(queue.Empty):
            return self._outcomes.get(timeout=_GRACE_SECONDS if failure else seconds)
        return [Failure(self.failure)] if failure and self.failure else None

    def hang_up(self) -> None:
        self._line.hang_up()

    def close(self) -> None:
        self.hang_up()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(_EXIT_SECONDS)

    def _start(self, work: Callable[[], None], name: str) -> None:
        self._threads.append(thread := threading.Thread(target=work, name=name, daemon=True))
        thread.start()

    def _follow(self) -> None:
        rank = self._rank
        assert rank is not None
        with contextlib.closing(self._line), contextlib.closing(rank):
            for order in self._line:
                if isinstance(order, Deliver):
                    self._said, self._own = [], []  # or they would keep the trainer's tensors
                    self._outcomes.put(order.messages)
                elif isinstance(order, Perform) and isinstance(order.operation, _Own):
                    rank.obey(Perform(self._filled(order.operation)))
                else:
                    rank.obey(order)
            self.failure = self._line.farewell or self.failure
            self._line.hang_up()

    def _filled(self, operation: _Own) -> _Own:
        """The core may have refused some of the turn's calls, but keeps their order."""
        while type(own := self._own.pop(0)) is not type(operation):
            pass
        return replace(own, id=operation.id) if isinstance(operation, live.WriteWeights) else own

    def _on_cut(self) -> None:
        lost = EngineDeadError("the engine's first rank has left, or has stopped answering")
        self.failure = self.failure or ErrorInfo.of(lost)
        if self._rank is not None:  # ends a collective that waits for a rank that has gone
            self._rank.worker.ranks.close()

    def _lead(self) -> None:
        owner = Owner(lambda text: print(text, file=sys.stderr, flush=True))
        executor, core = _Leader(self._args, self._seat, owner), None
        try:
            core = EngineCore(self._args, owner.report, executor)
            self._serve(core, executor)
        except BaseException as error:
            self.failure = ErrorInfo.of(error)
            executor.dismiss(self.failure)
            self._seat.give_up(self.failure)
        finally:
            if core is not None:
                core.shutdown()

    def _serve(self, core: EngineCore, executor: "_Leader") -> None:
        due: list[ToClient] = [
            Ready(PROTOCOL_VERSION, core.config),
            Status([ReplicaStatus("ready")]),
        ]
        while True:
            _check_agreement(executor.ask(Deliver(due)))
            for message in self._said:
                core.handle(_CLIENT, message)
            while not (due := [message for _, message in core.take_messages()]) and core.has_work:
                core.step()


class _Leader(DistributedExecutor):
    def call(self, operation: WorkerOperation) -> CallResult:
        return super().call(_emptied(operation) if isinstance(operation, _Own) else operation)

    def shutdown(self) -> None:
        """Left to `dismiss`, which tells the other ranks why."""

    def dismiss(self, why: ErrorInfo) -> None:
        self._crew.close(why)


def _check_agreement(turns: list[Turn]) -> None:
    first, *others = turns
    for turn in others:
        if turn.digest != first.digest:
            alike = " with other arguments" * (turn.summary == first.summary)
            raise EngineDeadError(
                "the ranks of an engine must make the same calls in the same order, but rank 0 "
                f"sent {first.summary} and rank {turn.rank} {turn.summary}{alike}"
            )


def _summary(said: list[ClientMessage]) -> str:
    def describe(message: ClientMessage) -> str:
        if isinstance(message, Submit):
            return f"{len(message.requests)} requests"
        return type(message.operation if isinstance(message, Call) else message).__name__

    return ", ".join(map(describe, said[:4])) or "nothing"


def _digest(said: list[ClientMessage]) -> bytes:
    frames = Encoder().encode([_comparable(message) for message in said])
    return hashlib.sha256(b"".join(frames)).digest()


def _comparable(message: ClientMessage) -> object:
    """Without what each client draws or measures for itself. There the first one's counts."""
    match message:
        case Submit(requests):
            return [replace(r, arrival_time=0, params=replace(r.params, seed=0)) for r in requests]
        case Call(_, live.BeginUpdate() | live.CheckWeights() as operation):
            return operation.tensors
        case Call(_, operation) if isinstance(operation, live.Update | _Own):
            return type(operation).__name__
    return message


def _emptied(operation: _Own) -> _Own:
    if isinstance(operation, live.WriteWeights):
        return replace(operation, pieces=[])
    return extend.CallWorkers(None, Packed(b""))

"""Runs the core on a thread of this process, where no Ctrl-C lands and no event loop waits."""

import collections
import contextlib
import math
import queue
import socket
from typing import TYPE_CHECKING

from hotloop.client.host import Background
from hotloop.protocol import extend
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import EngineDeadError, ErrorInfo
from hotloop.protocol.messages import (
    PROTOCOL_VERSION,
    Call,
    ClientMessage,
    Failure,
    Hello,
    Progress,
    Ready,
    Reply,
)
from hotloop.protocol.supervision import (
    CheckHealth,
    Order,
    Refresh,
    ReplicaStatus,
    Status,
    ToClient,
    ToSupervisor,
)

if TYPE_CHECKING:
    from hotloop.core.engine import EngineCore
    from hotloop.core.executor.external import Member

_CLIENT = b"local"
_EXIT_SECONDS = 10
_GLANCE_SECONDS = 0.05


class InProcessTransport:
    """The core starts on `Hello`, so that its imports never race with the tokenizer's."""

    starter_key = b""
    """Nobody else can reach this core, so it asks for none."""

    def __init__(self, args: EngineArgs) -> None:
        self._inbox: queue.SimpleQueue[ClientMessage | None] = queue.SimpleQueue()
        self._outbox: collections.deque[ToClient] = collections.deque()
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        self.descriptors: tuple[int, ...] = (self._bell.fileno(),)
        self._thread = Background("hotloop-core", lambda: self._run(args))

    def tell(self, message: ToSupervisor) -> None:
        """A thread has no supervisor: it is never restarted, and is healthy while it runs."""
        if isinstance(message, CheckHealth | Refresh):
            self._post([Reply(message.id)])
        elif isinstance(message, Order):
            self._inbox.put(Call(message.id, message.operation))
        elif isinstance(message, Hello):
            self._inbox.put(message)

    def link(self, replica: int, generation: int | None) -> None:
        """The queues need no connecting."""

    def send(self, replica: int, message: ClientMessage) -> None:
        self._inbox.put(message)

    def receive(self) -> list[ToClient]:
        try:
            gone = not self._bell.recv(65536)
        except BlockingIOError:
            gone = False
        except OSError:
            gone = True
        messages = [self._outbox.popleft() for _ in range(len(self._outbox))]
        if gone and not messages:
            raise EngineDeadError("the engine thread has stopped")
        return messages

    def hang_up(self) -> None:
        self._inbox.put(None)
        with contextlib.suppress(OSError):
            self._ringer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        self._thread.join(_EXIT_SECONDS)
        self._bell.close()
        self._ringer.close()

    def _run(self, args: EngineArgs) -> None:
        if not isinstance(self._inbox.get(), Hello):
            return
        try:
            from hotloop.core import startup
            from hotloop.core.engine import EngineCore
            from hotloop.core.executor.base import Owner

            owner = Owner(lambda text: self._post([Progress(text)]), on_failure=self._fail)
            core = EngineCore(args, owner.report, startup.make_executor(args, owner))
            try:
                self._post([Ready(PROTOCOL_VERSION, core.config), Status([ReplicaStatus("ready")])])
                self._serve(core)
            finally:
                core.shutdown()
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._post([Failure(ErrorInfo.of(error))])
        self._inbox.put(None)

    def _serve(self, core: "EngineCore") -> None:
        while True:
            if not self._inbox.empty() or not core.has_work:
                try:
                    message = self._inbox.get(timeout=core.live.patience)
                except queue.Empty:
                    core.step()
                else:
                    if message is None:
                        return
                    core.handle(_CLIENT, message)
            else:
                core.step()
            if addressed := core.take_messages():
                self._post([message for _, message in addressed])

    def _post(self, messages: list[ToClient]) -> None:
        self._outbox.extend(messages)
        with contextlib.suppress(OSError):  # full, so it is ringing already; or hung up
            self._ringer.send(b"\0", getattr(socket, "MSG_NOSIGNAL", 0))


class LaunchedTransport:
    """For one of several ranks under an external launcher.

    Unlike the others its `receive` waits, for one turn of the engine. So what a client sees, and
    when, is the same on every rank.
    """

    starter_key = b""

    def __init__(self, args: EngineArgs) -> None:
        self._args = args
        self._member: Member | None = None
        self._said: list[ClientMessage] = []
        self._replies: list[ToClient] = []
        self._is_in_turn, self._has_deadline, self._has_hung_up = True, False, False
        self._readable, other_end = socket.socketpair()
        other_end.close()
        self.descriptors: tuple[int, ...] = (self._readable.fileno(),)

    def tell(self, message: ToSupervisor) -> None:
        if isinstance(message, CheckHealth | Refresh):
            self._replies.append(Reply(message.id))
        elif isinstance(message, Order):
            self._said.append(Call(message.id, message.operation))
        elif isinstance(message, Hello) and self._member is None:
            from hotloop.core.executor.external import Member

            self._member = Member(self._args)

    def link(self, replica: int, generation: int | None) -> None:
        """There is one core, and it is never replaced."""

    def send(self, replica: int, message: ClientMessage) -> None:
        self._said.append(message)

    def receive(self) -> list[ToClient]:
        member = self._member
        assert member is not None
        replies, self._replies = self._replies, []
        if replies and not member.failure:
            return replies
        if not self._is_in_turn:
            said, self._said, self._is_in_turn = self._said, [], True
            calls = [each.operation for each in said if isinstance(each, Call)]
            self._has_deadline = any(extend.timeout_of(each) < math.inf for each in calls)
            member.take_turn(said)
        while (messages := member.outcome(_GLANCE_SECONDS)) is None:
            if self._has_hung_up:
                raise EngineDeadError("the engine was shut down")
            if self._has_deadline:
                return []
        self._is_in_turn = False
        return messages

    def hang_up(self) -> None:
        self._has_hung_up = True
        if self._member is not None:
            self._member.hang_up()

    def close(self) -> None:
        self.hang_up()
        if self._member is not None:
            self._member.close()
        self._readable.close()

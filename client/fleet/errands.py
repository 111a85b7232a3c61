"""The supervisor's own connections to its cores, and the calls that it has sent over them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import zmq

from hotloop.client.fleet.replica import Replica
from hotloop.client.transport.dealer import connect_to_core, send_frames
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.endpoint import Frames, has_message
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import (
    PROTOCOL_VERSION,
    Call,
    CoreMessage,
    Hello,
    Operation,
    Reply,
)


class _Envelope(msgspec.Struct):
    operation: msgspec.Raw


@dataclass(eq=False)
class Errand:
    """One call to one core."""

    replica: Replica
    generation: int
    reply: Reply | None = None

    @property
    def is_current(self) -> bool:
        """Whether its core still runs."""
        return self.replica.status.generation == self.generation

    @property
    def is_over(self) -> bool:
        """Answered, or cut short by the core's end."""
        return self.reply is not None or not self.is_current

    @property
    def succeeded(self) -> bool:
        return self.reply is not None and self.reply.error is None

    @property
    def error(self) -> ErrorInfo | None:
        return self.reply.error if self.reply else None

    @property
    def result(self) -> Any:
        return self.reply and self.reply.result


class Errands:
    """A core is connected to only once there is a call for it."""

    def __init__(self, context: zmq.Context) -> None:
        self._context = context
        self._links: dict[tuple[Replica, int], zmq.Socket] = {}
        self._open: dict[int, Errand] = {}
        self._ids = itertools.count()
        self._encoder = Encoder()
        self._decoder: Decoder[CoreMessage] = Decoder(CoreMessage)

    @property
    def sockets(self) -> list[zmq.Socket]:
        return list(self._links.values())

    def send(self, replica: Replica, operation: Operation) -> Errand:
        return self._send(replica, operation, ())

    def forward(self, replica: Replica, order: Frames) -> Errand:
        """Pass on an `Order` as it arrived. All replicas share the one copy of its arrays."""
        head, *arrays = order
        return self._send(replica, msgspec.msgpack.decode(head, type=_Envelope).operation, arrays)

    def read(self) -> None:
        for (replica, generation), link in list(self._links.items()):
            while has_message(link):
                reply = self._decoder.decode(link.recv_multipart())
                if isinstance(reply, Reply) and (errand := self._open.pop(reply.id, None)):
                    errand.reply = reply
            if replica.status.generation != generation:
                self._links.pop((replica, generation)).close()
                self._open = {id_: each for id_, each in self._open.items() if not each.is_over}

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _send(self, replica: Replica, operation: Any, arrays: Sequence[Any]) -> Errand:
        core = (replica, replica.status.generation)
        if core not in self._links:
            self._links[core] = connect_to_core(self._context, replica.address)
            send_frames(self._links[core], self._encoder.encode(Hello(PROTOCOL_VERSION)))
        errand = self._open[call_id := next(self._ids)] = Errand(*core)
        send_frames(self._links[core], [*self._encoder.encode(Call(call_id, operation)), *arrays])
        return errand

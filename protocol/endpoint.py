"""A listening socket for any number of clients: handshake, coding, and noticing who has gone."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import zmq

from hotloop.protocol.codec import Decoder, Encoder, Message
from hotloop.protocol.errors import ErrorInfo, ProtocolError
from hotloop.protocol.messages import PROTOCOL_VERSION, Failure, Hello, Ping

T = TypeVar("T")

Frames = Sequence[Any]
"""Each is `bytes`, or a `zmq.Frame` if it is large."""

_MOST_MESSAGES_AT_ONCE = 1024
_LARGE_BYTES = 2**20
_SWEEP_SECONDS = 0.1
# Arithmetic on ZeroMQ's enums costs more than the calls that they are passed to.
_POLLIN, _NOBLOCK, _MORE = int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)


def has_message(socket: zmq.Socket) -> bool:
    return bool(int(socket.getsockopt(zmq.EVENTS)) & _POLLIN)


def watch_disconnects(socket: zmq.Socket) -> zmq.Socket:
    """A socket that gets a message whenever one of `socket`'s connections ends."""
    address = f"inproc://disconnects-{id(socket)}"
    socket.monitor(address, zmq.EVENT_DISCONNECTED)
    monitor = socket.context.socket(zmq.PAIR)
    monitor.setsockopt(zmq.RCVHWM, 0)  # a full queue would block ZeroMQ's own thread
    monitor.connect(address)
    return monitor


class Endpoint(Generic[T]):
    """Takes over `listener`, the descriptor of a socket that already listens at `address`."""

    def __init__(
        self, address: str, listener: int, kind: Any, options: dict[int, Any] | None = None
    ) -> None:
        self.socket = zmq.Context().socket(zmq.ROUTER)
        # Without a limit a send never blocks or drops, whatever a client does. What can pile up
        # is bounded by the tokens that this client asked for.
        always = {zmq.SNDHWM: 0, zmq.ROUTER_MANDATORY: 1, zmq.USE_FD: listener}
        for option, value in [*always.items(), *(options or {}).items()]:
            self.socket.setsockopt(option, value)
        self._disconnects = watch_disconnects(self.socket)
        self.socket.bind(address)
        self.clients: set[bytes] = set()
        self._encoder = Encoder()
        self._decoder: Decoder[T] = Decoder(kind)
        self._gone: list[bytes] = []
        self._next_sweep = 0.0
        self._someone_left = False

    def send(self, client: bytes, message: Message, extra: Sequence[bytes] = ()) -> None:
        *frames, last = client, *self._encoder.encode(message), *extra
        try:
            for frame in frames:
                self.socket.send(frame, _MORE)
            self.socket.send(last, _NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            if client in self.clients:
                self.clients.remove(client)
                self._gone.append(client)

    def announce(self, message: Message) -> None:
        for client in list(self.clients):
            self.send(client, message)

    def refuse(self, client: bytes, error: Exception) -> None:
        self.send(client, Failure(ErrorInfo.of(error)))

    def receive(self) -> Iterator[tuple[bytes, T, Frames]]:
        """Each well-formed message that has arrived, with its sender and its frames."""
        for _ in range(_MOST_MESSAGES_AT_ONCE):
            if not has_message(self.socket):
                return
            client, *frames = map(_unless_large, self.socket.recv_multipart(copy=False))
            try:
                message = self._decoder.decode(frames)
                if isinstance(message, Hello):
                    check_version(client=message.version, engine=PROTOCOL_VERSION)
                    self.clients.add(client)
                elif client not in self.clients:
                    raise ProtocolError("a client's first message must be Hello")
            except ProtocolError as error:
                self.refuse(client, error)
            else:
                yield client, message, frames

    def take_gone(self) -> list[bytes]:
        """The clients that have gone since the last call."""
        if (now := time.monotonic()) >= self._next_sweep:
            self._next_sweep = now + _SWEEP_SECONDS
            # ZeroMQ says that a connection has ended, but not whose, and before a send would fail.
            if self._someone_left:
                self.announce(Ping())
            self._someone_left = has_message(self._disconnects)
            while has_message(self._disconnects):
                self._disconnects.recv_multipart()
        gone, self._gone = self._gone, []
        return gone

    def close(self, linger_ms: int) -> None:
        self.socket.disable_monitor()
        self._disconnects.close(0)
        self.socket.close(linger_ms)
        self.socket.context.term()


def _unless_large(frame: zmq.Frame) -> Any:
    """A piece of the weights stays where it arrived, and can be sent on from there."""
    return frame if len(frame) >= _LARGE_BYTES else frame.bytes


def check_version(client: int, engine: int) -> None:
    if client != engine:
        raise ProtocolError(
            f"the client speaks protocol version {client} and the engine version {engine}; "
            "install the same release of Hotloop for both"
        )

"""Reaches an engine in other processes, with ZeroMQ DEALER sockets to its supervisor and cores."""

import contextlib
import os
import selectors
import socket
import threading
from typing import Any, Protocol

import zmq

from hotloop.protocol.address import path_of
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.endpoint import Frames, has_message, watch_disconnects
from hotloop.protocol.errors import EngineDeadError, ProtocolError
from hotloop.protocol.messages import PROTOCOL_VERSION, ClientMessage, Failure, Hello
from hotloop.protocol.supervision import Relayed, ToClient, ToSupervisor, Welcome


class Owned(Protocol):
    """The supervisor of an engine that ends with this client."""

    key: bytes

    def hang_up(self) -> None: ...

    def close(self) -> None: ...


class DealerTransport:
    """Tokens come straight from the cores, or through the supervisor if those are out of reach."""

    def __init__(self, address: str, options: dict[int, Any], owned: Owned | None = None) -> None:
        self.address, self.owned = address, owned
        self.starter_key = owned.key if owned else b""
        self._encoder = Encoder()
        self._decoder: Decoder[ToClient | Relayed] = Decoder(ToClient | Relayed)
        self._refusals_due = 0
        self._addresses: list[str] | None = None
        self._cores: dict[int, zmq.Socket] = {}
        self._relayed: dict[int, Relayed] = {}
        # `close` may come from another thread, and a ZeroMQ socket does not survive that.
        self._lock = threading.RLock()
        self._context = zmq.Context()
        self._supervisor = _dealer(self._context, options)
        self._disconnects = watch_disconnects(self._supervisor)
        self._bell, self._ringer = socket.socketpair()
        self._hung_up = False
        # Callers watch one lasting descriptor, while the sockets behind it change with restarts.
        self._selector: Any = selectors.DefaultSelector()
        for each in (self._supervisor, self._disconnects):
            self._selector.register(each.fileno(), selectors.EVENT_READ)
        self.descriptors: tuple[int, ...] = (self._selector.fileno(), self._bell.fileno())
        try:
            self._supervisor.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise EngineDeadError(f"cannot connect to {address}: {error.strerror}") from None

    def tell(self, message: ToSupervisor) -> None:
        with self._lock:
            self._send(self._supervisor, self._encoder.encode(message))

    def link(self, replica: int, generation: int | None) -> None:
        with self._lock:
            self._relayed.pop(replica, None)
            if (old := self._cores.pop(replica, None)) is not None:
                self._selector.unregister(old.fileno())
                old.close()
            if generation is None or self._addresses is None or self._supervisor.closed:
                return
            address = self._addresses[replica]
            if self.address.startswith("ipc://") and os.access(path_of(address), os.W_OK):
                core = connect_to_core(self._context, address)
                self._selector.register(core.fileno(), selectors.EVENT_READ)
                self._cores[replica] = core
            else:
                self._relayed[replica] = Relayed(replica, generation)
            self.send(replica, Hello(PROTOCOL_VERSION))

    def send(self, replica: int, message: ClientMessage) -> None:
        with self._lock:
            frames = self._encoder.encode(message)
            if (core := self._cores.get(replica)) is not None:
                self._send(core, frames)
            elif (envelope := self._relayed.get(replica)) is not None:
                self._send(self._supervisor, self._encoder.encode(envelope) + frames)

    def receive(self) -> list[ToClient]:
        messages: list[ToClient] = []
        gone = False
        with self._lock:
            try:
                gone = has_message(self._disconnects)  # first, so that its last words are read
                # A dead core's last tokens come before the news of its death.
                for each in (*self._cores.values(), self._supervisor):
                    while has_message(each):
                        self._read(each.recv_multipart(), messages)
            except zmq.ZMQError:
                if not self._hung_up:  # or else closed, perhaps just now by a signal handler
                    raise
        if self._hung_up:
            raise EngineDeadError("the engine was shut down")
        if gone and not messages:
            raise EngineDeadError(self._describe_loss())
        return messages

    def hang_up(self) -> None:
        self._hung_up = True
        if self.owned is not None:
            self.owned.hang_up()
        with contextlib.suppress(OSError):
            self._ringer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        with self._lock:
            if not self._supervisor.closed:
                self._supervisor.disable_monitor()
            self._selector.close()
            while self._cores:
                self._cores.popitem()[1].close()
            for each in (self._disconnects, self._supervisor, self._bell, self._ringer):
                each.close()
        try:
            if self.owned is not None:
                self.owned.close()
        finally:
            self._context.destroy()  # a Ctrl-C in `link` can leave a socket that we never kept

    def _send(self, target: zmq.Socket, frames: list[bytes]) -> None:
        if target.closed:
            return
        try:
            send_frames(target, frames)
        except BaseException:
            # After a Ctrl-C between frames, the next message would be joined to this one.
            # An empty frame ends it, and makes exactly one message that the engine refuses.
            if not target.closed:
                self._refusals_due += 1
                send_frames(target, [b""])
            raise

    def _read(self, frames: list[bytes], messages: list[ToClient]) -> None:
        message = self._decoder.decode(frames)
        if isinstance(message, Relayed):
            if self._relayed.get(message.replica) == message:
                self._read(frames[1:], messages)
        elif self._refusals_due and _is_refusal(message):
            self._refusals_due -= 1
        else:
            if isinstance(message, Welcome):
                self._addresses = message.addresses
            messages.append(message)

    def _describe_loss(self) -> str:
        if self._addresses is not None:
            return f"the engine at {self.address} has stopped, or can no longer be reached"
        key = "the key is wrong, or " if self.address.startswith("tcp://") else ""
        return f"{self.address} closed the connection: {key}it is not a running Hotloop engine"


def connect_to_core(context: zmq.Context, address: str) -> zmq.Socket:
    """Never reconnects: the next core at this address must not get what was meant for this one."""
    core = _dealer(context, {zmq.RECONNECT_IVL: -1})
    core.connect(address)
    return core


def send_frames(target: zmq.Socket, frames: Frames) -> None:
    with contextlib.suppress(zmq.Again):  # the peer has gone
        target.send_multipart(frames)


def _dealer(context: zmq.Context, options: dict[int, Any]) -> zmq.Socket:
    dealer = context.socket(zmq.DEALER)
    always = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.SNDTIMEO: 0, zmq.LINGER: 0}
    for option, value in [*always.items(), *options.items()]:
        dealer.setsockopt(option, value)
    return dealer


def _is_refusal(message: ToClient) -> bool:
    return isinstance(message, Failure) and message.error.kind == ProtocolError.__name__

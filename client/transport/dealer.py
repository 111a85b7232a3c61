"""Reaches a core in another process through a ZeroMQ DEALER socket."""

import threading

import zmq

from hotloop.client.transport.core_process import CoreProcess
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.errors import EngineDeadError, ProtocolError
from hotloop.protocol.messages import ClientMessage, CoreMessage, Failure

_POLLIN = int(zmq.POLLIN)  # arithmetic on the enum costs more than the call that it follows


class DealerTransport:
    def __init__(self, core: CoreProcess) -> None:
        self._core = core
        self._encoder = Encoder()
        self._decoder: Decoder[CoreMessage] = Decoder(CoreMessage)
        self._refusals_due = 0
        # `close` may come from another thread, and a ZeroMQ socket does not survive that.
        self._lock = threading.RLock()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.setsockopt(zmq.RCVHWM, 0)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.RECONNECT_IVL, 10)  # the core has yet to bind
        self._socket.connect(core.address)
        self.descriptors: tuple[int, ...] = (self._socket.fileno(), core.lifeline.fileno())

    def send(self, message: ClientMessage) -> None:
        with self._lock:
            if self._socket.closed:
                return
            frames = self._encoder.encode(message)
            try:
                self._socket.send_multipart(frames)
            except BaseException:
                # After a Ctrl-C between frames, the next message would be joined to this one.
                # An empty frame ends it, and makes exactly one message that the core refuses.
                if not self._socket.closed:
                    self._refusals_due += 1
                    self._socket.send(b"")
                raise

    def receive(self) -> list[CoreMessage]:
        messages = []
        with self._lock:
            while not self._socket.closed and self._has_message():
                message = self._decoder.decode(self._socket.recv_multipart())
                if self._refusals_due and _is_refusal(message):
                    self._refusals_due -= 1
                else:
                    messages.append(message)
        if not messages and self._core.has_gone():
            raise EngineDeadError(self._core.describe_exit())
        return messages

    def hang_up(self) -> None:
        self._core.hang_up()

    def close(self) -> None:
        try:
            self._core.close()
        finally:
            with self._lock:
                self._socket.close()
                self._context.term()

    def _has_message(self) -> bool:
        return bool(int(self._socket.getsockopt(zmq.EVENTS)) & _POLLIN)


def _is_refusal(message: CoreMessage) -> bool:
    return isinstance(message, Failure) and message.error.kind == ProtocolError.__name__

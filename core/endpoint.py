"""The core's socket: the handshake, and decoding and encoding for any number of clients."""

from collections.abc import Iterator

import zmq

from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.errors import ErrorInfo, ProtocolError
from hotloop.protocol.messages import PROTOCOL_VERSION, ClientMessage, CoreMessage, Failure, Hello

_MOST_MESSAGES_BETWEEN_STEPS = 1024


class Endpoint:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.ROUTER)
        # Without a limit a send never blocks or drops, whatever a client does. What can pile up
        # is bounded by the tokens that this client asked for.
        self._socket.setsockopt(zmq.SNDHWM, 0)
        self._socket.bind(address)
        self._encoder = Encoder()
        self._decoder: Decoder[ClientMessage] = Decoder(ClientMessage)
        self._clients: set[bytes] = set()
        self._announced: list[CoreMessage] = []

    def announce(self, message: CoreMessage) -> None:
        """Tell every client, including those that say hello later."""
        self._announced.append(message)
        for client in self._clients:
            self.send(client, message)

    def send(self, client: bytes, message: CoreMessage) -> None:
        self._socket.send_multipart([client, *self._encoder.encode(message)])

    def receive(self, wait: bool) -> Iterator[tuple[bytes, ClientMessage]]:
        """The messages that have arrived, apart from handshakes. With `wait`, at least one has."""
        for index in range(_MOST_MESSAGES_BETWEEN_STEPS):
            try:
                client, *frames = self._socket.recv_multipart(
                    0 if wait and not index else zmq.NOBLOCK
                )
            except zmq.Again:
                return
            try:
                message = self._decoder.decode(frames)
                if isinstance(message, Hello):
                    self._greet(client, message)
                elif client in self._clients:
                    yield client, message
                else:
                    raise ProtocolError("a client's first message must be Hello")
            except ProtocolError as error:
                self.send(client, Failure(ErrorInfo.of(error)))

    def _greet(self, client: bytes, hello: Hello) -> None:
        if hello.version != PROTOCOL_VERSION:
            raise ProtocolError(
                f"the client speaks protocol version {hello.version} and the engine version "
                f"{PROTOCOL_VERSION}; install the same release of Hotloop for both"
            )
        self._clients.add(client)
        for message in self._announced:
            self.send(client, message)

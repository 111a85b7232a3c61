"""Carries messages between the cores and clients that cannot reach their sockets, as over TCP."""

from collections.abc import Callable, Iterator

import zmq

from hotloop.client.transport.dealer import connect_to_core, send_frames
from hotloop.protocol.endpoint import Frames, has_message
from hotloop.protocol.supervision import Relayed

_MOST_MESSAGES_AT_ONCE = 256


class Relay:
    """Each client gets a connection of its own to each core, which treats it like any other."""

    def __init__(self, context: zmq.Context) -> None:
        self._context = context
        self.tunnels: dict[zmq.Socket, tuple[bytes, Relayed]] = {}
        self._sockets: dict[tuple[bytes, int], zmq.Socket] = {}

    def to_core(self, client: bytes, envelope: Relayed, address: str, frames: Frames) -> None:
        if (socket := self._sockets.get((client, envelope.replica))) is None:
            socket = self._sockets[client, envelope.replica] = connect_to_core(
                self._context, address
            )
            self.tunnels[socket] = (client, envelope)
        send_frames(socket, frames)

    def from_core(self, socket: zmq.Socket) -> Iterator[tuple[bytes, Relayed, list[bytes]]]:
        for _ in range(_MOST_MESSAGES_AT_ONCE):
            if socket not in self.tunnels or not has_message(socket):
                return
            yield *self.tunnels[socket], socket.recv_multipart()

    def close(self, which: Callable[[bytes, int], bool]) -> None:
        """Close the tunnels whose client and replica `which` picks."""
        for key in [key for key in self._sockets if which(*key)]:
            socket = self._sockets.pop(key)
            del self.tunnels[socket]
            socket.close()

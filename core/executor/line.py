"""A rank's connection to its core."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import zmq

from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.endpoint import check_version
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import PROTOCOL_VERSION
from hotloop.protocol.ranks import Computed, FromRank, Leave, Order, Setup

_PULSE_MILLISECONDS = 400
_BUSY_SECONDS = 0.01
_NEVER = 2**30
"""Milliseconds before reconnecting. With -1, ZeroMQ would drop the orders not yet read."""
_POLLIN = int(zmq.POLLIN)


class Line:
    """One thread takes the orders, and any may send. `on_cut` is called when the core has gone."""

    def __init__(
        self, setup: Setup, on_cut: Callable[[], object], options: dict[int, Any] | None = None
    ) -> None:
        check_version(client=setup.version, engine=PROTOCOL_VERSION)
        self.setup = setup
        self.farewell: ErrorInfo | None = None
        """Why the core has dismissed its ranks, if it said."""
        self._encoder = Encoder()
        self._decoder: Decoder[Order] = Decoder(Order)
        self._lock = threading.Lock()
        self._is_busy = False
        self._bell, self._ringer = socket.socketpair()
        self._context = zmq.Context()
        self._orders = self._socket(zmq.PULL, options or {})
        self._answers = self._socket(zmq.PUSH, {})
        self._cuts = self._orders.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._answers.connect(setup.answers)
        self._orders.connect(setup.orders)
        self._watcher = threading.Thread(target=self._watch, args=(on_cut,), daemon=True)
        self._watcher.start()

    def __iter__(self) -> Iterator[Order]:
        """Each order, until the core or `hang_up` ends the line."""
        watched: list[Any] = [(self._orders, _POLLIN), (self._bell.fileno(), _POLLIN)]
        while zmq.zmq_poll(watched)[0][0] is self._orders:
            if isinstance(order := self._decoder.decode(self._orders.recv_multipart()), Leave):
                self.farewell = order.why
                return
            self._is_busy = True
            yield order
            self._is_busy = False

    def send(self, message: FromRank) -> None:
        with self._lock, contextlib.suppress(zmq.Again):
            if not self._answers.closed:
                self._answers.send_multipart(self._encoder.encode(message))

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._ringer.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """For the thread that takes the orders."""
        self.hang_up()
        self._watcher.join()
        self._orders.disable_monitor()
        with self._lock:
            for each in (self._cuts, self._orders, self._answers):
                each.close(0)
        self._context.term()
        self._bell.close()
        self._ringer.close()

    def _socket(self, kind: int, extra: dict[int, Any]) -> zmq.Socket:
        made = self._context.socket(kind)
        options: dict[Any, Any] = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.SNDTIMEO: 0, **extra}
        options |= {zmq.RECONNECT_IVL: _NEVER, zmq.IPV6: int("[" in self.setup.orders)}
        if key := self.setup.key:
            public, secret = zmq.curve_keypair()
            options |= {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret}
            options[zmq.CURVE_SERVERKEY] = key.encode()
        for option, value in options.items():
            made.setsockopt(option, value)
        return made

    def _watch(self, on_cut: Callable[[], object]) -> None:
        watched: list[Any] = [(self._cuts, _POLLIN), (self._bell.fileno(), _POLLIN)]
        used = time.process_time()
        while not zmq.zmq_poll(watched, _PULSE_MILLISECONDS):
            before, used = used, time.process_time()
            if self._is_busy and used - before > _BUSY_SECONDS:
                self.send(Computed(used - before))
        self.hang_up()
        on_cut()

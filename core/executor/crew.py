"""The core's sockets to its ranks. It notices a rank that dies or freezes, and ends them all."""

import contextlib
import math
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterable
from typing import Any, NoReturn, Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from hotloop.core.executor.base import Owner
from hotloop.protocol.address import private_folder
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.errors import EngineDeadError, ErrorInfo
from hotloop.protocol.messages import PROTOCOL_VERSION
from hotloop.protocol.ranks import FromRank, Leave, Order, Setup, patience

_LINGER_MILLISECONDS = 1000
_POLLIN, _POLLOUT = int(zmq.POLLIN), int(zmq.POLLOUT)


class Launcher(Protocol):
    """Gives each rank somewhere to run."""

    def prepare(self) -> str | None:
        """Find room. Returns this machine's address, if ranks may be on others."""

    def start(self, setups: list[Setup]) -> None:
        """Start all of the ranks, without waiting for any."""

    def ending(self, rank: int, wait: float) -> str | None:
        """How a rank has ended, if it has within `wait` seconds."""

    def stop(self) -> None:
        """End the ranks, however stuck they are. Any thread may call this, and more than once."""


class Crew:
    """Each rank has a socket for its orders, so that the end of a connection names a rank."""

    def __init__(self, launcher: Launcher, args: EngineArgs, owner: Owner) -> None:
        self._launcher, self._owner, self._size = launcher, owner, args.ranks
        self._timeout, self._patience = args.hang_timeout, patience(args)
        self.has_started = False
        """Until it is set, a failure is only raised. Afterwards the core may be idle."""
        self.folder = ""
        self._host: str | None = None
        self._encoder = Encoder()
        self._decoder: Decoder[FromRank] = Decoder(FromRank)
        self._failure: str | None = None
        self._lock = threading.Lock()
        self._resources = contextlib.ExitStack()
        self._orders: list[zmq.Socket] = []

    @property
    def is_local(self) -> bool:
        return self._host is None

    def assemble(self) -> None:
        """Start the ranks, and wait until they have connected."""
        resources, parent = self._resources, self._owner.folder
        resources.callback(self._launcher.stop)
        self._host = self._launcher.prepare()
        self.folder = tempfile.mkdtemp(prefix="", dir=parent) if parent else private_folder()
        resources.callback(shutil.rmtree, self.folder, ignore_errors=True)
        self._bell, self._ringer = map(resources.enter_context, socket.socketpair())
        self._context = zmq.Context()
        resources.callback(self._context.destroy)
        key, self._secret = zmq.curve_keypair() if self._host else (b"", b"")
        self._answers, answers = self._listen(zmq.PULL, "in")
        setups, monitors = [], []
        for rank in range(self._size):
            orders, address = self._listen(zmq.PUSH, str(rank), heartbeats(self._timeout))
            monitors.append(_Connection(orders))
            resources.callback(monitors[-1].close)
            self._orders.append(orders)
            setups.append(Setup(PROTOCOL_VERSION, rank, address, answers, key.decode()))
        self._launcher.start(setups)
        watch = threading.Thread(target=self._watch, args=(monitors,), name="ranks", daemon=True)
        watch.start()
        resources.callback(watch.join)
        resources.callback(self._ring)
        self._wait_for_connections()

    def send(self, order: Order, ranks: Iterable[int] | None = None) -> None:
        """By default to every rank. It never waits."""
        self._check()
        self._post(order, self._orders if ranks is None else [self._orders[r] for r in ranks])

    def receive(self, seconds: float = math.inf) -> FromRank | None:
        """The next message from any rank, unless none comes in time."""
        self._check()
        watched: list[Any] = [(self._answers, _POLLIN), (self._bell.fileno(), _POLLIN)]
        ready = zmq.zmq_poll(watched, -1 if seconds == math.inf else max(int(seconds * 1000), 0))
        self._check()
        return self._decoder.decode(self._answers.recv_multipart()) if ready else None

    def fail(self, cause: str) -> NoReturn:
        self._end(cause)
        raise EngineDeadError(self._failure)

    def close(self, why: ErrorInfo | None = None) -> None:
        with self._lock:
            self._failure = self._failure or "the engine was shut down"
        self._post(Leave(why), self._orders)
        self._orders = []
        self._resources.close()

    def _post(self, order: Order, sockets: list[zmq.Socket]) -> None:
        frames = self._encoder.encode(order)
        for each in sockets:
            with contextlib.suppress(zmq.Again):  # its rank has gone, as `_watch` will find
                each.send_multipart(frames)

    def _check(self) -> None:
        if self._failure is not None:
            with self._lock:  # the owner hears of it first
                raise EngineDeadError(self._failure)

    def _end(self, cause: str) -> None:
        with self._lock:
            if self._failure is None:
                self._failure = cause
                self._launcher.stop()  # so that their memory is free for the next ones
                if self.has_started:
                    self._owner.on_failure(EngineDeadError(cause))
                self._ring()

    def _ring(self) -> None:
        self._ringer.send(b"\0")

    def _listen(self, kind: int, name: str, extra: dict[Any, int] | None = None) -> Any:
        made = self._context.socket(kind)
        self._resources.callback(made.close, _LINGER_MILLISECONDS)
        options: dict[Any, Any] = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.SNDTIMEO: 0} | (extra or {})
        address = f"ipc://{self.folder}/{name}"
        if host := self._host:
            options |= {zmq.CURVE_SERVER: 1, zmq.CURVE_SECRETKEY: self._secret}
            options[zmq.IPV6] = int(":" in host)
            address = f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*"
        for option, value in options.items():
            made.setsockopt(option, value)
        made.bind(address)
        return made, made.getsockopt_string(zmq.LAST_ENDPOINT)

    def _wait_for_connections(self) -> None:
        limit = self._patience
        deadline = time.monotonic() + limit
        for rank, orders in enumerate(self._orders):
            while not orders.poll(100, _POLLOUT):
                self._check()
                if ending := self._launcher.ending(rank, 0):
                    self.fail(f"rank {rank} {ending}")
                if time.monotonic() > deadline:
                    self.fail(f"rank {rank} has not reached its core within {limit:g} s")

    def _watch(self, connections: list["_Connection"]) -> None:
        watched: list[Any] = [self._bell.fileno(), *(each.events for each in connections)]
        while index := watched.index(zmq.zmq_poll([(each, _POLLIN) for each in watched])[0][0]):
            if connections[rank := index - 1].has_ended() and self._failure is None:
                silent = f"has left, or has not answered for {self._timeout:g} s"
                self._end(f"rank {rank} {self._launcher.ending(rank, 1) or silent}")


class _Connection:
    """Tells a rank's connection from those of strangers, who fail the handshake."""

    def __init__(self, orders: zmq.Socket) -> None:
        self._orders = orders
        self.events = orders.get_monitor_socket(
            zmq.EVENT_ACCEPTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        )
        self._descriptors: set[int] = set()
        self._has_met = False

    def has_ended(self) -> bool:
        """Takes the next event. ZeroMQ does not say which descriptor passed the handshake."""
        event = recv_monitor_message(self.events)
        if event["event"] == zmq.EVENT_DISCONNECTED:
            self._descriptors.discard(event["value"])
        elif event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._has_met = True
        elif not self._has_met:
            self._descriptors.add(event["value"])
        return self._has_met and not self._descriptors

    def close(self) -> None:
        self._orders.disable_monitor()
        self.events.close(0)


def heartbeats(timeout: float) -> dict[Any, int]:
    """ZeroMQ's own thread answers them whatever Python does, so silence means frozen or gone."""
    limit = min(int(timeout * 1000), 2**31 - 1)
    return {zmq.HEARTBEAT_IVL: min(limit // 4, 1000), zmq.HEARTBEAT_TIMEOUT: limit}

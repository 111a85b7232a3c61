"""What a prefill engine and a decode engine say to each other, and where.

The cores agree on a prompt at the configured address. Each decode rank then fetches its part of
the blocks from the prefill rank of the same number, at an address derived from that one.
"""

import os
import socket
from pathlib import Path
from typing import Annotated, Any

import msgspec
import zmq
from zmq.utils.monitor import parse_monitor_message

from hotloop.protocol import address as addresses
from hotloop.protocol.codec import Message
from hotloop.protocol.endpoint import has_message
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.transfer import KVTransferConfig

FORMAT_VERSION = 1
"""Of these messages, and of a block's bytes."""

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]
Identity = dict[str, str]
"""Whatever a block's bytes depend on, beside its key."""

# ZeroMQ's own thread answers these however busy an engine is, so silence means frozen or gone.
_WATCHFUL = {zmq.HEARTBEAT_IVL: 1_000, zmq.HEARTBEAT_TIMEOUT: 5_000, zmq.LINGER: 0}


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The pair's `kv_connector_extra_config`."""

    address: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=256)]
    """One for each prefill replica."""
    key_file: str | None = None
    """Not the key itself, since an engine shows its arguments to clients and in `ps`."""
    timeout: Seconds = 60.0
    require_match: bool = True
    """Whether a decode engine refuses to start beside a prefill engine that differs."""

    @property
    def addresses(self) -> list[str]:
        given = [self.address] if isinstance(self.address, str) else self.address
        return [f"ipc://{os.path.expanduser(x[6:])}" if x[:6] == "ipc://" else x for x in given]

    def key(self) -> str | None:
        if self.key_file is None:
            return None
        try:
            return Path(self.key_file).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise ConfigError(f"kv_transfer_config: cannot read key_file: {error}") from None


def settings_of(config: KVTransferConfig) -> Settings:
    try:
        return msgspec.convert(config.kv_connector_extra_config, Settings)
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"kv_connector_extra_config takes address, key_file, timeout and require_match: {error}"
        ) from None


def rank_address(address: str, rank: int) -> str:
    if address.startswith("ipc://"):
        return f"{address}.{rank}"
    host, _, port = address.rpartition(":")
    return f"{host}:{int(port) + 1 + rank}"


# Between the cores


class Greet(Message):
    """Answered by a `Greeted`."""


class Greeted(Message):
    identity: Identity | None = None
    """None while the engine is asleep, paused or changing its weights."""
    weights_version: int = 0


class Order(Message):
    """Compute a prompt, and lend some of its blocks until `Release`. Answered by a `Lent`."""

    ticket: bytes
    identity: Identity
    request: NewRequest
    places: list[tuple[int, int]]
    """Each block's KV group, and its index in that group's table."""
    seconds: Seconds
    """After this long, the order counts as released."""


class Lent(Message):
    ticket: bytes
    count: int
    """How many of the leading blocks can be fetched, under `lent_keys`."""
    problem: str = ""


class Release(Message):
    ticket: bytes


def lent_keys(ticket: bytes, count: int) -> list[bytes]:
    """A ticket's first byte is the place of the prefill replica in the decode engine's list."""
    return [ticket + index.to_bytes(4) for index in range(count)]


def differences(ours: Identity, theirs: Identity) -> dict[str, str]:
    """For each field in which the decode engine differs from the prefill engine, how."""
    return {
        name: f"{name} is {ours.get(name)} here and {theirs.get(name)} in the prefill engine"
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    }


# Between the ranks


class Fetch(Message):
    """Answered by two frames: the first key, and the bytes of the leading blocks that are lent."""

    keys: Annotated[list[bytes], msgspec.Meta(min_length=1)]


def serve(context: zmq.Context, address: str, key: str | None) -> zmq.Socket:
    """A listening socket. What it cannot send, because the peer has gone, it drops."""
    listener: socket.socket = addresses.listen(address)[0]
    server = context.socket(zmq.ROUTER)
    _set(server, addresses.server_options(address, key) | {zmq.SNDHWM: 0})
    server.setsockopt(zmq.USE_FD, listener.detach())
    server.bind(address)
    return server


class Link:
    """A connection that is made again whenever it breaks, and that queues nothing meanwhile."""

    def __init__(self, context: zmq.Context, address: str, key: str | None) -> None:
        self.address = address
        self.is_up = False
        self.breaks = 0
        self.socket = context.socket(zmq.DEALER)
        unlimited = {zmq.SNDHWM: 0, zmq.RCVHWM: 0, zmq.IMMEDIATE: 1}
        _set(self.socket, addresses.client_options(address, key) | unlimited)
        news = f"inproc://link-{id(self.socket)}"
        self.socket.monitor(news, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        self._news = context.socket(zmq.PAIR)
        self._news.setsockopt(zmq.RCVHWM, 0)  # a full queue would block ZeroMQ's own thread
        self._news.connect(news)
        self.socket.connect(address)

    def refresh(self, seconds: float = 0.0) -> None:
        """Bring `is_up` and `breaks` up to date, after at most this long a wait for any news."""
        if seconds:
            zmq.select([self.socket, self._news], [], [], seconds)
        while has_message(self._news):
            event = parse_monitor_message(self._news.recv_multipart())["event"]
            self.is_up = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self.breaks += not self.is_up

    def send(self, frames: list[bytes]) -> bool:
        has_message(self.socket)  # makes the socket take note of a connection that is new
        try:
            self.socket.send_multipart(frames, zmq.NOBLOCK)
        except zmq.Again:
            return False
        return True

    def close(self) -> None:
        self.socket.disable_monitor()
        self._news.close(0)
        self.socket.close(0)


def _set(target: zmq.Socket, options: dict[int, Any]) -> None:
    for option, value in (options | _WATCHFUL).items():
        target.setsockopt(option, value)

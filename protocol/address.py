"""Engine addresses: checking them, listening on them, and the key that guards TCP."""

import contextlib
import hashlib
import os
import re
import socket
import stat
import tempfile
from typing import Any

import zmq
from zmq.utils import z85

from hotloop.protocol.errors import ConfigError

_TCP = re.compile(r"tcp://(?:\[([^]]+)\]|([\w.*-]+)):(\d{1,5})")
_LONGEST_PATH = 103
_LONGEST_TEMP_PATH = 70
_SHORTEST_KEY = 16
_BACKLOG = 4096
# ZeroMQ's own thread answers these, however busy Python is. They find a peer that has vanished.
KEEP_ALIVE: dict[int, Any] = {zmq.HEARTBEAT_IVL: 5_000, zmq.HEARTBEAT_TIMEOUT: 30_000}


def check_address(address: str, key: str | None) -> None:
    if isinstance(address, str) and address.startswith("ipc://"):
        if not 0 < len(os.fsencode(path_of(address))) <= _LONGEST_PATH or "\0" in address:
            raise ConfigError(f"{address!r} needs a path of 1 to {_LONGEST_PATH} bytes")
        if key is not None:
            raise ConfigError(f"a key is for tcp:// only; {address} is private to its user")
    elif not isinstance(address, str) or not (tcp := _TCP.fullmatch(address)):
        raise ConfigError(f"an address is ipc://PATH or tcp://HOST:PORT, got {address!r}")
    elif int(tcp[3]) > 65535:
        raise ConfigError(f"{address} has no valid port: the highest is 65535")
    elif not isinstance(key, str) or len(key.strip()) < _SHORTEST_KEY:
        raise ConfigError(
            f"{address} needs a key of at least {_SHORTEST_KEY} characters, the same for the "
            "engine and its clients; `openssl rand -hex 32` makes one"
        )


def path_of(address: str) -> str:
    return address.removeprefix("ipc://")


def private_folder() -> str:
    """A new folder that only this user can enter, whose path leaves room for a socket's name."""
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    return tempfile.mkdtemp(prefix="hotloop-", dir=None if short else "/tmp")


def listen(address: str) -> tuple[socket.socket, str]:
    """A listening socket and its address, in which port 0 has become the one that was free.

    ZeroMQ's own bind would replace whatever is at a path, and leave the socket open to all users.
    """
    try:
        if tcp := _TCP.fullmatch(address):
            host = "0.0.0.0" if tcp[2] == "*" else tcp[1] or tcp[2]
            family = socket.AF_INET6 if tcp[1] else socket.AF_INET
            listener = socket.create_server((host, int(tcp[3])), family=family, backlog=_BACKLOG)
            host, port = listener.getsockname()[:2]
            address = f"tcp://[{host}]:{port}" if tcp[1] else f"tcp://{host}:{port}"
        else:
            listener = _listen_privately(path_of(address))
            if len(os.fsencode(whole := os.path.abspath(path_of(address)))) <= _LONGEST_PATH:
                address = f"ipc://{whole}"
    except OSError as error:
        raise ConfigError(f"cannot listen on {address}: {error.strerror or error}") from None
    listener.setblocking(False)
    return listener, address


def server_options(address: str, key: str | None) -> dict[int, Any]:
    if key is None:
        return {}
    curve = {zmq.CURVE_SERVER: 1, zmq.CURVE_SECRETKEY: _secret(key)}
    return KEEP_ALIVE | curve | {zmq.IPV6: int("[" in address)}


def client_options(address: str, key: str | None) -> dict[int, Any]:
    """CURVE admits only a client that knows the server's public key, which is never sent."""
    if key is None:
        return KEEP_ALIVE
    public, secret = zmq.curve_keypair()
    curve = {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret}
    server = {zmq.CURVE_SERVERKEY: zmq.curve_public(_secret(key))}
    return KEEP_ALIVE | curve | server | {zmq.IPV6: int("[" in address)}


def _secret(key: str) -> bytes:
    """Slow to derive, so that guessing the key from a recorded handshake is slow."""
    password = key.strip().encode(errors="surrogateescape")  # a key file ends with a newline
    return z85.encode(hashlib.scrypt(password, salt=b"hotloop", n=2**14, r=8, p=1, dklen=32))


def _listen_privately(path: str) -> socket.socket:
    os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
    _remove_if_stale(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(path)
        os.chmod(path, 0o600)  # nobody can connect before `listen`
        listener.listen(_BACKLOG)
    except BaseException:
        listener.close()
        raise
    return listener


def _remove_if_stale(path: str) -> None:
    """Remove a socket that nothing listens on, as a killed engine leaves behind."""
    with contextlib.suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        if stat.S_ISSOCK(os.lstat(path).st_mode):
            probe.setblocking(False)
            try:
                probe.connect(path)
            except ConnectionRefusedError:
                os.unlink(path)

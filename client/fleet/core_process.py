"""One engine core's process: how it is started, what it says, and how it ends."""

import contextlib
import dataclasses
import os
import socket
import subprocess
import sys

import msgspec

from hotloop.protocol import children
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.codec import Decoder
from hotloop.protocol.extend import Starter
from hotloop.protocol.supervision import LENGTH_BYTES, FromCore

_STDERR = 2


class Launcher:
    """Starts a replica's cores, each in the surroundings that this process had for the first."""

    def __init__(
        self, replica: int, args: EngineArgs, address: str, listener: socket.socket, key: bytes
    ) -> None:
        self._listener = listener
        shared = children.import_path()
        own = [entry for entry in map(os.path.abspath, sys.path) if entry not in shared]
        self._greeting = msgspec.msgpack.encode(Starter(key, own))
        self._command = [sys.executable, "-P", "-m", "hotloop.core.process", "--address", address]
        self._command += ["--listener", str(listener.fileno()), "--replica", str(replica)]
        self._folder = os.getcwd()
        self._environment = children.environment(args)

    def start(self, args: EngineArgs) -> "CoreProcess":
        # The core has no use for the template, which can outgrow the limit on one argument.
        encoded = msgspec.json.encode(dataclasses.replace(args, chat_template=None)).decode()
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                ours.sendall(len(self._greeting).to_bytes(LENGTH_BYTES) + self._greeting)
                process = subprocess.Popen(
                    [*self._command, "--lifeline", str(theirs.fileno()), "--args", encoded],
                    cwd=self._folder if os.path.isdir(self._folder) else None,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=_STDERR,
                    pass_fds=[theirs.fileno(), self._listener.fileno()],
                    start_new_session=True,  # out of reach of the terminal's Ctrl-C
                )
        except BaseException:
            ours.close()
            raise
        return CoreProcess(process, ours)


class CoreProcess:
    """Each side holds one end of a socket pair, the lifeline, and sees EOF when the other goes."""

    def __init__(self, process: subprocess.Popen[bytes], lifeline: socket.socket) -> None:
        self.process = process
        self.lifeline = lifeline
        self.lifeline.setblocking(False)
        self.is_cut = False
        self.heartbeats = 0
        self._unread = b""
        self._decoder: Decoder[FromCore] = Decoder(FromCore)

    def send_heartbeat(self) -> None:
        with contextlib.suppress(OSError):  # full or cut, either of which shows in other ways
            self.heartbeats += self.lifeline.send(b"\0", getattr(socket, "MSG_NOSIGNAL", 0))

    def receive(self) -> list[FromCore]:
        try:
            while data := self.lifeline.recv(65536):
                self._unread += data
            self.is_cut = True
        except OSError as error:
            self.is_cut = not isinstance(error, BlockingIOError)
        messages = []
        while len(self._unread) >= (
            end := LENGTH_BYTES + int.from_bytes(self._unread[:LENGTH_BYTES])
        ):
            frame, self._unread = self._unread[LENGTH_BYTES:end], self._unread[end:]
            messages.append(self._decoder.decode([frame]))
        return messages

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def describe_exit(self) -> str:
        try:
            code = self.process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return "the engine process closed its connection"
        return f"the engine process {children.describe_exit(code)}"

    def kill(self) -> None:
        """A core keeps nothing that a gentler end would save, and may be too stuck for one."""
        self.process.kill()
        self.lifeline.close()

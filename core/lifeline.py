"""The core's line to its supervisor: it answers heartbeats, and ends the process when cut."""

import contextlib
import os
import select
import shutil
import socket
import threading
import time
from collections.abc import Iterator

import msgspec

from hotloop.core.stats import Totals
from hotloop.protocol.messages import Progress
from hotloop.protocol.supervision import LENGTH_BYTES, Activity, Beat, FromCore

_PARENT_CHECK_SECONDS = 1.0


class Lifeline:
    """Listens from a thread, so that it works while the main thread loads or computes.

    The busy loop only sets `activity` and `totals`. The thread sleeps between heartbeats.
    """

    def __init__(self, descriptor: int, socket_folder: str) -> None:
        self.activity: Activity = "blocked"
        self.totals = Totals()
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)  # a compiler that we start must not keep it open
        self._heard, self._ranks_seconds = 0, 0.0
        self._lock = threading.RLock()
        watch = (os.getppid(), socket_folder)
        threading.Thread(target=self._listen, args=watch, name="lifeline", daemon=True).start()

    def send(self, message: FromCore) -> None:
        data = msgspec.msgpack.encode(message)
        with self._lock, contextlib.suppress(OSError):  # cut, as the thread is about to find
            self._socket.sendall(len(data).to_bytes(LENGTH_BYTES) + data)

    def report(self, text: str) -> None:
        self.send(Progress(text))

    def add_cpu_seconds(self, seconds: float) -> None:
        """What the ranks' processes have computed. Without it, a long step would look stuck."""
        self._ranks_seconds += seconds

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """Warn the supervisor that heartbeats may go unanswered for a while."""
        self.activity = "blocked"
        self._beat()
        yield
        self.activity = "stepping"
        self._beat()

    def _beat(self) -> None:
        with self._lock:
            progress, generated = self.totals.progress, self.totals.generated_tokens > 0
            seconds = time.process_time() + self._ranks_seconds
            self.send(Beat(self._heard, self.activity, progress, seconds, generated))

    def _listen(self, parent: int, socket_folder: str) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        # A fork of the parent inherits its end of the lifeline, so end-of-file alone is not enough.
        with contextlib.suppress(OSError):
            while os.getppid() == parent:
                if poll.poll(_PARENT_CHECK_SECONDS * 1000):
                    if not (heartbeats := self._socket.recv(4096)):
                        break
                    self._heard += len(heartbeats)
                    self._beat()
        shutil.rmtree(socket_folder, ignore_errors=True)
        os._exit(0)

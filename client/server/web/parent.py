"""Runs several frontends on one listening socket, restarts those that die, and stops them all."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import msgspec

from hotloop.client.server.admission import Ledger
from hotloop.client.server.settings import Settings
from hotloop.client.server.web import child
from hotloop.client.server.web.remote import Remote
from hotloop.protocol.errors import HotloopError

_log = logging.getLogger(__name__)
_MOST_RESTARTS = 5
_RESTART_SECONDS = 60
"""A frontend is restarted at most `_MOST_RESTARTS` times within this many seconds."""
_EXIT_SECONDS = 10


def run_frontends(
    remote: Remote,
    settings: Settings,
    listener: socket.socket,
    on_ready: Callable[[str], None],
) -> None:
    """Returns when all have drained after a signal. Raises if one of them cannot go on."""
    with tempfile.TemporaryFile() as shared:
        shared.truncate(Ledger.size(settings.api_server_count))
        orders = child.Orders(settings, remote, listener.fileno(), shared.fileno())
        asyncio.run(_Parent(orders, on_ready).run())


class _Parent:
    def __init__(self, orders: child.Orders, on_ready: Callable[[str], None]) -> None:
        self._orders = orders
        self._on_ready = on_ready
        self._count = orders.settings.api_server_count
        self._ledger = Ledger(self._count, orders.ledger)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._unready = set(range(self._count))

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stop, number)
        keepers = map(self._keep, range(self._count))
        for outcome in await asyncio.gather(*keepers, return_exceptions=True):
            if outcome is not None:
                raise outcome

    def _stop(self, number: int) -> None:
        # SIGINT only hurries a drain: a frontend that is still starting would print a traceback.
        number = number if self._ledger.closed else signal.SIGTERM
        self._ledger.close()
        self._signal(number)
        patience = self._orders.settings.shutdown_timeout + _EXIT_SECONDS
        asyncio.get_running_loop().call_later(patience, self._signal, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        for process in self._processes.values():
            process.send_signal(number)

    async def _keep(self, index: int) -> None:
        deaths: list[float] = []
        try:
            while not self._ledger.closed:
                status = await self._run_once(index)
                self._ledger.counts[index] = 0
                if self._ledger.closed:
                    return
                now = time.monotonic()
                deaths = [*(then for then in deaths if now - then < _RESTART_SECONDS), now]
                how = f"by signal {-status}" if status < 0 else f"with status {status}"
                if len(deaths) > _MOST_RESTARTS:
                    raise HotloopError(f"frontend {index} keeps ending, the last time {how}")
                _log.warning("frontend %d ended %s, and is being restarted", index, how)
        finally:
            self._stop(signal.SIGTERM)

    async def _run_once(self, index: int) -> int:
        """Each side holds one end of a socket pair, and sees end-of-file when the other goes."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = self._processes[index] = self._spawn(theirs.fileno())
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        orders = msgspec.structs.replace(self._orders, index=index)
        if index not in self._unready:  # an admin may since have unloaded or replaced them
            orders.settings = dataclasses.replace(orders.settings, lora_modules=None)
        writer.write(msgspec.json.encode(orders) + b"\n")
        failure = None
        try:
            with contextlib.suppress(ConnectionError):
                async for line in reader:
                    report = msgspec.json.decode(line, type=child.Report)
                    if (failure := report.error) is None and index in self._unready:
                        self._unready.remove(index)
                        if not self._unready:
                            self._on_ready(report.model)
            status = await asyncio.to_thread(process.wait)
        finally:
            writer.close()
        if failure is not None:
            raise failure.to_exception()
        return status

    def _spawn(self, lifeline: int) -> subprocess.Popen[bytes]:
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", child.__name__, str(lifeline)],
            env=os.environ | {"PYTHONPATH": import_path},
            stdin=subprocess.DEVNULL,
            pass_fds=[lifeline, self._orders.listener, self._orders.ledger],
            start_new_session=True,  # a Ctrl-C arrives once, through this process
        )

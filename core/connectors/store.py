"""Drives a user's `KVConnector`: every computed block is saved, and every missing one asked for."""

import time
from functools import partial
from hashlib import sha256

from hotloop.core.connectors.base import Connector, Load
from hotloop.core.connectors.identity import digest, identify
from hotloop.core.connectors.jobs import Jobs
from hotloop.core.connectors.settings import timeout_of
from hotloop.core.executor.base import Executor, Report
from hotloop.core.kv_manager import KVManager
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.transfer import ResetConnector

_GRACE_SECONDS = 1.0
"""For saves to finish, when the device's cache is about to be forgotten."""


class Store(Connector):
    """A save holds its blocks until it is done, and is given up if requests need them first."""

    def __init__(
        self, config: EngineConfig, kv: KVManager, jobs: Jobs, executor: Executor, report: Report
    ) -> None:
        assert config.kv_transfer
        self._pool, self._jobs, self._executor, self._report = kv.pool, jobs, executor, report
        self._identify = partial(identify, config, executor)
        self._origin = b""
        self._loads = config.kv_transfer.kv_role != "kv_producer"
        self.timeout = timeout_of(config.kv_transfer)
        self._fresh: dict[int, bytes] = {}
        """Blocks that were published since the last step began. It may not have been launched."""
        self._saves: dict[int, tuple[list[int], float]] = {}
        self._last_error = ""
        if config.kv_transfer.kv_role != "kv_consumer":
            kv.on_publish = self._on_publish

    def offer(self, keys: list[bytes]) -> int:
        return len(keys) if self._loads else 0

    def start(self, load: Load) -> None:
        names = self._names(load.keys)
        load.job = self._jobs.start("load", load.blocks, partial(load.finish, load), names)

    @property
    def pending(self) -> bool:
        return bool(self._fresh or self._saves)

    def advance(self, wait: float) -> None:
        now = time.monotonic()
        if any(deadline <= now for _, deadline in self._saves.values()):
            self._jobs.exchange()  # the ranks are seldom asked, so it may have been done in time
        for job in [job for job, (_, deadline) in self._saves.items() if deadline <= now]:
            self._end(job, 0, f"it took more than {self.timeout:g} s")
        if self._fresh:
            blocks, names = list(self._fresh), list(self._fresh.values())
            job = self._jobs.start("save", blocks, None, names)
            self._jobs.awaited[job] = partial(self._end, job)
            self._saves[job], self._fresh = (blocks, now + self.timeout), {}

    def give_way(self) -> bool:
        for job, (blocks, _) in reversed(self._saves.items()):
            if any(self._pool.holders[block] == 1 for block in blocks):
                self._end(job, 0, self._last_error)
                return True
        return False

    def let_go(self) -> None:
        self.advance(0.0)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._saves and (left := deadline - time.monotonic()) > 0:
            self._jobs.exchange(min(left, 0.01))
        for job in list(self._saves):
            self._end(job, 0, self._last_error)

    def forget(self, new_weights: bool) -> None:
        if new_weights:
            self._origin = b""
        else:
            self._executor.call(ResetConnector())

    def _on_publish(self, key: bytes, block: int) -> None:
        self._pool.share([block])
        (self._fresh[block],) = self._names([key])  # now, since the weights may be about to change

    def _end(self, job: int, count: int, error: str) -> None:
        self._jobs.end(job)
        self._pool.release(self._saves.pop(job)[0])
        if error and error != self._last_error:
            self._report(f"A KV save failed: {error}")
        self._last_error = error

    def _names(self, keys: list[bytes]) -> list[bytes]:
        self._origin = self._origin or digest(self._identify()).encode()
        return [sha256(self._origin + key).digest() for key in keys]

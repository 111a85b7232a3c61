"""Requests that wait for their blocks to be loaded, between the waiting queue and the batch."""

import time
from dataclasses import dataclass

from hotloop.core.connectors.base import Connector, Load
from hotloop.core.connectors.jobs import Jobs
from hotloop.core.executor.base import Report
from hotloop.core.kv_manager import Prefix
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler


@dataclass(slots=True)
class _Hold:
    row: int
    blocks: list[int]
    load: Load


class Loads:
    """A hold is as large as the run that it becomes, so a request that has loaded has room.

    It can be taken back at any moment, like a run, so holds never deadlock the cache.
    """

    def __init__(self, scheduler: Scheduler, jobs: Jobs, report: Report) -> None:
        self._scheduler, self._kv, self._jobs, self._report = scheduler, scheduler.kv, jobs, report
        self.holds: dict[Request, _Hold] = {}
        self.under_way: set[Load] = set()
        self.failures = 0
        self._coming: dict[bytes, Load] = {}
        self._last_error = ""

    def begin(self, request: Request, prefix: Prefix, sources: list[Connector]) -> bool:
        """Take a request that fits out of the queue, unless there is nothing to load for it."""
        kv, pool = self._kv, self._kv.pool
        wanted = self._beyond(request, prefix)
        missing = [key for key in wanted if pool.find(key) is None]
        if not missing:
            return False
        if leader := self._coming.get(missing[0]):
            self._scheduler.waiting.remove(request)
            leader.followers.append(request)
            return True
        offers = ((each, each.offer(missing)) for each in sources if each not in request.tried)
        source, count = next((offer for offer in offers if offer[1]), (None, 0))
        if source is None:
            return False
        self._scheduler.waiting.remove(request)
        keys, cached = missing[:count], [block for blocks in prefix.tables for block in blocks]
        cached += [block for key in wanted if (block := pool.find(key)) is not None]
        load = Load(request, source, keys, [wanted[key] for key in keys], [], self._finish)
        load.deadline = time.monotonic() + source.timeout
        source.reserve(load)
        pool.share(cached)
        new = [pool.take() for _ in range(kv.blocks_for(request) - len(cached))]
        load.blocks = new[:count]
        self.holds[request] = _Hold(self._scheduler.free_rows.pop(), cached + new, load)
        self.under_way.add(load)
        self._coming.update(dict.fromkeys(keys, load))
        source.start(load)
        return True

    def first_ready(self) -> Request | None:
        """The first request whose load is over."""
        ready = [request for request, hold in self.holds.items() if hold.load not in self.under_way]
        return min(ready, key=lambda each: each.rank, default=None)

    def last(self) -> Request | None:
        return max(self.holds, key=lambda each: each.rank, default=None)

    def revoke(self, request: Request) -> None:
        """Like preemption: the request goes back to wait, and may load again."""
        self.drop(request)
        request.tried.clear()
        self._scheduler.waiting.push(request)

    def drop(self, request: Request) -> None:
        if (hold := self.holds.pop(request, None)) is None:
            return
        if hold.load in self.under_way:
            self._end(hold.load)
        for key in hold.load.keys:
            if self._coming.get(key) is hold.load:
                del self._coming[key]
        self._kv.pool.release(hold.blocks)
        self._scheduler.free_rows.append(hold.row)
        known = self._scheduler.requests
        for follower in hold.load.followers:
            if known.get((follower.client, follower.id)) is follower:
                self._scheduler.waiting.push(follower)

    def expire(self) -> None:
        now = time.monotonic()
        for load in [each for each in self.under_way if each.deadline <= now]:
            self._finish(load, 0, f"it took more than {load.source.timeout:g} s")

    def _beyond(self, request: Request, prefix: Prefix) -> dict[bytes, tuple[int, int]]:
        """By key, the group and cell of each block that could extend `prefix`, earliest first."""
        kv = self._kv
        start, end = prefix.length, kv.longest_prefix(request)
        places = sorted(
            (cell * size, group, cell)
            for group, size in enumerate(kv.block_sizes)
            for cell in range(start // size, end // size)
        )
        return {kv.key_at(request, group, cell): (group, cell) for _, group, cell in places}

    def _finish(self, load: Load, count: int, error: str) -> None:
        self._end(load)
        before = self._kv.find_prefix(load.request).length
        for block, key in zip(load.blocks[:count], load.keys, strict=False):
            self._kv.pool.publish(block, key)
        load.request.tried[load.source] = self._kv.find_prefix(load.request).length - before
        self.failures += bool(error)
        if error and error != self._last_error:
            self._report(f"A KV load failed, so its tokens are computed here: {error}")
        self._last_error = error

    def _end(self, load: Load) -> None:
        self.under_way.remove(load)
        if load.job is not None:
            self._jobs.end(load.job)
        load.source.stop(load)

"""Rounds of requests, with kills in the early ones and a look at the server after each."""

import asyncio
import contextlib
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

import psutil  # type: ignore[import-untyped]
from prometheus_client.parser import text_string_to_metric_families

from bench.soak import watch
from bench.soak.callers import PATIENCE_SECONDS, Callers
from bench.tiny import CORE, FRONTEND, Server, children

T = TypeVar("T")

KILLING_SHARE = 0.3
"""Of the rounds. A kill would hide a leak in the core, so the later ones have none."""
WARMING_SHARE = 0.15
"""Of the rounds, while caches fill. A process's readings count after so many of its life."""

_BUSY = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")


class Soak:
    def __init__(self, server: Server, callers: Callers, requests: int, rounds: int) -> None:
        self.misses: list[str] = []
        self.kills = self.interrupted = 0
        self.totals: dict[str, float] = defaultdict(float)
        """The last core's metrics, summed over their labels."""
        self._server, self._callers, self._requests = server, callers, requests
        self._ends = [requests * (index + 1) // rounds for index in range(rounds)]
        self._readings: dict[str, list[watch.Reading]] = defaultdict(list)
        self._killed: psutil.Process | None = None
        self._killing = asyncio.Lock()

    async def run(self, outages: int) -> None:
        last = KILLING_SHARE * self._requests
        due = {int(last * (index + 0.5) / outages): index for index in range(outages)}

        async def before(serial: int) -> None:
            if serial in due:
                async with self._killing:
                    await self._outage(due[serial])

        await self._callers.learn()
        self._callers.hang_up()
        for turn, (start, end) in enumerate(zip([0, *self._ends], self._ends, strict=False)):
            is_warming = end <= WARMING_SHARE * self._requests
            with self._one_frontend(turn) if is_warming else contextlib.nullcontext():
                await self._callers.send(range(start, end), before)
            await self._look(end)
        if (restarts := self.totals["engine_restarts_total"]) != self.kills:
            self.misses.append(f"the core restarted {restarts:g} times for {self.kills} kills")

    def courses(self) -> list[watch.Course]:
        courses = []
        for name, readings in self._readings.items():
            share = WARMING_SHARE + (KILLING_SHARE if name == "core" else 0)
            counted = [each for each in readings if each.requests >= share * self._requests]
            courses.append(watch.Course(name, counted))
        return courses

    @contextlib.contextmanager
    def _one_frontend(self, turn: int) -> Iterator[None]:
        """Chance decides which one accepts a connection, so each is made to meet the full load."""
        frontends = sorted(children(self._server.process, FRONTEND), key=lambda each: each.pid)
        with contextlib.ExitStack() as resuming:
            for index, frontend in enumerate(frontends):
                if index != turn % len(frontends):
                    resuming.callback(frontend.resume)
                    frontend.suspend()
            yield

    async def _outage(self, index: int) -> None:
        """Of every three, one also kills the next core as it loads, and one as it gets to work."""
        await self._until("a healthy core", self._is_healthy)
        self.interrupted += self._callers.in_progress
        await self._kill()
        if index % 3 == 2:
            await self._until("a new core", self._next_core)
            await self._until("a healthy core", self._is_healthy)
        if index % 3:
            await self._kill()

    async def _kill(self) -> None:
        self._killed = await self._until("a new core", self._next_core)
        self._killed.kill()
        self.kills += 1

    async def _next_core(self) -> psutil.Process | None:
        cores = children(self._server.process, CORE)
        return next((core for core in cores if core != self._killed), None)

    async def _is_healthy(self) -> bool:
        return (await self._callers.get("/health"))[0] == 200

    async def _look(self, requests: int) -> None:
        async def is_at_rest() -> bool:
            return watch.is_at_rest(self._server.process)

        await self._until("a core with no request and no block in use", self._is_idle, 0.2)
        self._callers.hang_up()
        await self._until("every connection and helper process to end", is_at_rest, 0.3)
        if count := self.totals["long"]:
            self.misses.append(f"by request {requests}, {count:g} ran on after their callers left")
        line = f"{requests:,} requests, {len(self._callers.lost)} lost"
        for name, process in watch.processes_of(self._server.process).items():
            self._readings[name].append(reading := watch.read(process, requests))
            line += f"; {name} {reading.memory / 2**20:.1f} MiB, {reading.descriptors} descriptors"
        print(line, file=sys.stderr, flush=True)

    async def _is_idle(self) -> bool:
        status, data = await self._callers.get("/metrics")
        totals = self.totals
        totals.clear()
        for family in text_string_to_metric_families(data.decode() if status == 200 else ""):
            for name, labels, value, *_ in family.samples:
                totals[name := name.removeprefix("hotloop:")] += value
                if name == "request_generation_tokens_bucket":
                    totals["long"] += {"+Inf": value, "1000.0": -value}.get(labels["le"], 0)
        return all(name in totals and not totals[name] for name in _BUSY)

    async def _until(
        self, what: str, probe: Callable[[], Awaitable[T | None]], pause: float = 0.03
    ) -> T:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (found := await probe()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {PATIENCE_SECONDS} s for {what}")
            await asyncio.sleep(pause)
        return found

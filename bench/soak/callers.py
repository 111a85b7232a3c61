"""The soak's callers: they send good and bad requests, walk away from some, and keep the score."""

import asyncio
import contextlib
import random
import socket
import struct
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable

import msgspec

from bench.soak import replies, traffic
from hotloop.client.loadgen.connection import Pool, Target, Whole

CONCURRENCY = 128
PATIENCE_SECONDS = 300
"""A request that takes longer is lost."""

_BAD_SHARE = _LEAVING_SHARE = 0.1
_MOMENTS = ("while sending", "at once", "while waiting", "in a stream")
_RESET = struct.pack("ii", 1, 0)


class Callers:
    def __init__(self, url: str, pool_size: int, seed: int) -> None:
        self.ended: Counter[str] = Counter()
        """The requests that ended as they should, by their kind."""
        self.lost: list[str] = []
        self.in_progress = 0
        self._target, self._seed = Target(url), seed
        self._connections = Pool(self._target)
        self._pool = traffic.pool(pool_size, random.Random(seed))
        self._expected: list[replies.Reply] = []

    async def learn(self) -> None:
        """Run the pool's requests one at a time, with nothing to disturb them."""
        for good in self._pool:
            answer = await self._post(good.path, msgspec.json.encode(good.body))
            self._expected.append(reply := replies.read(*answer, streamed=False))
            replies.check_obeys(good.body, reply)

    async def send(self, serials: Iterable[int], before: Callable[[int], Awaitable[None]]) -> None:
        """Returns when every request has ended. `before` is awaited ahead of each."""

        async def call() -> None:
            for serial in remaining:
                await before(serial)
                self.in_progress += 1
                try:
                    async with asyncio.timeout(PATIENCE_SECONDS):
                        kind = await self._one(serial)
                    self.ended[kind] += 1
                except (replies.Wrong, OSError, msgspec.DecodeError) as error:
                    self.lost.append(f"request {serial}: {error!r}")
                self.in_progress -= 1

        remaining = iter(serials)
        await asyncio.gather(*(call() for _ in range(CONCURRENCY)))

    async def get(self, path: str) -> tuple[int, bytes]:
        return await self._post(path, None)

    def hang_up(self) -> None:
        self._connections.close()

    async def _one(self, serial: int) -> str:
        rng = random.Random(f"{self._seed}/{serial}")
        if (draw := rng.random()) < _BAD_SHARE:
            bad = traffic.bad(serial, rng)
            replies.check_refused(bad, *await self._post(bad.path, bad.data))
            return "refused"
        if draw < _BAD_SHARE + _LEAVING_SHARE:
            await self._leave(rng)
            return "abandoned"
        index, streamed = rng.randrange(len(self._pool)), rng.random() < 0.5
        good = self._pool[index]
        answer = await self._post(good.path, msgspec.json.encode(good.variant(serial, streamed)))
        replies.check_same(replies.read(*answer, streamed), self._expected[index])
        return "streamed" if streamed else "whole"

    async def _post(self, path: str, data: bytes | None) -> tuple[int, bytes]:
        await self._connections.exchange(self._target.message(path, data), whole := Whole())
        return whole.status, bytes(whole.body)

    async def _leave(self, rng: random.Random) -> None:
        moment = rng.choice(_MOMENTS)
        good = traffic.endless(rng, stream=moment == "in a stream" or rng.random() < 0.5)
        message = self._target.message(good.path, msgspec.json.encode(good.body))
        reader, writer = await asyncio.open_connection(self._target.host, self._target.port)
        with contextlib.closing(writer):
            writer.write(message[:-10] if moment == "while sending" else message)
            if moment == "while waiting":
                await asyncio.sleep(rng.uniform(0, 0.1))
            elif moment == "in a stream":
                await _first_event(reader)
            if rng.random() < 0.5:
                own = writer.get_extra_info("socket")
                own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)


async def _first_event(reader: asyncio.StreamReader) -> None:
    if b" 200 " not in (status := await reader.readline()):
        raise replies.Wrong(f"a stream began with {status!r}")
    while not (line := await reader.readline()).startswith(b"data: "):
        if not line:
            raise replies.Wrong("a stream ended before its first event")
    if "choices" not in msgspec.json.decode(line.removeprefix(b"data: ")):
        raise replies.Wrong(f"a stream's first event is {line[:300]!r}")

"""Decides whether there is room for a request, and knows when none is left."""

import asyncio
import contextlib
import mmap
from collections.abc import Iterator

from hotloop.client.server.errors import ApiError


class Ledger:
    """What the frontends of one server share: whether it is closed, and what each of them holds.

    A count has one writer, its frontend, so there is no lock that a dying process could keep.
    """

    def __init__(self, frontends: int = 1, descriptor: int = -1) -> None:
        """descriptor: a file of `size(frontends)` bytes that the other processes map too."""
        cells = memoryview(mmap.mmap(descriptor, self.size(frontends))).cast("q")
        self._closed, self.counts = cells[:1], cells[1:]

    @staticmethod
    def size(frontends: int) -> int:
        return 8 * (1 + frontends)

    @property
    def closed(self) -> bool:
        return bool(self._closed[0])

    def close(self) -> None:
        self._closed[0] = 1


class Admission:
    """Counts sequences, from before they are tokenized until their reply has been sent."""

    def __init__(self, limit: int, ledger: Ledger | None = None, index: int = 0) -> None:
        """index: this frontend's place in the ledger."""
        self.limit = limit
        self._ledger = ledger or Ledger()
        self._index = index
        self._drained = asyncio.Event()

    @property
    def held(self) -> int:
        """The sequences of all frontends."""
        return sum(self._ledger.counts)

    @contextlib.contextmanager
    def hold(self, count: int) -> Iterator[None]:
        self.check_open()
        if count > self.limit:  # not a 429, since no retry could succeed
            raise ApiError(
                400,
                f"n times the number of prompts is {count}; the limit is {self.limit}",
                param="n",
            )
        counts = self._ledger.counts
        counts[self._index] += count  # first, so that two frontends cannot take the same room
        try:
            if (held := self.held) > self.limit:
                raise ApiError(
                    429,
                    f"the queue holds {held - count} sequences of at most {self.limit}, "
                    f"and has no room for {count} more; try again shortly",
                    code="queue_full",
                )
            yield
        finally:
            counts[self._index] -= count
            if self._ledger.closed and not counts[self._index]:
                self._drained.set()

    def check_open(self) -> None:
        if self._ledger.closed:
            raise ApiError(503, "the server is shutting down", code="shutting_down")

    async def drain(self) -> None:
        """Have every frontend refuse new work, and return when this one's is done."""
        self._ledger.close()
        if self._ledger.counts[self._index]:
            await self._drained.wait()

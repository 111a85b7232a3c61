"""Decides whether there is room for a request, and knows when none is left."""

import asyncio
import contextlib
from collections.abc import Iterator

from hotloop.client.server.errors import ApiError


class Admission:
    """Counts sequences, from before they are tokenized until their reply has been sent."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = 0
        self._closed = False
        self._drained = asyncio.Event()

    @contextlib.contextmanager
    def hold(self, count: int) -> Iterator[None]:
        self.check_open()
        if count > self._limit:  # not a 429, since no retry could succeed
            raise ApiError(
                400,
                f"n times the number of prompts is {count}; the limit is {self._limit}",
                param="n",
            )
        if self._held + count > self._limit:
            raise ApiError(
                429,
                f"the queue holds {self._held} sequences of at most {self._limit}, "
                f"and has no room for {count} more; try again shortly",
                code="queue_full",
            )
        self._held += count
        try:
            yield
        finally:
            self._held -= count
            if self._closed and not self._held:
                self._drained.set()

    def check_open(self) -> None:
        if self._closed:
            raise ApiError(503, "the server is shutting down", code="shutting_down")

    async def drain(self) -> None:
        """Refuse all new work, and return when the rest is done."""
        self._closed = True
        if self._held:
            await self._drained.wait()

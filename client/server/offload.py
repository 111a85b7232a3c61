"""Keeps long computations off the event loop, where they would stall every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

INLINE_WEIGHT = 4096
"""Work up to this weight takes a millisecond or two, and runs on the loop."""
HEAVY_WEIGHT = 2**20


class Offload:
    """Lighter work never waits behind heavier, and few of the heaviest hold memory at once."""

    def __init__(self) -> None:
        self._medium = ThreadPoolExecutor(4, thread_name_prefix="hotloop-text")
        self._heavy = ThreadPoolExecutor(2, thread_name_prefix="hotloop-long-text")
        self._media = ThreadPoolExecutor(4, thread_name_prefix="hotloop-media")

    async def run_media(self, work: Callable[[], T]) -> T:
        """A few bytes can stand for a slow fetch or a large image, so no text waits behind it."""
        return await asyncio.get_running_loop().run_in_executor(self._media, work)

    async def run(self, weight: int, work: Callable[[], T]) -> T:
        """weight: the cost, in bytes of text to tokenize."""
        if weight <= INLINE_WEIGHT:
            return work()
        threads = self._heavy if weight > HEAVY_WEIGHT else self._medium
        return await asyncio.get_running_loop().run_in_executor(threads, work)

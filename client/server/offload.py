"""Keeps long computations off the event loop, where they would stall every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_THREADS = 4
_INLINE_WEIGHT = 4096


class Offload:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="hotloop-text")

    async def run(self, weight: int, work: Callable[[], T]) -> T:
        """weight: the cost, in bytes of text to tokenize. Light work never waits behind heavy."""
        if weight <= _INLINE_WEIGHT:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

"""The core's running totals, and the periodic log line made from them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from hotloop.core.executor.base import Report
from hotloop.protocol.messages import EngineStats


@dataclass(slots=True)
class Totals:
    requests: int = 0
    steps: int = 0
    prefill_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    progress: int = 0
    """Rises with each turn of the loop, and during a long one, which is then no hang."""


class StatsLog:
    """Reports the rates since its last line. Idle time does not count."""

    def __init__(self, read: Callable[[], EngineStats], interval: float, report: Report) -> None:
        self._read, self._interval, self._report = read, interval, report
        self._last = read()
        self._seconds = 0.0
        self._busy_since: float | None = None

    def tick(self, busy: bool) -> None:
        """busy: whether the engine has work from now until the next tick."""
        clock = time.monotonic()
        if self._busy_since is not None:
            self._seconds += clock - self._busy_since
        self._busy_since = clock if busy else None
        if (seconds := self._seconds) < self._interval:
            return
        now, last = self._read(), self._last
        self._last, self._seconds = now, 0.0
        self._report(
            f"hotloop: {(now.prefill_tokens - last.prefill_tokens) / seconds:.0f} prompt and "
            f"{(now.generated_tokens - last.generated_tokens) / seconds:.0f} generated tokens/s, "
            f"{now.num_running} running, {now.num_waiting} waiting, "
            f"KV cache {1 - now.num_free_blocks / now.num_blocks:.0%} full, "
            f"{now.preemptions - last.preemptions} preempted"
        )

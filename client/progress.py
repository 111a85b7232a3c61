"""The progress bar of `LLM.generate`."""

import threading
import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_REDRAW_SECONDS = 0.1


class _Bar(tqdm):
    """tqdm, less the monitor thread and the multiprocessing lock that it would leave behind."""

    monitor_interval = 0


_Bar.set_lock(threading.RLock())


class ProgressBar:
    """Counts finished prompts, and shows the rate of tokens read and generated."""

    def __init__(self, total: int, use_tqdm: bool | Callable[..., Any]) -> None:
        factory = use_tqdm if callable(use_tqdm) else _Bar
        self._bar = factory(total=total, desc="Generating", unit="prompt", dynamic_ncols=True)
        self._total = total
        self._shown = 0
        self._start = self._drawn = time.perf_counter()

    def update(self, finished: int, tokens_in: int, tokens_out: int) -> None:
        now = time.perf_counter()
        if now - self._drawn < _REDRAW_SECONDS and finished < self._total:
            return
        seconds = max(now - self._start, 1e-9)
        self._bar.update(finished - self._shown)
        self._bar.set_postfix_str(
            f"{tokens_in / seconds:,.0f} tokens/s in, {tokens_out / seconds:,.0f} tokens/s out"
        )
        self._shown, self._drawn = finished, now

    def close(self) -> None:
        self._bar.close()

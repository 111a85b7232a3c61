"""Chores in the caller's own process: its threads, and its limit on descriptors."""

import contextlib
import resource
import threading
from collections.abc import Callable


class Background:
    """A thread that starts at once."""

    def __init__(self, name: str, work: Callable[[], object]) -> None:
        # A daemon, because Python joins other threads before the exit hook that would stop it.
        self._thread = threading.Thread(target=work, name=name, daemon=True)
        self._thread.start()

    def join(self, seconds: float) -> None:
        if self._thread is not threading.current_thread():  # garbage collection runs anywhere
            self._thread.join(seconds)


def allow_descriptors(count: int) -> None:
    """Each connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = hard if 0 <= hard < count else count  # -1: no limit
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

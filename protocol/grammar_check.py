"""Compiles grammars in a process that may be lost, before anyone else compiles them.

A few kilobytes of grammar can overflow llguidance's stack or keep it busy for minutes, and a
thread can be neither protected nor stopped.
"""

import contextlib
import functools
import importlib.util
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from hotloop.protocol.grammar import complaint

STACK_BYTES = 4 * 2**20
"""A grammar that passes the check compiles on a stack of this size."""

_MEMORY_BYTES = 2 * 2**30
_IDLE_SECONDS = 1.0
"""A checker waits this long for another grammar. Starting one takes some tens of milliseconds."""
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT)


def mistake_in(lark: str, seconds: float) -> str | None:
    """What is wrong with a grammar, apart from special tokens that the tokenizer may lack.

    Raises `TimeoutError` once it has taken `seconds` of processor time.
    """
    checker = _take_idle() or _Checker()
    try:
        error = checker.ask(lark, seconds)
    except BaseException:
        checker.close()
        raise
    if error is not None:
        checker.rest()
        return complaint(error) or None
    status = checker.close()
    if status == -signal.SIGPROF:
        raise TimeoutError(f"it takes more than {seconds:g} s to compile")
    if -status in _CRASHES:
        return "its rules or references are nested too deeply, or it takes too much memory"
    raise RuntimeError(f"the process that checks grammars ended with status {status}")


@functools.lru_cache(maxsize=64)
def evident_mistake_in(lark: str) -> str | None:
    """For clients, which cannot wait long. What takes longer to find is left for the core."""
    try:
        return mistake_in(lark, 0.5)
    except TimeoutError:
        return None


class _Checker:
    def __init__(self) -> None:
        spec = importlib.util.find_spec("llguidance")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError("structured output needs llguidance: pip install llguidance")
        script = Path(__file__).with_name("grammar_checker.py")
        arguments = (script, Path(spec.origin).parent, STACK_BYTES, _MEMORY_BYTES)
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # out of Ctrl-C's reach
        )
        assert self.process.stdin and self.process.stdout
        self._to, self._from = self.process.stdin, self.process.stdout

    def ask(self, lark: str, seconds: float) -> str | None:
        """llguidance's error, "" if it has none, or None if the process has died."""
        text = lark.encode()
        with contextlib.suppress(BrokenPipeError):
            self._to.write(f"{len(text)} {seconds}\n".encode() + text)
            self._to.flush()
        if size := self._from.readline():
            return self._from.read(int(size)).decode()
        self.process.wait()
        return None

    def rest(self) -> None:
        timer = threading.Timer(_IDLE_SECONDS, self._retire)
        timer.daemon = True
        _idle[self] = timer
        timer.start()

    def close(self) -> int:
        self.process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._to.close()
        self._from.close()
        return self.process.wait()

    def _retire(self) -> None:
        if _idle.pop(self, None):
            self.close()


_idle: dict[_Checker, threading.Timer] = {}
"""Whichever thread pops a checker owns it."""
os.register_at_fork(after_in_child=_idle.clear)


def _take_idle() -> _Checker | None:
    try:
        checker, timer = _idle.popitem()
    except KeyError:
        return None
    timer.cancel()
    if checker.process.poll() is None:
        return checker
    checker.close()
    return None

"""Starts each rank as a child process on this machine."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Mapping

import msgspec

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.children import describe_exit, environment
from hotloop.protocol.ranks import Setup

_STDERR = 2
_EXIT_SECONDS = 30


class ProcessLauncher:
    """The ranks die with the thread that starts them."""

    def __init__(self, args: EngineArgs) -> None:
        self._environment = dict(os.environ) if args.multiprocess else environment(args)
        self._processes: list[subprocess.Popen[bytes]] = []

    def prepare(self) -> None:
        return None

    def start(self, setups: list[Setup]) -> None:
        for setup in setups:
            setup.folders = [os.path.abspath(entry) for entry in sys.path]
            self._processes.append(start_rank(setup, self._environment))

    def ending(self, rank: int, wait: float) -> str | None:
        try:
            return describe_exit(self._processes[rank].wait(wait))
        except subprocess.TimeoutExpired:
            return None

    def stop(self) -> None:
        """A rank keeps nothing that a gentler end would save."""
        for process in self._processes:
            process.kill()
        for rank in range(len(self._processes)):
            self.ending(rank, _EXIT_SECONDS)


def start_rank(
    setup: Setup, variables: Mapping[str, str], folder: str | None = None
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "hotloop.core.executor.rank_process"],
        cwd=folder,
        env=variables,
        stdin=subprocess.PIPE,
        stdout=_STDERR,
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError), process.stdin:  # its exit status will tell
        process.stdin.write(msgspec.json.encode(setup))
    return process

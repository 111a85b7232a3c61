"""Ranks as threads of the test's process, over real sockets and gloo. They start at once."""

import contextlib
import threading
from unittest import mock

from hotloop.core import startup
from hotloop.core.executor.base import Owner
from hotloop.core.executor.distributed import DistributedExecutor
from hotloop.core.executor.line import Line
from hotloop.core.executor.rank import Rank
from hotloop.worker.parallel.group import Group, Wiring


def gloo(store, name, rank, size):
    return Group.connect(store, name, rank, size, Wiring(timeout=60))


class ThreadLauncher:
    def __init__(self):
        self.lines, self.ranks = [], []

    def prepare(self):
        return None

    def start(self, setups):
        self.lines = [Line(setup, on_cut=lambda: None) for setup in setups]
        self.ranks = [Rank(line) for line in self.lines]
        for pair in zip(self.lines, self.ranks, strict=True):
            threading.Thread(target=self.serve, args=pair, daemon=True).start()

    def serve(self, line, rank):
        with contextlib.closing(line), contextlib.closing(rank):
            for order in line:
                rank.obey(order)

    def ending(self, rank, wait):
        return None

    def stop(self):
        for line in self.lines:
            line.hang_up()


class ThreadExecutor(DistributedExecutor):
    """It learns its arguments from the engine that it is given to."""

    def __init__(self, owner=None):
        self.owner, self.launcher = owner, ThreadLauncher()

    @property
    def workers(self):
        return [rank.worker for rank in self.launcher.ranks]

    def inspect(self, args, report):
        self.launcher = ThreadLauncher()
        super().__init__(args, self.launcher, self.owner or Owner(report))
        return super().inspect(args, report)


@contextlib.contextmanager
def thread_ranks():
    """Within this block, an engine with `multiprocess=False` gets the executor that it yields."""
    executor = ThreadExecutor()

    def make(args, owner):
        executor.owner = owner
        return executor

    with mock.patch.object(startup, "make_executor", make):
        yield executor

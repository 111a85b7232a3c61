"""Runs a `KVConnector` on threads of its own, so that no step waits for it."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np

from hotloop.protocol import plugins
from hotloop.protocol.transfer import KVConnector
from hotloop.worker.connectors.lane import Lane, host_rows, use_device, wait_for
from hotloop.worker.connectors.task import Task
from hotloop.worker.kv_cache import KVCache

_RESET_SECONDS, _CLOSE_SECONDS = 10.0, 1.0


class Porter:
    """A thread that carries blocks between the cache and a buffer on the host."""

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self._lane = lane = Lane(caches)
        lane.warm_up()
        self.size, self.device = lane.size, lane.device
        self._buffer = host_rows(lane.size, lane.block_bytes, lane.device)
        self.rows: np.ndarray = self._buffer.numpy()
        self._work: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        # A daemon, since a connector that hangs must not keep the process alive.
        self._thread = threading.Thread(target=self._run, name="hotloop-kv", daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], object]) -> None:
        self._work.put(work)

    def carry(self, task: Task, blocks: list[int], inward: bool) -> bool:
        """Between these blocks and the first of `rows`. Returns False if the job has ended."""
        with task.lock:
            if task.is_ended:
                return False
            for mark in task.after:
                self._lane.follow(mark)
            (self._lane.write if inward else self._lane.read)(blocks, [self._buffer[: len(blocks)]])
            task.touched = self._lane.mark()
        wait_for(task.touched)
        return True

    def close(self) -> None:
        self._work.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        use_device(self.device)
        while work := self._work.get():
            work()


class Hosted:
    def __init__(self, connector: KVConnector, caches: Sequence[KVCache], saves: bool) -> None:
        self._connector, self._loader = connector, Porter(caches)
        self._saver = Porter(caches) if saves else self._loader

    def start(self, task: Task) -> None:
        loads = task.job.kind == "load"
        porter, move = (self._loader, self._load) if loads else (self._saver, self._save)
        porter.submit(partial(self._run, task, porter.size, move))

    def reset(self) -> None:
        """It follows the saves before it, so none of them lands afterwards."""
        outcome: Future[None] = Future()

        def reset() -> None:
            try:
                self._connector.reset()
                outcome.set_result(None)
            except (Exception, SystemExit) as error:
                outcome.set_exception(RuntimeError(f"KV connector: {plugins.summary(error)}"))

        self._saver.submit(reset)
        try:
            outcome.result(_RESET_SECONDS)
        except TimeoutError:
            raise TimeoutError(f"the KV connector did not reset in {_RESET_SECONDS:g} s") from None

    def close(self) -> None:
        for porter in {self._loader, self._saver}:
            porter.close()
        self._connector.close()

    def _run(self, task: Task, size: int, move: Callable[[Task, slice], int]) -> None:
        count = 0
        try:
            while count < len(task.job.blocks) and not task.is_ended:
                count += (moved := move(task, slice(count, count + size)))
                if moved < size:
                    break
        except (Exception, SystemExit) as error:
            task.error = plugins.summary(error)
        task.count = count

    def _load(self, task: Task, part: slice) -> int:
        keys, blocks = task.job.keys[part], task.job.blocks[part]
        count = self._connector.load(keys, self._loader.rows[: len(keys)])
        if not isinstance(count, int | np.integer) or not 0 <= count <= len(keys):
            raise ValueError(f"load must return a count from 0 to {len(keys)}, not {count!r}")
        return int(count) if count and self._loader.carry(task, blocks[:count], True) else 0

    def _save(self, task: Task, part: slice) -> int:
        keys = task.job.keys[part]
        if not self._saver.carry(task, task.job.blocks[part], False):
            return 0
        self._connector.save(keys, self._saver.rows[: len(keys)])
        return len(keys)

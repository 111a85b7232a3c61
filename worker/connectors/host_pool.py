"""The host memory that evicted blocks are kept in. The core decides what each slot holds."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from hotloop.protocol.transfer import HostCopy
from hotloop.worker.connectors.lane import Lane, Mark, hold_steps, host_rows, steps_so_far, wait_for
from hotloop.worker.connectors.task import Task
from hotloop.worker.kv_cache import KVCache

_PIECE_BYTES = 2**28
"""PyTorch rounds pinned memory up to a power of two, and launches wait while any is pinned."""


class HostPool:
    """The bus carries both ways at once, so each way has a lane. Events keep them in order."""

    def __init__(self, caches: Sequence[KVCache], slots: int) -> None:
        self._out, self._in = Lane(caches), Lane(caches)
        self._out.warm_up()
        self._in.warm_up()
        self._device, size = self._in.device, self._in.block_bytes
        self._per_piece = most = max(_PIECE_BYTES // size, 1)
        # Slots are first used in order, and only once the device's cache has filled.
        self._pinning = ThreadPoolExecutor(1, "hotloop-pin")
        self._pieces = [
            self._pinning.submit(host_rows, min(most, slots - start), size, self._device)
            for start in range(0, slots, most)
        ]
        self.gathered: Mark = None
        """From here on, every block that was to be saved may be overwritten."""
        self._written: dict[int, Mark] = {}
        self._read: dict[int, Mark] = {}
        """By slot, the end of the last copy into it, and out of it."""

    def save(self, copy: HostCopy) -> None:
        if copy.blocks:
            self._out.follow(steps_so_far(self._device))
        for blocks, slots in self._batches(copy.blocks, copy.slots):
            for mark in {self._read.pop(slot, None) for slot in slots}:
                self._out.follow(mark)
            self.gathered = self._out.read(blocks, self._rows(slots))
            self._written.update(dict.fromkeys(slots, self._out.mark()))

    def evict(self, copy: HostCopy) -> None:
        self.save(copy)
        hold_steps(self._device, self.gathered)

    def restore(self, task: Task) -> None:
        for mark in task.after:
            self._in.follow(mark)
        for blocks, slots in self._batches(task.job.blocks, task.job.slots):
            for mark in {self._written.pop(slot, None) for slot in slots}:
                self._in.follow(mark)
            self._in.write(blocks, self._rows(slots))
        task.touched, task.count = self._in.mark(), len(task.job.blocks)
        self._read.update(dict.fromkeys(task.job.slots, task.touched))

    def close(self) -> None:
        self._pinning.shutdown(cancel_futures=True)
        for lane in (self._out, self._in):  # their buffers are about to be freed
            wait_for(lane.mark())

    def _batches(
        self, blocks: list[int], slots: list[int]
    ) -> Iterator[tuple[list[int], list[int]]]:
        pairs = sorted(zip(slots, blocks, strict=True))
        for start in range(0, len(pairs), self._in.size):
            batch = pairs[start : start + self._in.size]
            yield [block for _, block in batch], [slot for slot, _ in batch]

    def _rows(self, slots: list[int]) -> list[Tensor]:
        """One tensor for each run of adjacent slots."""
        runs = []
        places = ((*divmod(slot, self._per_piece), index) for index, slot in enumerate(slots))
        for (piece, _), run in itertools.groupby(places, lambda x: (x[0], x[1] - x[2])):
            rows = [row for _, row, _ in run]
            runs.append(self._pieces[piece].result()[rows[0] : rows[-1] + 1])
        return runs

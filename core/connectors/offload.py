"""Keeps the blocks that the device evicts in the host's memory, until it is full in its turn."""

import itertools
from collections import Counter, OrderedDict
from functools import partial

from hotloop.core.connectors.base import Connector, Load
from hotloop.core.connectors.jobs import Jobs
from hotloop.core.kv_manager import KVManager
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.transfer import HostCopy

_COLD_SHARE = 4
"""At most one slot in this many copies a block that the device still has."""


class Offload(Connector):
    """Only what leaves the device is kept, so even a little host memory adds to the cache.

    A step waits for the copies of the blocks that it overwrites. So that it seldom has to, the
    blocks that are next to be evicted are copied while earlier steps run.
    """

    def __init__(self, config: EngineConfig, kv: KVManager, jobs: Jobs) -> None:
        self._pool, self._jobs, self._size = kv.pool, jobs, config.offload_slots
        if not self._size:
            size = config.kv_offloading_bytes
            raise ConfigError(f"kv_offloading_size is {size:,} bytes, less than one KV block")
        step = sum(-(-config.max_num_batched_tokens // size) for size in kv.block_sizes)
        self._lead = min(step, self._size // _COLD_SHARE)
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        """Least recently used first. Slots are taken in order, which is how they are pinned."""
        self._readers: Counter[bytes] = Counter()
        self._evicted: dict[int, int] = {}
        """By slot, the blocks that must be copied before the next step."""
        self._evictions = 0
        self._pool.on_evict = self._on_evict

    def offer(self, keys: list[bytes]) -> int:
        return len(list(itertools.takewhile(self._slots.__contains__, keys)))

    def reserve(self, load: Load) -> None:
        self._readers.update(load.keys)
        for key in reversed(load.keys):  # a block is no use without its prefix
            self._slots.move_to_end(key)

    def start(self, load: Load) -> None:
        slots = [self._slots[key] for key in load.keys]
        load.job = self._jobs.start("restore", load.blocks, partial(load.finish, load), slots=slots)

    def stop(self, load: Load) -> None:
        self._readers -= Counter(load.keys)

    def let_go(self) -> None:
        self._jobs.order().evicted = HostCopy([], [])  # cold blocks may still be being read

    def forget(self, new_weights: bool) -> None:
        self._slots.clear()

    def flush(self) -> None:
        """Order the copies that a plan's evictions call for."""
        if not self._evictions:
            return
        order = self._jobs.order()
        order.evicted = HostCopy(list(self._evicted.values()), list(self._evicted))
        cold: dict[int, int] = {}
        for key, block in self._pool.coldest(self._lead):
            if len(cold) == 2 * self._evictions:  # or they could outlast the step
                break
            if key not in self._slots and (slot := self._slot_for(key)) is not None:
                cold[slot] = block
        order.cold = HostCopy(list(cold.values()), list(cold)) if cold else None
        self._evicted, self._evictions = {}, 0

    def _on_evict(self, key: bytes, block: int) -> None:
        self._evictions += 1
        if key in self._slots:
            self._slots.move_to_end(key)
        elif (slot := self._slot_for(key)) is not None:
            self._evicted[slot] = block

    def _slot_for(self, key: bytes) -> int | None:
        slot = len(self._slots)
        if slot == self._size:
            oldest = next((each for each in self._slots if each not in self._readers), None)
            if oldest is None:
                return None
            slot = self._slots.pop(oldest)
        self._slots[key] = slot
        return slot

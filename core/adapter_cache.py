"""Decides which adapters are in the host's memory and in the device's slots, and who waits."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hotloop.core.executor.base import Executor
from hotloop.core.request import Request
from hotloop.protocol import lora
from hotloop.protocol.config import LoRAConfig
from hotloop.protocol.errors import CheckpointError

Rank = tuple[float, ...]
Reply = Callable[[lora.Added | Exception], None]

_FIRST, _LAST = (-math.inf,), (math.inf,)
_MOST_READS = 4
ALL_PINNED = "every slot is pinned to another adapter; remove one, or raise max_loras"


@dataclass(eq=False)
class Entry:
    """One content of an adapter. It outlives its id for as long as requests need it."""

    key: int
    adapter: lora.LoRARequest
    """Its digest is None until the first read has ended."""
    waiting: dict[Request, None] = field(default_factory=dict)
    calls: list[tuple[lora.LoRARequest, Reply]] = field(default_factory=list)
    """The `AddLoRA` calls that wait for it to be read."""
    best_rank: Rank = _LAST
    """Of the requests that have waited since `waiting` was last empty."""
    users: int = 0
    """Requests that were released with its slot and have not ended."""
    slot: int | None = None
    closed_from: Rank | None = None
    """While its slot drains for another adapter, requests that rank after this wait."""
    pinned: bool = False
    retired: bool = False
    """No id stands for it any more."""

    @property
    def wanted(self) -> bool:
        return bool(self.waiting or self.calls or self.pinned)

    @property
    def rank(self) -> Rank:
        return _FIRST if self.calls else self.best_rank if self.waiting else _LAST


class AdapterCache:
    """Adapters are served in the order of their first waiting requests, each with all it has.

    Only what is in memory is ever searched, so no cost grows with the queue.
    """

    def __init__(
        self,
        limits: LoRAConfig,
        executor: Executor,
        release: Callable[[Request], None],
        fail: Callable[[Entry, str], None],
    ) -> None:
        self._limits, self._executor, self._release, self._fail = limits, executor, release, fail
        self.cached: OrderedDict[Entry, None] = OrderedDict()
        """In the host's memory, the least recently used first. Every slot's adapter is here."""
        self.reading: dict[int, Entry] = {}
        self.stale = False
        """Whether `arrange` may have something to do."""
        self._cold: dict[int, Entry] = {}
        self._cold_order: list[tuple[Rank, int]] = []
        self._free_slots = list(reversed(range(limits.max_loras)))

    def entries(self) -> Iterator[Entry]:
        """Every one that is in memory or in demand."""
        yield from (*self.cached, *self.reading.values(), *self._cold.values())

    def enter(self, entry: Entry, request: Request) -> None:
        if entry.slot is not None and request.rank < (entry.closed_from or _LAST):
            self._admit(entry, request)
            return
        before = entry.best_rank if entry.waiting else _LAST
        entry.waiting[request], entry.best_rank = None, min(before, request.rank)
        if entry.best_rank < before:
            self.demand(entry)

    def leave(self, entry: Entry, request: Request) -> None:
        if request.adapter_slot is None:
            entry.waiting.pop(request, None)
            self.stale |= not entry.waiting
        else:
            entry.users -= 1
            self.cached.move_to_end(entry)
            self.stale |= not entry.users

    def demand(self, entry: Entry) -> None:
        """Note that an entry is wanted, or wanted sooner."""
        self.stale = True
        if entry in self.cached:
            self.cached.move_to_end(entry)
        elif entry.key not in self.reading:
            self._cold[entry.key] = entry
            heapq.heappush(self._cold_order, (entry.rank, entry.key))

    def end_read(self, key: int, succeeded: bool) -> Entry:
        entry, self.stale = self.reading.pop(key), True
        if succeeded:
            self.cached[entry] = None
        return entry

    def evict(self, entry: Entry) -> None:
        """Take an entry that has no users out of memory."""
        if entry in self.cached:
            del self.cached[entry]
            self._vacate(entry)
            self._executor.call(lora.DropAdapter(entry.key))

    def arrange(self, frozen: bool) -> None:
        for entry in [e for e in self.cached if e.retired and not (e.users or e.wanted)]:
            self.evict(entry)
        if not frozen:
            self._fill_slots()
            self._drain_slots()
        self._trim()
        self._start_reads()
        self.stale = False

    def _line(self) -> list[Entry]:
        """Those that are in memory and lack only a slot, in the order of their turns."""
        return sorted((e for e in self.cached if e.slot is None and e.wanted), key=lambda e: e.rank)

    def _movable(self) -> list[Entry]:
        return [entry for entry in self.cached if entry.slot is not None and not entry.pinned]

    def _room(self) -> int:
        """How many may be in line. One more than fits lets an adapter be read as a slot drains."""
        held = sum(e.slot is not None and bool(e.users or e.wanted) for e in self.cached)
        return self._limits.max_cpu_loras + 1 - held

    def _fill_slots(self) -> None:
        while entry := next(iter(self._line()), None):
            if not self._free_slots:
                if not (movable := self._movable()):
                    self._fail(entry, ALL_PINNED)
                    continue
                if not (idle := [e for e in movable if not e.users]):
                    return
                # One that is idle with requests waiting was drained for this very purpose.
                self._vacate(min(idle, key=lambda e: e.wanted))
            try:
                self._executor.call(lora.FillSlot(self._free_slots[-1], entry.key))
            except CheckpointError as error:
                self._fail(entry, str(error))
                self.evict(entry)
            else:
                entry.slot = self._free_slots.pop()
                self._open(entry)

    def _drain_slots(self) -> None:
        """Close one slot for each adapter in line, or steady traffic would keep it out for ever."""
        line = self._line()
        # A closed slot stays the choice while it is needed, so that it does become idle.
        movable = sorted(self._movable(), key=lambda e: (e.closed_from is None, e.users))
        closing = dict(zip(movable, line, strict=False))
        for entry in list(self.cached):
            if entry in closing:
                entry.closed_from = closing[entry].rank
            elif entry.closed_from:
                self._open(entry)

    def _trim(self) -> None:
        for entry in self._line()[self._room() :]:  # an adapter that has waited longer came in
            if not entry.pinned:
                self.evict(entry)
                self.demand(entry)
        idle = [entry for entry in self.cached if not (entry.users or entry.wanted)]
        for entry in idle[: max(len(self.cached) - self._limits.max_cpu_loras, 0)]:
            self.evict(entry)

    def _start_reads(self) -> None:
        order = self._cold_order
        while order and len(self.reading) < _MOST_READS:
            rank, key = order[0]
            entry = self._cold.get(key)
            if entry and entry.wanted:
                ahead = sum(e.rank <= rank for e in (*self._line(), *self.reading.values()))
                if ahead >= self._room() and not entry.calls:
                    return
                self.reading[key] = entry
                self._executor.call(lora.ReadAdapter(key, entry.adapter.lora_path))
            heapq.heappop(order)
            self._cold.pop(key, None)

    def _vacate(self, entry: Entry) -> None:
        """Steps in flight may still read the slot, but do so before it is written again."""
        if entry.slot is not None:
            self._free_slots.append(entry.slot)
        entry.slot = entry.closed_from = None

    def _open(self, entry: Entry) -> None:
        waiting, entry.waiting, entry.closed_from = entry.waiting, {}, None
        for request in waiting:
            self._admit(entry, request)

    def _admit(self, entry: Entry, request: Request) -> None:
        entry.users += 1
        request.adapter_slot = entry.slot
        request.adapter_digest = (entry.adapter.digest or "").encode()
        self._release(request)

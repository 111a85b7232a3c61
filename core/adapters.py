"""Holds requests back until their LoRA adapters have slots, and knows what each id stands for."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from os.path import normpath

from msgspec.structs import replace

from hotloop.core.adapter_cache import ALL_PINNED, AdapterCache, Entry
from hotloop.core.executor.base import Executor
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.protocol import lora
from hotloop.protocol.config import LoRAConfig
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.messages import CallResult, NewRequest
from hotloop.protocol.metrics import Labelled, Measures

Reply = Callable[[CallResult | Exception], None]
"""Answers a control call."""

_NAP_SECONDS = 0.005
"""The longest that a message waits while the core has only reads to wait for."""
_ADVICE = "use another id, call remove_lora, or set load_inplace=True"


class Adapters:
    def __init__(
        self, scheduler: Scheduler, executor: Executor, release: Callable[[Request], None]
    ) -> None:
        self._scheduler, self._executor, self._release = scheduler, executor, release
        self._limits = scheduler.config.lora or LoRAConfig(0, 0, 0)
        self._cache = AdapterCache(self._limits, executor, release, self._fail)
        self._keys = itertools.count()
        self._bound: dict[int, Entry] = {}
        """What each id stands for. It changes only once new files have been read successfully."""
        self._unread: dict[int, list[Entry]] = {}
        """By id, oldest first: the entries whose first read has not ended."""
        self._pins: set[int] = set()
        self._entry_of: dict[Request, Entry] = {}
        self._failed: dict[Request, Exception] = {}
        self._frozen = False
        self.on_bound: Callable[[LoRARequest], None] = lambda adapter: None
        """Told, with the digest, whenever an id comes to stand for a content."""
        if scheduler.config.lora:
            scheduler.on_remove.append(self._forget)
            scheduler.metrics.sources.append(self._measure)

    @property
    def pending(self) -> bool:
        """Whether `collect` has anything to do."""
        return self._cache.stale or bool(self._cache.reading or self._failed)

    @property
    def frozen(self) -> bool:
        """While it is, the device's memory may be gone, so no slot may be written."""
        return self._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._cache.stale |= self._frozen and not frozen
        self._frozen = frozen

    def check(self, request: NewRequest) -> None:
        if adapter := request.adapter:
            lora.check_adapter(adapter, self._scheduler.config)
            self._check_binding(adapter)
            if len(self._pins) == self._limits.max_loras and adapter.lora_int_id not in self._pins:
                raise _refusal(adapter, ALL_PINNED)

    def queue(self, request: Request) -> None:
        """Release a new request: now, or once its adapter has a slot."""
        if request.adapter is None:
            self._release(request)
        else:
            entry = self._entry_of[request] = self._entry_for(request.adapter)
            self._cache.enter(entry, request)

    def collect(self, idle: bool) -> Iterator[tuple[Request, BaseException]]:
        """Release the requests whose adapters are ready, and yield those that have failed.

        idle: whether the core has nothing else to do, and so should wait a moment for a read.
        """
        cache = self._cache
        if cache.reading:
            wait = _NAP_SECONDS if idle and not cache.stale else 0.0
            reads = self._executor.call(lora.CollectReads(wait, awake=not self._frozen))
            assert isinstance(reads, lora.Reads)
            for read in reads.finished:
                self._after_read(cache.end_read(read.key, read.error is None), read)
        if cache.stale:
            cache.arrange(self._frozen)
        while self._failed:
            yield self._failed.popitem()

    def call(self, operation: lora.Operation, reply: Reply) -> None:
        """`reply` is called once, now or from a later `collect`."""
        if self._scheduler.config.lora is None:
            raise ConfigError("adapters need an engine with enable_lora=True")
        match operation:
            case lora.AddLoRA(adapter, insist):
                self._add(adapter, insist, reply)
            case lora.RemoveLoRA(lora_id):
                reply(self._remove(lora_id))
            case lora.PinLoRA(lora_id):
                reply(self._pin(lora_id))
            case lora.ListLoRAs():
                bound, cached = self._bound.values(), self._cache.cached
                loaded = [entry.adapter for entry in bound if entry in cached]
                evicted = [entry.adapter for entry in bound if entry not in cached]
                reply(lora.Adapters(loaded, evicted, sorted(self._pins)))

    def _add(self, adapter: LoRARequest, insist: bool, reply: Reply) -> None:
        self._check_binding(adapter)
        if insist and adapter.digest and adapter.lora_int_id not in self._bound:
            self._bound[adapter.lora_int_id] = Entry(next(self._keys), adapter)
            self.on_bound(adapter)
        entry = self._entry_for(adapter)
        if entry in self._cache.cached:
            reply(lora.Added(entry.adapter, new=False))
        else:
            entry.calls.append((adapter, reply))
        self._cache.demand(entry)

    def _remove(self, lora_id: int) -> bool:
        entries = self._unread.pop(lora_id, [])
        if lora_id in self._bound:
            entries.append(self._bound.pop(lora_id))
        for entry in entries:
            self._retire(entry)
        self._pins.discard(lora_id)
        return bool(entries)

    def _pin(self, lora_id: int) -> bool:
        if (entry := self._bound.get(lora_id)) is None:
            raise InvalidRequestError("lora_id", f"there is no adapter {lora_id}; call add_lora")
        pins, slots = self._pins | {lora_id}, self._limits.max_loras
        if len(pins) > slots:
            raise InvalidRequestError("lora_id", f"cannot pin {lora_id}: {ALL_PINNED}")
        others = (e for e in self._cache.entries() if e is not entry and not e.pinned)
        if len(pins) == slots and not entry.pinned and any(e.waiting for e in others):
            problem = "it would take the last slot, which requests for other adapters wait for"
            raise InvalidRequestError("lora_id", f"cannot pin {lora_id} now: {problem}")
        self._pins, entry.pinned = pins, True
        self._cache.demand(entry)
        return True

    def _check_binding(self, adapter: LoRARequest) -> None:
        bound = self._bound.get(adapter.lora_int_id)
        if bound and not adapter.load_inplace and (problem := _conflict(adapter, bound.adapter)):
            raise _refusal(adapter, problem)

    def _entry_for(self, adapter: LoRARequest) -> Entry:
        lora_id, again = adapter.lora_int_id, adapter.load_inplace
        if (bound := self._bound.get(lora_id)) and not again:
            return bound
        unread = self._unread.setdefault(lora_id, [])
        for last in unread[-1:]:
            # A read that has begun may have seen the files before they were rewritten.
            fresh = last.adapter.load_inplace and last.key not in self._cache.reading
            if normpath(last.adapter.path) == normpath(adapter.path) and (fresh or not again):
                return last
        unread.append(Entry(next(self._keys), replace(adapter, digest=None)))
        return unread[-1]

    def _after_read(self, entry: Entry, read: lora.Read) -> None:
        known = entry.adapter.digest
        if read.error:
            self._fail(entry, read.error.message)
        elif known is None:
            entry = self._bind(entry, read.digest)
        elif read.digest != known:
            self._fail(entry, f"its files have changed since it was first read; {_ADVICE}")
            self._cache.evict(entry)
        calls, entry.calls = entry.calls, []
        for _, reply in calls:
            reply(lora.Added(entry.adapter, new=True))

    def _bind(self, entry: Entry, digest: str) -> Entry:
        """Let an id stand for what was just read. Returns the entry that serves it."""
        lora_id, again = entry.adapter.lora_int_id, entry.adapter.load_inplace
        found = replace(entry.adapter, digest=digest, load_inplace=False)
        self._refuse_where(entry, lambda asked: _conflict(asked, found))
        old = None if entry.retired else self._bound.get(lora_id)
        if old and not again and (problem := _conflict(found, old.adapter)):
            self._fail(entry, problem)
        self._strike(entry)
        entry.adapter = found
        superseded = entry.retired or (old and again and old.key > entry.key)
        if superseded or not entry.wanted:
            self._retire(entry)
        elif old and old in self._cache.cached and not _conflict(found, old.adapter):
            old.adapter, old.calls, entry.calls = found, entry.calls, []  # it needs no second slot
            while entry.waiting:
                self._entry_of[request := entry.waiting.popitem()[0]] = old
                self._cache.enter(old, request)
            self._retire(entry)
            self.on_bound(found)
            return old
        else:
            self._bound[lora_id], entry.pinned = entry, lora_id in self._pins
            if old:
                self._retire(old)
            self.on_bound(found)
        return entry

    def _retire(self, entry: Entry) -> None:
        entry.retired, entry.pinned, self._cache.stale = True, False, True

    def _strike(self, entry: Entry) -> None:
        """Take an entry off the list of the unread, if it is there."""
        unread = self._unread.get(entry.adapter.lora_int_id, [])
        if entry in unread:
            unread.remove(entry)
            if not unread:
                del self._unread[entry.adapter.lora_int_id]

    def _fail(self, entry: Entry, problem: str) -> None:
        """Fail all who wait for an entry. If an id stands for it, the next request tries again."""
        self._refuse_where(entry, lambda asked: problem)
        self._strike(entry)
        if entry.pinned:  # or it would be tried for ever
            self._pins.discard(entry.adapter.lora_int_id)
            entry.pinned = False

    def _refuse_where(self, entry: Entry, judge: Callable[[LoRARequest], str | None]) -> None:
        for request in list(entry.waiting):
            if request.adapter and (problem := judge(request.adapter)):
                del entry.waiting[request]
                self._failed[request] = _refusal(request.adapter, problem)
        for asked, reply in list(entry.calls):
            if problem := judge(asked):
                entry.calls.remove((asked, reply))
                reply(_refusal(asked, problem))

    def _forget(self, request: Request) -> None:
        if entry := self._entry_of.pop(request, None):
            self._failed.pop(request, None)
            self._cache.leave(entry, request)
            if not entry.wanted and entry.key not in self._cache.reading:
                self._strike(entry)

    def _measure(self, measures: Measures) -> None:
        """As in vLLM, the labels are the information and the value is the time."""
        running = Counter(self._entry_of.get(run.request) for run in self._scheduler.running)
        waiting = (e for e in self._cache.entries() if e.waiting or e.users > running[e])
        labels = {
            "max_lora": str(self._limits.max_loras),
            "running_lora_adapters": ",".join(sorted({e.adapter.name for e in running if e})),
            "waiting_lora_adapters": ",".join(sorted({e.adapter.name for e in waiting})),
        }
        measures.labelled.append(Labelled("gauge", "lora_requests_info", time.time(), labels))


def _conflict(asked: LoRARequest, actual: LoRARequest) -> str | None:
    if normpath(asked.path) != normpath(actual.path):
        return f"its id stands for {actual.path}, not {asked.path}; {_ADVICE}"
    if asked.digest not in (None, actual.digest):
        return f"its content has changed: the digest is {actual.digest}, not {asked.digest}"
    return None


def _refusal(adapter: LoRARequest, problem: str) -> InvalidRequestError:
    return InvalidRequestError(
        "lora_request", f"adapter {adapter.name!r} (id {adapter.lora_int_id}): {problem}"
    )

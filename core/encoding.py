"""The encoder's share of each step, and the cache of its outputs, which is keyed by content."""

from collections import OrderedDict
from collections.abc import Iterator
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from hotloop.core.addon import Addon
from hotloop.core.batch import Batch
from hotloop.core.metrics import Metrics
from hotloop.core.request import Request, Run
from hotloop.protocol import media
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.media import Encode, Fill, MediaItem
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.metrics import Labelled, Measures
from hotloop.protocol.plan import StepResult


class Encoding(Addon):
    """A step takes on items until their rows reach the budget, so any request can make a start.

    Nothing is held from step to step. Steps run in order, so a row may be given away once its step
    is planned, and an item that was dropped halfway is encoded again. Workers keep no index.
    """

    def __init__(self, config: EngineConfig, metrics: Metrics) -> None:
        assert config.model.media
        self._spec, self._budget = config.model.media, config.max_num_batched_tokens
        self._capacity = config.encoder_rows
        self._held: WeakValueDictionary[bytes, MediaItem] = WeakValueDictionary()
        """Items of the requests in the engine."""
        self._cached: OrderedDict[bytes, np.ndarray] = OrderedDict()
        """Each item's rows, least recently used first."""
        self.clear_cache()
        self._in_step: set[bytes] = set()
        self._step_rows = 0
        """The digests of the items that the step being planned reads, and their rows."""
        self._queries = self._hits = self._encoded = 0
        self._seconds = 0.0
        metrics.sources.append(self._measure)

    def clear_cache(self) -> None:
        self._cached.clear()
        self._free = np.arange(self._capacity, dtype=np.int32)

    def accept(self, source: NewRequest) -> NewRequest:
        """A false digest would give other requests the wrong cache entries.

        Content that is already here is used in place of its copy, so `n` samples are hashed once.
        """
        checked = []
        for item in source.media:
            known = self._held.get(item.digest)
            if known is not None and known.data.shape == item.data.shape:
                item = replace(known, start=item.start)
            elif item.digest != media.digest_of(item):
                raise InvalidRequestError(media.FIELD, "an item's digest is not that of its data")
            self._held[item.digest] = item
            checked.append(item)
        return replace(source, media=checked)

    def begin(self, running: list[Run]) -> None:
        self._in_step, self._step_rows = set(), 0

    def admits(self, request: Request, batch: Batch) -> bool:
        return self._step_rows < self._budget

    def limit_chunk(self, run: Run, count: int) -> int:
        """Stop at the first item that the budget has no room for."""
        used, new = self._step_rows, set()
        for item in _within(run, run.computed, run.computed + count):
            if item.digest not in self._in_step and item.digest not in new:
                if used >= self._budget:
                    return max(item.start - run.computed, 0)
                used += self._spec.rows_of(item)
                new.add(item.digest)
        return count

    def add_chunk(self, run: Run, count: int, batch: Batch) -> None:
        """Have the chunk's items encoded, unless they are cached, and their rows filled in."""
        start, end, entry = run.computed, run.computed + count, len(batch.plan.rows)
        for item in _within(run, start, end):
            if not run.has_begun or item.start >= start:
                self._queries += 1
                self._hits += item.digest in self._cached
            rows = self._rows_of(item, batch)
            if item.length:
                rows = rows[max(start - item.start, 0) : end - item.start]
            batch.plan.fills.append(Fill(entry, max(item.start - start, 0), rows))
        run.has_begun = True

    def settle(self, batch: Batch, result: StepResult) -> None:
        self._seconds += result.encoder_seconds

    def _measure(self, measures: Measures) -> None:
        measures.counters |= {
            "mm_cache_queries": self._queries,
            "mm_cache_hits": self._hits,
            "encoder_items": self._encoded,
        }
        measures.labelled.append(Labelled("counter", "encoder_seconds", self._seconds))

    def _rows_of(self, item: MediaItem, batch: Batch) -> np.ndarray:
        if (rows := self._cached.get(item.digest)) is None:
            needed = self._spec.rows_of(item)
            while len(self._free) < needed:  # the batch's own are the newest, and leave room
                self._free = np.concatenate([self._free, self._cached.popitem(last=False)[1]])
            rows, self._free = self._free[:needed].copy(), self._free[needed:]
            self._cached[item.digest] = rows
            batch.plan.encodes.append(Encode(item, rows))
            self._encoded += 1
        self._cached.move_to_end(item.digest)
        if item.digest not in self._in_step:
            self._in_step.add(item.digest)
            self._step_rows += len(rows)
        return rows


def _within(run: Run, start: int, end: int) -> Iterator[MediaItem]:
    """The items that these tokens read. Audio stands for no token, and is read at the start."""
    for item in run.request.media:
        overlaps = item.start < end and start < item.start + item.length
        if overlaps or (not item.length and not run.has_begun):
            yield item

"""The encoder's share of each step, and the cache of its outputs, which is keyed by content."""

from collections import OrderedDict
from collections.abc import Iterator
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from hotloop.core.batch import Batch
from hotloop.core.request import Run
from hotloop.protocol import media
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.media import Encode, Fill, MediaItem
from hotloop.protocol.metrics import Labelled, Measures


class Encoding:
    """A step takes on items until their rows reach the budget, so any request can make a start.

    Nothing is held from step to step. Steps run in order, so a row may be given away once its step
    is planned, and an item that was dropped halfway is encoded again. Workers keep no index.
    """

    def __init__(self, config: EngineConfig) -> None:
        assert config.model.media
        self._spec, self._budget = config.model.media, config.max_num_batched_tokens
        self._capacity = config.encoder_rows
        self._held: WeakValueDictionary[bytes, MediaItem] = WeakValueDictionary()
        """Items of the requests in the engine."""
        self._cached: OrderedDict[bytes, np.ndarray] = OrderedDict()
        """Each item's rows, least recently used first."""
        self.forget()
        self._queries = self._hits = self._encoded = 0
        self.seconds = 0.0

    def forget(self) -> None:
        self._cached.clear()
        self._free = np.arange(self._capacity, dtype=np.int32)

    def verified(self, items: list[MediaItem]) -> list[MediaItem]:
        """A false digest would give other requests the wrong cache entries.

        Content that is already here is used in place of its copy, so `n` samples are hashed once.
        """
        checked = []
        for item in items:
            known = self._held.get(item.digest)
            if known is not None and known.data.shape == item.data.shape:
                item = replace(known, start=item.start)
            elif item.digest != media.digest_of(item):
                raise InvalidRequestError(media.FIELD, "an item's digest is not that of its data")
            self._held[item.digest] = item
            checked.append(item)
        return checked

    def reach(self, run: Run, count: int, batch: Batch) -> int:
        """How many of the run's next `count` tokens the budget allows. This changes nothing."""
        used, new = batch.media_rows, set()
        for item in _within(run, run.computed, run.computed + count):
            if item.digest not in batch.media and item.digest not in new:
                if used >= self._budget:
                    return max(item.start - run.computed, 0)
                used += self._spec.rows_of(item)
                new.add(item.digest)
        return count

    def add(self, run: Run, count: int, batch: Batch) -> None:
        """Provide for the run's next `count` tokens, which are about to be added to the batch."""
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
        batch.is_closed = batch.media_rows >= self._budget

    def measure(self, measures: Measures) -> None:
        measures.counters |= {
            "mm_cache_queries": self._queries,
            "mm_cache_hits": self._hits,
            "encoder_items": self._encoded,
        }
        measures.labelled.append(Labelled("counter", "encoder_seconds", self.seconds))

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
        if item.digest not in batch.media:
            batch.media.add(item.digest)
            batch.media_rows += len(rows)
        return rows


def _within(run: Run, start: int, end: int) -> Iterator[MediaItem]:
    for item in run.request.media:
        if (item.start < end and start < item.start + item.length) or not (
            item.length or run.has_begun
        ):
            yield item

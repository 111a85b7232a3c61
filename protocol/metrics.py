"""What a core has measured since it started."""

import bisect
from typing import Literal

import msgspec


class Distribution(msgspec.Struct):
    bounds: tuple[float, ...]
    """Each bucket's inclusive upper end. A last bucket takes whatever is larger."""
    counts: list[int] = []
    total: float = 0.0

    def __post_init__(self) -> None:
        self.counts = self.counts or [0] * (len(self.bounds) + 1)

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.total += value * times


class Labelled(msgspec.Struct):
    """A figure of an optional feature."""

    kind: Literal["gauge", "counter"]
    name: str
    value: float
    labels: dict[str, str] = {}


class Measures(msgspec.Struct, tag=True):
    """By the names that they are exported under, less the prefix."""

    num_blocks: int
    gauges: dict[str, float]
    counters: dict[str, int]
    finished: dict[str, int]
    """Sequences, by their finish reason."""
    histograms: dict[str, Distribution]
    labelled: list[Labelled] = []

"""Runs each case at its usual size and at ten times that, and compares what each process spent."""

import ctypes
import gc
import os
import re
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from bench.tiny import cpu_seconds

FACTOR = 10
MARGIN = 1.5
"""For caches that the larger run outgrows, and for the neighbours on a shared machine."""
LEAST_SECONDS, LEAST_BYTES = 0.005, 2 * 2**20
"""A smaller cost cannot be told from noise, and counts as this much."""
RETRIES = 2

Processes = dict[str, psutil.Process]


@dataclass(frozen=True)
class Case:
    name: str
    axis: str
    """What `run`'s argument is."""
    usual: int
    run: Callable[[int], object]
    quadratic: str | None = None
    """The process whose work itself grows with the square of that."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    memory: int
    """The most resident bytes beyond those at the start."""


@dataclass(frozen=True)
class Row:
    case: Case
    process: str
    small: Cost
    large: Cost

    @property
    def work(self) -> int:
        return FACTOR**2 if self.process == self.case.quadratic else FACTOR

    @property
    def slowdown(self) -> float:
        return self.large.seconds / max(self.small.seconds, LEAST_SECONDS)

    @property
    def is_slow(self) -> bool:
        return self.slowdown > MARGIN * self.work

    @property
    def is_large(self) -> bool:
        return self.large.memory > MARGIN * FACTOR * max(self.small.memory, LEAST_BYTES)


def compare(cases: list[Case], processes: Processes) -> list[Row]:
    """All the small runs come first, since they would fit in memory that a large one had freed."""
    for case in cases:
        case.run(max(case.usual // FACTOR, 1))  # imports, and fills caches
    smalls = [_usual_cost(case, processes) for case in cases]
    rows = []
    for case, small in zip(cases, smalls, strict=True):
        large = _cost(case, FACTOR, processes)
        for retries in reversed(range(RETRIES + 1)):
            found = [Row(case, name, small[name], large[name]) for name in processes]
            if not retries or not any(row.is_slow for row in found):
                break
            # Side by side this time, so that both meet the same load.
            small = _with_times(small, _cost(case, 1, processes))
            large = _with_times(large, _cost(case, FACTOR, processes))
        rows += found
    return rows


def _usual_cost(case: Case, processes: Processes) -> dict[str, Cost]:
    """So small a run may fit in freed memory too. In this process, allocations can be counted."""
    costs = _cost(case, 1, processes)
    for name in (name for name, each in processes.items() if each.pid == os.getpid()):
        tracemalloc.start()
        case.run(case.usual)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        costs[name] = Cost(costs[name].seconds, max(costs[name].memory, peak))
    return costs


def _with_times(first: dict[str, Cost], again: dict[str, Cost]) -> dict[str, Cost]:
    return {name: Cost(again[name].seconds, first[name].memory) for name in first}


def _cost(case: Case, factor: int, processes: Processes) -> dict[str, Cost]:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    starts = {}
    for name, process in processes.items():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets its peak
        starts[name] = (cpu_seconds(process), _peak(process))
    case.run(case.usual * factor)
    return {
        name: Cost(cpu_seconds(each) - starts[name][0], max(_peak(each) - starts[name][1], 0))
        for name, each in processes.items()
    }


def _peak(process: psutil.Process) -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(kibibytes)

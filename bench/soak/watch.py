"""Reads the memory and descriptors of a server's processes at rest, and judges their course."""

import itertools
import statistics
from dataclasses import dataclass

import psutil  # type: ignore[import-untyped]

from bench.tiny import CORE, FRONTEND, children

MOST_CREEP, MOST_GROWTH = 2 * 2**20, 8 * 2**20
"""A leak adds bytes in every round. What malloc keeps free moves in rare steps, of some 4 MiB."""


@dataclass(frozen=True)
class Reading:
    requests: int
    """How many had been sent by then."""
    pid: int
    memory: int
    """Resident bytes that no file backs."""
    descriptors: int


@dataclass(frozen=True)
class Course:
    """One process's readings, after its warm-up."""

    name: str
    readings: list[Reading]

    @property
    def memory(self) -> tuple[float, float]:
        """The medians of the first and of the last quarter."""
        values = [each.memory for each in self.readings]
        count = max(len(values) // 4, 1)
        return statistics.median(values[:count]), statistics.median(values[-count:])

    @property
    def creep(self) -> float:
        """What it would have gained if every round had added as much as the median one."""
        rises = [b.memory - a.memory for a, b in itertools.pairwise(self.readings)]
        return statistics.median_low(rises or [0]) * len(rises)

    @property
    def misses(self) -> list[str]:
        (early, late), first = self.memory, self.readings[0]
        most = max(each.descriptors for each in self.readings)
        problems = {
            "was replaced, though nobody killed it": any(r.pid != first.pid for r in self.readings),
            f"crept up by {self.creep / 2**20:.1f} MiB": self.creep > MOST_CREEP,
            f"grew by {(late - early) / 2**20:.1f} MiB": late - early > MOST_GROWTH,
            f"went from {first.descriptors} descriptors to {most}": most > first.descriptors,
        }
        return [f"{self.name} {text}" for text, is_so in problems.items() if is_so]


def processes_of(server: psutil.Process) -> dict[str, psutil.Process]:
    frontends = sorted(children(server, FRONTEND), key=lambda each: each.pid)
    named = {f"frontend {index}": each for index, each in enumerate(frontends)}
    named["supervisor" if frontends else "frontend and supervisor"] = server
    return named | dict(zip(["core"], children(server, CORE), strict=False))


def is_at_rest(server: psutil.Process) -> bool:
    """Whether it has no connection, and no process beside its own, as one that checks grammars."""
    own = processes_of(server).values()
    sockets = (each.status for process in own for each in process.net_connections("tcp"))
    if any(status != psutil.CONN_LISTEN for status in sockets):
        return False
    return len(server.children(recursive=True)) == len(own) - 1


def read(process: psutil.Process, requests: int) -> Reading:
    memory = process.memory_info()
    return Reading(requests, process.pid, memory.rss - memory.shared, process.num_fds())

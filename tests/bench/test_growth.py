"""The growth benchmark runs its cases, and notices a cost that outgrows the work."""

import psutil
import pytest

from bench.growth import measure
from bench.growth.__main__ import GROUPS
from bench.growth.measure import Case


@pytest.mark.parametrize(
    "group", ["parts", *(pytest.param(n, marks=pytest.mark.slow) for n in ("library", "server"))]
)
def test_every_case_runs(group):
    with GROUPS[group](0.01) as (cases, processes):
        for case in cases:
            case.run(case.usual)
        assert all(process.is_running() for process in processes.values())
    assert {case.axis for case in cases} == {"prompts", "prompt_length", "output_length"}


def test_quadratic_time_and_memory_are_misses_unless_the_work_is_quadratic(monkeypatch):
    spent = []
    monkeypatch.setattr(measure.gc, "collect", lambda: 0)  # slow among the test session's objects
    monkeypatch.setattr(measure, "cpu_seconds", lambda process: sum(spent))
    cases = [
        Case("linear", "prompts", 1, spent.append),
        Case("slow", "prompts", 1, lambda n: spent.append(n * n)),
        Case("attention", "prompts", 1, lambda n: spent.append(n * n), quadratic="own"),
        Case("large", "prompts", 1, lambda n: b"x" * (n * n * 2**20)),
    ]
    rows = measure.compare(cases, {"own": psutil.Process()})
    assert [row.case.name for row in rows if row.is_slow] == ["slow"]
    assert [row.case.name for row in rows if row.is_large] == ["large"]

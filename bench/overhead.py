"""What Hotloop costs while it generates nothing: its import, an idle engine, and a crash."""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil  # type: ignore[import-untyped]

from bench import tiny
from bench.hardware import cpu_name
from bench.report import spread, table
from hotloop import LLM, EngineDeadError

_IMPORTS = ("import hotloop", "from hotloop import LLM")


def import_seconds(statement: str) -> float:
    """In a new interpreter, without that interpreter's own start."""
    code = f"from time import perf_counter as now; began = now(); {statement}; print(now() - began)"
    root = Path(__file__).resolve().parents[1]
    return float(subprocess.check_output([sys.executable, "-c", code], cwd=root))


def idle_share(processes: list[psutil.Process], seconds: float) -> float:
    """Of one CPU core, by all of them together."""
    before = sum(map(tiny.cpu_seconds, processes))
    time.sleep(seconds)
    return (sum(map(tiny.cpu_seconds, processes)) - before) / seconds


def seconds_to_notice(llm: LLM, core: psutil.Process) -> float:
    """From killing the core until a call that waits for it raises."""
    core.suspend()
    llm.llm_engine.add_request("waits", [1])
    began = time.perf_counter()
    core.kill()
    with contextlib.suppress(EngineDeadError):
        while True:
            llm.llm_engine.step()
    return time.perf_counter() - began


def measure(model: str, idle_seconds: float) -> list[float]:
    """One sample of each figure, in the units of the table."""
    imported, client = list(map(import_seconds, _IMPORTS)), psutil.Process()
    others = tiny.children(client, tiny.CORE)
    with LLM(model, device="cpu", max_restarts=0) as llm:
        llm.generate([1], use_tqdm=False)
        (core,) = set(tiny.children(client, tiny.CORE)) - set(others)
        time.sleep(0.5)  # torch's threads spin for a moment after their last work
        idle = idle_share([client, core], idle_seconds)
        return [*imported, 100 * idle, 1000 * seconds_to_notice(llm, core)]


def markdown(repeats: int, idle_seconds: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_model(Path(folder), context=64)
        runs = [measure(model, idle_seconds) for _ in range(repeats)]
    package, client, idle, noticed = (spread(list(each)) for each in zip(*runs, strict=True))
    rows = [
        ["`import hotloop`, s", package, "under 0.5"],
        ["`from hotloop import LLM`, which loads the client too, s", client, ""],
        ["An idle engine and its client, % of a core", idle, "under 1"],
        ["From a core's death to the caller's error, ms", noticed, ""],
    ]
    return f"### Overhead on {cpu_name()}\n\n{table(['', 'Measured', 'Target'], rows)}"

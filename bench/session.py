"""One start of one engine, in a process of its own: `python -m bench.session JOB_AS_JSON`.

Whatever this module imports is timed as part of `startup`, so it imports little.
"""

import json
import os
import sys
import time
import traceback
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self, TextIO

from bench import results
from bench.engines import ENGINES
from bench.hardware import Device
from bench.limits import Limits
from bench.results import Figure, Record
from bench.shape import Shape
from bench.trial import Trial
from bench.workloads import WORKLOADS

CAPACITY = "kv_cache"
"""Recorded like a workload, by each engine's first start with the command's own settings."""


@dataclass(frozen=True)
class Job:
    record: Record
    """The fields that all of this start's records share."""
    model: str
    workloads: list[str]
    repeats: int | None
    caches: str
    """The state of the compile caches, which names the figure of a start."""
    out: str
    started_file: str
    """Created at the first token, to tell a crash in a workload from a start that failed."""
    report_capacity: bool
    launched: float = 0.0
    """`time.monotonic()`, which all processes share, just before this one was started."""

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(record=Record(**fields.pop("record")), **fields)


def save(out: Path, record: Record, screen: TextIO) -> None:
    """Append a record to the results, and show it as a line of progress."""
    results.append(out, record)
    if figure := record.figure:
        outcome = f"{figure.name} {figure.median:,.3f} {figure.unit}".strip()
    else:
        outcome = f"FAILED: {record.error}"
    print(f"{record.engine} {record.workload}: {outcome}", file=screen, flush=True)


def package_versions(engine: str) -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for package in (engine, "torch", "triton", "transformers"):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            if version := getattr(sys.modules.get(package), "__version__", None):
                versions[package] = version
    return versions


def measure(job: Job, trial: Trial, screen: TextIO) -> None:
    """Time the first token, then run the workloads for as long as the engine survives."""
    trial.seconds([(128, 1)])
    start = Figure(f"{job.caches} caches", "s", [time.monotonic() - job.launched])
    resolved = trial.engine.describe()
    if caveat := Shape.load(job.model).extra("caveats").get(job.record.engine):
        resolved["caveat"] = caveat
    Path(job.started_file).touch()
    base = replace(job.record, resolved=resolved, versions=package_versions(job.record.engine))

    def report(workload: str, **outcome: Any) -> None:
        save(Path(job.out), replace(base, workload=workload, **outcome), screen)

    if job.report_capacity and "kv_cache_tokens" in resolved:
        report(CAPACITY, figure=Figure("", "tokens", [resolved["kv_cache_tokens"]]))
    for name in job.workloads:
        workload = WORKLOADS[name]
        repeats = job.repeats or workload.repeats
        try:
            for figure in workload.measure(trial, repeats) if workload.measure else [start]:
                report(name, figure=figure)
        except Exception as error:
            traceback.print_exc()
            report(name, error=f"{type(error).__name__}: {error}")
            if not _survived(trial):
                return


def _survived(trial: Trial) -> bool:
    """Whether the engine still serves, with no request left over to disturb the next workload."""
    try:
        return trial.engine.idle() and trial.seconds([(16, 1)]) > 0
    except Exception:
        return False


def main() -> None:
    job = Job.from_json(sys.argv[1])
    # Engines log to standard output, which is kept for figures.
    screen = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    shape, device, settings = (
        Shape.load(job.model),
        Device(**job.record.device),
        job.record.settings,
    )
    engine = ENGINES[job.record.engine](job.model, device.kind, settings)
    try:
        measure(job, Trial(engine, shape.vocab, Limits.of(shape, device, settings)), screen)
    finally:
        engine.close()


if __name__ == "__main__":
    main()

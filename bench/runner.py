"""Runs the planned starts one after another, and records the workloads that a crash cuts short."""

import shutil
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from bench import checkpoint, results
from bench.environment import Environment
from bench.hardware import Device
from bench.plan import Start
from bench.results import Figure, Record
from bench.session import Job, save
from bench.shape import Shape


@dataclass(frozen=True)
class Run:
    """One command's measurements."""

    shape: Shape
    device: Device
    label: str
    repeats: int | None
    out: Path
    cache_dir: Path | None
    peer_path: Path | None
    id: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="microseconds"))

    def measure(self, engine: str, starts: list[Start]) -> None:
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            cache = (self.cache_dir or Path(scratch)) / engine / self.shape.name
            environment = Environment(engine, cache, Path(scratch), self.peer_path)
            broken = []
            for start in starts:
                # Starts are costly, so settings that failed to start are not tried again.
                if start.settings in broken:
                    continue
                if not self._start(environment, start):
                    broken.append(start.settings)

    def records(self) -> list[Record]:
        return [record for record in results.read([self.out]) if record.run == self.id]

    def _start(self, environment: Environment, start: Start) -> bool:
        """Run a start's workloads. False if the engine cannot be started with its settings."""
        record = Record(
            run=self.id,
            shape=self.shape.name,
            label=self.label,
            engine=environment.engine,
            workload="",
            device=asdict(self.device),
            settings=start.settings,
        )
        caches = environment.cache_state(start.settings)
        if caches == "cold" and {"startup", "load"} & set(start.workloads):
            environment.compile_imports()
        with tempfile.TemporaryDirectory(prefix="bench-model-") as folder:
            try:
                model = self._model_folder(start, record, Path(folder))
            except (OSError, ValueError) as error:
                self._fail(record, start.workloads, f"the checkpoint was not written: {error}")
                return False
            job = Job(
                record=record,
                model=str(model),
                workloads=start.workloads,
                repeats=self.repeats,
                caches=caches,
                out=str(self.out),
                started_file=str(environment.scratch / "started"),
                report_capacity=start.report_capacity,
            )
            return self._finish(environment, job)

    def _finish(self, environment: Environment, job: Job) -> bool:
        """Run all the job's workloads, in a new process whenever one kills the engine."""
        while job.workloads:
            status, remaining = self._launch(environment, job)
            if not Path(job.started_file).exists():
                self._fail(job.record, remaining, f"the engine did not start (status {status})")
                return False
            environment.mark_warm(job.record.settings)
            if status and remaining:
                self._fail(job.record, [remaining.pop(0)], f"the process ended (status {status})")
            job = replace(job, workloads=remaining, report_capacity=False)
        return True

    def _launch(self, environment: Environment, job: Job) -> tuple[int, list[str]]:
        """Return the process's exit status, and the workloads that it left unrecorded."""
        seen = len(self.records())
        Path(job.started_file).unlink(missing_ok=True)
        job = replace(job, launched=time.monotonic())
        status = environment.python("-m", "bench.session", job.to_json())
        done = {record.workload for record in self.records()[seen:]}
        return status, [name for name in job.workloads if name not in done]

    def _fail(self, record: Record, workloads: list[str], error: str) -> None:
        for name in workloads:
            save(self.out, replace(record, workload=name, error=error), sys.stdout)

    def _model_folder(self, start: Start, record: Record, folder: Path) -> Path:
        """The shape's own folder, or `folder` once it holds the files that this start reads."""
        if start.settings["skip_tokenizer_init"] and start.settings["load_format"] == "dummy":
            return self.shape.folder
        shutil.copyfile(self.shape.folder / "config.json", folder / "config.json")
        checkpoint.write_tokenizer(self.shape, folder)
        if start.settings["load_format"] != "dummy":
            shards = checkpoint.write_weights(self.shape, folder)
            if "load" in start.workloads:
                checkpoint.evict(shards)
                figure = Figure("plain read", "s", [checkpoint.read_seconds(shards)])
                save(self.out, replace(record, workload="load", figure=figure), sys.stdout)
                checkpoint.evict(shards)
        return folder

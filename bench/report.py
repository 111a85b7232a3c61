"""Saved results as Markdown tables: Hotloop beside its peer, and beside the hardware limit."""

import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from bench.results import EXPERTS, Figure, Record
from bench.workloads import WORKLOADS

OURS = "hotloop"
_ALIKE = 1.05
TITLES = {
    "hotloop": "Hotloop",
    "server": "hotloop serve",
    "vllm": "vLLM",
    "transformers": "transformers",
}


class Setup(NamedTuple):
    """What must be the same for two engines' figures to compare."""

    device: str
    shape: str
    quantization: str
    label: str

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.shape, self.quantization, self.label)))


@dataclass(frozen=True)
class Row:
    workload: str
    figure: str
    by_engine: dict[str, Record]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, (self.workload, self.figure)))

    def measured(self, engine: str) -> Figure | None:
        return self.by_engine[engine].figure if engine in self.by_engine else None

    def speedup(self, peer: str) -> float | None:
        ours, theirs = self.measured(OURS), self.measured(peer)
        return ours.speed_against(theirs.median) if ours and theirs else None


def compare(records: Iterable[Record], pool: bool = False) -> dict[Setup, list[Row]]:
    """Pair up the engines' figures: each from the latest run that has it, or from all if `pool`.

    A labelled variant that no peer ran is compared with the peer's unlabelled figures.
    """
    cells: dict[Setup, dict[tuple[str, str], dict[str, Record]]] = defaultdict(dict)
    for record in sorted(records, key=lambda record: record.run):
        quantization = record.settings.get("quantization") or ""
        grid = cells[Setup(record.device["name"], record.shape, quantization, record.label)]
        _add(grid, record, pool)
    tables = {}
    for setup, grid in cells.items():
        plain = cells.get(setup._replace(label=""), {})
        rows = []
        for key, by_engine in grid.items():
            peers = {name: record for name, record in plain.get(key, {}).items() if name != OURS}
            if by_engine:
                rows.append(Row(*key, peers | by_engine))
        tables[setup] = sorted(rows, key=_position)
    return tables


def _add(grid: dict[tuple[str, str], dict[str, Record]], record: Record, pool: bool) -> None:
    """A failure hides the workload's older figures, and a figure hides its older failure."""
    for (workload, _), by_engine in grid.items():
        old = by_engine.get(record.engine)
        superseded = old and old.run != record.run and (old.error or (record.error and not pool))
        if workload == record.workload and superseded:
            del by_engine[record.engine]
    by_engine = grid.setdefault((record.workload, record.figure.name if record.figure else ""), {})
    old = by_engine.get(record.engine)
    if old and old.figure and (pool or old.run == record.run):
        samples = old.figure.samples + (record.figure.samples if record.figure else [])
        record = replace(
            record if record.figure else old, figure=replace(old.figure, samples=samples)
        )
    by_engine[record.engine] = record


def _position(row: Row) -> tuple[int, str]:
    order = list(WORKLOADS)
    return order.index(row.workload) if row.workload in order else len(order), row.figure


def engines_in(rows: list[Row]) -> list[str]:
    return [engine for engine in TITLES if any(engine in row.by_engine for row in rows)]


def markdown(records: Iterable[Record], pool: bool = False) -> str:
    return "\n\n".join(_section(setup, rows) for setup, rows in compare(records, pool).items())


def _section(setup: Setup, rows: list[Row]) -> str:
    engines = engines_in(rows)
    peers = [engine for engine in engines if engine != OURS and OURS in engines]
    header = [
        "Workload",
        "Unit",
        *(TITLES[engine] for engine in engines),
        *(f"Against {TITLES[peer]}" for peer in peers),
        "Limit",
        *(f"Share of it: {TITLES[engine]}" for engine in engines),
    ]
    body = table(header, [_cells(row, engines, peers) for row in rows])
    return "\n\n".join([f"### {setup.title} on {setup.device}", body, _notes(rows)]).strip()


def _cells(row: Row, engines: list[str], peers: list[str]) -> list[str]:
    figures = [row.measured(engine) for engine in engines]
    first = next(filter(None, figures), None)
    limit = first.limit if first else None
    return [
        row.title,
        first.unit if first else "",
        *(_value(row.by_engine.get(engine)) for engine in engines),
        *(f"{ratio:.2f}x" if (ratio := row.speedup(peer)) else "" for peer in peers),
        number(limit) if limit else "",
        *(f"{figure.speed_against(limit):.0%}" if figure and limit else "" for figure in figures),
    ]


def number(value: float) -> str:
    """Three significant digits, but every digit before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def _value(record: Record | None) -> str:
    if record is None or record.figure is None:
        return "failed" if record else ""
    return spread(record.figure.samples)


def spread(samples: list[float]) -> str:
    """The median, and the range if there is one."""
    median = number(statistics.median(samples))
    if min(samples) == max(samples):
        return median
    return f"{median} ({number(min(samples))} to {number(max(samples))})"


def table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _notes(rows: list[Row]) -> str:
    notes = []
    for record in (record for row in rows for record in row.by_engine.values()):
        if record.versions:
            versions = ", ".join(f"{name} {version}" for name, version in record.versions.items())
            notes.append(f"- {TITLES[record.engine]}: {versions}")
        if caveat := record.resolved.get("caveat"):
            notes.append(f"- {TITLES[record.engine]} is {caveat}")
        if record.error:
            reason = record.error.splitlines()[0]
            notes.append(f"- {TITLES[record.engine]} failed {record.workload}: {reason}")
    for row in rows:
        figures = filter(None, map(row.measured, row.by_engine))
        counts = [figure.median for figure in figures if figure.unit == EXPERTS]
        if counts and max(counts) > _ALIKE * min(counts):
            notes.append(f"- The engines route differently ({row.figure}): speeds do not compare")
    return "\n".join(sorted(set(notes)))

"""Measured figures, and the JSON-lines file that keeps them."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1
EXPERTS = "experts a layer"
"""The unit of a figure that is no speed, but has to be alike for speeds to compare."""


@dataclass(frozen=True)
class Figure:
    """What a workload measured."""

    name: str
    """Empty for the workload's main figure."""
    unit: str
    samples: list[float]
    limit: float | None = None
    """The best value that the hardware allows, in the same unit."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def speed_against(self, other: float) -> float:
        """Above 1 when this figure is better than `other`, whichever way its unit points."""
        more_is_better = "tokens" in self.unit or self.unit == EXPERTS
        return self.median / other if more_is_better else other / self.median


@dataclass(frozen=True, kw_only=True)
class Record:
    """One line of a results file: a figure or an error, with all that it depends on."""

    format: int = FORMAT
    run: str
    """When the command began, in UTC. It tells one command's records from another's."""
    shape: str
    label: str
    engine: str
    workload: str
    figure: Figure | None = None
    error: str | None = None
    device: dict[str, Any]
    settings: dict[str, Any]
    """The arguments given to `LLM`."""
    resolved: dict[str, Any] = field(default_factory=dict)
    """What the engine chose for itself, with its KV cache's capacity as `kv_cache_tokens`.

    A `caveat` is to be stated beside its figures."""
    versions: dict[str, str] = field(default_factory=dict)


def append(path: Path, record: Record) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(record)) + "\n")


def read(paths: Iterable[Path]) -> list[Record]:
    return [
        _parse(line, f"{path}, line {number}")
        for path in paths
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if line.strip()
    ]


def _parse(line: str, place: str) -> Record:
    try:
        fields = json.loads(line)
        if fields["format"] != FORMAT:
            raise ValueError(f"it has format {fields['format']}, and this code reads {FORMAT}")
        figure = fields.pop("figure")
        return Record(**fields, figure=figure and Figure(**figure))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{place} is not a benchmark result: {error}") from None

"""The README's chart: Hotloop's speed as a multiple of its peer's, losses included."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.report import OURS, TITLES, Row, Setup, compare, engines_in
from bench.results import Record
from bench.workloads import WORKLOADS

WIN, LOSS, INK = "#1f6fb2", "#d9730d", "#24292f"


@dataclass(frozen=True)
class Panel:
    setup: Setup
    peer: str
    """Its name and version."""
    speedups: dict[str, float]


def panels(records: Iterable[Record], label: str, pool: bool) -> list[Panel]:
    """One for each setup and peer, fullest first, with the main figures and the start times."""
    found = []
    for setup, rows in compare(records, pool).items():
        for peer in engines_in(rows) if setup.label == label else ():
            shown = [row for row in rows if peer != OURS and _headline(row) and row.speedup(peer)]
            if shown:
                version = shown[0].by_engine[peer].versions.get(peer, "")
                speedups = {row.title: row.speedup(peer) or 0.0 for row in shown}
                found.append(Panel(setup, f"{TITLES[peer]} {version}".strip(), speedups))
    return sorted(found, key=lambda panel: -len(panel.speedups))


def _headline(row: Row) -> bool:
    return row.workload in WORKLOADS and (not row.figure or row.workload == "startup")


def draw(records: Iterable[Record], out: Path, label: str = "", pool: bool = False) -> None:
    """The file's suffix picks its format."""
    import matplotlib
    from matplotlib.figure import Figure

    if not (shown := panels(records, label, pool)):
        raise ValueError(f"no workload was measured for Hotloop and a peer with label {label!r}")
    titles = list(dict.fromkeys(title for panel in shown for title in panel.speedups))
    # A fixed salt and no date, so that the same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "hotloop", "font.size": 9, "text.color": INK}):
        size = (1.6 + 2.5 * max(len(shown), 2), 1.3 + 0.3 * len(titles))
        figure = Figure(figsize=size, layout="constrained")
        grid = figure.subplots(1, len(shown), sharex=True, sharey=True, squeeze=False)[0]
        for axes, panel in zip(grid, shown, strict=True):
            _draw_panel(axes, panel, titles)
        grid[0].set_yticks(range(len(titles)), titles)
        grid[0].set_ylim(len(titles) - 0.4, -0.6)
        grid[0].set_xlim(0, 1.25 * max(1.0, *(max(p.speedups.values()) for p in shown)))
        figure.suptitle("Hotloop's speed as a multiple of its peer's", fontweight="bold")
        out.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(out, dpi=150, metadata={"Date": None} if out.suffix == ".svg" else None)


def _draw_panel(axes: Any, panel: Panel, titles: list[str]) -> None:
    values = list(panel.speedups.values())
    bars = axes.barh(
        [titles.index(title) for title in panel.speedups],
        values,
        height=0.66,
        color=[WIN if value >= 1 else LOSS for value in values],
    )
    for bar, value in zip(bars, values, strict=True):
        # Right of the line at 1, which a short bar's label would otherwise cross.
        place = (max(value, 1), bar.get_center()[1])
        axes.annotate(f"{value:.2f}x", place, (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_xticks([1], [panel.peer])
    axes.set_title(f"{panel.setup.title}\n{panel.setup.device}", fontsize=9, loc="left")
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom", "left"]].set_visible(False)

"""Show that time and memory grow no faster than the work. Exits with 1 if either does."""

import argparse
import os
import sys

from bench import tiny
from bench.growth import engines, parts
from bench.growth.measure import FACTOR, Row, compare
from bench.report import table

GROUPS = {"library": engines.library, "server": engines.server, "parts": parts.parts}

_HEADER = ["Case", "Grows", "From", "Process", "CPU s", f"At {FACTOR}x", "Ratio", "Work"]
_HEADER += ["MiB", f"At {FACTOR}x", "Miss"]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m bench.growth", description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the usual sizes")
    options = parser.parse_args(argv)
    if not 0 < options.scale <= 4:
        parser.error(f"--scale must be above 0 and at most 4, got {options.scale}")
    os.environ.update(tiny.ONE_THREAD)
    misses = 0
    for name in options.groups:
        with GROUPS[name](options.scale) as (cases, processes):
            rows = compare(cases, processes)
        misses += sum(row.is_slow or row.is_large for row in rows)
        print(f"### {name}\n\n{table(_HEADER, list(map(_cells, rows)))}\n", flush=True)
    print(f"{tiny.spent()}\n{misses} misses")
    return int(bool(misses))


def _cells(row: Row) -> list[str]:
    cells = [row.case.name, row.case.axis.replace("_", " "), f"{row.case.usual:,}", row.process]
    cells += [f"{cost.seconds:.3f}" for cost in (row.small, row.large)]
    cells += [f"{row.slowdown:.1f}", str(row.work)]
    cells += [f"{cost.memory / 2**20:.1f}" for cost in (row.small, row.large)]
    return [*cells, " ".join(["time"] * row.is_slow + ["memory"] * row.is_large)]


if __name__ == "__main__":
    sys.exit(main())

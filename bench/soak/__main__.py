"""Soak a server in requests, disconnects, bad input and kills. Exits with 1 on any miss."""

import argparse
import sys
import tempfile
from pathlib import Path

import uvloop

from bench import tiny
from bench.report import table
from bench.soak.callers import Callers
from bench.soak.run import Soak
from bench.soak.traffic import CONTEXT

# Fewer rows than there are callers, and too few blocks for the rows: requests wait, cached
# prefixes are evicted, and running requests are preempted.
ENGINE = {"device": "cpu", "dtype": "float32", "max_num_seqs": 96, "max_restarts": 10**6}
ENGINE |= {"block_size": 16, "num_gpu_blocks_override": CONTEXT // 16 + 32}
_SHOWN = 20


def main(argv: list[str] | None = None) -> int:
    options = _parse(argv)
    flags = ENGINE | {"api_server_count": options.frontends}
    with (
        tempfile.TemporaryDirectory() as folder,
        tiny.serving(tiny.write_model(Path(folder), CONTEXT), flags) as server,
    ):
        callers = Callers(server.url, options.pool, options.seed)
        soak = Soak(server, callers, options.requests, options.rounds)
        try:
            uvloop.run(soak.run(options.outages))
        except BaseException:
            print(server.log.read_text()[-4000:], *callers.lost[:_SHOWN], sep="\n", file=sys.stderr)
            raise
        _, found, rest = server.log.read_text().partition("Traceback")
    misses = callers.lost + soak.misses + [text for c in soak.courses() for text in c.misses]
    misses += [f"the server logged a {found}{rest[:2000]}"] if found else []
    print(_figures(soak, callers))
    for miss in misses[:_SHOWN]:
        print("MISS:", miss)
    print(f"{len(misses)} misses")
    return int(bool(misses))


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=40, help="each ends with a reading")
    parser.add_argument("--outages", type=int, default=6, help="each is one kill or two")
    parser.add_argument("--pool", type=int, default=1000, help="distinct good requests")
    parser.add_argument(
        "--frontends", type=int, default=2, help="1 shares the supervisor's process"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    if min(options.rounds, options.pool, options.frontends) < 1 or options.outages < 0:
        parser.error("--rounds, --pool and --frontends must be positive, and --outages at least 0")
    if options.requests < (least := max(options.rounds, 10 * options.outages)):
        parser.error(f"so many rounds and outages need {least} requests, got {options.requests}")
    return options


def _figures(soak: Soak, callers: Callers) -> str:
    rows = []
    for course in soak.courses():
        first, last = course.readings[0], course.readings[-1]
        row = [course.name, f"{first.requests:,} to {last.requests:,}"]
        row += [f"{memory / 2**20:.1f}" for memory in course.memory]
        rows.append([*row, str(first.descriptors), str(last.descriptors)])
    header = ["Process", "Requests", "Early MiB", "Late MiB", "First descriptors", "Last"]
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(callers.ended.items()))
    return (
        f"{callers.ended.total():,} requests ended as they should ({kinds}), "
        f"and {len(callers.lost):,} were lost.\n"
        f"{soak.kills} kills interrupted {soak.interrupted:,} requests. The last core generated "
        f"{soak.totals['generation_tokens_total']:,.0f} tokens, "
        f"with {soak.totals['num_preemptions_total']:,.0f} preemptions.\n"
        f"{tiny.spent()}\n\n{table(header, rows)}\n"
    )


if __name__ == "__main__":
    sys.exit(main())

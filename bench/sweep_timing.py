"""Timing for the tile sweeps."""

import math
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch

from hotloop.worker.graphs import Graphs


def microseconds(function: Callable[[], object], replays: int = 5) -> float:
    """The median time of a graph of `function`; infinite if it cannot run."""
    try:
        function()
    except Exception as error:  # a candidate may not compile, or not fit shared memory
        print(str(error)[-120:], file=sys.stderr)
        return math.inf
    graphs = Graphs()
    graphs.capture({"timed": function})
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    for mark in marks:
        graphs.replay("timed")
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(replays)) * 1000


def ranking(times: dict[Any, float], most: int) -> str:
    best = sorted(times, key=times.__getitem__)[:most]
    return "  ".join(f"{brief(key)}={times[key]:.1f}" for key in best)


def brief(tiles: Any) -> str:
    if not isinstance(tiles, tuple):
        return "cuBLAS" if tiles is None else str(tiles)
    kind = type(tiles).__name__.removesuffix("Tiles").removesuffix("Attention").lower()
    return f"{kind}({','.join(str(int(value)) for value in tiles)})"

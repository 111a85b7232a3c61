"""CUDA graphs, captured from ordinary functions and replayed by key."""

from collections.abc import Callable, Hashable

import torch


class Graphs:
    """They share one memory pool, so a graph's results must go to memory from outside it."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def capture(self, functions: dict[Hashable, Callable[[], object]]) -> None:
        """Capture in order. With the largest first, the rest fit in the memory that it took."""
        pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for key, function in functions.items():
                graph = torch.cuda.CUDAGraph()
                # Not torch.cuda.graph, which synchronizes and empties the allocator every time.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    function()
                finally:
                    graph.capture_end()
                self._graphs[key] = graph

    def replay(self, key: Hashable) -> bool:
        """False if there is no such graph."""
        if graph := self._graphs.get(key):
            graph.replay()
        return graph is not None

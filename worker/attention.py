"""Attention backends: each prepares one KV group's share of a step, once for all its layers."""

from typing import Protocol

import numpy as np
from torch import Tensor

from hotloop.kernels.attention import attend_triton
from hotloop.kernels.attention_cpu import attend_singles, suits
from hotloop.kernels.attention_torch import attend_torch, pad_batches
from hotloop.kernels.attention_work import Entries, HeadLayout, WorkPlanner
from hotloop.kernels.runtime import round_up
from hotloop.protocol.config import EngineConfig
from hotloop.worker.batch import Attend
from hotloop.worker.tables import Tables

Grid = tuple[int, ...]
"""All that a backend's launches depend on, and so part of what identifies a CUDA graph."""

# Unused items cost time too, so a graph that has room for prefills has room for only so many
# requests. A batch with more is long enough to hide an eager launch.
_DECODES_BESIDE_PREFILLS = 256
_PREFILLS_IN_A_GRAPH = 16


def has_graph(requests: int, prefills: int) -> bool:
    """Whether every such batch fits a graph, if one has enough tokens."""
    is_few = requests <= _DECODES_BESIDE_PREFILLS and prefills <= _PREFILLS_IN_A_GRAPH
    return is_few or not prefills


class AttentionBackend(Protocol):
    least_grid: Grid
    """The smallest grid that launches every kernel of the backend."""

    def graph_grids(self, tokens: int) -> list[Grid]:
        """The grids to capture graphs for, at one padded batch size."""

    def stage(self, entries: Entries, graph_tokens: int | None, mixed: bool = False) -> Grid:
        """Queue a step's table writes. Choose one of `graph_grids(graph_tokens)` if one fits.

        mixed: choose only the one with room for prefills.
        """

    def bind(self, grid: Grid, positions: Tensor) -> Attend:
        """The attention of the staged step, once its writes and positions are on the device."""


class TorchAttention:
    least_grid: Grid = ()

    def __init__(self, layout: HeadLayout, block_table: Tensor) -> None:
        self._layout, self._block_table = layout, block_table

    def graph_grids(self, tokens: int) -> list[Grid]:
        return []

    def stage(self, entries: Entries, graph_tokens: int | None, mixed: bool = False) -> Grid:
        self._entries = entries
        return ()

    def bind(self, grid: Grid, positions: Tensor) -> Attend:
        entries, table, layout = self._entries, self._block_table, self._layout
        in_place = suits(entries, layout) & table.is_cpu
        gathered = pad_batches(entries.take(~in_place), table, positions, layout)
        singles = attend_singles(entries.take(in_place), table, positions, layout)

        def attend(queries: Tensor, cache: Tensor, out: Tensor, scale: float, cap: float) -> None:
            if gathered:
                attend_torch(queries, cache, out, gathered, scale, cap)
            for single in singles:
                single(queries, cache, out, scale, cap)

        return attend


class TritonAttention:
    """Its grid is the length of the narrow and of the wide work list."""

    least_grid: Grid = (1, 1)

    def __init__(
        self,
        planner: WorkPlanner,
        block_table: Tensor,
        tables: Tables,
        lists: Tensor,
        config: EngineConfig,
    ) -> None:
        self._planner, self._block_table, self._tables = planner, block_table, tables
        self._narrow, self._wide = lists
        self._scratch = planner.scratch(lists.device)
        self._grids = {size: self._choose_grids(size, config) for size in config.graph_sizes}

    def _choose_grids(self, tokens: int, config: EngineConfig) -> list[Grid]:
        """One for decodes and then one with room for prefills, if this size has a use for both."""
        planner, requests = self._planner, min(tokens, config.max_num_seqs)
        decode = (planner.most_narrow(tokens, requests), 0)
        wide = planner.most_wide(tokens, min(requests, _PREFILLS_IN_A_GRAPH))
        if not wide:
            return [decode]
        mixed = (planner.most_narrow(tokens, min(requests, _DECODES_BESIDE_PREFILLS)), wide)
        largest_decode = config.max_num_seqs * planner.decode
        if any(largest_decode <= size < tokens for size in config.graph_sizes):
            return [mixed]
        return [decode, mixed]

    @staticmethod
    def lists_shape(planner: WorkPlanner, config: EngineConfig) -> tuple[int, ...]:
        bounds = (config.max_num_batched_tokens, config.max_num_seqs)
        most = max(planner.most_narrow(*bounds), planner.most_wide(*bounds))
        return 2, round_up(most, 16), planner.fields

    def graph_grids(self, tokens: int) -> list[Grid]:
        return self._grids[tokens]

    def stage(self, entries: Entries, graph_tokens: int | None, mixed: bool = False) -> Grid:
        narrow, wide = self._planner.plan(entries)
        grids = self._grids[graph_tokens] if graph_tokens else []
        if mixed:
            grids = grids[-1:]
        fitting = (grid for grid in grids if len(narrow) <= grid[0] and len(wide) <= grid[1])
        grid = next(fitting, (len(narrow), len(wide)))
        for table, items, length in ((self._narrow, narrow, grid[0]), (self._wide, wide, grid[1])):
            if length:
                padded = np.zeros((length, self._planner.fields), np.int32)
                padded[: len(items)] = items
                self._tables.write(table, (), padded)
        self.staged = grid
        return grid

    def bind(self, grid: Grid, positions: Tensor, block_table: Tensor | None = None) -> Attend:
        planner, table = self._planner, self._block_table if block_table is None else block_table
        launches = [
            (self._narrow[: grid[0]], planner.narrow, self._scratch),
            (self._wide[: grid[1]], planner.wide, None),
        ]
        launches = [launch for launch in launches if len(launch[0])]

        def attend(queries: Tensor, cache: Tensor, out: Tensor, scale: float, cap: float) -> None:
            for items, tiles, scratch in launches:
                work = (table, positions, items, scale, tiles, scratch)
                attend_triton(queries, cache, out, *work, planner.layout.window, cap)

        return attend


class SameWork:
    """For a group like an earlier one. Work lists name no blocks, so it uses that one's."""

    least_grid = TritonAttention.least_grid

    def __init__(self, earlier: TritonAttention, block_table: Tensor) -> None:
        self._earlier, self._block_table = earlier, block_table

    def graph_grids(self, tokens: int) -> list[Grid]:
        return self._earlier.graph_grids(tokens)

    def stage(self, entries: Entries, graph_tokens: int | None, mixed: bool = False) -> Grid:
        return self._earlier.staged

    def bind(self, grid: Grid, positions: Tensor) -> Attend:
        return self._earlier.bind(grid, positions, self._block_table)

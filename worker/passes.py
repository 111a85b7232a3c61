"""Lays out the tokens and the attention work of one forward pass, a model's or a drafter's."""

import bisect
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels import runtime
from hotloop.kernels.attention_work import Entries, HeadLayout, WorkPlanner
from hotloop.kernels.inputs import TokenInputs, prepare
from hotloop.kernels.operands import FP8
from hotloop.kernels.row_state import RowState
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import Pace
from hotloop.worker.attention import (
    AttentionBackend,
    Grid,
    SameWork,
    TorchAttention,
    TritonAttention,
    has_graph,
)
from hotloop.worker.batch import Batch
from hotloop.worker.device import model_dtype
from hotloop.worker.kv_cache import KVCache
from hotloop.worker.models.base import Shape
from hotloop.worker.tables import Tables


class BatchSize(NamedTuple):
    """All that a forward pass's launches depend on. A CUDA graph serves one of these."""

    tokens: int
    """With padding."""
    grids: tuple[Grid, ...]


def head_layouts(config: EngineConfig, shape: Shape) -> list[HeadLayout]:
    """For each KV group."""
    dtype = model_dtype(config)
    types = (dtype, dtype if config.kv_cache_dtype == "auto" else FP8)
    heads = (shape.heads, shape.kv_heads, shape.head_size)
    return [
        HeadLayout(*heads, group.block_size, *types, group.window, group.causal, group.keys)
        for group in config.kv_groups
    ]


class Pass:
    """Every tensor that it hands out starts at a fixed address, so graphs can be replayed."""

    def __init__(
        self,
        config: EngineConfig,
        layouts: list[HeadLayout],
        device: torch.device,
        shapes: dict[str, tuple[int, ...]],
        decode: int,
        block_tables: Tensor | None = None,
    ) -> None:
        """shapes: further tables to share the upload, with "block_tables" unless they are given.

        decode: the most tokens of a request that is not in its prefill.
        """
        self._graph_sizes = config.graph_sizes
        tokens = runtime.round_up(config.max_num_batched_tokens, 16)
        shapes = shapes | {
            "entries": (config.max_num_seqs + 1, 3),
            "ids": (tokens,),
            "positions": (tokens,),
            "slots": (len(config.kv_groups), tokens),
        }
        target, fixed = runtime.target_of(device), config.batch_invariant
        # Of the groups that have one layout, only the first plans its work.
        planners = {
            layouts.index(x): WorkPlanner(x, target, fixed, decode) for x in layouts if target
        }
        for group, planner in planners.items():
            shapes[f"work {group}"] = TritonAttention.lists_shape(planner, config)
        tables = self.tables = Tables(shapes, device)

        self.tokens = TokenInputs(*(tables[name] for name in TokenInputs._fields))
        self.entries = tables["entries"][:0]
        """As `prepare` takes them. The last one is padding."""
        sizes = [group.block_size for group in config.kv_groups]
        self._block_sizes = torch.tensor(sizes, device=device).int()
        blocks = tables["block_tables"] if block_tables is None else block_tables
        self.backends: list[AttentionBackend] = []
        """One for each KV group."""
        planning: dict[int, TritonAttention] = {}
        for group, layout in enumerate(layouts):
            if not target:
                self.backends.append(TorchAttention(layout, blocks[group]))
            elif group in planners:
                planner, lists = planners[group], tables[f"work {group}"]
                planning[group] = TritonAttention(planner, blocks[group], tables, lists, config)
                self.backends.append(planning[group])
            else:
                self.backends.append(SameWork(planning[layouts.index(layout)], blocks[group]))

    def graph_size(self, count: int) -> int | None:
        """The size that a batch of `count` is padded to, if a graph is large enough."""
        index = bisect.bisect_left(self._graph_sizes, count)
        return self._graph_sizes[index] if index < len(self._graph_sizes) else None

    def graph_batches(self) -> list[BatchSize]:
        """The largest first."""
        batches = []
        for tokens in self._graph_sizes:
            choices = [backend.graph_grids(tokens) for backend in self.backends]
            grids = zip(*choices, strict=True) if choices else [()]
            batches += [BatchSize(tokens, each) for each in grids]
        return batches[::-1]

    def least_size(self, tokens: int) -> BatchSize:
        """One that launches every kernel."""
        return BatchSize(tokens, tuple(backend.least_grid for backend in self.backends))

    def shared_graph_size(self, pace: Pace) -> int | None:
        """The size of the graph that every replica replays, if they do."""
        fits = not pace.eager and has_graph(pace.requests, pace.prefills)
        return self.graph_size(pace.tokens) if fits else None

    def lay_out(
        self, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray, pace: Pace | None = None
    ) -> BatchSize:
        """Queue the table writes for a batch. The arrays are those of `Entries`."""
        firsts = counts.cumsum() - counts
        real, count = int(counts.sum()), len(rows)
        padded = self.shared_graph_size(pace) if pace else self.graph_size(real)
        tokens = padded or real or 1
        # For each entry its row, its first token in the batch and its count, and then the padding.
        layout = np.empty((count + 1, 3), np.int32)
        layout[:count, 0], layout[:count, 1], layout[:count, 2] = rows, firsts, counts
        layout[count] = (-1, real, tokens - real)
        self.entries = self.tables["entries"][: count + 1]
        self.tables.write(self.entries, (), layout)
        entries, mixed = Entries(rows, starts, counts, firsts), bool(pace and pace.prefills)
        return BatchSize(tokens, tuple(b.stage(entries, padded, mixed) for b in self.backends))

    def build(self, state: RowState, lag: int = 0) -> None:
        """Once the writes are flushed, take the batch's tokens from their rows."""
        prepare(state, self._block_sizes, self.entries, self.tokens, lag)

    def batch(self, size: BatchSize, cache: KVCache) -> Batch:
        ids, positions, slots = (table[..., : size.tokens] for table in self.tokens)
        attention = [
            b.bind(grid, positions) for b, grid in zip(self.backends, size.grids, strict=True)
        ]
        return Batch(ids, positions, list(slots), attention, cache)

"""Turns a step's plan into a model's batch, with one upload and without waiting for the device."""

import bisect
from typing import NamedTuple

import numpy as np
import torch

from hotloop.kernels import runtime
from hotloop.kernels.attention_work import Entries, HeadLayout, WorkPlanner
from hotloop.kernels.inputs import TokenInputs, prepare
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import StepPlan
from hotloop.worker.attention import AttentionBackend, Grid, TorchAttention, TritonAttention
from hotloop.worker.batch import Batch
from hotloop.worker.kv_cache import KVCache
from hotloop.worker.rows import Rows, row_shapes
from hotloop.worker.tables import Tables


class BatchSize(NamedTuple):
    """All that a forward pass's launches depend on. A CUDA graph serves one of these."""

    tokens: int
    """With padding."""
    grids: tuple[Grid, ...]


class Inputs:
    """Every tensor that it hands out starts at a fixed address, so graphs can be replayed."""

    def __init__(
        self, config: EngineConfig, layouts: list[HeadLayout], device: torch.device
    ) -> None:
        self._graph_sizes = config.graph_sizes
        self.max_sampled = self.graph_size(config.max_num_seqs) or config.max_num_seqs
        tokens = -(-config.max_num_batched_tokens // 16) * 16
        shapes = row_shapes(config) | {
            "entries": (config.max_num_seqs + 1, 3),
            "ids": (tokens,),
            "positions": (tokens,),
            "slots": (len(layouts), tokens),
            "sampled_tokens": (self.max_sampled,),
            "sampled_rows": (self.max_sampled,),
        }
        target = runtime.target_of(device)
        planners = [WorkPlanner(x, target, config.batch_invariant) for x in layouts if target]
        for group, planner in enumerate(planners):
            shapes[f"work {group}"] = TritonAttention.lists_shape(planner, config)
        tables = self.tables = Tables(shapes, device)

        self.rows = Rows(config, tables)
        self.sampled_tokens = tables["sampled_tokens"]
        """Where in the batch the tokens are whose logits are sampled from."""
        self.sampled_rows = tables["sampled_rows"]
        self._tokens = TokenInputs(*(tables[name] for name in TokenInputs._fields))
        self._block_sizes = torch.tensor([x.block_size for x in layouts], device=device).int()
        self.backends: list[AttentionBackend] = [
            TritonAttention(planners[group], block_table, tables, tables[f"work {group}"], config)
            if target
            else TorchAttention(layouts[group], block_table)
            for group, block_table in enumerate(self.rows.state.block_tables)
        ]

    def graph_size(self, count: int) -> int | None:
        """The size that a batch of `count` is padded to, if a graph is large enough."""
        index = bisect.bisect_left(self._graph_sizes, count)
        return self._graph_sizes[index] if index < len(self._graph_sizes) else None

    def graph_batches(self) -> list[BatchSize]:
        return [
            BatchSize(tokens, grids)
            for tokens in self._graph_sizes
            for grids in zip(
                *(backend.graph_grids(tokens) for backend in self.backends), strict=True
            )
        ]

    def stage(self, plan: StepPlan) -> BatchSize:
        """Bring the device's state up to date, and build the step's tokens there."""
        tables, count = self.tables, len(plan.rows)
        rows, starts, counts = np.array((plan.rows, plan.starts, plan.counts), dtype=np.int32)
        ends = counts.cumsum()
        entries = Entries(rows, starts, counts, ends - counts)
        real = int(ends[-1])
        padded = self.graph_size(real)
        tokens = padded or real

        self.rows.update(plan)
        layout = np.empty((count + 1, 3), np.int32)
        layout[:count, 0], layout[:count, 1], layout[:count, 2] = rows, entries.firsts, counts
        layout[count] = (-1, real, tokens - real)
        tables.write(tables["entries"], (), layout)

        sampled = np.array(plan.sampled, dtype=np.intp)
        picks = np.zeros((2, min(tokens, self.max_sampled)), np.int32)
        picks[1] = self.rows.spare
        picks[0, : len(sampled)], picks[1, : len(sampled)] = ends[sampled] - 1, rows[sampled]
        tables.write(self.sampled_tokens, (), picks[0])
        tables.write(self.sampled_rows, (), picks[1])

        grids = tuple(backend.stage(entries, padded) for backend in self.backends)
        tables.flush()
        prepare(self.rows.state, self._block_sizes, tables["entries"][: count + 1], self._tokens)
        return BatchSize(tokens, grids)

    def batch(self, size: BatchSize, cache: KVCache) -> Batch:
        ids, positions, slots = (table[..., : size.tokens] for table in self._tokens)
        attention = [
            b.bind(grid, positions) for b, grid in zip(self.backends, size.grids, strict=True)
        ]
        return Batch(ids, positions, list(slots), attention, cache)

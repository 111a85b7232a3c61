"""Turns a step's plan into a model's batch, with one upload and without waiting for the device."""

import numpy as np
import torch

from hotloop.kernels.attention_work import HeadLayout
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import StepPlan
from hotloop.worker.passes import BatchSize, Pass
from hotloop.worker.rows import Rows, row_shapes

_OF_DRAWS = ("sampled_tokens", "sampled_rows", "behind", "proposers")


class Inputs(Pass):
    def __init__(
        self, config: EngineConfig, layouts: list[HeadLayout], device: torch.device
    ) -> None:
        decode = 1 + config.most_drafts
        draws = min(config.max_num_seqs * decode, config.max_num_batched_tokens)
        self.max_sampled = min((x for x in config.graph_sizes if x >= draws), default=draws)
        shapes = row_shapes(config) | dict.fromkeys(_OF_DRAWS, (self.max_sampled,))
        super().__init__(config, layouts, device, shapes, decode)
        self.rows = Rows(config, self.tables)
        self.sampled_tokens = self.tables["sampled_tokens"]
        """Where in the batch the tokens are whose logits are sampled from."""
        self.sampled_rows = self.tables["sampled_rows"]
        self.behind = self.tables["behind"] if config.speculation else None
        self.proposers = self.tables["proposers"]
        """The rows of `plan.proposing`."""

    def stage(self, plan: StepPlan) -> BatchSize:
        """Bring the device's state up to date, and build the step's tokens there."""
        rows, starts, counts = np.array((plan.rows, plan.starts, plan.counts), dtype=np.int32)
        self.rows.update(plan)
        size, write = self.lay_out(rows, starts, counts, plan.pace), self.tables.write

        sampled, count = np.array(plan.sampled, dtype=np.intp), len(plan.sampled)
        picks = np.zeros((4, min(size.tokens, self.max_sampled)), np.int32)
        picks[1::2] = self.rows.spare
        picks[0, :count], picks[1, :count] = counts.cumsum()[sampled] - 1, rows[sampled]
        if self.behind is not None:
            picks[2, : len(plan.behind)] = plan.behind
            picks[3, : len(plan.proposing)] = rows[plan.proposing]
            picks[0] -= picks[2]
            write(self.behind, (), picks[2])
            write(self.proposers, (), picks[3])
        write(self.sampled_tokens, (), picks[0])
        write(self.sampled_rows, (), picks[1])
        self.tables.flush()
        self.build(self.rows.state)
        return size

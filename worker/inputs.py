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
    """The model's own pass, with the requests' rows and the tables of what is drawn."""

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
        """The row of each of them."""
        self.behind = self.tables["behind"] if config.speculation else None
        """As in `StepPlan`."""
        self.proposers = self.tables["proposers"]
        """The rows of `plan.proposing`."""

    def stage(self, plan: StepPlan) -> BatchSize:
        """Bring the device's state up to date, and build the step's tokens there."""
        rows, starts, counts = np.array((plan.rows, plan.starts, plan.counts), dtype=np.int32)
        self.rows.update(plan)
        size = self.lay_out(rows, starts, counts, plan.pace)
        self._lay_out_draws(plan, rows, counts, min(size.tokens, self.max_sampled))
        self.tables.flush()
        self.build(self.rows.state)
        return size

    def _lay_out_draws(
        self, plan: StepPlan, rows: np.ndarray, counts: np.ndarray, padded: int
    ) -> None:
        """Queue the writes that say, for each draw, which token it follows and whose row it is."""
        entries = np.array(plan.sampled, dtype=np.intp)
        tokens, owners = np.zeros(padded, np.int32), np.empty(padded, np.int32)
        tokens[: len(entries)] = counts.cumsum()[entries] - 1  # each entry's last
        owners[: len(entries)], owners[len(entries) :] = rows[entries], self.rows.spare
        if self.behind is not None:  # an entry with drafts draws after each of its last tokens
            behind, proposers = np.zeros(padded, np.int32), np.full_like(owners, self.rows.spare)
            behind[: len(plan.behind)] = plan.behind
            proposers[: len(plan.proposing)] = rows[plan.proposing]
            tokens -= behind
            self.tables.write(self.behind, (), behind)
            self.tables.write(self.proposers, (), proposers)
        self.tables.write(self.sampled_tokens, (), tokens)
        self.tables.write(self.sampled_rows, (), owners)

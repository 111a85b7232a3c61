"""Tells a step which tokens are rows of an image, and where M-RoPE places each token."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotloop.protocol.plan import Join, StepPlan
from hotloop.worker.batch import Batch, ImageInputs
from hotloop.worker.media.encoder import Encoder
from hotloop.worker.tables import Tables

if TYPE_CHECKING:
    from hotloop.worker.runner import Runner

_TEXT = (-1, 0, 0, 0)
"""A token's row of the encoder's cache, and its three positions less its plain one."""
# Not cuDNN's, which builds a kernel for each new shape.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ImageEncoder(Encoder):
    """Graphs read its table, so every batch replays as it would without images."""

    rows_at_once = 1024

    def __init__(self, runner: "Runner", spatial: bool) -> None:
        """spatial: whether an image's tokens take their positions from their place in it."""
        super().__init__(runner)
        config = runner.config
        self._model: Any = runner.model
        self._spatial = spatial
        tokens = max((config.max_num_batched_tokens, *config.graph_sizes))
        self._tables = Tables({"tokens": (tokens, len(_TEXT))}, self.device)
        self._table = self._tables["tokens"]
        self._table.copy_(torch.tensor(_TEXT))
        self._staged = np.tile(np.array(_TEXT, np.int32), (tokens, 1))
        """What the device has."""
        self._order = torch.arange(tokens, dtype=torch.int32, device=self.device)
        self._shifts: dict[int, np.ndarray] = {}
        """By row: [tokens, 3], up to the end of its last image."""
        self._ends = np.zeros(config.max_num_seqs, np.int32)
        self._later = np.zeros(config.max_num_seqs, np.int32)
        """The shift of all tokens from there on. So it does not matter which drafts were wrong."""

    def encode(self, data: Tensor) -> Tensor:
        with sdpa_kernel(_ATTENTION):
            return self._model.tower(data)

    def attach(self, batch: Batch) -> None:
        table = self._table[: len(batch.ids)]
        batch.images = ImageInputs(
            self.outputs, table[:, 0], table[:, 1:], self._order[: len(table)]
        )

    def stage(self, plan: StepPlan, tokens: int) -> None:
        """A steady decode uploads nothing."""
        super().stage(plan, tokens)
        table = np.full((tokens, len(_TEXT)), _TEXT, np.int32)
        counts = np.array(plan.counts, np.intp)
        firsts = counts.cumsum() - counts
        for fill in plan.fills:
            first = firsts[fill.entry] + fill.offset
            table[first : first + len(fill.rows), 0] = fill.rows
        if self._spatial:
            for join in plan.joins:
                self._place(join)
            rows = np.array(plan.rows, np.intp)
            table[: counts.sum(), 1:] = self._later[rows].repeat(counts)[:, None]
            for entry in np.flatnonzero(self._ends[rows] > plan.starts):
                shifts = self._shifts[plan.rows[entry]][plan.starts[entry] :][: counts[entry]]
                table[firsts[entry] : firsts[entry] + len(shifts), 1:] = shifts
        if not np.array_equal(table, self._staged[:tokens]):
            self._staged[:tokens] = table
            self._tables.write(self._table, (), table)
            self._tables.flush()

    def _place(self, join: Join) -> None:
        """An image is one moment, rows and columns. Text goes on from the highest of them."""
        parts, end, later = [np.empty((0, 3), np.int32)], 0, 0
        for start, shape in join.media:
            height, width = self.spec.grid_of(shape)
            index = np.arange(height * width, dtype=np.int32)
            inside = np.stack([0 * index, *np.divmod(index, width)], axis=1)
            parts += [np.full((start - end, 3), later, np.int32), inside - index[:, None] + later]
            end, later = start + len(index), later + max(height, width) - len(index)
        self._shifts[join.row] = np.concatenate(parts)
        self._ends[join.row], self._later[join.row] = end, later

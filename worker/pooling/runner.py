"""Runs a pooling model: where the plain runner would sample a token, this one makes a vector."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from hotloop.kernels.pool import SPAN_FIELDS, pool
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import Join, Masks, StepPlan, StepResult
from hotloop.protocol.pooling import Mode, Pool
from hotloop.worker.arena import Arenas
from hotloop.worker.logprobs import Scores, download
from hotloop.worker.overlay import Overlay
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.parallel.pipeline import Stage
from hotloop.worker.passes import BatchSize
from hotloop.worker.runner import PendingStep, Runner
from hotloop.worker.sampler import SLICE
from hotloop.worker.tables import Tables


@dataclass(slots=True)
class Wish:
    """What one row pools: the positions from `start` to `end`."""

    start: int
    end: int
    scale: float
    parts: list[Tensor] | None
    """For a per-token task, the chunks so far, on their way to the host."""

    @classmethod
    def of(cls, join: Join, mode: Mode) -> "Wish":
        asked, end = join.pooling or Pool(), join.prompt_len
        if asked.per_token:
            return cls(0, 0, 1.0, [])
        start = end - 1 if mode == "LAST" else asked.skip
        end = start + 1 if mode == "CLS" else end
        divisors = {
            "MEAN": end - start,
            "MEAN_SQRT_LEN": math.sqrt(end - start),
            "WEIGHTED_MEAN": (end - start) * (start + 1 + end) / 2,
        }
        return cls(start, end, 1 / divisors.get(mode, 1), None)


@dataclass(slots=True)
class PendingVectors(PendingStep):
    """Its `tokens` hold a vector for each entry of the plan."""

    finished: list[int | list[Tensor]] = field(default_factory=list)
    """For each of `plan.sampled`, its entry or its per-token chunks."""

    def result(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        vectors = self.tokens.numpy().copy()  # so that no result keeps pinned memory
        pooled = [vectors[x] if isinstance(x, int) else torch.cat(x).numpy() for x in self.finished]
        return StepResult([], pooled=pooled)


class PoolingRunner(Runner):
    """Every entry of a step is pooled, so a row's total carries on through a prompt's chunks."""

    def __init__(
        self, config: EngineConfig, overlay: Overlay, arenas: Arenas, ranks: Ranks
    ) -> None:
        super().__init__(config, overlay, arenas, ranks)
        assert config.model.pooling is not None
        self._mode, most = config.model.pooling.mode, self.inputs.max_sampled
        like, width = self.sampler.hidden, self.model.shape.hidden_size
        self._states = like.new_zeros(config.max_num_batched_tokens, width)
        """The step's hidden states, outside the graphs' memory."""
        self._totals = like.new_zeros(config.max_num_seqs + 1, width, dtype=torch.float32)
        self._vectors = self._totals.new_zeros(most, config.model.pooling.width)
        self._tables = Tables({"spans": (most, SPAN_FIELDS), "rows": (most,)}, self.device)
        self._tables.clear()
        self._wishes: dict[int, Wish] = {}

    def exercise_sampling(self, sizes: list[int]) -> None:
        self.draw(1)
        for count in sizes:
            states = self._states.new_zeros(count, self._states.shape[1])
            self.overlay.logits(states, self._tables["rows"].new_zeros(count))

    def forward(self, plan: StepPlan) -> None:
        self._wishes |= {join.row: Wish.of(join, self._mode) for join in plan.joins}
        super().forward(plan)

    def sample(self, masks: Masks | None = None) -> PendingStep:
        plan, count = self._plan, len(self._plan.rows)
        wishes = [self._wishes[row] for row in plan.rows]
        if count:
            padded = self.inputs.graph_size(count)
            self._stage(plan, wishes, min(padded or count, self.inputs.max_sampled))
            if not self.graphs.replay(padded):
                self.draw(count)
        first = 0
        for row, size, wish in zip(plan.rows, plan.counts, wishes, strict=True):
            if wish.parts is not None:
                wish.parts += self._project(self._states[first : first + size], row)
            first += size
        finished = [self._wishes.pop(plan.rows[entry]).parts or entry for entry in plan.sampled]
        vectors = download(self._vectors[:count])
        return PendingVectors(vectors, self._event(), finished=finished)

    def draw(
        self, count: int, tops: dict[int, int] | None = None, edited: bool = False
    ) -> list[Scores]:
        """Pool the first `count` spans. The launches depend on nothing else, as a graph needs."""
        spans, rows = self._tables["spans"], self._tables["rows"]
        ways = (self._mode == "MAX", self._mode == "WEIGHTED_MEAN")
        for start in range(0, count, SLICE):
            part = slice(start, min(start + SLICE, count))
            pooled = pool(self._states, spans[part], self._totals, *ways)
            self._vectors[part] = self.overlay.logits(pooled, rows[part])
        return []

    def _stage(self, plan: StepPlan, wishes: list[Wish], size: int) -> None:
        spans, scales = np.zeros((size, SPAN_FIELDS), np.int32), np.ones(size, np.float32)
        spans[:, 0], first = self.inputs.rows.spare, 0
        entries = zip(plan.rows, plan.starts, plan.counts, wishes, strict=True)
        for index, (row, start, count, wish) in enumerate(entries):
            low, high = max(start, wish.start), min(start + count, wish.end)
            goes_on = start > wish.start
            spans[index, :5] = row, first + low - start, max(high - low, 0), goes_on, low + 1
            scales[index] = wish.scale
            first += count
        spans[:, 5] = scales.view(np.int32)
        self._tables.write(self._tables["spans"], (), spans)
        self._tables.write(self._tables["rows"], (), spans[:, 0])
        self._tables.flush()

    def _project(self, states: Tensor, row: int) -> list[Tensor]:
        rows = self._tables["rows"].new_full((SLICE,), row)
        # Copied, since a kernel would be compiled anew for a slice that is not aligned.
        slices = (x.clone() for x in states.split(SLICE))
        return [download(self.overlay.logits(x, rows[: len(x)])) for x in slices]

    def _forward_eagerly(self, size: BatchSize, variant: Hashable) -> None:
        self._forward_all(size, variant)

    def _forward_all(self, size: BatchSize, variant: Hashable) -> Tensor:
        return self._states[: size.tokens].copy_(self.overlay.forward(self._batch(size), variant))

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> None:
        """Only a made-up step asks for logprobs."""


class PoolingStage(Stage, PoolingRunner):
    """The last stage of a pipeline."""

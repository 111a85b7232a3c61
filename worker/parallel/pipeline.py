"""The runners of a pipeline's stages. The residual stream travels outside the graphs."""

from collections import deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import Masks, StepPlan
from hotloop.worker.arena import Arenas
from hotloop.worker.batch import Batch
from hotloop.worker.logprobs import Scores
from hotloop.worker.overlay import Overlay
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.passes import BatchSize
from hotloop.worker.runner import Launches, PendingStep, Runner
from hotloop.worker.speculation.runner import SpeculativeRunner

_MOST_TAPS = 256


class Stage(Runner):
    """As it is, the last stage. It takes the previous one's stream in place of embeddings."""

    def __init__(
        self, config: EngineConfig, overlay: Overlay, arenas: Arenas, ranks: Ranks
    ) -> None:
        super().__init__(config, overlay, arenas, ranks)
        taps = torch.tensor([*self.taps, *[-1] * (_MOST_TAPS - len(self.taps))], device=self.device)
        ranks.pipeline.broadcast(taps, ranks.pipeline.size - 1)  # only its drafter knows them
        self.taps = tuple(layer for layer in taps.tolist() if layer >= 0)
        width = (1 + len(self.taps)) * self.model.shape.hidden_size
        self._carried = self.sampler.hidden.new_zeros(config.max_num_batched_tokens, width)
        """The stream, and beside it the inputs of the tapped layers so far."""

    def forward(self, plan: StepPlan) -> None:
        if not self.ranks.is_first:
            self._receive(sum(plan.counts))
        super().forward(plan)

    def _receive(self, tokens: int) -> None:
        self.ranks.pipeline.receive(self._carried[:tokens], self.ranks.pipeline.rank - 1)

    def _columns(self, tokens: int) -> tuple[Tensor, ...]:
        return self._carried[:tokens].chunk(1 + len(self.taps), dim=1)

    def _batch(self, size: BatchSize) -> Batch:
        batch = super()._batch(size)
        batch.received = None if self.ranks.is_first else self._columns(size.tokens)[0]
        return batch


class SpeculativeStage(Stage, SpeculativeRunner):
    def _receive(self, tokens: int) -> None:
        super()._receive(tokens)
        if (auxiliary := self.verified.auxiliary) is not None:
            auxiliary[:tokens] = self._carried[:tokens, self.model.shape.hidden_size :]


class EarlyStage(Stage):
    """It draws nothing. The plan feeds it the tokens that the last stage drew."""

    def __init__(
        self, config: EngineConfig, overlay: Overlay, arenas: Arenas, ranks: Ranks
    ) -> None:
        super().__init__(config, overlay, arenas, ranks)
        self._sending: deque[Any] = deque()
        # One for each step that can be in flight, made now so that the memory plan counts them.
        self._outgoing = deque(
            torch.empty_like(self._carried) for _ in range(ranks.pipeline.size + 1)
        )

    def exercise_sampling(self, sizes: list[int]) -> None:
        pass

    def graph_functions(self) -> Launches:
        return self._forward_functions()

    def forward(self, plan: StepPlan) -> None:
        super().forward(plan)
        if len(self._sending) == len(self._outgoing):  # the core has settled the oldest
            self._sending.popleft().wait()
        group, tokens = self.ranks.pipeline, sum(plan.counts)
        self._outgoing.rotate()
        sent = self._outgoing[0][:tokens].copy_(self._carried[:tokens])
        self._sending.append(group.send(sent, group.rank + 1))

    def sample(self, masks: Masks | None = None) -> PendingStep:
        return PendingStep(torch.empty(0), self._event())

    def draw(
        self, count: int, tops: dict[int, int] | None = None, edited: bool = False
    ) -> list[Scores]:
        return []

    def _batch(self, size: BatchSize) -> Batch:
        batch = super()._batch(size)
        batch.taps = list(zip(self.taps, self._columns(size.tokens)[1:], strict=True))
        return batch

    def _forward_eagerly(self, size: BatchSize, variant: Hashable) -> None:
        self._forward_all(size, variant)

    def _forward_all(self, size: BatchSize, variant: Hashable) -> Tensor:
        stream = self.overlay.forward(self._batch(size), variant)
        return self._columns(size.tokens)[0].copy_(stream)

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> None:
        pass

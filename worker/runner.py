"""Runs steps on one device. Nothing here waits for the device except `PendingStep.result`."""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.plan import Masks, StepPlan, StepResult
from hotloop.worker.arena import Arenas
from hotloop.worker.batch import Batch
from hotloop.worker.graphs import Graphs
from hotloop.worker.inputs import Inputs
from hotloop.worker.kv_cache import KVCache
from hotloop.worker.logprobs import Scores, download
from hotloop.worker.media.encoder import Encoder
from hotloop.worker.overlay import Overlay
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.passes import BatchSize, head_layouts
from hotloop.worker.sampler import Sampler


@dataclass(slots=True)
class PendingStep:
    """A step's results, on their way to the host."""

    tokens: Tensor
    scored: list[int]
    scores: list[Scores]
    prompt_scores: list[list[Scores]]
    drafts: list[Tensor]
    """Side by side, they are [proposing, depth]."""
    failures: dict[int, ErrorInfo]
    done: torch.cuda.Event | None
    encoder_seconds: Callable[[], float] | None = None

    def result(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        logprobs = (entry for part in self.scores for entry in part.to_lists())
        return StepResult(
            self.tokens.tolist(),
            dict(zip(self.scored, logprobs, strict=True)),
            [
                [entry for part in parts for entry in part.to_lists()]
                for parts in self.prompt_scores
            ],
            torch.column_stack(self.drafts).clamp(min=0).tolist() if self.drafts else [],
            self.failures,
            encoder_seconds=self.encoder_seconds() if self.encoder_seconds else 0.0,
        )


class Runner:
    draft_share = 0.0
    """As in `MemoryReport`."""
    drafter_bytes = 0
    encoder: Encoder | None = None
    taps: tuple[int, ...] = ()
    """The layers whose inputs a drafter reads."""

    def __init__(
        self, config: EngineConfig, overlay: Overlay, arenas: Arenas, ranks: Ranks
    ) -> None:
        self.config, self.overlay, self.model = config, overlay, overlay.model
        self.arenas, self.ranks, self.device = arenas, ranks, arenas.device
        self._layouts = head_layouts(config, self.model.shape)
        self.inputs = Inputs(config, self._layouts, self.device)
        self.sampler = Sampler(config, overlay, self.inputs, ranks)
        self.graphs = Graphs()
        count = config.model.num_layers  # a layer's cross-attention is numbered that much higher
        self._groups = tuple(
            replace(group, layers=tuple(x for x in group.layers if x % count in self.model.stage))
            for group in config.kv_groups
        )
        self.cache = KVCache(self._groups, self._layouts, 1, arenas)
        self._plan = StepPlan()
        self._prompt_scores: list[list[Scores]] = []

    def allocate_cache(self, num_blocks: int) -> None:
        self.cache = KVCache(self._groups, self._layouts, num_blocks, self.arenas)

    @property
    def caches(self) -> list[KVCache]:
        """A block has memory in each of them."""
        return [self.cache]

    def exercise(self, sizes: list[int]) -> None:
        """Launch every kernel of a forward pass, at each of these numbers of tokens."""
        for tokens in sizes:
            for variant in self.overlay.variants:
                self.overlay.forward(self._batch(self.inputs.least_size(tokens)), variant)

    def exercise_sampling(self, sizes: list[int]) -> None:
        self.draw(1, {0: 1})
        for count in sizes:
            hidden = self.sampler.hidden.new_zeros(count, self.model.shape.hidden_size)
            self.overlay.logits(hidden, self.inputs.sampled_rows.new_zeros(count))

    def graph_functions(self) -> dict[Hashable, Callable[[], object]]:
        """One for each padded forward pass, keyed by its size, and one for each sampled count."""
        counts = [size for size in self.config.graph_sizes if size <= self.inputs.max_sampled]
        return self._forward_functions() | {n: partial(self.draw, n) for n in reversed(counts)}

    def capture_graphs(self) -> None:
        self.graphs.capture(self.graph_functions())

    def forward(self, plan: StepPlan) -> None:
        """Leave the hidden states to sample from in `sampler.hidden`."""
        self._plan, self._prompt_scores = plan, []
        size = self.inputs.stage(plan)
        if self.encoder:
            self.encoder.stage(plan, size.tokens)
        variant = self.overlay.stage(plan, size.tokens)
        may_replay = not plan.pace or self.inputs.shared_graph_size(plan.pace)
        if plan.prompt_scores:
            self._score_prompts(plan, self._forward_all(size, variant))
        elif not (may_replay and self.graphs.replay((size, variant))):
            (self._forward_eagerly if plan.rows else self._forward_all)(size, variant)

    def sample(self, masks: Masks | None = None) -> PendingStep:
        if masks is not None:
            self.inputs.rows.mask(masks)
        plan, wanted = self._plan, self.inputs.rows.logprobs
        count = len(plan.sampled)
        rows = (plan.rows[entry] for entry in plan.sampled) if wanted else ()
        tops = {index: wanted[row] for index, row in enumerate(rows) if row in wanted}
        scores = []
        edited = self.sampler.processors.stage(plan)
        if count and (tops or edited or not self.graphs.replay(self.inputs.graph_size(count))):
            scores = self.draw(count, tops, edited)
        tokens = download(self.sampler.tokens[:count])
        drafts = self._propose(plan) if plan.rows else []
        failures, done = self.sampler.processors.failures, self._event()
        return PendingStep(tokens, list(tops), scores, self._prompt_scores, drafts, failures, done)

    def draw(
        self, count: int, tops: dict[int, int] | None = None, edited: bool = False
    ) -> list[Scores]:
        return self.sampler.draw(count, tops, edited)

    def _event(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

    def _forward_functions(self) -> dict[Hashable, Callable[[], object]]:
        keys = itertools.product(self.inputs.graph_batches(), self.overlay.variants)
        return {key: partial(self._forward_all, *key) for key in keys}

    def _propose(self, plan: StepPlan) -> list[Tensor]:
        return []

    def _batch(self, size: BatchSize) -> Batch:
        batch = self.inputs.batch(size, self.cache)
        if self.encoder:
            self.encoder.attach(batch)
        return batch

    def _forward_eagerly(self, size: BatchSize, variant: Hashable) -> None:
        batch = self._batch(size)
        batch.wanted = self.inputs.sampled_tokens[: max(len(self._plan.sampled), 1)]
        self.sampler.hidden[: len(batch.wanted)] = self.overlay.forward(batch, variant)

    def _forward_all(self, size: BatchSize, variant: Hashable) -> Tensor:
        """Compute every token's hidden state, whichever of them are sampled."""
        hidden = self.overlay.forward(self._batch(size), variant)
        picks = self.inputs.sampled_tokens[: size.tokens]
        torch.index_select(hidden, 0, picks, out=self.sampler.hidden[: len(picks)])
        return hidden

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> None:
        firsts = itertools.accumulate(plan.counts, initial=0)
        shifts = {r: first - s for r, s, first in zip(plan.rows, plan.starts, firsts, strict=False)}
        for request in plan.prompt_scores:
            first = shifts[request.row] + request.start - 1
            states = hidden[first : first + request.count]
            self._prompt_scores.append(self.sampler.score_prompt(request, states))

"""Runs steps on one device. Nothing here waits for the device except `PendingStep.result`."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from hotloop.protocol.config import EngineConfig, KVGroup
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import TokenLogprobs
from hotloop.protocol.plan import Masks, StepPlan, StepResult
from hotloop.worker.arena import Arenas
from hotloop.worker.batch import Batch
from hotloop.worker.graphs import Graphs
from hotloop.worker.inputs import Inputs
from hotloop.worker.kv_cache import KVCache
from hotloop.worker.logprobs import Scores, download
from hotloop.worker.media.encoder import Encoder
from hotloop.worker.models.slots import Slot
from hotloop.worker.overlay import Overlay
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.passes import BatchSize, head_layouts
from hotloop.worker.sampler import Sampler

Launches = dict[Hashable, Callable[[], object]]
"""Functions to capture as graphs, by the key that each is replayed by."""


@dataclass(slots=True)
class PendingStep:
    """A step's results, on their way to the host."""

    tokens: Tensor
    """One for each of `plan.sampled`."""
    done: torch.cuda.Event | None
    """Follows the last of the copies. None on a CPU, where they are over already."""
    scored: list[int] = field(default_factory=list)
    """The indices of the tokens that have logprobs."""
    scores: list[Scores] = field(default_factory=list)
    """Those logprobs, in slices."""
    prompt_scores: list[list[Scores]] = field(default_factory=list)
    """For each of `plan.prompt_scores`, its logprobs in slices."""
    drafts: list[Tensor] = field(default_factory=list)
    """Side by side, they are [proposing, depth]."""
    failures: dict[int, ErrorInfo] = field(default_factory=dict)
    encoder_seconds: Callable[[], float] | None = None

    def result(self) -> StepResult:
        if self.done:
            self.done.synchronize()
        result = StepResult(self.tokens.tolist(), failures=self.failures)
        if self.scored:
            result.logprobs = dict(zip(self.scored, _joined(self.scores), strict=True))
        for slices in self.prompt_scores:
            result.prompt_logprobs.append(_joined(slices))
        if self.drafts:
            result.drafts = torch.column_stack(self.drafts).clamp(min=0).tolist()
        if self.encoder_seconds:
            result.encoder_seconds = self.encoder_seconds()
        return result


def _joined(slices: list[Scores]) -> list[TokenLogprobs]:
    return [position for each in slices for position in each.to_lists()]


class Runner:
    """A step is `forward`, then `sample`. Each replays a graph if one fits, or else runs eagerly.

    Speculation, pooling and a pipeline's stages are subclasses, which `runners.py` chooses among.
    """

    draft_share = 0.0
    """As in `MemoryReport`."""
    drafter_bytes = 0
    taps: tuple[int, ...] = ()
    """The layers whose inputs a drafter reads."""
    encoder: Encoder | None = None
    """Of images or audio, if the model takes them."""

    def __init__(
        self, config: EngineConfig, overlay: Overlay, arenas: Arenas, ranks: Ranks
    ) -> None:
        self.config, self.overlay, self.model = config, overlay, overlay.model
        self.networks: list[torch.nn.Module] = [self.model]
        """With a drafter's."""
        self.arenas, self.ranks, self.device = arenas, ranks, arenas.device
        self._layouts = head_layouts(config, self.model.shape)
        self.inputs = Inputs(config, self._layouts, self.device)
        self.sampler = Sampler(config, overlay, self.inputs, ranks)
        self.graphs = Graphs()
        self._groups = _groups_within(self.model.stage, config)
        # One block is enough for the made-up steps that show how many there is room for.
        self.cache = KVCache(self._groups, self._layouts, 1, arenas)
        self._plan = StepPlan()
        self._prompt_scores: list[list[Scores]] = []

    # A step.

    def forward(self, plan: StepPlan) -> None:
        """Leave the hidden states to sample from in `sampler.hidden`."""
        self._plan, self._prompt_scores = plan, []
        size = self.inputs.stage(plan)
        if self.encoder:
            self.encoder.stage(plan, size.tokens)
        variant = self.overlay.stage(plan, size.tokens)

        if plan.prompt_scores:  # they need every hidden state, and a graph keeps only some
            self._score_prompts(plan, self._forward_all(size, variant))
            return
        may_replay = not plan.pace or self.inputs.shared_graph_size(plan.pace)
        if may_replay and self.graphs.replay((size, variant)):
            return
        if plan.rows:
            self._forward_eagerly(size, variant)
        else:  # only padding, for the sake of replicas that share this one's experts
            self._forward_all(size, variant)

    def sample(self, masks: Masks | None = None) -> PendingStep:
        """Draw the tokens of the last `forward`, and start to copy the results to the host."""
        plan, count = self._plan, len(self._plan.sampled)
        if masks is not None:
            self.inputs.rows.mask(masks)
        tops = self._wanted_logprobs(plan) if self.inputs.rows.logprobs else {}
        edited = self.sampler.processors.stage(plan)

        scores = []
        if count:
            fits_a_graph = not tops and not edited
            if not (fits_a_graph and self.graphs.replay(self.inputs.graph_size(count))):
                scores = self.draw(count, tops, edited)
        tokens = download(self.sampler.tokens[:count])
        drafts = self._propose(plan) if plan.rows else []
        return PendingStep(
            tokens,
            done=self._event(),
            scored=list(tops),
            scores=scores,
            prompt_scores=self._prompt_scores,
            drafts=drafts,
            failures=self.sampler.processors.failures,
            encoder_seconds=self.encoder.seconds if self.encoder else None,
        )

    def draw(
        self, count: int, tops: dict[int, int] | None = None, edited: bool = False
    ) -> list[Scores]:
        """All that a sampling graph holds. The arguments are those of `Sampler.draw`."""
        return self.sampler.draw(count, tops, edited)

    def _forward_all(self, size: BatchSize, variant: Hashable) -> Tensor:
        """All that a forward graph holds. Returns every token's hidden state."""
        hidden = self.overlay.forward(self._batch(size), variant)
        picks = self.inputs.sampled_tokens[: size.tokens]
        torch.index_select(hidden, 0, picks, out=self.sampler.hidden[: len(picks)])
        return hidden

    def _forward_eagerly(self, size: BatchSize, variant: Hashable) -> None:
        """Outside a graph, the last layer can drop the tokens that nobody samples from."""
        batch = self._batch(size)
        batch.wanted = self.inputs.sampled_tokens[: max(len(self._plan.sampled), 1)]
        self.sampler.hidden[: len(batch.wanted)] = self.overlay.forward(batch, variant)

    def _batch(self, size: BatchSize) -> Batch:
        """What the model is called with."""
        batch = self.inputs.batch(size, self.cache)
        if self.encoder:
            self.encoder.attach(batch)
        return batch

    def _wanted_logprobs(self, plan: StepPlan) -> dict[int, int]:
        """By index into `plan.sampled`, the number of top logprobs of each draw that wants any."""
        by_row = self.inputs.rows.logprobs
        rows = [plan.rows[entry] for entry in plan.sampled]
        return {index: by_row[row] for index, row in enumerate(rows) if row in by_row}

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> None:
        """hidden: [tokens, hidden_size], with the plan's entries end to end."""
        origins, first = {}, 0  # by row: where in `hidden` its position 0 would be
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            origins[row] = first - start
            first += count
        for wanted in plan.prompt_scores:
            # A token is scored from the hidden state of the one before it.
            first = origins[wanted.row] + wanted.start - 1
            states = hidden[first : first + wanted.count]
            self._prompt_scores.append(self.sampler.score_prompt(wanted, states))

    def _propose(self, plan: StepPlan) -> list[Tensor]:
        """The drafts that follow the new tokens, as in `PendingStep`."""
        return []

    def _event(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

    # Start-up.

    def exercise(self, sizes: list[int]) -> None:
        """Launch every kernel of a forward pass, at each of these numbers of tokens."""
        for tokens in sizes:
            for variant in self.overlay.variants:
                self.overlay.forward(self._batch(self.inputs.least_size(tokens)), variant)

    def exercise_sampling(self, sizes: list[int]) -> None:
        """Launch every kernel of a draw, and the output head's at each of these numbers of rows."""
        self.draw(1, {0: 1})
        for count in sizes:
            hidden = self.sampler.hidden.new_zeros(count, self.model.shape.hidden_size)
            self.overlay.logits(hidden, self.inputs.sampled_rows.new_zeros(count))

    def slots_behind_caches(self) -> list[Slot]:
        """The weights that the contents of `caches` depend on."""
        return self.model.slots()

    def allocate_cache(self, num_blocks: int) -> None:
        self.cache = KVCache(self._groups, self._layouts, num_blocks, self.arenas)

    @property
    def caches(self) -> list[KVCache]:
        """A block has memory in each of them."""
        return [self.cache]

    def capture_graphs(self) -> None:
        self.graphs.capture(self.graph_functions())

    def graph_functions(self) -> Launches:
        """One for each padded forward pass, and one for each padded number of draws."""
        functions = self._forward_functions()
        for count in reversed(self.config.graph_sizes):
            if count <= self.inputs.max_sampled:
                functions[count] = partial(self.draw, count)
        return functions

    def _forward_functions(self) -> Launches:
        return {
            (size, variant): partial(self._forward_all, size, variant)
            for size in self.inputs.graph_batches()
            for variant in self.overlay.variants
        }


def _groups_within(stage: range, config: EngineConfig) -> tuple[KVGroup, ...]:
    """The KV groups, with only the layers that this stage of a pipeline has."""
    count = config.model.num_layers  # a layer's cross-attention is numbered that much higher
    return tuple(
        replace(group, layers=tuple(layer for layer in group.layers if layer % count in stage))
        for group in config.kv_groups
    )

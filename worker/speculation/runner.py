"""A runner that verifies the drafts in each batch, and has the next ones proposed."""

from collections.abc import Hashable

import torch
from torch import Tensor

from hotloop.kernels.accept import Draws, accept
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import StepPlan
from hotloop.worker.arena import Arenas
from hotloop.worker.batch import Batch
from hotloop.worker.kv_cache import KVCache
from hotloop.worker.logprobs import Scores
from hotloop.worker.models.slots import Slot
from hotloop.worker.overlay import Overlay
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.passes import BatchSize
from hotloop.worker.runner import Launches, Runner
from hotloop.worker.speculation.drafter import Drafter, Verified
from hotloop.worker.speculation.loading import load_drafter
from hotloop.worker.speculation.models.base import product_bytes
from hotloop.worker.speculation.network import NetworkDrafter
from hotloop.worker.speculation.ngram import NgramDrafter


class SpeculativeRunner(Runner):
    """Every position is drawn as it would be without drafts, so they never change the output."""

    drafter: Drafter

    def __init__(
        self, config: EngineConfig, overlay: Overlay, arenas: Arenas, ranks: Ranks
    ) -> None:
        super().__init__(config, overlay, arenas, ranks)
        assert config.speculation and config.model.drafter
        rejected = torch.zeros_like(self.inputs.rows.state.computed)
        self.verified = Verified(self.inputs, self.sampler, rejected, None, None)
        if config.model.drafter.method == "ngram":
            self.drafter = NgramDrafter(config.speculation, self.verified)
        else:
            self.drafter = self._load_network()
        self._draft_caches = self.drafter.allocate_caches(1, self.cache)

    @property
    def caches(self) -> list[KVCache]:
        return [self.cache, *self._draft_caches]

    def slots_behind_caches(self) -> list[Slot]:
        return super().slots_behind_caches() + (self._network_slots if self._draft_caches else [])

    def allocate_cache(self, num_blocks: int) -> None:
        super().allocate_cache(num_blocks)
        self._draft_caches = self.drafter.allocate_caches(num_blocks, self.cache)

    def exercise(self, sizes: list[int]) -> None:
        super().exercise(sizes)
        self.drafter.exercise(sizes)

    def graph_functions(self) -> Launches:
        return super().graph_functions() | self.drafter.graph_functions()

    def draw(
        self, count: int, tops: dict[int, int] | None = None, edited: bool = False
    ) -> list[Scores]:
        scores, inputs = super().draw(count, tops, edited), self.inputs
        assert inputs.behind is not None
        columns = (self.sampler.tokens, inputs.sampled_rows, inputs.behind, inputs.sampled_tokens)
        draws, computed = Draws(*(column[:count] for column in columns)), inputs.rows.state.computed
        accept(draws, inputs.tokens.ids, computed, self.verified.rejected, self.config.most_drafts)
        return scores

    def _load_network(self) -> Drafter:
        network, self.drafter_bytes = load_drafter(self.config, self.model, self.arenas)
        self.networks.append(network)
        if network.reads_target:
            self.taps, like = network.taps, self.sampler.hidden
            tokens, width = self.config.max_num_batched_tokens, like.shape[1]
            auxiliary = like.new_zeros(tokens, len(self.taps) * width) if self.taps else None
            self.verified = self.verified._replace(
                hidden=like.new_zeros(tokens, width), auxiliary=auxiliary
            )
        read = network.draft_bytes() + network.borrows_head * product_bytes(self.model.head)
        self._network_slots = network.slots()
        self.draft_share = read / product_bytes(self.model)
        return NetworkDrafter(self.config, network, self.verified, self.arenas)

    def _propose(self, plan: StepPlan) -> list[Tensor]:
        return self.drafter.propose(plan, self.graphs)

    def _batch(self, size: BatchSize) -> Batch:
        batch = super()._batch(size)
        if self.verified.auxiliary is not None:
            columns = self.verified.auxiliary[: size.tokens].chunk(len(self.taps), dim=1)
            batch.taps = list(zip(self.taps, columns, strict=True))
        return batch

    def _forward_eagerly(self, size: BatchSize, variant: Hashable) -> None:
        if self.verified.hidden is None:
            super()._forward_eagerly(size, variant)
        else:
            self._forward_all(size, variant)

    def _forward_all(self, size: BatchSize, variant: Hashable) -> Tensor:
        hidden = super()._forward_all(size, variant)
        if self.verified.hidden is not None:
            self.verified.hidden[: size.tokens] = hidden
        return hidden

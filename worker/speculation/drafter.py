"""The interface between the runner and whatever proposes drafts."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import Tensor

from hotloop.protocol.plan import StepPlan
from hotloop.worker.graphs import Graphs
from hotloop.worker.inputs import Inputs
from hotloop.worker.kv_cache import KVCache
from hotloop.worker.sampler import Sampler


class Verified(NamedTuple):
    """What a step leaves for the drafter, at the same addresses after every step."""

    inputs: Inputs
    sampler: Sampler
    rejected: Tensor
    """[rows]: how many of a sampled row's last tokens in the batch were wrong drafts."""
    hidden: Tensor | None
    """[tokens, hidden_size]: the last hidden states, if the drafter reads them."""
    auxiliary: Tensor | None
    """[tokens, taps * hidden_size]: the inputs of the layers that it taps."""


class Drafter:
    def propose(self, plan: StepPlan, graphs: Graphs) -> list[Tensor]:
        """Launch the writing of drafts into the rows. Returns them as in `PendingStep.drafts`."""
        raise NotImplementedError

    def exercise(self, sizes: list[int]) -> None:
        """Launch every kernel, for batches of each of these numbers of tokens."""
        raise NotImplementedError

    def allocate_caches(self, num_blocks: int, target: KVCache) -> list[KVCache]:
        """Pools of its own, whose blocks are numbered and handed out as the target's are."""
        return []

    def graph_functions(self) -> dict[Hashable, Callable[[], object]]:
        return {}

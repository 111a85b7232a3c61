"""Logits processors: plugins that edit the logits of the requests that ask for them."""

from torch import Tensor

from hotloop.kernels.row_state import RowState
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import StepPlan


class Processors:
    def __init__(self, config: EngineConfig, state: RowState) -> None:
        self.loaded = False
        """Unless some processor is, nothing here is called."""

    def stage(self, plan: StepPlan) -> bool:
        """Whether the step's draws need `apply`, and so cannot be replayed from a graph."""
        return False

    def apply(self, logits: Tensor, part: slice, positions: Tensor) -> None:
        """Edit the logits of `plan.sampled[part]`. positions: those of the tokens to be drawn."""

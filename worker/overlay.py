"""The seam at which something, such as LoRA, changes what the model computes for some rows."""

from collections.abc import Hashable, Sequence
from types import UnionType
from typing import Any, ClassVar

from torch import Tensor

from hotloop.protocol.messages import CallResult
from hotloop.protocol.plan import StepPlan
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import CausalLM


class Overlay:
    """This one changes nothing. `forward` and `logits` are captured in graphs."""

    variants: Sequence[Hashable] = (None,)
    """Each is a different sequence of launches, and gets graphs of its own."""
    operations: ClassVar[UnionType | tuple[()]] = ()
    """The control calls that it answers."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model

    def call(self, operation: Any) -> CallResult:
        raise NotImplementedError

    def stage(self, plan: StepPlan, tokens: int) -> Hashable:
        """Upload what a step needs, and choose its variant. tokens: its size with padding."""
        return None

    def forward(self, batch: Batch, variant: Hashable) -> Tensor:
        return self.model(batch)

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """rows: int32 [len(hidden)], each at most `max_num_seqs`, which stands for padding."""
        return self.model.logits(hidden)

"""The drafter that needs no model: it looks each request's last tokens up in its own text."""

from torch import Tensor

from hotloop.kernels.ngram import look_up
from hotloop.protocol.args import SpeculativeConfig
from hotloop.protocol.plan import StepPlan
from hotloop.worker.graphs import Graphs
from hotloop.worker.logprobs import download
from hotloop.worker.speculation.drafter import Drafter, Verified

_SHORTEST, _LONGEST = 2, 5


class NgramDrafter(Drafter):
    def __init__(self, options: SpeculativeConfig, step: Verified) -> None:
        longest = options.prompt_lookup_max or max(_LONGEST, options.prompt_lookup_min or 0)
        self._lengths = (options.prompt_lookup_min or min(_SHORTEST, longest), longest)
        self._inputs, self._depth = step.inputs, options.num_speculative_tokens

    def propose(self, plan: StepPlan, graphs: Graphs) -> list[Tensor]:
        return [download(self._look_up(len(plan.proposing)))] if plan.proposing else []

    def exercise(self, sizes: list[int]) -> None:
        self._look_up(1)

    def _look_up(self, count: int) -> Tensor:
        rows = self._inputs.proposers[:count]
        drafts = rows.new_empty(count, self._depth)
        look_up(rows, self._inputs.rows.state, drafts, *self._lengths)
        return drafts

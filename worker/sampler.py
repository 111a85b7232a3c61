"""From hidden states to tokens: the output head, the logit edits and the draw, in slices."""

from collections.abc import Callable

import torch
from torch import Tensor

from hotloop.kernels import gumbel
from hotloop.kernels import row_state as col
from hotloop.kernels.cutoff import find_cutoffs
from hotloop.kernels.penalties import apply_penalties, penalty_scratch
from hotloop.kernels.row_state import RowState
from hotloop.kernels.rules import apply_rules
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import PromptScore
from hotloop.worker.device import model_dtype
from hotloop.worker.inputs import Inputs
from hotloop.worker.logprobs import Scores, score, upload
from hotloop.worker.overlay import Overlay
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.processors import Processors

SLICE = 512
"""The most rows of logits that exist at once."""
SCORED_SLICE = 128
"""The same when logprobs are wanted, which take a copy and run outside the graphs' memory."""


class Sampler:
    model_rules: Callable[[Tensor, Tensor, RowState, Tensor | None], None] | None = None
    """A model's own limits on what it draws, with the arguments of `apply_rules`."""

    def __init__(
        self, config: EngineConfig, overlay: Overlay, inputs: Inputs, ranks: Ranks
    ) -> None:
        model, state, rows = overlay.model, inputs.rows.state, inputs.sampled_rows
        self._overlay, self._state, self._mode = overlay, state, config.logprobs_mode
        self.processors, self._ranks = Processors(config, state), ranks
        self._rows, self._behind = rows, inputs.behind
        self.hidden = rows.new_zeros(len(rows), model.shape.hidden_size, dtype=model_dtype(config))
        """The input: one hidden state for each of `rows`."""
        self.tokens = torch.zeros_like(rows)
        """The output."""
        self._tallies = penalty_scratch(len(rows), model.shape.vocab_size, rows.device)

    def draw(
        self, count: int, tops: dict[int, int] | None = None, edited: bool = False
    ) -> list[Scores]:
        """Sample the first `count` rows. `tops` holds, in order, the ones that want logprobs.

        Without `tops` or `edited` (by processors), the launches depend on nothing but `count`, so
        a graph can replay them: each stage's kernel finds out for itself which rows need it.
        """
        scores, size = [], SCORED_SLICE if tops else SLICE
        for start in range(0, count, size):
            part = slice(start, min(start + size, count))
            wanted = {i - start: top for i, top in (tops or {}).items() if start <= i < part.stop}
            scores += self._draw_slice(part, wanted, edited)
        return scores

    def guess(self, logits: Tensor, rows: Tensor, state: RowState, out: Tensor) -> None:
        """Draw drafts as the tokens will be drawn, with the same edits and the same noise."""
        apply_rules(logits, rows, state, grammars=False)
        apply_penalties(logits, rows, state, self._tallies)
        gumbel.sample(logits, find_cutoffs(logits, rows, state), rows, state, out)

    def score_prompt(self, request: PromptScore, hidden: Tensor) -> list[Scores]:
        """hidden: [request.count, hidden_size], from the positions before those to be scored."""
        tokens = self._state.tokens[request.row, request.start : request.start + request.count]
        slices = zip(hidden.split(SCORED_SLICE), tokens.split(SCORED_SLICE), strict=True)
        rows = self._rows.new_full((SCORED_SLICE,), request.row)
        return [
            score(self._overlay.logits(x, rows[: len(x)]), ids, [request.top] * len(ids))
            for x, ids in slices
        ]

    def _draw_slice(self, part: slice, tops: dict[int, int], edited: bool) -> list[Scores]:
        state, rows, tokens = self._state, self._rows[part], self.tokens[part]
        behind = None if self._behind is None else self._behind[part]
        logits = self._overlay.logits(self.hidden[part], rows)
        which = upload(list(tops), rows.device) if tops else None
        raw = logits[which] if tops and self._mode == "raw_logprobs" else None

        apply_rules(logits, rows, state, behind)
        apply_penalties(logits, rows, state, self._tallies, behind)
        if self.model_rules:
            self.model_rules(logits, rows, state, behind)
        if edited:
            self.processors.apply(logits, part, state.positions(rows, behind))
            self._ranks.tensor.broadcast(logits, 0)  # a caller's code may differ from rank to rank
        cutoffs = find_cutoffs(logits, rows, state)
        gumbel.sample(logits, cutoffs, rows, state, tokens, behind)
        if not tops:
            return []

        chosen, counts = tokens[which].clamp(min=0), list(tops.values())
        if raw is not None:
            return [score(raw, chosen, counts)]
        temperatures = state.floats(rows[which], col.TEMPERATURE)
        temperatures = torch.where(temperatures > 0, temperatures, 1.0)
        truncated = cutoffs[which] if self._mode == "processed_logprobs" else None
        return [score(logits[which], chosen, counts, temperatures, truncated)]

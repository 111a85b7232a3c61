"""One step's work: the plan that a worker gets, and the runs that its results belong to."""

import numpy as np

from hotloop.core.request import Run
from hotloop.protocol.plan import Join, PromptScore, StepPlan


class Batch:
    def __init__(self, budget: int) -> None:
        self.plan = StepPlan()
        self.budget = budget
        """Tokens that may still be added."""
        self.sampled: list[Run] = []
        """The owner of each of `plan.sampled`."""
        self.scored: list[Run] = []
        """The owner of each of `plan.prompt_scores`."""
        self.drafts: dict[Run, int] = {}
        """With speculation, how many drafts each of the sampled runs has verified."""
        self.proposing: list[Run] = []
        """The owner of each of `plan.proposing`."""

    def join(self, run: Run) -> None:
        """Send a newly admitted request's state to its row."""
        request = run.request
        self.plan.joins.append(
            Join(
                row=run.row,
                tokens=np.array(request.tokens, dtype=np.int32),
                prompt_len=request.prompt_len,
                pooling=request.pooling,
                computed=run.computed,
                params=request.params,
                stop_ids=sorted(request.end_ids),
                bad_word_ids=request.bad_word_ids,
                adapter_slot=request.adapter_slot,
                media=[(item.start, item.data.shape) for item in request.media],
            )
        )

    def add(self, run: Run, count: int) -> None:
        """Compute the run's next `count` tokens, and book a sampled one if they are its last."""
        plan = self.plan
        plan.rows.append(run.row)
        plan.starts.append(run.computed)
        plan.counts.append(count)
        self.budget -= count
        run.computed += count
        if run.computed == run.length:
            plan.sampled.append(len(plan.rows) - 1)
            self.sampled.append(run)
            run.length += 1

    def score_prompt(self, run: Run) -> None:
        """Ask for the prompt logprobs that the chunk just added makes available."""
        top = run.request.params.prompt_logprobs
        count = min(run.computed, run.request.prompt_len - 1) - run.scored
        if top is not None and count > 0:
            self.plan.prompt_scores.append(PromptScore(run.row, run.scored + 1, count, top))
            self.scored.append(run)
            run.scored += count

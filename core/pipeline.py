"""Keeps a pipeline full: each step takes a share of the requests whose tokens have come back."""

from hotloop.core.addon import Addon
from hotloop.core.batch import Batch
from hotloop.core.request import Run
from hotloop.protocol.plan import Feed


class Pipeline(Addon):
    """Only the last stage draws tokens, so a request sits out until its own has settled.

    The chunks of a prompt are known, and follow each other through the stages.
    """

    def __init__(self, stages: int) -> None:
        self._stages = stages

    def choose(self, running: list[Run]) -> list[Run]:
        """Those that may run now, by rank. With all at once, one stage would work at a time."""
        ready = [run for run in running if run.length == len(run.request.tokens)]
        decodes = [run for run in ready if run.computed + 1 == run.length]
        decodes.sort(key=lambda run: run.request.last_token_at)
        later = set(decodes[-(-len(running) // self._stages) :])
        return [run for run in ready if run not in later]

    def finish(self, batch: Batch) -> None:
        """Tell the earlier stages the last token of each run that is about to draw."""
        for run in dict.fromkeys(batch.sampled):
            tokens = run.request.tokens
            if run.drew:
                drafts = run.outlook.guesses[: batch.drafts[run]] if run.outlook else []
                batch.plan.feeds.append(Feed(run.row, len(tokens) - 1, [tokens[-1], *drafts]))
            run.drew = True

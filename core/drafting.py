"""Books drafts into each batch, takes back the rejected ones, and learns how many are worth it."""

from dataclasses import dataclass, field

from hotloop.core.addon import Addon
from hotloop.core.batch import Batch
from hotloop.core.kv_manager import KVManager
from hotloop.core.metrics import Metrics
from hotloop.core.request import Run
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.metrics import Labelled, Measures
from hotloop.protocol.plan import REJECTED, StepResult

_KNEE = {"cuda": 256, "cpu": 12}
"""The tokens that take as long to compute as the weights take to read."""
_LEAST_COST = 0.02
"""Of a draft, in steps: even where arithmetic is free, a wider step is a little slower."""
_REQUEST_MEMORY, _ENGINE_MEMORY = 0.8, 0.99
_PROBE_STEPS = 8
"""A network whose drafts nobody wants is asked for one this often, in case they have improved."""


@dataclass(slots=True)
class Odds:
    """How often a draft has been right when those before it were. Old evidence fades."""

    right: float = 0.7
    seen: float = 1.0

    def update(self, right: int, wrong: bool, memory: float) -> None:
        self.right = self.right * memory + right
        self.seen = self.seen * memory + right + wrong

    @property
    def chance(self) -> float:
        return self.right / self.seen


@dataclass(slots=True)
class Outlook:
    odds: Odds
    waiting: int = 0
    """Drafts that follow the run's last token on the device, or will."""
    guesses: list[int] = field(default_factory=list)
    """The drafts that follow its last confirmed token."""


class Drafting(Addon):
    """Drafts get what a batch leaves of the token budget and of the cache. They preempt nobody."""

    def __init__(self, config: EngineConfig, kv: KVManager, metrics: Metrics) -> None:
        assert config.speculation and config.memory
        self._kv, self._context, self._most = kv, config.max_model_len, config.most_drafts
        self._adaptive = config.speculation.adaptive
        self._knee, self._draft_cost = _KNEE[config.device.kind], config.memory.draft_share
        self._odds = Odds()
        self._steps = self._verified = self._drafts = 0
        self._accepted = [0] * self._most
        metrics.sources.append(self._measure)

    def finish(self, batch: Batch) -> None:
        """Add waiting drafts to a complete batch, and ask for the next ones."""
        if not batch.sampled:
            return
        plan, runs, entries = batch.plan, batch.sampled, batch.plan.sampled
        load = (sum(plan.counts) / self._knee, len(runs) / self._knee)
        outlooks = [self._outlook(run) for run in runs]
        wanted = [self._worthwhile(outlook.odds.chance, *load) for outlook in outlooks]
        self._steps += 1
        probe = int(self._steps % _PROBE_STEPS == 0)
        plan.depth = max(*wanted, probe) if self._draft_cost else self._most

        batch.sampled, plan.sampled = [], []
        for run, entry, outlook, most in zip(runs, entries, outlooks, wanted, strict=True):
            count = min(outlook.waiting, most, batch.budget, run.request.max_len - run.length)
            if not self._has_room(run, run.computed + count, batch):
                count = 0
            batch.drafts[run] = count
            batch.budget -= count
            plan.counts[entry] += count
            run.computed += count
            run.length += count
            batch.sampled += [run] * (count + 1)
            plan.sampled += [entry] * (count + 1)
            plan.behind += range(count, -1, -1)

            end, outlook.waiting = run.length + plan.depth, 0
            useful = plan.depth and run.length < run.request.max_len and end <= self._context
            if useful and self._has_room(run, end - 1, batch):
                outlook.waiting = plan.depth
                batch.proposing.append(run)
                plan.proposing.append(entry)

    def settle(self, batch: Batch, result: StepResult) -> None:
        """Correct the counts of a step's runs, before its tokens are confirmed."""
        guesses, end = dict(zip(batch.proposing, result.drafts, strict=True)), 0
        for run, count in batch.drafts.items():
            drawn = result.tokens[end : (end := end + count + 1)]
            if run.ended:
                continue
            rejected = drawn.count(REJECTED)
            run.computed -= rejected
            run.length -= rejected
            self._count(count, count - rejected)
            self._learn(self._outlook(run), drawn[: len(drawn) - rejected])
            self._outlook(run).guesses = guesses.get(run, [])

    def _outlook(self, run: Run) -> Outlook:
        run.outlook = run.outlook or Outlook(Odds(self._odds.chance))
        return run.outlook

    def _has_room(self, run: Run, length: int, batch: Batch) -> bool:
        return length <= run.capacity or self._kv.grow(run, length, batch.plan.block_writes)

    def _worthwhile(self, chance: float, tokens: float, requests: float) -> int:
        """The drafts that give most tokens a second, if the whole batch were like this request.

        tokens, requests: the batch's, in knees. Costs are in readings of the weights.
        """
        if not self._adaptive:
            return self._most
        time, gain, likelihood = 1 + tokens, 1.0, 1.0
        cost = requests + self._draft_cost + _LEAST_COST
        for count in range(self._most):
            likelihood *= chance
            if likelihood * time <= cost * gain:
                return count
            time, gain = time + cost, gain + likelihood
        return self._most

    def _learn(self, outlook: Outlook, tokens: list[int]) -> None:
        """Drafts never change what is drawn, so even those that were not verified can be marked."""
        if marks := [a == b for a, b in zip(outlook.guesses, tokens, strict=False)]:
            right, wrong = sum(marks), not marks[-1]
            outlook.odds.update(right, wrong, _REQUEST_MEMORY)
            self._odds.update(right, wrong, _ENGINE_MEMORY)

    def _count(self, drafts: int, accepted: int) -> None:
        self._verified += drafts > 0
        self._drafts += drafts
        for place in range(accepted):
            self._accepted[place] += 1

    def _measure(self, measures: Measures) -> None:
        measures.counters |= {
            "spec_decode_num_drafts": self._verified,
            "spec_decode_num_draft_tokens": self._drafts,
            "spec_decode_num_accepted_tokens": sum(self._accepted),
        }
        name = "spec_decode_num_accepted_tokens_per_pos"
        for place, count in enumerate(self._accepted):
            measures.labelled.append(Labelled("counter", name, count, {"position": str(place)}))

"""The core of a replica whose experts also serve the other replicas, so that all step together."""

import hmac
from typing import Any

from msgspec.structs import replace

from hotloop.core.adapters import Reply
from hotloop.core.batch import Batch
from hotloop.core.engine import EngineCore
from hotloop.core.executor.base import Executor, Report
from hotloop.core.lifeline import Lifeline
from hotloop.core.lockstep import Lockstep, Meeting, Stance
from hotloop.protocol import experts, extend, live, messages
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import EngineUnavailableError, ProtocolError
from hotloop.protocol.plan import Pace

_SUPERVISORS = experts.Hold | experts.ServeStore | experts.Regroup | experts.RebalanceExperts
_DISTURBING = _SUPERVISORS | live.Operation | extend.Operation
_HARMLESS = live.GetLiveState | live.CheckWeights


class LockstepCore(EngineCore):
    """It starts alone and held. The supervisor makes the group, and holds it for control calls."""

    def __init__(
        self,
        lockstep: Lockstep,
        lifeline: Lifeline,
        key: bytes,
        args: EngineArgs,
        report: Report,
        executor: Executor | None = None,
        replica: int = 0,
    ) -> None:
        super().__init__(args, report, executor, replica)
        self.lockstep = lockstep
        self._replica, self._lifeline, self._key = replica, lifeline, key
        self._held = True
        self.live.others_busy = True

    @property
    def sockets(self) -> list[Any]:
        return [*self.lockstep.peers, *super().sockets]

    def _can_step(self) -> bool:
        return self.lockstep.is_due(self._stance())

    def _stance(self) -> Stance:
        busy = bool(self.scheduler.requests) and not self.live.holds
        return Stance(self._held, self.live.is_unable, busy, self.live.pending)

    def _next_batch(self) -> Batch | None:
        """A core with nothing to run launches an empty batch, for its experts' sake."""
        if not self.lockstep.is_due(stance := self._stance()):
            return None
        batch = super()._next_batch() if self.lockstep.is_going else None
        pace = self._pace(batch) if batch else Pace()
        self._lifeline.activity = "idle"  # if a vote never comes, the fault is another core's
        outcome = self.lockstep.vote(stance, pace)
        self._lifeline.activity = "stepping"
        if outcome is None:
            return None
        group, pace = outcome
        if not pace.tokens:
            if not group.held:
                self._at_rest(group)
            return None
        batch = batch or Batch(0)
        batch.plan.pace = pace
        return batch

    def _pace(self, batch: Batch) -> Pace:
        counts, decode = batch.plan.counts, 1 + self.config.most_drafts
        prefills = sum(count > decode for count in counts) if max(counts) > decode else 0
        runs = self.scheduler.running if self.config.lora else ()
        adapted = any(run.request.adapter_slot is not None for run in runs)
        return Pace(sum(counts), len(counts), prefills, adapted, bool(batch.plan.prompt_scores))

    def _at_rest(self, group: Stance) -> None:
        if group.draining and not group.busy:  # now no request needs this core's experts
            self.live.others_busy = False
            self.live.advance()
            self.live.others_busy = True
        elif group.unable and self._stance().busy:  # a call has failed on only some replicas
            problem = "another replica, whose experts this one needs, is asleep or lacks weights"
            for request in list(self.scheduler.requests.values()):
                self._end(request, EngineUnavailableError(problem))

    def handle(self, client: bytes, message: messages.ClientMessage) -> None:
        operation = message.operation if isinstance(message, messages.Call) else None
        if isinstance(operation, _DISTURBING) and not isinstance(operation, _HARMLESS):
            held, self._held = self._held, True
            if self.lockstep.is_going:
                self.step()  # the one that was promised
            self._settle_all()
            self._held = held
        super().handle(client, message)

    def _call(self, operation: messages.Operation, reply: Reply) -> None:
        match operation:
            case _ if not isinstance(operation, _SUPERVISORS):
                super()._call(operation, reply)
            case _ if not hmac.compare_digest(operation.key, self._key):
                raise ProtocolError(f"only the supervisor may send {type(operation).__name__}")
            case experts.Hold(held):
                self._held = held
                reply(None)
            case experts.Regroup(replicas, folder):
                self.lockstep.leave()
                with Meeting(folder, self._replica, replicas) as meeting:
                    joined = self.executor.call(operation)  # returns once all have called it
                    self.lockstep.join(meeting.peers())
                self.scheduler.config = replace(self.config, data_parallel_size=replicas)
                reply(joined)
            case _:
                reply(self.executor.call(operation))

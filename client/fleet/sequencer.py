"""Gives the calls that change state to every core in one order, whichever clients sent them."""

import time
from dataclasses import dataclass, field

from hotloop.client.fleet.agreement import Agreement, Job, finishing
from hotloop.client.fleet.baseline import Baseline
from hotloop.client.fleet.calls import MOST_ATTEMPTS, UpdatePart
from hotloop.client.fleet.elastic import rearrange
from hotloop.client.fleet.errands import Errand, Errands
from hotloop.client.fleet.expert_group import ExpertGroup
from hotloop.client.fleet.replica import Replica
from hotloop.protocol import experts, extend, live, lora
from hotloop.protocol.endpoint import Frames
from hotloop.protocol.errors import EngineUnavailableError, ErrorInfo
from hotloop.protocol.messages import Reply
from hotloop.protocol.supervision import Answers, Order

_RESTORABLE = lora.Operation | (
    live.Sleep | live.WakeUp | live.Pause | live.Resume | live.UpdateConfig | live.ReloadWeights
)
"""A restarted core is given their effect. If no core lived to have one, they are sent again."""


@dataclass(eq=False)
class _Turn:
    client: bytes
    order: Order
    frames: Frames
    attempts: int = 0
    errands: list[Errand] = field(default_factory=list)


@dataclass
class _Update:
    """The calls from `BeginUpdate` to `EndUpdate`, which no other call may come between."""

    id: int
    client: bytes
    deadline: float


class Sequencer:
    """One call is with the cores at a time, and a restarted core is restored between two calls.

    It never blocks. A call that waits for requests to finish gives up its turn once the cores
    have taken it in, so the call that would end the wait can follow it.
    """

    def __init__(
        self,
        replicas: list[Replica],
        baseline: Baseline,
        errands: Errands,
        group: ExpertGroup | None = None,
    ) -> None:
        self._replicas, self._baseline, self._errands = replicas, baseline, errands
        self._group = group
        self._agreement = Agreement(replicas, baseline, errands)
        self._line: list[_Turn] = []
        self._job: Job[None] | None = None
        self._waiting: list[_Turn] = []
        """Taken in by the cores, which answer when their requests have finished."""
        self._done: list[_Turn] = []
        self._update: _Update | None = None

    def add(self, client: bytes, order: Order, frames: Frames) -> None:
        self._line.append(_Turn(client, order, frames))

    def forget(self, client: bytes) -> None:
        """A call that has begun is completed. The others of a client that has gone are dropped."""
        self._line = [turn for turn in self._line if turn.client != client]
        if self._update and self._update.client == client:
            self._update.deadline = 0

    def advance(self) -> list[tuple[bytes, Answers]]:
        """Go as far as the cores' replies allow, and return the answers that are due."""
        while True:
            if self._group:
                self._group.watch()
            if not (job := self._job or self._next_job()):
                break
            try:
                self._job = job
                next(job)
                break
            except StopIteration:
                self._job = None
        done, self._done = self._done, []
        return [(turn.client, _answers(turn)) for turn in done]

    def _next_job(self) -> Job[None] | None:
        if self._update is not None:
            return self._continue(self._update)
        for turn in self._waiting:
            if all(each.is_over for each in turn.errands):
                return self._conclude(turn)
        if (group := self._group) and not group.is_formed:
            return group.form(group.members) if group.can_form else None
        for replica in self._replicas:
            if replica.needs_restoring:
                return self._agreement.restore(replica)
        if group:
            group.release()
        if self._baseline.adapters.unshared:
            return self._agreement.share_adapter()
        if self._line and not any(each.status.state == "starting" for each in self._replicas):
            turn = self._line.pop(0)
            return self._carry_out_in(group, turn) if group else self._carry_out(turn)
        return None

    def _continue(self, update: _Update) -> Job[None] | None:
        for turn in self._line:
            operation = turn.order.operation
            if isinstance(operation, UpdatePart) and operation.id == update.id:
                self._line.remove(turn)
                return self._carry_out(turn)
        return self._abandon(update) if time.monotonic() > update.deadline else None

    def _carry_out_in(self, group: ExpertGroup, turn: _Turn) -> Job[None]:
        """No step may see a call's effect on only some replicas, or wait for one that is in it."""
        operation = turn.order.operation
        if isinstance(operation, experts.ScaleElasticEP | experts.RebalanceExperts):
            reply = Reply(0)
            try:
                yield from rearrange(group, operation, is_draining=bool(self._waiting))
            except Exception as error:
                reply.error = ErrorInfo.of(error)
            turn.errands = [Errand(group.members[0], 0, reply)]
            return self._done.append(turn)
        if not isinstance(operation, lora.Operation):
            yield from group.hold()
        if not group.is_formed:
            return self._line.insert(0, turn)
        yield from self._carry_out(turn)

    def _carry_out(self, turn: _Turn) -> Job[None]:
        operation, replicas = turn.order.operation, self._agreement.ready
        if isinstance(operation, extend.SaveWeights) and self._group:  # or one says why it cannot
            replicas = [r for r in replicas if r.lacks_weights or r.is_asleep][:1] or replicas
        elif isinstance(operation, extend.SaveWeights):
            replicas = sorted(replicas, key=lambda each: each.lacks_weights)[:1]
        turn.attempts += 1
        errands = turn.errands = [self._errands.forward(each, turn.frames) for each in replicas]
        if isinstance(operation, lora.Operation | extend.SaveWeights):  # the state stays the same
            yield from finishing(errands)
            yield from self._agreement.settle_adapters(operation, errands)
        else:
            waits = isinstance(operation, live.Pause | live.Sleep) and operation.mode == "wait"
            probes = yield from self._probe(errands, waits)
            self._follow_update(turn)
            self._agreement.settle_weights(errands, probes, is_whole=self._update is None)
            if waits and any(each.succeeded for each in probes):
                return self._waiting.append(turn)
        again = isinstance(operation, _RESTORABLE) and turn.attempts < MOST_ATTEMPTS
        if again and errands and not any(each.reply for each in errands):
            self._line.insert(0, turn)
        else:
            self._done.append(turn)

    def _conclude(self, turn: _Turn) -> Job[None]:
        self._waiting.remove(turn)
        probes = [self._errands.send(each, live.GetLiveState()) for each in self._agreement.ready]
        yield from finishing(probes)
        self._agreement.settle_weights(probes, probes, is_whole=True)
        self._done.append(turn)

    def _probe(self, errands: list[Errand], waits: bool) -> Job[list[Errand]]:
        """Learn each core's state after its errand, which even a failed one may have changed."""
        probes = [self._errands.send(each.replica, live.GetLiveState()) for each in errands]
        yield from finishing(probes if waits else errands + probes)
        for errand, probe in zip(errands, probes, strict=True):
            if probe.reply is None:  # whatever it did died with it, unrecorded
                errand.reply = None
        return probes

    def _follow_update(self, turn: _Turn) -> None:
        operation = turn.order.operation
        deadline = time.monotonic() + self._baseline.args.hang_timeout
        if isinstance(operation, live.EndUpdate) or not any(each.reply for each in turn.errands):
            self._update = None
        elif self._update is not None:
            self._update.deadline = self._update.deadline and deadline
        elif isinstance(operation, live.BeginUpdate) and any(e.succeeded for e in turn.errands):
            self._update = _Update(operation.id, turn.client, deadline)

    def _abandon(self, update: _Update) -> Job[None]:
        """Its client has gone or fallen silent."""
        end = live.EndUpdate(update.id)
        errands = [self._errands.send(each, end) for each in self._agreement.ready]
        probes = yield from self._probe(errands, waits=False)
        self._update = None
        self._agreement.settle_weights(errands, probes, is_whole=True)


def _answers(turn: _Turn) -> Answers:
    """A core that died on a call is as one that died just after it, if others have its effect."""
    operation = turn.order.operation
    replies = {each.replica.index: each.reply for each in turn.errands if each.reply}
    dead = [each.replica for each in turn.errands if each.reply is None]
    if not replies or (dead and not isinstance(operation, _RESTORABLE | live.Update)):
        crash = dead[0].status.crash if dead else "no replica is running"
        problem = f"{type(operation).__name__} was cut short, and is not sent again: {crash}"
        replies = {0: Reply(0, error=ErrorInfo.of(EngineUnavailableError(problem)))}
    return Answers(turn.order.id, replies=replies)

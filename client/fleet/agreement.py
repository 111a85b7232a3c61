"""Keeps replicas on one model: after a call that went unevenly, and after a restart."""

from collections.abc import Generator, Iterable
from typing import Any, TypeVar

from msgspec.structs import replace

from hotloop.client.fleet.baseline import Baseline
from hotloop.client.fleet.errands import Errand, Errands
from hotloop.client.fleet.replica import Replica
from hotloop.protocol import extend, live, lora
from hotloop.protocol.messages import Operation

T = TypeVar("T")

Job = Generator[None, None, T]
"""Yields whenever it has to wait for a core."""


def finishing(errands: Iterable[Errand]) -> Job[None]:
    for errand in errands:
        while not errand.is_over:
            yield


class Agreement:
    """Only one of its jobs may run at a time, and none beside a call."""

    def __init__(self, replicas: list[Replica], baseline: Baseline, errands: Errands) -> None:
        self._replicas, self._baseline, self._errands = replicas, baseline, errands

    @property
    def ready(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.status.state == "ready"]

    def restore(self, replica: Replica) -> Job[None]:
        """Give a new core what was set while the engine ran, and then open it to requests."""
        state, why_missing = self._baseline.live, ""
        calls: list[Operation] = [*self._baseline.adapters.replay()]
        if state != live.LiveState():
            # An adapter is checked against the weights, so they come before it and sleep after.
            calls.insert(0, live.Restore(replace(state, asleep=[], sleep_level=0)))
            calls += [live.Restore(state)] if state.asleep else []
        for call in calls:
            yield from finishing([errand := self._errands.send(replica, call)])
            if not errand.is_current:
                return
            if errand.error and isinstance(call, live.Restore):
                return replica.crashed(f"its state could not be restored: {errand.error.message}")
            if errand.error:  # the id is bound to its digest all the same, so its requests fail
                replica.say(f"An adapter was not restored: {errand.error.message}")
            elif isinstance(call, live.Restore):
                replica.note(errand.result)
                why_missing = errand.result.why_missing
        if why_missing:
            replica.say(f"No request can run here, because {why_missing}")
        replica.open()

    def share_adapter(self) -> Job[None]:
        """A request loads an adapter on one replica. Bind its id alike on the others."""
        book = self._baseline.adapters
        id_, holders = book.unshared.popitem()
        call = lora.AddLoRA(replace(book.bound[id_], load_inplace=True))
        errands = [self._errands.send(r, call) for r in self.ready if r.index not in holders]
        yield from finishing(errands)
        for errand in errands:
            if error := errand.error:
                errand.replica.say(f"The adapter {call.adapter.name!r} differs: {error.message}")
                # It may hold other content under this id. Rebinding makes its requests fail.
                yield from self._ask([errand.replica], lora.RemoveLoRA(id_))
                again = lora.AddLoRA(replace(call.adapter, load_inplace=False), insist=True)
                yield from self._ask([errand.replica], again)

    def settle_adapters(self, operation: Operation, errands: list[Errand]) -> Job[None]:
        """Record a call about adapters. One that loaded on only some replicas is taken back."""
        book, answered = self._baseline.adapters, [each for each in errands if each.reply]
        took = [each for each in answered if each.succeeded]
        match operation:
            case lora.AddLoRA(adapter) if len(took) == len(answered) > 0:
                book.add(took[0].result.adapter)
                if len({each.result.adapter.digest for each in took}) > 1:
                    book.unshared[adapter.lora_int_id] = {took[0].replica.index}
            case lora.AddLoRA(adapter) if any(each.result.new for each in took):
                yield from self._ask(self.ready, lora.RemoveLoRA(adapter.lora_int_id))
                book.remove(adapter.lora_int_id)
            case lora.RemoveLoRA(id_) if took:
                book.remove(id_)
            case lora.PinLoRA(id_) if took:
                book.pinned.add(id_)

    def settle_weights(self, errands: list[Errand], probes: list[Errand], is_whole: bool) -> None:
        """Record the state after a call, and restart the replicas that now run another model.

        probes: each errand's `GetLiveState`. is_whole: whether no update is under way.
        """
        seen = [pair for pair in zip(errands, probes, strict=True) if pair[1].succeeded]
        if not seen:
            return
        best, best_probe = min(
            seen, key=lambda pair: (bool(pair[1].result.missing), _failed(pair[0]))
        )
        self._baseline.record(best_probe.result)
        for errand, probe in seen:
            if not probe.is_current:
                continue
            probe.replica.note(probe.result)
            # One that lacks weights serves nothing, and the next full update brings it in line.
            if (
                is_whole
                and not probe.result.missing
                and _model(errand, probe) != _model(best, best_probe)
            ):
                reason = (
                    f"a control call left it with other weights than replica {best.replica.index}"
                )
                probe.replica.say(f"Restarting, because {reason}")
                probe.replica.restart(reason)

    def _ask(self, replicas: list[Replica], operation: Operation) -> Job[None]:
        ready = [replica for replica in replicas if replica.status.state == "ready"]
        yield from finishing([self._errands.send(replica, operation) for replica in ready])


def _failed(errand: Errand) -> bool:
    if isinstance(returned := errand.result, extend.Returned):
        return returned.error is not None
    return errand.error is not None


def _model(errand: Errand, probe: Errand) -> tuple[Any, ...]:
    """What a replica's weights are. Code that raised may have changed only a part of them."""
    state, returned = probe.result, errand.result
    is_partial = (
        isinstance(returned, extend.Returned) and returned.changed_weights and _failed(errand)
    )
    return state.weights_version, state.loaded, state.stamp, state.pushed, is_partial

"""A client's record of which core has each of its samples, and of those that no core has yet."""

import itertools
from dataclasses import dataclass, field

from hotloop.client.fleet import resume
from hotloop.client.fleet.routing import prefix_keys
from hotloop.client.request import Request
from hotloop.client.sample import Sample
from hotloop.client.transport.base import Transport
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.messages import Abort, FinishReason, Retry, Submit
from hotloop.protocol.supervision import Place, Placed, ReplicaStatus, Status, Wanted

Entries = dict[int, tuple[Request, Sample]]
"""By the id that the core knows a sample by."""


@dataclass(slots=True)
class Seat:
    """This client's share of one replica."""

    status: ReplicaStatus
    linked: bool = False
    sent: Entries = field(default_factory=dict)
    queued: Entries = field(default_factory=dict)
    """To be sent once the replica is ready."""
    unwanted: dict[FinishReason, list[int]] = field(default_factory=dict)
    """Samples that have ended here, and that the core is still generating."""


class Dispatcher:
    """Only `flush` sends. With one replica it does so at once; with more it first asks where."""

    def __init__(self, transport: Transport, config: EngineConfig) -> None:
        self._transport, self._config = transport, config
        self.seats = [Seat(ReplicaStatus("starting")) for _ in range(config.data_parallel_size)]
        self.unplaced: Entries = {}
        self.status = Status([seat.status for seat in self.seats])
        self._order_ids = itertools.count()
        self._asked: tuple[int, list[list[int]]] | None = None
        """The order that the supervisor has yet to answer, and the ids of each of its prompts."""
        self._reported = [0] * len(self.seats)

    @property
    def is_linked(self) -> bool:
        return any(seat.linked for seat in self.seats)

    def add(self, entries: Entries) -> None:
        (self.unplaced if len(self.seats) > 1 else self.seats[0].queued).update(entries)

    def remove(self, sample_id: int, abort: FinishReason | None) -> None:
        """abort: why the sample ended, if its core has yet to be told."""
        self.unplaced.pop(sample_id, None)
        for seat in self.seats:
            seat.queued.pop(sample_id, None)
            if seat.sent.pop(sample_id, None) and abort:
                seat.unwanted.setdefault(abort, []).append(sample_id)

    def update(self, status: Status) -> list[tuple[Request, str]]:
        """Take back what dead cores held. Returns the requests that killed them, and how."""
        self.status, guilty = status, []
        for new in status.replicas[len(self.seats) :]:
            self.seats.append(Seat(new))
            self._reported.append(0)
        for replica, (seat, new) in enumerate(zip(self.seats, status.replicas, strict=True)):
            if seat.linked and new.generation != seat.status.generation:
                self._transport.link(replica, None)
                held = seat.sent.values() if new.crash else ()
                resume.record_crash([sample for _, sample in held], new.blamed, self._config)
                guilty += [(each, new.crash) for each, sample in held if resume.is_guilty(sample)]
                seat.queued, seat.sent, seat.unwanted = seat.sent | seat.queued, {}, {}
                seat.linked = False
            seat.status = new
        for seat in self.seats:
            if len(self.seats) > 1 and seat.status.state != "ready":
                self._unplace(seat)
        return guilty

    def place(self, answer: Placed) -> None:
        if self._asked is None or self._asked[0] != answer.id:
            return
        for ids, replica in zip(self._asked[1], answer.replicas, strict=True):
            self._reported[replica] += len(ids)
            if (seat := self.seats[replica]).status.state != "lost":
                seat.queued.update(
                    (id_, self.unplaced.pop(id_)) for id_ in ids if id_ in self.unplaced
                )
        self.unplaced = dict(self.unplaced)  # or every `_ask` would walk over the emptied slots
        self._asked = None

    def ask_again(self) -> None:
        """The supervisor's answer may have been lost."""
        self._asked = None

    def flush(self) -> None:
        for replica, seat in enumerate(self.seats):
            if not seat.linked and seat.status.state == "ready":
                self._transport.link(replica, seat.status.generation)
                seat.linked = True
            for reason, ids in seat.unwanted.items():
                self._transport.send(replica, Abort(ids.copy(), reason))
            seat.unwanted.clear()
            if seat.queued and seat.linked:
                self._submit(replica, seat)
        if len(self.seats) > 1 and self._asked is None:
            self._ask()

    def _unplace(self, seat: Seat) -> None:
        """A suspect waits for the replica that it may have killed, and spares the others."""
        lost = seat.status.state == "lost"
        moving = [id_ for id_, (_, s) in seat.queued.items() if lost or not resume.is_suspect(s)]
        self.unplaced.update((id_, seat.queued.pop(id_)) for id_ in moving)

    def _submit(self, replica: int, seat: Seat) -> None:
        samples = [sample for _, sample in seat.queued.values()]
        seat.sent.update(seat.queued)
        seat.queued.clear()
        # Whoever was blamed goes first, with nobody beside it who could be the real cause.
        for sample in sorted(
            filter(resume.is_suspect, samples), key=resume.times_blamed, reverse=True
        ):
            assert sample.crashes is not None
            self._transport.send(replica, Retry(resume.resubmission(sample), sample.crashes.ticket))
        if others := [resume.resubmission(s) for s in samples if not resume.is_suspect(s)]:
            self._transport.send(replica, Submit(others))

    def _ask(self) -> None:
        held = [len(seat.sent) + len(seat.queued) for seat in self.seats]
        if not self.unplaced and held == self._reported:
            return
        prompts: dict[Request, list[int]] = {}
        for sample_id, (request, _) in self.unplaced.items():
            prompts.setdefault(request, []).append(sample_id)
        wanted = [
            Wanted(len(ids), prefix_keys(request.samples[0].submitted, self._config))
            for request, ids in prompts.items()
        ]
        order = Place(next(self._order_ids), held, wanted)
        self._transport.tell(order)
        self._reported = held.copy()
        self._asked = (order.id, list(prompts.values())) if prompts else None

"""The supervisor's side of its clients: handshakes, placements, orders, health and relaying."""

import dataclasses
import itertools
from collections.abc import Callable

import zmq
from msgspec.structs import replace

from hotloop.client.fleet.baseline import Baseline
from hotloop.client.fleet.errands import Errands
from hotloop.client.fleet.expert_group import ExpertGroup
from hotloop.client.fleet.relay import Relay
from hotloop.client.fleet.replica import Replica
from hotloop.client.fleet.routing import Router
from hotloop.client.fleet.sequencer import Sequencer
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.endpoint import Endpoint, Frames
from hotloop.protocol.errors import EngineUnhealthyError, ErrorInfo, ProtocolError
from hotloop.protocol.messages import PROTOCOL_VERSION, Failure, Hello, Ready, Reply
from hotloop.protocol.supervision import (
    CheckHealth,
    Order,
    Place,
    Placed,
    Refresh,
    Relayed,
    Status,
    ToSupervisor,
    Welcome,
)


class Desk:
    """Nothing here is on the path of a token, except for clients that need the relay."""

    def __init__(
        self,
        endpoint: Endpoint[ToSupervisor],
        replicas: list[Replica],
        baseline: Baseline,
        welcome: Welcome,
        make_group: Callable[[Errands], ExpertGroup] | None,
    ) -> None:
        self._endpoint, self._replicas, self._welcome = endpoint, replicas, welcome
        self._relay = Relay(endpoint.socket.context)
        self._baseline = baseline
        self.errands = Errands(endpoint.socket.context)
        self.group = make_group(self.errands) if make_group else None
        self._sequencer = Sequencer(replicas, baseline, self.errands, self.group)
        self._welcomed: set[bytes] = set()
        self._numbers = itertools.count()
        self._status = Status([replica.status for replica in replicas])
        self._ready: Ready | None = None
        self._router: Router | None = None
        self._failure: Failure | None = None
        self._checks: list[tuple[bytes, CheckHealth, list[int]]] = []
        """Each with the number of heartbeats that every core has to have answered."""

    @property
    def sockets(self) -> list[zmq.Socket]:
        return [self._endpoint.socket, *self._relay.tunnels, *self.errands.sockets]

    @property
    def _members(self) -> list[Replica]:
        return [replica for replica in self._replicas if not replica.is_spare]

    def open(self, config: EngineConfig, revision: str | None) -> None:
        """Every replica has started."""
        args = dataclasses.replace(self._welcome.args, revision=revision)
        self._welcome = replace(self._welcome, args=args)
        self._ready, self._router = Ready(PROTOCOL_VERSION, config), Router(config)
        self._status = Status([replica.status for replica in self._replicas])
        self._endpoint.announce(self._ready)
        self._endpoint.announce(self._status)

    def fail(self, error: Exception) -> None:
        """Tell every client, including those that say hello later."""
        if self._failure is None:
            self._failure = Failure(ErrorInfo.of(error))
            self._endpoint.announce(self._failure)

    def serve(self, readable: list[zmq.Socket]) -> None:
        for socket in readable:
            for client, envelope, relayed in self._relay.from_core(socket):
                self._endpoint.send(client, envelope, relayed)
        self._publish_status()
        for client, message, frames in self._endpoint.receive():
            try:
                self._handle(client, message, frames)
            except ProtocolError as error:
                self._endpoint.refuse(client, error)
        for client in self._endpoint.take_gone():
            self._forget(client)
        answers = [] if self._failure else self._sequencer.advance()
        self._publish_status()  # first, so that a caller who has its answer also sees the effect
        for client, answer in answers:
            self._endpoint.send(client, answer)
        self._checks = [check for check in self._checks if not self._answer(*check)]

    def close(self) -> None:
        self._relay.close(lambda client, replica: True)
        self.errands.close()
        self._endpoint.close(linger_ms=200)

    def _publish_status(self) -> None:
        shown = [each.status for each in self._members]
        spare = [replace(each.status, state="lost") for each in self._replicas if each.is_spare]
        status = Status(shown + spare, self._baseline.adapters.added, len(spare))
        if self._router is None or self._failure or status == self._status:
            return
        if added := self._replicas[len(self._status.replicas) :]:
            self._router.add_replicas(len(added))
            self._welcome = replace(self._welcome, addresses=[r.address for r in self._replicas])
            self._endpoint.announce(replace(self._welcome, tokenizer_files={}))
        pairs = enumerate(zip(self._status.replicas, status.replicas, strict=False))
        ended = [index for index, (old, new) in pairs if old.generation != new.generation]
        self._relay.close(lambda client, replica: replica in ended)
        for replica in ended:
            self._router.forget_replica(replica)
        self._status = status
        self._endpoint.announce(status)

    def _handle(self, client: bytes, message: ToSupervisor, frames: Frames) -> None:
        match message:
            case _ if self._failure is not None:
                self._endpoint.send(client, self._failure)
            case Hello():
                self._greet(client)
            case _ if self._router is None:
                raise ProtocolError("the engine is not ready; wait for Ready")
            case Place() if self._router is not None:
                if chosen := self._router.place(client, message, self._candidates()):
                    self._endpoint.send(client, Placed(message.id, chosen))
            case Order():
                self._sequencer.add(client, message, frames)
            case Refresh():
                self._endpoint.send(client, Reply(message.id))
            case CheckHealth():
                self._checks.append((client, message, [each.probe() for each in self._replicas]))
            case Relayed(index, generation):
                if not 0 <= index < len(self._replicas) or len(frames) < 2:
                    raise ProtocolError("Relayed needs a replica, and frames to pass on to it")
                replica = self._replicas[index]
                if (replica.status.state, replica.status.generation) == ("ready", generation):
                    self._relay.to_core(client, message, replica.address, frames[1:])

    def _candidates(self) -> list[int]:
        """A request would rather wait for a restart than be refused."""
        ranks = [
            2
            if each.status.unavailable
            else {"ready": 0, "starting": 1, "lost": 3}[each.status.state]
            for each in self._members
        ]
        return [index for index, rank in enumerate(ranks) if rank == min(ranks)]

    def _greet(self, client: bytes) -> None:
        """A client that may have missed a `Status` says hello again."""
        if client not in self._welcomed:
            self._welcomed.add(client)
            self._endpoint.send(client, replace(self._welcome, number=next(self._numbers)))
        if self._ready is not None:
            self._endpoint.send(client, self._ready)
            self._endpoint.send(client, self._status)

    def _answer(self, client: bytes, check: CheckHealth, heartbeats: list[int]) -> bool:
        """Reply to a health check if its outcome is known."""
        asked = list(zip(self._members, heartbeats, strict=False))
        if check.serving_only:
            asked = [pair for pair in asked if pair[0].status.state == "ready"] or asked
        problems = [text for each, _ in asked if (text := each.problem(check.timeout))]
        if not problems and not all(each.has_answered(count) for each, count in asked):
            return False
        error = ErrorInfo.of(EngineUnhealthyError("; ".join(problems))) if problems else None
        self._endpoint.send(client, Reply(check.id, error=error))
        return True

    def _forget(self, gone: bytes) -> None:
        self._welcomed.discard(gone)
        self._sequencer.forget(gone)
        self._relay.close(lambda client, replica: client == gone)
        if self._router is not None:
            self._router.forget_client(gone)

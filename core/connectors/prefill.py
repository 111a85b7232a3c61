"""A prefill engine's connector: it runs decode engines' prompts, and lends them the blocks."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import zmq
from msgspec.structs import replace

from hotloop.core.connectors.base import Connector
from hotloop.core.connectors.identity import identify
from hotloop.core.connectors.scheduler import ConnectedScheduler
from hotloop.core.executor.base import Executor
from hotloop.core.request import Outbox, Request
from hotloop.protocol import pair
from hotloop.protocol.codec import Decoder, Encoder, Message
from hotloop.protocol.endpoint import has_message, watch_disconnects
from hotloop.protocol.errors import ConfigError, ProtocolError
from hotloop.protocol.messages import FinishReason, NewRequest

_DECODERS = b"decode engines"
"""The client that owns their prompts."""
_MOST_MESSAGES_AT_ONCE = 256
_SWEEP_SECONDS = 0.1

_Asked = pair.Greet | pair.Order | pair.Release


@dataclass(frozen=True)
class Core:
    """As much of the core as a client reaches."""

    submit: Callable[[bytes, NewRequest, Outbox], None]
    drop: Callable[[Request, FinishReason], None]
    is_held: Callable[[], bool]
    """Whether it is asleep, paused or changing its weights."""
    replica: int


@dataclass(slots=True)
class _Loan:
    peer: bytes
    order: pair.Order
    deadline: float
    blocks: list[int] = field(default_factory=list)
    job: int | None = None
    is_answered: bool = False


class Prefill(Connector):
    """Blocks stay where they were computed, and are held until they have been fetched."""

    def __init__(self, scheduler: ConnectedScheduler, executor: Executor, core: Core) -> None:
        assert scheduler.config.kv_transfer
        settings, replica = pair.settings_of(scheduler.config.kv_transfer), core.replica
        if replica >= len(settings.addresses):
            raise ConfigError(f"kv_transfer_config has no address for prefill replica {replica}")
        self._scheduler, self._kv, self._jobs = scheduler, scheduler.kv, scheduler.transfers.jobs
        self._core, self._longest = core, settings.timeout
        self._identify = partial(identify, scheduler.config, executor)
        self._identity = self._identify()
        self._encoder = Encoder()
        self._decoder: Decoder[_Asked] = Decoder(_Asked)
        self._loans: dict[int, _Loan] = {}
        """By the id of the request that computes the prompt."""
        self._by_ticket: dict[tuple[bytes, bytes], int] = {}
        self._ids = itertools.count()
        self._outbox: Outbox = defaultdict(list)
        self._ended: list[int] = []
        self._sweeps: list[float] = []
        self.socket = pair.serve(zmq.Context(), settings.addresses[replica], settings.key())
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._disconnects = watch_disconnects(self.socket)
        scheduler.transfers.sockets.append(self.socket)
        scheduler.on_remove.append(self._on_remove)

    @property
    def pending(self) -> bool:
        return bool(self._loans) or has_message(self.socket)

    def advance(self, wait: float) -> None:
        if wait and not self._ended:
            zmq.select([self.socket], [], [], wait)
        for _ in range(_MOST_MESSAGES_AT_ONCE):
            if not has_message(self.socket):
                break
            peer, *frames = self.socket.recv_multipart()
            self._take(peer, frames)
        self._answer()
        now, is_held = time.monotonic(), self._core.is_held()
        for number, loan in list(self._loans.items()):
            if loan.deadline <= now:
                self._close(number, "the prefill engine's timeout has passed")
            elif is_held and not loan.is_answered:
                self._close(number, "the prefill engine has paused")
        self._sweep(now)

    def let_go(self) -> None:
        for number in list(self._loans):
            self._close(number, "the prefill engine has reset its cache")

    def forget(self, new_weights: bool) -> None:
        if new_weights:
            self._identity = {}

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()
            self._disconnects.close(0)
            self.socket.close(0)
            self.socket.context.term()

    def _take(self, peer: bytes, frames: list[bytes]) -> None:
        try:
            message = self._decoder.decode(frames)
        except ProtocolError as error:
            self._send(peer, pair.Lent(b"", 0, str(error)))
            return
        if isinstance(message, pair.Greet):
            self._send(peer, pair.Greeted(self._own_identity(), self._kv.weights_version))
        elif isinstance(message, pair.Release):
            if (number := self._by_ticket.get((peer, message.ticket))) is not None:
                self._close(number)
        elif problem := self._refusal(peer, message):
            self._send(peer, pair.Lent(message.ticket, 0, problem))
        else:
            self._accept(peer, message)

    def _own_identity(self) -> pair.Identity | None:
        if self._core.is_held():
            return None
        self._identity = self._identity or self._identify()
        return self._identity

    def _refusal(self, peer: bytes, order: pair.Order) -> str:
        if (identity := self._own_identity()) is None:
            return "the prefill engine is asleep, paused or changing its weights"
        if found := pair.differences(order.identity, identity):
            return f"the prefill engine does not match: {'; '.join(found.values())}"
        if (peer, order.ticket) in self._by_ticket:
            return "the order's ticket is in use"
        counts = [(order.request.prompt.size - 1) // size for size in self._kv.block_sizes]
        is_whole = (0 <= g < len(counts) and 0 <= index < counts[g] for g, index in order.places)
        if len(order.places) > sum(counts) or not all(is_whole):
            return "the order names blocks that its prompt does not fill"
        return ""

    def _accept(self, peer: bytes, order: pair.Order) -> None:
        number = self._by_ticket[peer, order.ticket] = next(self._ids)
        deadline = time.monotonic() + min(order.seconds, self._longest)
        self._loans[number] = _Loan(peer, order, deadline)
        is_ranked = self._scheduler.config.scheduling_policy == "priority"
        request = replace(order.request, id=number, priority=order.request.priority * is_ranked)
        self._core.submit(_DECODERS, request, self._outbox)
        if (_DECODERS, number) not in self._scheduler.requests:
            self._ended.append(number)

    def _on_remove(self, request: Request) -> None:
        """Its blocks have only just been released, so they are still cached."""
        if request.client != _DECODERS or (loan := self._loans.get(request.id)) is None:
            return
        self._ended.append(request.id)
        for place in loan.order.places if len(request.tokens) > request.prompt_len else ():
            if (block := self._kv.pool.find(self._kv.key_at(request, *place))) is None:
                break
            loan.blocks.append(block)
        self._kv.pool.share(loan.blocks)

    def _answer(self) -> None:
        """The ranks hear of a loan before the decode engine does."""
        deltas = self._outbox.pop(_DECODERS, [])
        errors = {delta.id: delta.finished.error for delta in deltas if delta.finished}
        ended, self._ended = [number for number in self._ended if number in self._loans], []
        for loan in (self._loans[number] for number in ended):
            if loan.blocks:
                keys = pair.lent_keys(loan.order.ticket, len(loan.blocks))
                loan.job = self._jobs.start("lend", loan.blocks, None, keys)
        if ended:
            self._jobs.exchange()
        for number in ended:
            loan, error = self._loans[number], errors.get(number)
            if loan.blocks:
                loan.is_answered = True
                self._send(loan.peer, pair.Lent(loan.order.ticket, len(loan.blocks)))
            else:
                why = error.to_exception() if error else "it was aborted"
                self._close(number, f"the prefill engine did not run the prompt: {why}")

    def _close(self, number: int, problem: str = "") -> None:
        loan = self._loans.pop(number)
        del self._by_ticket[loan.peer, loan.order.ticket]
        if problem and not loan.is_answered:
            self._send(loan.peer, pair.Lent(loan.order.ticket, 0, problem))
        if loan.job is not None:
            self._jobs.end(loan.job)
        self._kv.pool.release(loan.blocks)
        if request := self._scheduler.requests.get((_DECODERS, number)):
            self._core.drop(request, "abort")

    def _sweep(self, now: float) -> None:
        """ZeroMQ says that a connection has ended, but not whose, and before a send would fail."""
        while has_message(self._disconnects):
            self._disconnects.recv_multipart()
            self._sweeps = [*self._sweeps[:1], now + _SWEEP_SECONDS]
        if self._sweeps and self._sweeps[0] <= now:
            del self._sweeps[0]
            peers = {loan.peer for loan in self._loans.values()}
            gone = {peer for peer in peers if not self._send(peer, pair.Greeted())}
            for number in [number for number, loan in self._loans.items() if loan.peer in gone]:
                self._close(number)

    def _send(self, peer: bytes, message: Message) -> bool:
        try:
            self.socket.send_multipart([peer, *self._encoder.encode(message)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

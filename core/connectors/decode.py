"""A decode engine's connector: it has a prefill engine compute a prompt, and loads the blocks."""

import os
import time
from functools import partial
from hashlib import sha256

import numpy as np
import zmq

from hotloop.core.connectors.base import Connector, Load
from hotloop.core.connectors.identity import identify
from hotloop.core.connectors.jobs import Jobs
from hotloop.core.executor.base import Executor, Report
from hotloop.core.request import Request
from hotloop.protocol import pair
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.endpoint import has_message
from hotloop.protocol.errors import ConfigError, ProtocolError
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.params import TokenParams

_CONNECT_SECONDS, _GREET_SECONDS = 0.5, 5.0


class Decode(Connector):
    """A prompt is ordered once there is room for it here, so the prefill engine never runs ahead.

    Requests stay with this engine throughout. Whatever goes wrong, it computes them itself.
    """

    def __init__(
        self, config: EngineConfig, jobs: Jobs, executor: Executor, report: Report
    ) -> None:
        assert config.kv_transfer
        settings = pair.settings_of(config.kv_transfer)
        self.timeout, self._jobs, self._report = settings.timeout, jobs, report
        self._identify = partial(identify, config, executor)
        self._identity = self._identify()
        self._encoder = Encoder()
        self._decoder: Decoder[pair.Greeted | pair.Lent] = Decoder(pair.Greeted | pair.Lent)
        self._orders: dict[bytes, tuple[Load, int]] = {}
        """By ticket. The number is how often the link had broken when the order was sent."""
        self._tickets: dict[Load, bytes] = {}
        self._context, key = zmq.Context(), settings.key()
        self._links = [pair.Link(self._context, address, key) for address in settings.addresses]
        try:
            self._shake_hands(settings.require_match)
        except BaseException:
            self.close()
            raise

    def offer(self, keys: list[bytes]) -> int:
        return len(keys)

    def start(self, load: Load) -> None:
        if (number := self._choose()) is None:
            return load.finish(load, 0, self._absence())
        link, ticket = self._links[number], bytes([number]) + os.urandom(15)
        self._identity = self._identity or self._identify()
        request = _prompt_of(load.request)
        order = pair.Order(ticket, self._identity, request, load.places, self.timeout)
        self._orders[ticket], self._tickets[load] = (load, link.breaks), ticket
        if not link.send(self._encoder.encode(order)):
            load.finish(load, 0, self._absence())

    def stop(self, load: Load) -> None:
        if ticket := self._tickets.pop(load, None):
            del self._orders[ticket]
            self._links[ticket[0]].send(self._encoder.encode(pair.Release(ticket)))

    @property
    def pending(self) -> bool:
        return bool(self._orders)

    def advance(self, wait: float) -> None:
        if wait:
            zmq.select([link.socket for link in self._links], [], [], wait)
        for link in self._links:
            link.refresh()
            while message := self._receive(link):
                if isinstance(message, pair.Lent) and message.ticket in self._orders:
                    self._fetch(self._orders[message.ticket][0], message)
        for ticket, (load, breaks) in list(self._orders.items()):
            if (link := self._links[ticket[0]]).breaks != breaks:
                load.finish(load, 0, f"the prefill engine at {link.address} has gone")

    def forget(self, new_weights: bool) -> None:
        if new_weights:
            self._identity = {}

    def close(self) -> None:
        while self._links:
            self._links.pop().close()
        self._context.term()

    def _fetch(self, load: Load, lent: pair.Lent) -> None:
        if load.job is not None:
            return
        if (count := min(lent.count, len(load.blocks))) <= 0:
            return load.finish(load, 0, lent.problem)
        keys = pair.lent_keys(lent.ticket, count)
        load.job = self._jobs.start("load", load.blocks[:count], partial(load.finish, load), keys)

    def _choose(self) -> int | None:
        """The prefill replica that is up and has the fewest of this engine's blocks to compute."""
        for link in self._links:
            link.refresh()
        work = {number: 0 for number, link in enumerate(self._links) if link.is_up}
        for ticket, (load, _) in self._orders.items() if len(work) > 1 else ():
            if ticket[0] in work:
                work[ticket[0]] += len(load.blocks)
        return min(work, key=work.__getitem__, default=None)

    def _absence(self) -> str:
        return f"no prefill engine answers at {', '.join(link.address for link in self._links)}"

    def _receive(self, link: pair.Link) -> pair.Greeted | pair.Lent | None:
        while has_message(link.socket):
            try:
                return self._decoder.decode(link.socket.recv_multipart())
            except ProtocolError as error:
                self._report(f"{link.address} does not answer as a prefill engine: {error}")
        return None

    def _shake_hands(self, require_match: bool) -> None:
        """Refuse to start beside a wrong engine. One that comes later refuses each order."""
        began = time.monotonic()
        for link in self._links:
            while not link.is_up and time.monotonic() < began + _CONNECT_SECONDS:
                link.refresh(0.05)
            link.refresh()
            answer = self._greet(link) if link.is_up else None
            if answer is None or answer.identity is None:
                self._report(
                    f"No prefill engine is ready at {link.address}, or its key differs; "
                    "until one is, prompts are computed here"
                )
                continue
            found = pair.differences(self._identity, answer.identity)
            if answer.weights_version:  # this engine may be about to get the same update
                found.pop("weights", None)
            if found and require_match:
                how = "; ".join(found.values())
                raise ConfigError(f"the prefill engine at {link.address} does not match: {how}")

    def _greet(self, link: pair.Link) -> pair.Greeted | None:
        deadline, is_sent = time.monotonic() + _GREET_SECONDS, False
        while link.is_up and time.monotonic() < deadline:
            is_sent = is_sent or link.send(self._encoder.encode(pair.Greet()))
            link.refresh(0.05)
            if isinstance(answer := self._receive(link), pair.Greeted):
                return answer
        return None


def _prompt_of(request: Request) -> NewRequest:
    """All that a request's KV depends on. Its sampling options and grammar stay here."""
    adapter = None
    if request.adapter:
        # Ids are each engine's own, and may be bound anew, so this one stands for the content.
        path, content = request.adapter.path, request.adapter_digest.decode()
        number = int.from_bytes(sha256(f"{content}{path}".encode()).digest()[:7]) + 2**56
        adapter = LoRARequest(request.adapter.name, number, path, digest=content)
    return NewRequest(
        id=0,
        prompt=np.array(request.tokens, np.int32),
        params=TokenParams(temperature=0.0, seed=0, max_tokens=1),
        priority=request.priority,
        arrival_time=request.arrival_time,
        cache_salt=request.cache_salt,
        media=request.media,
        adapter=adapter,
    )

"""Lets suspect requests into a core one at a time, so that a crash points at one of them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from hotloop.core.engine import EngineCore
from hotloop.protocol.live import Pause, Sleep
from hotloop.protocol.messages import (
    Abort,
    Call,
    ClientMessage,
    CoreMessage,
    NewRequest,
    Outputs,
    Retry,
    Submit,
)
from hotloop.protocol.supervision import OnTrial

_TRIAL_STEPS = 4
"""A crash can take the last token or two with it, and the client must see that there was one."""


class Probation:
    """A suspect is on trial from when the core gets it until it has given a few tokens.

    Other new requests wait their turn too. They could be the real cause of a crash, and each
    suspect would have to wait behind all of them.
    """

    def __init__(self, core: EngineCore, announce: Callable[[OnTrial], None]) -> None:
        self._core = core
        self._announce = announce
        self.is_active = False
        """While it is, the loop must call `admit` before each step and `observe` after."""
        self._on_trial: tuple[bytes, int] | None = None
        self._steps_left = 0
        self._line: OrderedDict[tuple[bytes, int], tuple[NewRequest, int | None]] = OrderedDict()
        """By client and id: a request, and its ticket if it is a suspect."""

    @property
    def can_admit(self) -> bool:
        return self.is_active and not self._on_trial

    def handle(self, client: bytes, message: ClientMessage) -> None:
        match message:
            case Retry(request, ticket):
                self._join(client, request, ticket)
                self.is_active = True
            case Submit(requests) if self.is_active and not self._core.live.refusal():
                for request in requests:
                    self._join(client, request, None)
            case Abort(ids) if self.is_active:
                self._core.handle(client, message)
                self._drop(client, ids)
            case Call(_, Pause(mode=mode) | Sleep(mode=mode)) if mode != "keep":
                while self._line:  # it is to abort these too, or to wait for them
                    (owner, _), (request, _) = self._line.popitem(last=False)
                    self._core.handle(owner, Submit([request]))
                if self._on_trial:
                    self._acquit()
                self._core.handle(client, message)
            case _:
                self._core.handle(client, message)

    def drop_client(self, client: bytes) -> None:
        self._core.drop_client(client)
        held = [*self._line, self._on_trial] if self._on_trial else self._line
        self._drop(client, [request_id for owner, request_id in held if owner == client])

    def admit(self) -> None:
        """Pass requests to the core, up to and including the next suspect."""
        while self._line and not self._on_trial:
            (client, _), (request, ticket) = self._line.popitem(last=False)
            if ticket is not None:
                self._on_trial, self._steps_left = (client, request.id), _TRIAL_STEPS
                self._announce(OnTrial(ticket))
            self._core.handle(client, Submit([request]))
        self.is_active = self._on_trial is not None

    def observe(self, client: bytes, message: CoreMessage) -> None:
        for delta in message.deltas if isinstance(message, Outputs) else ():
            if (client, delta.id) == self._on_trial:
                self._steps_left -= 1
                if delta.finished or not self._steps_left:
                    return self._acquit()

    def _join(self, client: bytes, request: NewRequest, ticket: int | None) -> None:
        if twin := self._line.pop((client, request.id), None):
            self._core.handle(client, Submit([twin[0], request]))  # which refuses them
        else:
            self._line[client, request.id] = (request, ticket)

    def _drop(self, client: bytes, ids: Iterable[int]) -> None:
        for request_id in ids:
            self._line.pop((client, request_id), None)
            if (client, request_id) == self._on_trial:
                self._acquit()

    def _acquit(self) -> None:
        self._on_trial = None
        self._announce(OnTrial(None))

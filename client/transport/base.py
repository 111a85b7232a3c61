"""What a session needs from any way of reaching an engine."""

from typing import Protocol

from hotloop.protocol.messages import ClientMessage
from hotloop.protocol.supervision import ToClient, ToSupervisor


class Transport(Protocol):
    """No method waits for the engine but `close`, so one serves both sync and async callers."""

    starter_key: bytes
    """Empty unless this process started the engine's cores."""
    descriptors: tuple[int, ...]
    """One of these turns readable when there is something new, or when the engine has gone.

    That is promised only after a `receive` with no send since: ZeroMQ signals edges, and a send
    can consume the signal.
    """

    def tell(self, message: ToSupervisor) -> None:
        """Queue a message for the supervisor."""

    def link(self, replica: int, generation: int | None) -> None:
        """Connect to this core of a replica, or to none. Nothing more comes from an earlier one."""

    def send(self, replica: int, message: ClientMessage) -> None:
        """Queue a message for a linked core. It is dropped if the core has gone."""

    def receive(self) -> list[ToClient]:
        """All that has arrived. Raises `EngineDeadError` if the engine went and left nothing."""

    def hang_up(self) -> None:
        """Start to let go. Any thread may call this, and it wakes whoever is waiting."""

    def close(self) -> None:
        """Hang up, stop the engine if it is ours, and release everything. May be called twice."""

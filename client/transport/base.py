"""What a session needs from any way of reaching an engine core."""

from typing import Protocol

from hotloop.protocol.messages import ClientMessage, CoreMessage


class Transport(Protocol):
    """No method waits for the core but `close`, so one transport serves sync and async callers."""

    descriptors: tuple[int, ...]
    """One of these turns readable when there is something new, or when the core has gone.

    That is promised only after a `receive` with no `send` since: ZeroMQ signals edges, and a send
    can consume the signal.
    """

    def send(self, message: ClientMessage) -> None:
        """Queue a message. It is dropped if the core has gone."""

    def receive(self) -> list[CoreMessage]:
        """All that has arrived. Raises `EngineDeadError` if the core has gone and left nothing."""

    def hang_up(self) -> None:
        """Tell the core to stop. Any thread may call this, and it wakes whoever is waiting."""

    def close(self) -> None:
        """Hang up, wait for the core to stop, and release everything. May be called twice."""

"""What the core asks of each connector, and the load that it has one carry out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from hotloop.core.request import Request


@dataclass(slots=True, eq=False)
class Load:
    """Blocks on their way in, for a request that holds a row and all the room it needs."""

    request: Request
    source: "Connector"
    keys: list[bytes]
    places: list[tuple[int, int]]
    """Each block's KV group, and its index in that group's table."""
    blocks: list[int]
    finish: Callable[["Load", int, str], None]
    """For the source to call, with the number of leading blocks that are whole and any error."""
    deadline: float = math.inf
    job: int | None = None
    followers: list[Request] = field(default_factory=list)
    """Requests that need the same blocks, and wait rather than load them again."""


class Connector:
    """No method waits for anything, but `advance` when it is told that it may."""

    timeout = math.inf

    def offer(self, keys: list[bytes]) -> int:
        """How many of these leading blocks are worth trying to load."""
        return 0

    def reserve(self, load: Load) -> None:
        """Keep what was offered. Finding room for the load, which comes next, evicts blocks."""

    def start(self, load: Load) -> None:
        raise NotImplementedError

    def stop(self, load: Load) -> None:
        """The load is over: done, failed or no longer wanted."""

    @property
    def pending(self) -> bool:
        """Whether `advance` has anything to do."""
        return False

    def advance(self, wait: float) -> None:
        """Called between steps. wait: the most seconds to wait for news."""

    def give_way(self) -> bool:
        """Let go of some blocks that requests need, and say whether there were any."""
        return False

    def let_go(self) -> None:
        """Let go of every block, since the device's cache is about to be forgotten."""

    def forget(self, new_weights: bool) -> None:
        """The weights have changed, or else a caller has asked for `reset_connector`."""

    def close(self) -> None:
        pass

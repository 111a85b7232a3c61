"""How the cores of replicas that share experts agree on each step: in rounds of one vote each."""

import contextlib
import select
import socket
import struct
from typing import NamedTuple

from hotloop.protocol.plan import Pace

_VOTE = struct.Struct("4? 3i 2?")
_NOSIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Stance(NamedTuple):
    """Of one core or, with each field true if it is of any, of the group."""

    held: bool = False
    """A control call is under way, which may keep the core from answering for long."""
    unable: bool = False
    """Its experts cannot run."""
    busy: bool = False
    """It has requests to run."""
    draining: bool = False


class Lockstep:
    """Every core sends its vote to every other, and all draw the same conclusion from them.

    Rounds follow each other while the group is going. Otherwise only a core whose stance has
    changed starts one, and its vote wakes the others. Votes queue, so none can be missed.
    """

    def __init__(self) -> None:
        self.peers: list[socket.socket] = []
        self.is_whole = False
        """If not, nothing happens until the supervisor makes a new group or ends this process."""
        self.is_going = False
        """Whether the next round may launch a step. Each core has promised to take part in it."""
        self._said = Stance()

    def join(self, peers: list[socket.socket]) -> None:
        self.leave()
        self.peers, self.is_whole, self._said = peers, True, Stance(held=True)

    def leave(self) -> None:
        for peer in self.peers:
            peer.close()
        self.peers, self.is_whole, self.is_going = [], False, False

    def is_due(self, stance: Stance) -> bool:
        """A held core starts no round: the others may be in a call that waits for it."""
        has_news = self.is_whole and stance != self._said and not stance.held
        return self.is_going or has_news or self._any_peer(select.POLLIN)

    def has_lost_a_peer(self) -> bool:
        return self._any_peer(select.POLLHUP)

    def vote(self, stance: Stance, pace: Pace) -> tuple[Stance, Pace] | None:
        """Wait for the round's other votes, and return the group's. None if a core has gone."""
        own = (*stance, pace.tokens, pace.requests, pace.prefills, pace.adapted, pace.eager)
        try:
            for peer in self.peers:
                peer.sendall(_VOTE.pack(*own), _NOSIGNAL)
            votes = [_VOTE.unpack(p.recv(_VOTE.size, socket.MSG_WAITALL)) for p in self.peers]
        except (OSError, struct.error):
            self.leave()
            return None
        most = [max(column) for column in zip(own, *votes, strict=True)]
        group, self._said = Stance(*most[: len(stance)]), stance
        self.is_going = group.busy and not group.held and not group.unable
        return group, Pace(*most[len(stance) :])

    def _any_peer(self, event: int) -> bool:
        poll = select.poll()
        for peer in self.peers:
            poll.register(peer, event)
        return bool(poll.poll(0))


class Meeting(contextlib.AbstractContextManager["Meeting"]):
    """Connects the cores of a new group, through a private folder."""

    def __init__(self, folder: str, replica: int, replicas: int) -> None:
        self._folder, self._replica, self._replicas = folder, replica, replicas
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{folder}/{replica}")
        self._listener.listen(replicas)

    def peers(self) -> list[socket.socket]:
        """Call it once every core is known to have made its `Meeting`."""
        peers = [socket.socket(socket.AF_UNIX) for _ in range(self._replica)]
        for other, peer in enumerate(peers):
            peer.connect(f"{self._folder}/{other}")
        return peers + [
            self._listener.accept()[0] for _ in range(self._replica + 1, self._replicas)
        ]

    def __exit__(self, *exception: object) -> None:
        self._listener.close()

"""Frees the KV blocks that sliding windows have left behind."""

from hotloop.core.addon import Addon
from hotloop.core.kv_manager import KVManager
from hotloop.core.request import Run


class Windows(Addon):
    """Steps in flight may still read a freed block, but before any later step writes to it."""

    def __init__(self, kv: KVManager) -> None:
        self._kv = kv
        self._groups = [(group, each) for group, each in enumerate(kv.policies) if each.slides]

    def begin(self, running: list[Run]) -> None:
        for run in running:
            # `computed` counts drafts that may yet be rejected.
            position = min(run.computed, len(run.request.tokens) - 1)
            if position >= run.slides_at:
                self._slide(run, position)

    def _slide(self, run: Run, position: int) -> None:
        """Free what no token from `position` on reads, and note when there will be more to free."""
        next_moves = []
        for group, policy in self._groups:
            first = self._kv.release_before(run, group, policy.first_read(position))
            end_of_first = (first + 1) * policy.size
            next_moves.append(end_of_first + policy.group.window - 1)
        run.slides_at = min(next_moves)

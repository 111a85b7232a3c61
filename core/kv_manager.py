"""Each running request's block tables, and the prefix cache that lets requests share blocks."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from hashlib import sha256

from hotloop.core.block_pool import BlockPool
from hotloop.core.kv_policies import policies_of
from hotloop.core.request import Request, Run
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.media import marks
from hotloop.protocol.plan import BlockWrite

NO_BLOCK = -1
"""Fills the leading cells of a table that a window has left behind. No device is told of it."""


@dataclass(slots=True)
class Prefix:
    """A request's leading tokens whose KV is in the cache."""

    length: int
    tables: list[list[int]]
    """For each KV group, the blocks that hold them."""


class KVManager:
    """A run has one block table for each KV group, and every group draws on the one pool.

    Most models have one group, whose policy keeps every block until the run ends.
    """

    def __init__(self, config: EngineConfig) -> None:
        self.pool = BlockPool(config.num_blocks)
        self.policies = policies_of(config)
        self.block_sizes = [policy.size for policy in self.policies]
        self._cached_groups = {n: each for n, each in enumerate(self.policies) if each.caches}
        # Without a causal mask, a prefix's keys depend on what follows it.
        causal = all(policy.group.causal for policy in self._cached_groups.values())
        self.caching = config.enable_prefix_caching and causal
        self.stride = math.lcm(*(policy.size for policy in self._cached_groups.values()))
        """Prefixes are shared in steps of this many tokens, which end a block in every group."""
        self.weights_version = 0
        drafter = config.model.drafter
        self.overhang = 1 if drafter and drafter.caches_next_token else 0
        """Tokens after a block that its content depends on."""
        self.on_publish: Callable[[bytes, int], None] | None = None
        """Told of the key and the block of each prefix that a step adds to the cache."""
        self.on_new_weights: Callable[[], None] = lambda: None

    # Before admission. Nothing here takes a block.

    def find_prefix(self, request: Request) -> Prefix:
        """The longest cached prefix that `request` may use."""
        prefix = Prefix(self._cached_length(request), [[] for _ in self.policies])
        for group, policy in self._cached_groups.items():
            first, end = policy.first_read(prefix.length), prefix.length // policy.size
            keys = self._keys(request, group, end)[first:end]
            prefix.tables[group] = [NO_BLOCK] * first + self.pool.blocks_of(keys)
        return prefix

    def fits(self, request: Request, prefix: Prefix, spare: int) -> bool:
        """Whether all of the request's known tokens fit and leave `spare` blocks free."""
        needed = self.blocks_for(request, prefix.length)
        for table in prefix.tables:  # a block that another run holds already costs nothing
            needed -= self.pool.count_held(table[_first_held(table) :])
        return needed + spare <= self.pool.num_free

    def blocks_for(self, request: Request, start: int = 0) -> int:
        """The most that its known tokens hold at once, after a prefix of `start`."""
        return sum(policy.most_held(start, len(request.tokens)) for policy in self.policies)

    def longest_prefix(self, request: Request) -> int:
        """The most tokens that could come from the cache, if it had them all."""
        return request.reusable_tokens // self.stride * self.stride

    def _cached_length(self, request: Request) -> int:
        """The length of the longest prefix from which every group can go on."""
        length = self.longest_prefix(request) if self.caching else 0
        while length:
            tried = length
            for group, policy in self._cached_groups.items():
                keys = self._keys(request, group, length // policy.size)
                length = policy.usable(length, self.stride, keys, self.pool)
            # A window that can go on from one prefix may lack the blocks for a shorter one.
            if length == tried or len(self._cached_groups) == 1:
                break
        return length

    # A run's life. Each change to a table is added to `writes`, for the device.

    def attach(self, run: Run, prefix: Prefix, writes: list[BlockWrite]) -> None:
        """Start a run's block tables from a cached prefix."""
        run.blocks = prefix.tables
        run.computed = run.capacity = run.published = prefix.length
        for group, table in enumerate(prefix.tables):
            first = _first_held(table)
            if shared := table[first:]:
                self.pool.share(shared)
                writes.append(BlockWrite(group, run.row, first, shared))

    def grow(self, run: Run, length: int, writes: list[BlockWrite]) -> bool:
        """Make room for `length` tokens, or change nothing and return False."""
        missing = []
        for table, policy in zip(run.blocks, self.policies, strict=True):
            missing.append(policy.cells(length) - len(table))
        if sum(missing) > self.pool.num_free:
            return False
        capacities = []
        for group, table in enumerate(run.blocks):
            if missing[group]:
                new = [self.pool.take() for _ in range(missing[group])]
                writes.append(BlockWrite(group, run.row, len(table), new))
                table += new
            capacities.append(self.policies[group].capacity(len(table)))
        run.capacity = min(capacities)
        return True

    def publish(self, run: Run) -> None:
        """Offer the cache each full block whose tokens are confirmed and whose KV is scheduled.

        Scheduled is enough: every layer writes a batch's KV before it reads any, so even a
        request later in the same batch may use these blocks.
        """
        confirmed = len(run.request.tokens) - self.overhang
        start, end = run.published, min(run.computed, confirmed) // self.stride * self.stride
        if end <= start:
            return
        run.published = end
        if not self.caching:
            return
        for group, policy in self._cached_groups.items():
            table, keys = run.blocks[group], self._keys(run.request, group, end // policy.size)
            for cell in range(start // policy.size, end // policy.size):
                if table[cell] == NO_BLOCK:
                    continue
                is_new = self.pool.publish(table[cell], keys[cell])
                if is_new and self.on_publish:
                    self.on_publish(keys[cell], table[cell])

    def release_before(self, run: Run, group: int, cell: int) -> int:
        """Free one table's blocks before `cell`, and return the first cell that still has one."""
        table = run.blocks[group]
        first = _first_held(table)
        self.pool.release(table[first:cell])
        table[first:cell] = [NO_BLOCK] * (cell - first)
        return max(first, cell)

    def release(self, run: Run) -> None:
        """Steps in flight may still write to these blocks, but before any later step does."""
        for table in run.blocks:
            self.pool.release(table[_first_held(table) :])

    # The keys under which the pool caches blocks.

    def change_weights(self, version: int) -> None:
        """The cache must have been reset. A restored version may repeat an earlier number."""
        self.weights_version = version
        self.on_new_weights()

    def key_at(self, request: Request, group: int, cell: int) -> bytes:
        return self._keys(request, group, cell + 1)[cell]

    def _keys(self, request: Request, group: int, count: int) -> list[bytes]:
        """At least `count` block keys. Each hashes its block's tokens and the key before it."""
        keys = request.block_keys.setdefault(group, [])
        if len(keys) >= count:
            return keys
        # The one-byte tags keep a chosen salt from ever hashing like a chain of blocks.
        if keys:
            key = keys[-1]
        else:
            origin = (self.weights_version, group, request.cache_salt, request.adapter_digest)
            key = sha256(b"o" + repr(origin).encode()).digest()
        size = self.block_sizes[group]
        for start in range(len(keys) * size, count * size, size):
            tokens = request.tokens[start : start + size + self.overhang]
            media = marks(request.media, start, start + len(tokens)) if request.media else b""
            key = sha256(b"b" + key + tokens.tobytes() + media).digest()
            keys.append(key)
        return keys


def _first_held(table: list[int]) -> int:
    """The first cell that has a block."""
    if not table or table[0] != NO_BLOCK:
        return 0
    return bisect.bisect_left(table, True, key=lambda block: block != NO_BLOCK)

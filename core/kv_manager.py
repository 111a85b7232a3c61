"""Each running request's block tables, and the prefix cache that lets requests share blocks."""

import bisect
import itertools
import math
from collections.abc import Callable
from hashlib import sha256

from hotloop.core.block_pool import BlockPool
from hotloop.core.kv_policies import policies_of
from hotloop.core.request import Request, Run
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.media import marks
from hotloop.protocol.plan import BlockWrite

Prefix = list[list[int]]
"""For each KV group, the cached blocks that hold the same leading tokens."""
NO_BLOCK = -1
"""Fills the leading cells of a table that a window has left behind. No device is told of it."""


def held(table: list[int]) -> list[int]:
    return table[_first_held(table) :]


def _first_held(table: list[int]) -> int:
    return bisect.bisect_left(table, True, key=NO_BLOCK.__ne__)


class KVManager:
    def __init__(self, config: EngineConfig) -> None:
        self.pool = BlockPool(config.num_blocks)
        self.block_sizes = [group.block_size for group in config.kv_groups]
        self.policies = policies_of(config)
        self._cached = [(n, each) for n, each in enumerate(self.policies) if each.caches]
        self._sliding = [(n, each) for n, each in enumerate(self.policies) if each.slides]
        # Without a causal mask, a prefix's keys depend on what follows it.
        causal = all(each.group.causal for _, each in self._cached)
        self.caching = config.enable_prefix_caching and causal
        self.stride = math.lcm(*(each.size for _, each in self._cached))
        """Prefixes are shared in steps of this many tokens, which end a block in every group."""
        self.weights_version = 0
        drafter = config.model.drafter
        self.overhang = int(drafter is not None and drafter.caches_next_token)
        """Tokens after a block that its content depends on."""
        self.on_publish: Callable[[bytes, int], None] | None = None
        """Told of the key and the block of each prefix that a step adds to the cache."""
        self.on_new_weights: Callable[[], None] = lambda: None

    def change_weights(self, version: int) -> None:
        """The cache must have been reset. A restored version may repeat an earlier number."""
        self.weights_version = version
        self.on_new_weights()

    def find_prefix(self, request: Request) -> Prefix:
        """The longest cached prefix that `request` may use."""
        length = request.reusable_tokens // self.stride * self.stride if self.caching else 0
        finders = {group: self._finder(request, group, length) for group, _ in self._cached}
        # A window that can continue one prefix may lack the blocks for a shorter one.
        groups, agreed = itertools.cycle(self._cached), 0
        while length and agreed < len(self._cached):
            group, policy = next(groups)
            usable = policy.usable(length, self.stride, finders[group])
            length, agreed = usable, agreed + 1 if usable == length else 1
        prefix: Prefix = [[] for _ in self.policies]
        for group, policy in self._cached:
            first = policy.first_read(length)
            found = map(finders[group], range(first, length // policy.size))
            prefix[group] = [NO_BLOCK] * first + [block for block in found if block is not None]
        return prefix

    def beyond(self, request: Request, prefix: Prefix) -> dict[bytes, tuple[int, int]]:
        """By key, the group and index of each block that could extend `prefix`, earliest first."""
        start = len(prefix[0]) * self.block_sizes[0]
        end = request.reusable_tokens // self.stride * self.stride
        places = sorted(
            (index * size, group, index)
            for group, size in enumerate(self.block_sizes)
            for index in range(start // size, end // size)
        )
        return {self.key_at(request, group, index): (group, index) for _, group, index in places}

    def key_at(self, request: Request, group: int, index: int) -> bytes:
        return self._keys(request, group, index + 1)[index]

    def blocks_for(self, request: Request, start: int = 0) -> int:
        """The most that its known tokens hold at once, after a prefix of `start`."""
        return sum(policy.most_held(start, len(request.tokens)) for policy in self.policies)

    def fits(self, request: Request, prefix: Prefix, spare: int) -> bool:
        """Whether all of the request's known tokens fit and leave `spare` blocks free."""
        in_use = sum(self.pool.holders[block] > 0 for blocks in prefix for block in held(blocks))
        needed = self.blocks_for(request, len(prefix[0]) * self.block_sizes[0])
        return needed - in_use + spare <= self.pool.num_free

    def attach(self, run: Run, prefix: Prefix, writes: list[BlockWrite]) -> None:
        """Start a run's block tables from a cached prefix."""
        run.blocks = prefix
        run.computed = run.capacity = run.published = len(prefix[0]) * self.block_sizes[0]
        for group, table in enumerate(prefix):
            if blocks := held(table):
                self.pool.share(blocks)
                writes.append(BlockWrite(group, run.row, len(table) - len(blocks), blocks))

    def grow(self, run: Run, length: int, writes: list[BlockWrite]) -> bool:
        """Make room for `length` tokens, or change nothing and return False."""
        tables = list(zip(run.blocks, self.policies, strict=True))
        missing = [policy.cells(length) - len(blocks) for blocks, policy in tables]
        if sum(missing) > self.pool.num_free:
            return False
        for group, count in enumerate(missing):
            if count:
                new = [self.pool.take() for _ in range(count)]
                writes.append(BlockWrite(group, run.row, len(run.blocks[group]), new))
                run.blocks[group] += new
        run.capacity = min(policy.capacity(len(blocks)) for blocks, policy in tables)
        return True

    def slide(self, runs: list[Run]) -> None:
        """Before a step is planned, free the blocks that neither it nor a later one will read.

        Steps in flight may still read them, but before any later step writes.
        """
        for run in runs if self._sliding else ():
            # `computed` counts drafts that may yet be rejected.
            position = min(run.computed, len(run.request.tokens) - 1)
            if position < run.slides_at:
                continue
            run.slides_at = 2**62
            for group, policy in self._sliding:
                table, end = run.blocks[group], policy.first_read(position)
                start = _first_held(table)
                self.pool.release(table[start:end])
                table[start:end] = [NO_BLOCK] * (end - start)
                next_move = (max(start, end) + 1) * policy.size + policy.group.window - 1
                run.slides_at = min(run.slides_at, next_move)

    def publish(self, run: Run) -> None:
        """Offer the cache each full block whose tokens are confirmed and whose KV is scheduled.

        Scheduled is enough: every layer writes a batch's KV before it reads any, so even a
        request later in the same batch may use these blocks.
        """
        confirmed = len(run.request.tokens) - self.overhang
        length = min(run.computed, confirmed) // self.stride * self.stride
        if length <= run.published:
            return
        for group, policy in self._cached if self.caching else ():
            size, table = policy.size, run.blocks[group]
            keys = self._keys(run.request, group, length // size)
            for index in range(max(run.published // size, _first_held(table)), length // size):
                block = table[index]
                if self.pool.publish(block, keys[index]) and self.on_publish:
                    self.on_publish(keys[index], block)
        run.published = length

    def release(self, run: Run) -> None:
        """Steps in flight may still write to these blocks, but before any later step does."""
        for blocks in run.blocks:
            self.pool.release(held(blocks))

    def _finder(self, request: Request, group: int, length: int) -> Callable[[int], int | None]:
        """From a cell within `length` tokens to the cached block that could fill it."""
        keys, find = self._keys(request, group, length // self.block_sizes[group]), self.pool.find
        return lambda index: find(keys[index])

    def _keys(self, request: Request, group: int, count: int) -> list[bytes]:
        """At least `count` block keys. Each hashes its block's tokens and the key before it."""
        keys = request.block_keys.setdefault(group, [])
        if len(keys) < count:
            size = self.block_sizes[group]
            origin = (self.weights_version, group, request.cache_salt, request.adapter_digest)
            # The one-byte tags keep a chosen salt from ever hashing like a chain of blocks.
            key = keys[-1] if keys else sha256(b"o" + repr(origin).encode()).digest()
            for start in range(len(keys) * size, count * size, size):
                tokens = request.tokens[start : start + size + self.overhang]
                media = marks(request.media, start, start + len(tokens)) if request.media else b""
                key = sha256(b"b" + key + tokens.tobytes() + media).digest()
                keys.append(key)
        return keys

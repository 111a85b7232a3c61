"""Each running request's block tables, and the prefix cache that lets requests share blocks."""

import math
from collections.abc import Callable
from hashlib import sha256

from hotloop.core.block_pool import BlockPool
from hotloop.core.request import Request, Run
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.plan import BlockWrite

Prefix = list[list[int]]
"""For each KV group, the cached blocks that hold the same leading tokens."""


class KVManager:
    def __init__(self, config: EngineConfig) -> None:
        self.pool = BlockPool(config.num_blocks)
        self.block_sizes = [group.block_size for group in config.kv_groups]
        self.caching = config.enable_prefix_caching
        self.stride = math.lcm(*self.block_sizes)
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
        length = request.reusable_tokens if self.caching else 0
        prefix: Prefix = []
        for group, size in enumerate(self.block_sizes):
            blocks = []
            for key in self._keys(request, group, length // size)[: length // size]:
                if (block := self.pool.find(key)) is None:
                    break
                blocks.append(block)
            prefix.append(blocks)
            length = len(blocks) * size // self.stride * self.stride
        return [row[: length // size] for row, size in zip(prefix, self.block_sizes, strict=True)]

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

    def blocks_for(self, request: Request) -> int:
        return sum(math.ceil(len(request.tokens) / size) for size in self.block_sizes)

    def fits(self, request: Request, prefix: Prefix, spare: int) -> bool:
        """Whether all of the request's known tokens fit and leave `spare` blocks free."""
        in_use = sum(self.pool.holders[block] > 0 for blocks in prefix for block in blocks)
        return self.blocks_for(request) - in_use + spare <= self.pool.num_free

    def attach(self, run: Run, prefix: Prefix, writes: list[BlockWrite]) -> None:
        """Start a run's block tables from a cached prefix."""
        run.blocks = prefix
        run.computed = run.capacity = run.published = len(prefix[0]) * self.block_sizes[0]
        for group, blocks in enumerate(prefix):
            if blocks:
                self.pool.share(blocks)
                writes.append(BlockWrite(group, run.row, 0, blocks.copy()))

    def grow(self, run: Run, length: int, writes: list[BlockWrite]) -> bool:
        """Make room for `length` tokens, or change nothing and return False."""
        tables = list(zip(run.blocks, self.block_sizes, strict=True))
        missing = [math.ceil(length / size) - len(blocks) for blocks, size in tables]
        if sum(missing) > self.pool.num_free:
            return False
        for group, count in enumerate(missing):
            if count:
                new = [self.pool.take() for _ in range(count)]
                writes.append(BlockWrite(group, run.row, len(run.blocks[group]), new))
                run.blocks[group] += new
        run.capacity = min(len(blocks) * size for blocks, size in tables)
        return True

    def publish(self, run: Run) -> None:
        """Offer the cache each full block whose tokens are confirmed and whose KV is scheduled.

        Scheduled is enough: every layer writes a batch's KV before it reads any, so even a
        request later in the same batch may use these blocks.
        """
        confirmed = len(run.request.tokens) - self.overhang
        length = min(run.computed, confirmed) // self.stride * self.stride
        if length <= run.published:
            return
        for group, size in enumerate(self.block_sizes if self.caching else ()):
            keys = self._keys(run.request, group, length // size)
            for index in range(run.published // size, length // size):
                block = run.blocks[group][index]
                if self.pool.publish(block, keys[index]) and self.on_publish:
                    self.on_publish(keys[index], block)
        run.published = length

    def release(self, run: Run) -> None:
        """Steps in flight may still write to these blocks, but before any later step does."""
        for blocks in run.blocks:
            self.pool.release(blocks)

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
                key = sha256(b"b" + key + tokens.tobytes()).digest()
                keys.append(key)
        return keys

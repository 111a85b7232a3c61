"""The pool of KV blocks: who holds each one, and which prefix it caches."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator


class BlockPool:
    """Reference-counted blocks. A free block keeps its cached prefix until it is needed."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.holders = [0] * num_blocks
        """For each block, how many tables have it. It is free when none does."""
        self._keys: dict[int, bytes] = {}
        self._cached: dict[bytes, int] = {}
        """The prefix cache, of which `_keys` is the reverse."""
        self._blank = list(reversed(range(num_blocks)))
        """Free, and caching nothing. A stack, so that lazily mapped memory is seldom touched."""
        self._evictable: OrderedDict[int, None] = OrderedDict()
        """Free, but still cached. The least recently used is first."""
        self.on_evict: Callable[[bytes, int], None] | None = None
        """Told of a key and its block, which no step has overwritten yet."""

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def find(self, key: bytes) -> int | None:
        return self._cached.get(key)

    def blocks_of(self, keys: list[bytes]) -> list[int]:
        """Every one of the keys must be cached."""
        return [self._cached[key] for key in keys]

    def count_held(self, blocks: list[int]) -> int:
        return sum(self.holders[block] > 0 for block in blocks)

    def coldest(self, count: int) -> Iterator[tuple[bytes, int]]:
        """The keys and blocks that the next `count` takes would evict, in that order."""
        blocks = itertools.islice(self._evictable, max(count - len(self._blank), 0))
        return ((self._keys[block], block) for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Hold blocks that were found by their keys."""
        for block in blocks:
            if not self.holders[block]:
                del self._evictable[block]
            self.holders[block] += 1

    def take(self) -> int:
        """Hold a block to write in: a blank one, or else the least recently used."""
        if self._blank:
            block = self._blank.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            key = self._keys.pop(block)
            del self._cached[key]
            if self.on_evict:
                self.on_evict(key, block)
        self.holders[block] = 1
        return block

    def release(self, blocks: list[int]) -> None:
        """Let go of one block table, tail first, since a block is no use without its prefix."""
        for block in reversed(blocks):
            self.holders[block] -= 1
            if self.holders[block]:
                continue
            if block in self._keys:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, key: bytes) -> bool:
        """Let others find a full block. Of two blocks with the same content, the first stays."""
        if key in self._cached:
            return False
        self._cached[key] = block
        self._keys[block] = key
        return True

    def forget_prefixes(self) -> None:
        self._blank.extend(self._evictable)
        self._evictable.clear()
        self._cached.clear()
        self._keys.clear()

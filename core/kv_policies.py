"""What each kind of KV group keeps of a request: its policy."""

from hotloop.core.block_pool import BlockPool
from hotloop.protocol.config import EngineConfig, KVGroup


class Policy:
    """Every token's keys and values stay until the request ends. Other kinds override this.

    A request's table has a cell for each block, in the order of its tokens.
    """

    caches = True
    """Whether its blocks are named after their tokens, and shared through the prefix cache."""
    slides = False
    """Whether `first_read` ever moves."""

    def __init__(self, group: KVGroup, config: EngineConfig) -> None:
        self.group, self.size = group, group.block_size

    def cells(self, length: int) -> int:
        """The length of the table of a request with this many tokens."""
        return -(-length // self.size)

    def capacity(self, cells: int) -> int:
        """The tokens that a table of this length has room for."""
        return cells * self.size

    def first_read(self, position: int) -> int:
        """The first cell that the token at `position`, or any later one, reads."""
        return 0

    def most_held(self, start: int, length: int) -> int:
        """The most blocks held at once on the way from a prefix of `start` tokens to `length`."""
        return self.cells(length) - self.first_read(start)

    def usable(self, length: int, stride: int, keys: list[bytes], pool: BlockPool) -> int:
        """The longest prefix within `length` that can be continued. Both are whole strides."""
        while True:
            cell = first = self.first_read(length)
            end = length // self.size
            while cell < end and pool.find(keys[cell]) is not None:
                cell += 1
            if cell >= end:
                return length
            length = cell * self.size // stride * stride
            if first == 0:  # or else the shorter prefix reads earlier blocks, not yet looked for
                return length


class Window(Policy):
    """Only the blocks that a sliding window still reaches are held."""

    slides = True

    def __init__(self, group: KVGroup, config: EngineConfig) -> None:
        super().__init__(group, config)
        # Blocks go only once the tokens that passed them are confirmed: two steps later, at most.
        ahead = max(config.max_num_batched_tokens, 3 * (1 + config.most_drafts))
        self._most = self.cells(group.window - 1 + ahead) + 1

    def first_read(self, position: int) -> int:
        return max(position - self.group.window + 1, 0) // self.size

    def most_held(self, start: int, length: int) -> int:
        return min(super().most_held(start, length), self._most)


class Cross(Policy):
    """An encoder's output: `group.keys` keys for each request, whatever its tokens."""

    caches = False

    def cells(self, length: int) -> int:
        return super().cells(self.group.keys)

    def capacity(self, cells: int) -> int:
        return 2**62


_KINDS: dict[str, type[Policy]] = {"full": Policy, "window": Window, "cross": Cross}


def policies_of(config: EngineConfig) -> list[Policy]:
    return [_KINDS[group.kind](group, config) for group in config.kv_groups]

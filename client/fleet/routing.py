"""Chooses a replica for each prompt, by load and by which one has the prompt's prefix cached."""

import zlib
from collections import OrderedDict
from collections.abc import Sequence

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ProtocolError
from hotloop.protocol.messages import NewRequest
from hotloop.protocol.supervision import Place

_TOKENS_PER_SAMPLE = 64
"""A cached prefix of this length is worth the company of one more unfinished sample."""
_MOST_SAMPLES = 2**31


def prefix_keys(request: NewRequest, config: EngineConfig) -> list[int]:
    """Checksums suffice: a collision can misplace a request, but cannot change its result."""
    if not config.enable_prefix_caching:
        return []
    tokens, size = request.prompt[:-1].tobytes(), _stride(config) * request.prompt.itemsize
    adapter = request.adapter and request.adapter.lora_int_id
    key = zlib.crc32(repr((request.cache_salt, adapter)).encode())
    ends = range(size, len(tokens) + 1, size)
    blocks = [tokens[end - size : end] for end in ends]
    for item in request.media:
        if (index := item.start // _stride(config)) < len(blocks):
            blocks[index] += item.digest
    return [key := zlib.crc32(block, key) for block in blocks]


class Router:
    """One serves all of an engine's clients, so each profits from what the others have sent."""

    def __init__(self, config: EngineConfig) -> None:
        self._stride = _stride(config)
        self._capacity = config.num_blocks * config.block_size // self._stride
        self._held: dict[bytes, list[int]] = {}
        self._prefixes: list[OrderedDict[int, None]] = [
            OrderedDict() for _ in range(config.data_parallel_size)
        ]
        """What each replica was sent, evicted as its own cache would evict it."""
        self._fewest, self._turn = config.data_parallel_size, 0

    def add_replicas(self, count: int) -> None:
        self._prefixes += [OrderedDict() for _ in range(count)]
        for held in self._held.values():
            held += [0] * count

    def place(self, client: bytes, order: Place, candidates: Sequence[int]) -> list[int]:
        counts = [*order.held, *(wanted.samples for wanted in order.wanted)]
        unheard_of = len(self._prefixes) - len(order.held)
        if (
            not self._fewest <= len(order.held) <= len(self._prefixes)
            or not 0 <= min(counts) <= max(counts) < _MOST_SAMPLES
        ):
            raise ProtocolError("Place needs a count for each replica and for each prompt")
        held = self._held[client] = order.held + [0] * unheard_of
        loads = [sum(column) for column in zip(*self._held.values(), strict=True)]
        chosen = []
        for wanted in order.wanted:
            costs = {
                each: loads[each] * _TOKENS_PER_SAMPLE - self._cached_tokens(each, wanted.keys)
                for each in candidates
            }
            # Equals take turns, so that a trickle of prompts uses every replica's cache.
            replica = min(costs, key=lambda each: (costs[each], (each - self._turn) % len(loads)))
            self._turn = replica + 1
            loads[replica] += wanted.samples
            held[replica] += wanted.samples
            self._remember(replica, wanted.keys)
            chosen.append(replica)
        return chosen

    def forget_client(self, client: bytes) -> None:
        self._held.pop(client, None)

    def forget_replica(self, replica: int) -> None:
        self._prefixes[replica].clear()
        for held in self._held.values():
            held[replica] = 0

    def _cached_tokens(self, replica: int, keys: list[int]) -> int:
        known = self._prefixes[replica]
        return self._stride * next((i for i, key in enumerate(keys) if key not in known), len(keys))

    def _remember(self, replica: int, keys: list[int]) -> None:
        known = self._prefixes[replica]
        for key in reversed(keys):
            known[key] = None
            known.move_to_end(key)
        while len(known) > self._capacity:
            known.popitem(last=False)


def _stride(config: EngineConfig) -> int:
    return max(config.block_size, 16)

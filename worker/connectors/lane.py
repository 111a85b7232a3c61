"""Copies whole blocks between the KV cache and host memory, beside the steps."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hotloop.worker.device import needing
from hotloop.worker.kv_cache import KVCache

Mark = torch.cuda.Event | None
"""A point in a stream. On a CPU there are no streams, and a copy is done when it returns."""

STAGING_BYTES = 2**25
"""Enough for a copy to reach the bus's full speed."""


class Lane:
    """A stream and a staging buffer, for one thread at a time. No method waits for the device.

    A block is scattered over every layer. One kernel for each cache gathers a batch of blocks
    into the buffer, and they cross the bus in one copy for each run of adjacent host rows.
    """

    def __init__(self, caches: Sequence[KVCache]) -> None:
        self.device = device = caches[0].blocks.device
        self.block_bytes = sum(cache.block_bytes for cache in caches)
        self.size = min(max(STAGING_BYTES // self.block_bytes, 1), len(caches[0].blocks))
        """The most blocks that `read` and `write` take."""
        with needing(self.size * self.block_bytes, "copying KV blocks", device):
            self._staging = torch.empty(
                self.size, self.block_bytes, dtype=torch.uint8, device=device
            )
        pages = [cache.blocks.view(torch.uint8) for cache in caches]
        # Torch's indexing kernels move an element at a time, so wider ones are faster.
        word = torch.int32 if any(each.shape[2] % 8 for each in pages) else torch.int64
        parts = self._staging.split([cache.block_bytes for cache in caches], dim=1)
        self._pairs = [
            (each.view(word), part.unflatten(1, each.shape[1:]).view(word))
            for each, part in zip(pages, parts, strict=True)
        ]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def follow(self, mark: Mark) -> None:
        if self._stream and mark:
            self._stream.wait_event(mark)

    def mark(self) -> Mark:
        """One whose `synchronize` sleeps, so that a waiting thread leaves its core to others."""
        return self._stream.record_event(torch.cuda.Event(blocking=True)) if self._stream else None

    def read(self, blocks: list[int], host: Sequence[Tensor]) -> Mark:
        """host: uint8 [rows, block_bytes] pieces, with a row for each block in all.

        Returns the point from which the blocks may be overwritten.
        """
        with self._entered():
            index, staging = self._index(blocks), self._staging[: len(blocks)]
            for pool, part in self._pairs:
                torch.index_select(pool, 0, index, out=part[: len(blocks)])
            gathered = self.mark()
            for piece, rows in zip(host, staging.split([len(x) for x in host]), strict=True):
                piece.copy_(rows, non_blocking=True)
        return gathered

    def write(self, blocks: list[int], host: Sequence[Tensor]) -> None:
        with self._entered():
            index, staging = self._index(blocks), self._staging[: len(blocks)]
            for piece, rows in zip(host, staging.split([len(x) for x in host]), strict=True):
                rows.copy_(piece, non_blocking=True)
            for pool, part in self._pairs:
                pool.index_copy_(0, index, part[: len(blocks)])

    def warm_up(self) -> None:
        """Load the kernels and fill the allocators' pools, while no block holds anything."""
        for count in {1, self.size}:
            host = host_rows(count, self.block_bytes, self.device)
            self.follow(steps_so_far(self.device))
            self.read(list(range(count)), [host])
            self.write(list(range(count)), [host])
            wait_for(self.mark())

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        side = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        with side, torch.inference_mode():
            yield

    def _index(self, blocks: list[int]) -> Tensor:
        index = torch.tensor(blocks, pin_memory=self._stream is not None)
        return index.to(self.device, non_blocking=True)


def host_rows(count: int, block_bytes: int, device: torch.device) -> Tensor:
    """Pinned for a GPU, which takes about 0.4 s a GiB. Otherwise untouched until it is used."""
    if device.type == "cuda":
        with torch.cuda.device(device), contextlib.suppress(RuntimeError):  # a limit on pinning
            return torch.empty(count, block_bytes, dtype=torch.uint8, pin_memory=True)
    return torch.empty(count, block_bytes, dtype=torch.uint8)


def use_device(device: torch.device) -> None:
    """For a new thread, which would otherwise make a context on the first GPU."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def steps_so_far(device: torch.device) -> Mark:
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def hold_steps(device: torch.device, mark: Mark) -> None:
    """Have the device, not the host, wait for a mark before it runs another step."""
    if mark:
        torch.cuda.current_stream(device).wait_event(mark)


def wait_for(mark: Mark) -> None:
    if mark:
        mark.synchronize()

"""Host memory whose pages can be given back while its addresses stay."""

import contextlib
import mmap
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor


class HostRegion(mmap.mmap):
    """Lives as long as the tensors that are made from it. Pages return when they are touched."""

    bytes_to_wake = 0

    def __new__(cls, size: int) -> Self:
        region = super().__new__(cls, -1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(AttributeError, OSError):  # they speed up reading weights
            region.madvise(mmap.MADV_HUGEPAGE)
        return region

    def tensor(self) -> Tensor:
        return torch.frombuffer(self, dtype=torch.uint8)

    def prepare(self, pool: ThreadPoolExecutor) -> None:
        """What is kept needs no copy: it is on the host already."""

    def sleep(self, keep: bool) -> None:
        if not keep:
            self.madvise(mmap.MADV_DONTNEED)

    def wake(self) -> None:
        pass

"""GPU memory that can be given back and taken again at the same address, so graphs stay valid."""

import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from hotloop.protocol.errors import ConfigError

_CHUNK = 2**28
"""PyTorch rounds pinned memory up to a power of two, and launches wait while any is pinned."""


class CudaRegion:
    """Lives as long as the tensors that are made from it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._mapping = _Mapping(size, device)
        weakref.finalize(self, self._mapping.close).atexit = False
        self._mapping.attach()
        self._size, self._device = size, device
        self._host: list[Future[Tensor]] = []
        self._is_saved = False
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (int(self._mapping.address), False),
            "version": 3,
        }

    @property
    def bytes_to_wake(self) -> int:
        return 0 if self._mapping.handle is not None else self._mapping.size

    def tensor(self) -> Tensor:
        return torch.as_tensor(self, device=self._device)

    def prepare(self, pool: ThreadPoolExecutor) -> None:
        """Pin room for a copy on the host, once. That takes about 0.4 s a GiB."""
        sizes = (min(_CHUNK, self._size - start) for start in range(0, self._size, _CHUNK))
        self._host = self._host or [pool.submit(_host_buffer, size, self._device) for size in sizes]

    def sleep(self, keep: bool) -> None:
        if self.bytes_to_wake:
            self._is_saved &= keep
            return
        if keep:
            for part, copy in zip(self.tensor().split(_CHUNK), self._host, strict=True):
                copy.result().copy_(part, non_blocking=True)
        self._mapping.detach()
        self._is_saved = keep

    def wake(self) -> None:
        if not self.bytes_to_wake:
            return
        self._mapping.attach()
        if self._is_saved:
            for part, copy in zip(self.tensor().split(_CHUNK), self._host, strict=True):
                part.copy_(copy.result(), non_blocking=True)
            torch.cuda.synchronize(self._device)


def _host_buffer(size: int, device: torch.device) -> Tensor:
    torch.cuda.set_device(device)  # or this thread would make a context on the first GPU
    try:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)
    except RuntimeError:  # the host limits pinned memory; copies are then slower
        return torch.empty(size, dtype=torch.uint8)


class _Mapping:
    """A reserved range of addresses, with or without memory behind it."""

    def __init__(self, size: int, device: torch.device) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            problem = f"enable_sleep_mode needs cuda-bindings (pip install cuda-bindings): {error}"
            raise ConfigError(problem) from None
        self._driver, self._device = driver, device
        torch.cuda.synchronize(device)  # makes the device's context, which the driver calls need
        self._kind = kind = driver.CUmemAllocationProp()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        kind.location.id = device.index
        self._access = access = driver.CUmemAccessDesc()
        access.location = kind.location
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page = self._call("cuMemGetAllocationGranularity", kind, least)
        self.size: int = -(-size // page) * page
        self.address = self._call("cuMemAddressReserve", self.size, 0, 0, 0)
        self.handle: Any = None

    def attach(self) -> None:
        self.handle = self._call("cuMemCreate", self.size, self._kind, 0)
        try:
            self._call("cuMemMap", self.address, self.size, 0, self.handle, 0)
            self._call("cuMemSetAccess", self.address, self.size, [self._access], 1)
        except RuntimeError:
            self._driver.cuMemUnmap(self.address, self.size)  # fails if it was never mapped
            self._release()
            raise

    def detach(self) -> None:
        torch.cuda.synchronize(self._device)  # unlike cudaFree, cuMemUnmap waits for nothing
        self._call("cuMemUnmap", self.address, self.size)
        self._release()

    def close(self) -> None:
        if self.handle is not None:
            self.detach()
        self._call("cuMemAddressFree", self.address, self.size)

    def _release(self) -> None:
        handle, self.handle = self.handle, None
        self._call("cuMemRelease", handle)

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status == self._driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"{name} ran out of memory")
        if status != self._driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"{name} failed with {status!r}")
        return results[0] if results else None

"""The calls that a GPU would get, checked by stand-ins for the driver and for PyTorch's IPC."""

import ctypes
import itertools
import mmap
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hotloop.client.control import tensors
from hotloop.protocol import live
from hotloop.protocol.codec import Decoder, Encoder
from hotloop.protocol.errors import InsufficientMemoryError
from hotloop.protocol.named_tensors import specs
from hotloop.worker.arena import Arenas
from hotloop.worker.live import cuda_memory, updates
from tests.engine.support import assert_greedy, generate, start
from tests.live.support import SMALL
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")

GPU, PAGE = torch.device("cuda", 1), 2**16


class Driver:
    """Virtual memory over the host's. A call out of order fails, and new memory is garbage."""

    def __init__(self, cuda):
        self.results, self.free, self.is_idle = cuda.CUresult, 100 * PAGE, False
        self.ranges, self.handles, self.mapped, self.accessible = {}, {}, {}, set()
        self._numbers = itertools.count(1)

    def cuMemGetAllocationGranularity(self, kind, flag):
        return self._ok(PAGE)

    def cuMemAddressReserve(self, size, alignment, address, flags):
        assert size % PAGE == 0
        memory = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        self.ranges[memory.ctypes.data] = memory
        return self._ok(memory.ctypes.data)

    def cuMemCreate(self, size, kind, flags):
        assert size % PAGE == 0 and kind.location.id == GPU.index
        if size > self.free:
            return self.results.CUDA_ERROR_OUT_OF_MEMORY, None
        self.free -= size
        self.handles[handle := next(self._numbers)] = size
        return self._ok(handle)

    def cuMemMap(self, address, size, offset, handle, flags):
        assert address not in self.mapped
        assert size == self.handles[handle] == len(self.ranges[address])
        self.mapped[address], self.ranges[address][:] = handle, 0xFF
        return self._ok()

    def cuMemSetAccess(self, address, size, access, count):
        assert address in self.mapped and access[0].location.id == GPU.index and count == 1
        self.accessible.add(address)
        return self._ok()

    def cuMemUnmap(self, address, size):
        assert self.is_idle and size == len(self.ranges[address])
        del self.mapped[address]
        self.accessible.remove(address)
        self.ranges[address][:] = 0xFF
        return self._ok()

    def cuMemRelease(self, handle):
        assert handle not in self.mapped.values()
        self.free += self.handles.pop(handle)
        return self._ok()

    def cuMemAddressFree(self, address, size):
        assert address not in self.mapped and size == len(self.ranges.pop(address))
        return self._ok()

    def as_tensor(self, region, device):
        """Like torch's, the tensor keeps alive the object that it was made from."""
        described = region.__cuda_array_interface__
        address, (size,) = described["data"][0], described["shape"]
        assert address in self.accessible and size <= len(self.ranges[address])
        memory = (ctypes.c_ubyte * size).from_address(address)
        memory.owner, self.is_idle = region, False
        return torch.frombuffer(memory, dtype=torch.uint8)

    def _ok(self, *results):
        return self.results.CUDA_SUCCESS, *results


@pytest.fixture
def driver(monkeypatch):
    cuda = pytest.importorskip("cuda.bindings.driver")
    fake = Driver(cuda)
    for name in (name for name in dir(fake) if name.startswith("cuMem")):
        monkeypatch.setattr(cuda, name, getattr(fake, name))
    monkeypatch.setattr(torch, "as_tensor", fake.as_tensor)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: setattr(fake, "is_idle", True))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    # As if another process always took the memory between the check and the allocation.
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100 * PAGE, 100 * PAGE))
    monkeypatch.setattr(cuda_memory, "_CHUNK", PAGE)
    return fake


def carve(arenas, use, count=40_000):
    (tensor,) = arenas.carve([torch.empty(count, device="meta")], use, use)
    return tensor.copy_(torch.arange(count))


def test_sleep_releases_every_arena_and_wake_maps_the_same_addresses(driver):
    arenas = Arenas(GPU, can_sleep=True)
    held = {use: carve(arenas, use) for use in ("weights", "kept", "kv_cache")}
    arenas.prepare()
    pinned = [list(region._host) for region in arenas._regions("weights", "kept")]
    for levels, kept in [((1,), ["weights", "kept"]), ((1, 2), ["kept"]), ((2,), ["kept"])]:
        for level in levels:
            arenas.sleep(keep_weights=level == 1)
        assert driver.free == 100 * PAGE
        arenas.wake("weights")
        assert len(driver.mapped) == 2
        arenas.wake("kv_cache")
        assert driver.accessible == {tensor.data_ptr() for tensor in held.values()}
        assert [use for use in held if held[use].equal(torch.arange(40_000.0))] == kept
    assert pinned == [region._host for region in arenas._regions("weights", "kept")]


def test_a_wake_that_runs_out_of_memory_can_be_tried_again(driver):
    arenas = Arenas(GPU, can_sleep=True)
    held = [carve(arenas, use) for use in ("weights", "kept")]
    arenas.sleep(keep_weights=True)
    driver.free = 4 * PAGE
    with pytest.raises(InsufficientMemoryError, match="waking weights needs"):
        arenas.wake("weights")
    driver.free += 2 * PAGE
    arenas.wake("weights")
    assert all(tensor.equal(torch.arange(40_000.0)) for tensor in held)


@pytest.mark.parametrize("asleep", [False, True])
def test_an_arena_goes_with_its_last_tensor(driver, asleep):
    arenas = Arenas(GPU, can_sleep=True)
    cache = carve(arenas, "kv_cache", 10)
    cache = carve(arenas, "kv_cache")
    assert list(driver.ranges) == [cache.data_ptr()]
    assert arenas.bytes_outside_torch == cache.nbytes
    if asleep:
        arenas.sleep(keep_weights=True)
    del cache
    assert not driver.ranges and not driver.handles


class Shared(torch.Tensor):
    """Says that it is on a GPU, and shares its storage the way one there does."""

    is_cuda = True

    def untyped_storage(self):
        address = self.as_subclass(torch.Tensor).untyped_storage().data_ptr()
        shared = (0, b"%d" % address, 11, 12, b"/torch_1_2_3", 13, b"event", True)
        return SimpleNamespace(_share_cuda_=lambda: shared)


@pytest.mark.parametrize(
    "gpus, kinds", [(["A"], {"Handle"}), (["A", "B"], {"Handle", "Bytes"}), ([None], {"Bytes"})]
)
def test_tensors_go_as_handles_to_the_replica_on_their_gpu(stepped, new, monkeypatch, gpus, kinds):
    def open_handle(device, memory, *rest):
        assert rest == (11, 12, b"/torch_1_2_3", 13, b"event", True)
        opened.append(memory)
        return storages[int(memory)]

    # Views at an offset and with strides, as the parts of a trainer's fused matrices are.
    views = {name: torch.stack([-t, t], -1)[..., 1] for name, t in new.state_dict().items()}
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in views.values()}
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="A"))
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared_cuda", open_handle)
    (batch,) = tensors.batches([t.as_subclass(Shared) for t in views.values()], gpus, False)
    pieces = Decoder(live.WriteWeights).decode(Encoder().encode(live.WriteWeights(1, batch))).pieces
    assert {type(piece).__name__ for piece in pieces} == kinds
    model = stepped.core.executor.runner.model
    for gpu in gpus:
        opened = []
        for slot in model.slots():
            slot.values.zero_()
        updates.Update(updates.Destinations(model), specs(list(views.items())), gpu).take(pieces)
        assert len(opened) == (len(views) if gpu == "A" else 0)
        expected = {name.removeprefix("model."): tensor for name, tensor in views.items()}
        assert all(slot.values.equal(expected[slot.name]) for slot in model.slots())


@pytest.mark.skipif(not Path(live.PROOF_FOLDER).is_dir(), reason="CUDA IPC is for Linux")
def test_handles_are_taken_only_from_this_user_on_this_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="A"))
    with tensors.proof_of_place([("name", torch.ones(1).as_subclass(Shared))]) as proof:
        assert updates.gpu_for(proof, GPU) == "A"
        assert [updates.gpu_for(other, GPU) for other in ("", ".", f"./{proof}")] == [None] * 3
        with monkeypatch.context() as patch:
            patch.setattr("os.geteuid", lambda: -1)
            assert updates.gpu_for(proof, GPU) is None
    assert updates.gpu_for(proof, GPU) is None


def test_graphs_replay_after_a_sleep_and_an_update_with_no_recapture(tiny_llama, new):
    with triton_path((1,)) as graphs, start(tiny_llama, enable_sleep_mode=True, **SMALL) as llm:
        captured, replays = dict(graphs), sum(graph.replays for graph in graphs.values())
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(new.state_dict())
        assert_greedy(new, generate(llm, [[5, 6, 7]], 2, logprobs=3))
    assert graphs == captured and sum(graph.replays for graph in graphs.values()) > replays

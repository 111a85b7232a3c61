"""The control calls that change a running engine: sleep, pause and new weights."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from hotloop.protocol.args import LoadFormat
from hotloop.protocol.codec import Message

Tag = Literal["weights", "kv_cache"]
Mode = Literal["wait", "abort", "keep"]
"""What becomes of the requests that the engine holds."""
Count = Annotated[int, msgspec.Meta(ge=0)]

PROOF_FOLDER = "/dev/shm"
"""CUDA IPC needs it to be shared anyway, for PyTorch's reference counts."""
UNOPENED = "the engine could not open a CUDA IPC handle"


class Source(msgspec.Struct, frozen=True):
    """A checkpoint to read weights from."""

    folder: str
    load_format: LoadFormat = "auto"
    loader_options: dict[str, Any] = {}


class LiveState(Message):
    """The result of every `Change`. The default is the state of an engine that has just started."""

    paused: Mode | None = None
    asleep: list[Tag] = []
    sleep_level: int = 0
    weights_version: Count = 0
    loaded: Source | None = None
    """Where the last reload read the weights. None stands for the checkpoint of start-up."""
    stamp: str = ""
    """Of `loaded`'s files when they were read. It changes if they do."""
    pushed: bool = False
    """Whether a trainer has written over any of that checkpoint's tensors."""
    missing: list[str] = []
    """The tensors that hold nothing usable. While there are any, requests are refused."""
    why_missing: str = ""
    next_source: Source | None = None
    """Where a reload would read, if `UpdateConfig` has chosen since the last one."""


class GetLiveState(Message):
    """Changes nothing."""


class Restore(Message):
    """Put a core, fresh or not, into this state.

    Weights that were pushed, or whose files have changed, cannot be had again. The call still
    succeeds, and its result has them `missing`.
    """

    state: LiveState
    lost: str = ""
    """If given, every tensor is missing for this reason."""


class Sleep(Message):
    level: Literal[1, 2] = 1
    mode: Mode = "abort"
    """With "wait", the reply comes once the requests have finished."""


class WakeUp(Message):
    tags: list[Tag] | None = None


class Pause(Message):
    mode: Mode = "abort"
    """With "wait", the reply comes once the requests have finished, or at a `Resume`."""
    clear_cache: bool = True


class Resume(Message):
    """Undoes `Pause`."""


class UpdateConfig(Message):
    """Choose where the next reload reads. None leaves a field as it is."""

    folder: str | None = None
    load_format: LoadFormat | None = None
    loader_options: dict[str, Any] | None = None


class ReloadWeights(Message):
    path: str | None = None
    version: Count = 0
    """The least version to give the weights. It brings replicas that fell behind into step."""


class TensorSpec(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    """As in `torch.bfloat16`, less the module."""
    shape: list[Count]


class CheckWeights(Message):
    """Changes nothing. The result is a `Targets`."""

    tensors: list[TensorSpec]
    proof: str = ""
    """A file that the caller made in `PROOF_FOLDER`, to show that it is this user, here."""


class Targets(Message):
    names: list[str]
    """For each tensor, the model's name for it, or "" if the model has no use for it."""
    gpu: str | None = None
    """The UUID of the GPU on which this caller's IPC handles would be opened."""


class BeginUpdate(Message):
    """Stop stepping until `EndUpdate`, or until the caller has been silent for too long."""

    id: int
    """Random, so that updates of different clients never share one."""
    tensors: list[TensorSpec]
    version: Count = 0
    """As in `ReloadWeights`."""
    proof: str = ""


class Bytes(Message):
    """The next part of a contiguous tensor."""

    index: Count
    """Into `BeginUpdate.tensors`."""
    data: np.ndarray


class Handle(Message):
    """A tensor on a GPU, as PyTorch shares it. A replica on another GPU passes over it."""

    index: Count
    gpu: str
    stride: list[Count]
    offset: Count
    """In elements, from the start of the storage."""
    memory: bytes
    storage_bytes: Count
    storage_offset: Count
    counter: bytes
    counter_offset: Count
    event: bytes
    event_is_needed: bool


class Reference(Message):
    """The tensor itself, for a core in the caller's process."""

    index: Count
    tensor: Any


Piece = Bytes | Handle | Reference


class WriteWeights(Message):
    id: int
    pieces: list[Piece]


class ReceiveWeights(Message):
    """Take each of an update's tensors from a broadcast. All replicas must get this at once."""

    id: int


class EndUpdate(Message):
    """If it wrote only some of its tensors, the others are missing from now on."""

    id: int


class JoinGroup(Message):
    """Join a trainer, whose rank is 0. All replicas must get this at once."""

    address: str
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    rank_offset: Annotated[int, msgspec.Meta(ge=1)]
    """The first worker's rank."""
    world_size: Annotated[int, msgspec.Meta(ge=2, le=4096)]
    backend: Literal["gloo", "nccl"]
    timeout: Annotated[float, msgspec.Meta(gt=0, le=600)]
    """The longest wait for the trainer, now and for each tensor."""


class LeaveGroup(Message):
    """Undoes `JoinGroup`."""


# Between a core and its workers


class ListWeights(Message):
    """The result is a `Targets` with every tensor of the model."""

    buffers: bool = True
    """Whether to name those too that no optimizer trains, and that outlast any sleep."""


class Outcome(Message):
    """A worker's answer to `EndUpdate`."""

    written: list[str]
    unwritten: list[str]
    touched: bool
    """Whether any weight may have changed."""


class CheckOptions(Message):
    """Check a source's format and options. Its files need not exist yet."""

    source: Source


class OpenSource(Message):
    """Check a checkpoint without writing anything. The result is its stamp."""

    source: Source


class ReadSource(Message):
    """Fill the model from the checkpoint that was opened last."""


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(names[:4]) + more


Update = BeginUpdate | WriteWeights | ReceiveWeights | EndUpdate
Change = Restore | Sleep | WakeUp | Pause | Resume | UpdateConfig | ReloadWeights | Update
"""After one of these, even if it failed, `GetLiveState` may give something new."""
Operation = Change | GetLiveState | CheckWeights | JoinGroup | LeaveGroup
WorkerOperation = (Sleep | WakeUp | CheckWeights | Update | JoinGroup | LeaveGroup) | (
    ListWeights | CheckOptions | OpenSource | ReadSource
)
Result = LiveState | Targets | Outcome

"""The messages that a supervisor exchanges with its clients, and with the cores that it started."""

from typing import Literal

import msgspec

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.codec import Message
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.messages import CoreMessage, Failure, Hello, Operation, Progress, Reply

# Client to supervisor


class Wanted(msgspec.Struct, array_like=True):
    """The samples of one prompt, which go to one replica so that they prefill once."""

    samples: int
    keys: list[int]
    """A checksum of each of the prompt's prefixes that ends a stride."""


class Place(Message):
    """Report this client's load, and ask where new work should go. `Placed` answers the latter."""

    id: int
    held: list[int]
    """The client's unfinished samples on each replica."""
    wanted: list[Wanted]


class CheckHealth(Message):
    """Answered by a `Reply`, once every core has answered a heartbeat or one is found wanting."""

    id: int
    timeout: float
    """The seconds after which a step counts as stuck."""
    serving_only: bool = False
    """Whether to pass over the cores that get no requests, as they restart or are lost."""


class Relayed(Message):
    """The frames after this one go to or come from a core that the client cannot reach itself."""

    replica: int
    generation: int


class Order(Message):
    """A call that changes state, for every core to get in one order. `Answers` is the reply."""

    id: int
    operation: Operation


class Refresh(Message):
    """Answered by a `Reply`, which thus follows every `Status` that has been sent so far."""

    id: int


ToSupervisor = Hello | Place | CheckHealth | Relayed | Order | Refresh


# Supervisor to client


class Welcome(Message):
    """The answer to `Hello`. `Ready` and `Status` follow once the cores have started.

    It is sent again when there are more addresses.
    """

    args: EngineArgs
    """With absolute paths, and the chat template as text."""
    tokenizer_files: dict[str, bytes]
    """Empty if the tokenizer is to be loaded by its name."""
    addresses: list[str]
    """Each replica's own socket."""
    number: int
    """How many clients came before this one."""


class ReplicaStatus(msgspec.Struct, frozen=True):
    state: Literal["starting", "ready", "lost"]
    generation: int = 0
    """Counts the replica's processes. What was sent to an earlier one died with it."""
    crash: str = ""
    """How the last process ended."""
    blamed: int | None = None
    """The ticket of the `Retry` that was on trial at that moment."""
    unavailable: str = ""
    """Why the core, though ready, refuses requests: it is asleep, paused or lacks weights."""
    restarts: int = 0


class Status(Message):
    """Sent to every client whenever a replica changes state, or the adapters change."""

    replicas: list[ReplicaStatus]
    adapters: list[LoRARequest] = []
    """Those that `AddLoRA` has loaded and nobody has removed."""
    spare: int = 0
    """How many of the last `replicas` are outside an elastic group. They are shown as lost."""


class Answers(Reply):
    replies: dict[int, Reply] = {}
    """By replica."""


class Placed(Message):
    id: int
    replicas: list[int]


ToClient = CoreMessage | Welcome | Status | Placed | Answers


# Core to supervisor. These go over the lifeline, where a message survives its sender's crash.

Activity = Literal["idle", "stepping", "blocked"]
"""blocked: in start-up or a worker's call, either of which may keep other threads from running."""


class Loaded(Message):
    version: int
    config: EngineConfig
    torch_version: str


class Beat(Message):
    """A core's answer to a heartbeat. It also sends one when it blocks, and afterwards."""

    heard: int
    """Heartbeats received so far."""
    activity: Activity
    progress: int
    """Rises for as long as the busy loop is not stuck."""
    cpu_seconds: float
    has_generated: bool = False


class OnTrial(Message):
    ticket: int | None


class AdapterBound(Message):
    """The core has read an adapter, and its id now stands for this digest."""

    adapter: LoRARequest


FromCore = Progress | Loaded | Failure | Beat | OnTrial | AdapterBound

LENGTH_BYTES = 4
"""Each message on a lifeline is preceded by its length."""

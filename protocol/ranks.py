"""The messages between a core and the ranks that run its model."""

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.codec import Message
from hotloop.protocol.config import DeviceInfo, EngineConfig, MemoryReport, ModelInfo
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.messages import CallResult, Progress, WorkerOperation
from hotloop.protocol.plan import Masks, StepPlan, StepResult
from hotloop.protocol.supervision import ToClient


def patience(args: EngineArgs) -> float:
    """The seconds that slow but legitimate work may take."""
    return 20 * args.hang_timeout


class Setup(Message):
    """What a rank is started with. It travels apart from the command line, as it holds a key."""

    version: int
    rank: int
    orders: str
    answers: str
    """The addresses of the core's sockets."""
    key: str = ""
    """The core's CURVE key, for TCP. Only its ranks know it."""
    host: str | None = None
    """The rank's own address, unless all ranks are on the core's machine."""
    device: str = ""
    """Unless the rank is to take its place among consecutive GPUs."""
    folders: list[str] = []
    """Where the core imports from."""


# Core to rank. Each rank obeys in order, and answers all but `Forward`, `Sample` and `Leave`.


class Inspect(Message):
    """The answer is a `Found`."""

    args: EngineArgs
    replica: int


class ServeStore(Message):
    """The result is the address of a store for the ranks to meet at."""


class Meet(Message):
    store: str
    sharers: int


class Load(Message):
    """The answer is a `Measured`."""

    config: EngineConfig


class Start(Message):
    config: EngineConfig


class Forward(Message):
    plan: StepPlan


class Sample(Message):
    """The first rank of the last stage sends a `Stepped` when the device has finished."""

    masks: Masks | None


class Perform(Message):
    operation: WorkerOperation


class Deliver(Message):
    """For the rank's own client, under an external launcher. It answers with its next `Turn`."""

    messages: list[ToClient]


class Leave(Message):
    """Release the device."""

    why: ErrorInfo | None = None


Order = Inspect | ServeStore | Meet | Load | Start | Forward | Sample | Perform | Deliver | Leave


# Rank to core


class Found(Message):
    rank: int
    model: ModelInfo
    device: DeviceInfo
    memory: str
    """Equal for ranks that draw on the same memory."""


class Measured(Message):
    rank: int
    memory: MemoryReport


class Done(Message):
    rank: int
    result: CallResult = None
    error: ErrorInfo | None = None
    """Of a control call, after which the rank goes on."""


class Failed(Message):
    """The rank obeys no more orders. It stays, so that the others' errors do not hide this one."""

    rank: int
    error: ErrorInfo


class Stepped(Message):
    result: StepResult


class Computed(Message):
    """A rank that is busy with a long order has used this much CPU time since it last said so."""

    seconds: float


class Turn(Message):
    """Under an external launcher: a rank's client waits, having sent what this describes."""

    rank: int
    summary: str
    digest: bytes


Answer = Found | Measured | Done | Turn
FromRank = Answer | Failed | Stepped | Computed | Progress

"""The control calls that change a running engine: sleep, pause and new weights."""

from typing import Literal

from hotloop.protocol.codec import Message

Tag = Literal["weights", "kv_cache"]


class LiveState(Message):
    """The result of every call here."""

    paused: bool = False
    asleep: list[Tag] = []
    sleep_level: int = 0
    weights_version: int = 0


class GetLiveState(Message):
    """Changes nothing."""


class Sleep(Message):
    level: Literal[1, 2] = 1


class WakeUp(Message):
    tags: list[Tag] | None = None


class Pause(Message):
    mode: Literal["wait", "abort", "keep"] = "abort"


class Resume(Message):
    """Undoes `Pause`."""


class ReloadWeights(Message):
    path: str | None = None


Operation = GetLiveState | Sleep | WakeUp | Pause | Resume | ReloadWeights
WorkerOperation = Sleep | WakeUp | ReloadWeights
Result = LiveState

"""The control calls that run a caller's code on the workers, or save their weights."""

from hotloop.protocol.codec import Message


class CallWorkers(Message):
    """The result is a `Returned`."""

    method: str


class SaveShardedState(Message):
    path: str


class Returned(Message):
    """What each worker returned."""


Operation = CallWorkers | SaveShardedState
Result = Returned

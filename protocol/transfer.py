"""What moves whole KV blocks out of a device's cache and back: settings, jobs and calls."""

import msgspec

from hotloop.protocol.codec import Message


class KVTransferConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    kv_connector: str


class PollTransfers(Message):
    """From the core to its workers. The result is a `Transferred`."""


class Transferred(Message):
    pass


WorkerOperation = PollTransfers
Result = Transferred

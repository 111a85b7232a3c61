"""How experts are balanced among ranks, and the control calls about them."""

import msgspec

from hotloop.protocol.codec import Message


class EPLBConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    num_redundant_experts: int = 0


class GetExpertLoad(Message):
    """The result is an `ExpertLoad`."""


class ExpertLoad(Message):
    pass


Operation = GetExpertLoad
WorkerOperation = GetExpertLoad
Result = ExpertLoad

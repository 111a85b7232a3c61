"""LoRA adapters: how a caller names one, and the control calls that manage them."""

import msgspec

from hotloop.protocol.codec import Message


class LoRARequest(msgspec.Struct, omit_defaults=True):
    """A PEFT adapter, which the engine knows by its id."""

    lora_name: str
    lora_int_id: int
    lora_path: str


class AddLoRA(Message):
    """Load an adapter. The result is False if it was loaded already."""

    adapter: LoRARequest


class RemoveLoRA(Message):
    """The result is False if there was no such adapter."""

    id: int


class PinLoRA(Message):
    """Keep an adapter in its slot. The result is True."""

    id: int


class ListLoRAs(Message):
    """The result is an `Adapters`."""


class Adapters(Message):
    loaded: list[LoRARequest]


class FillSlot(Message):
    """From the core to its workers."""

    slot: int
    id: int


Operation = AddLoRA | RemoveLoRA | PinLoRA | ListLoRAs
WorkerOperation = FillSlot
Result = Adapters

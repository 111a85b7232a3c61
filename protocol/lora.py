"""LoRA adapters: how a caller names one, and the control calls that manage them."""

import numbers
import os
import reprlib
from typing import Any

import msgspec
from msgspec.structs import force_setattr

from hotloop.protocol.codec import Message
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ErrorInfo, InvalidRequestError

_LONGEST_TEXT = 4096


class LoRARequest(msgspec.Struct, frozen=True, omit_defaults=True):
    """A PEFT adapter. Its id stands for one path and one content until it is removed."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    """A folder as the engine sees it, or a repository on the Hugging Face Hub."""
    base_model_name: str | None = None
    """A label, like the name."""
    tensorizer_config_dict: dict[str, Any] | None = None
    load_inplace: bool = False
    """Read the files again, and let the id stand for what they hold now."""
    digest: str | None = None
    """Fail unless the content has this digest, which `describe_loras` reports."""

    def __post_init__(self) -> None:
        force_setattr(self, "lora_int_id", checked_id("lora_int_id", self.lora_int_id))
        if isinstance(self.lora_path, os.PathLike):
            force_setattr(self, "lora_path", os.fspath(self.lora_path))
        for field in ("lora_name", "lora_path", "base_model_name", "digest"):
            value = getattr(self, field)
            if value is not None or field.startswith("lora_"):
                force_setattr(self, field, _checked_text(field, value))
        if not isinstance(self.load_inplace, bool):
            raise InvalidRequestError("load_inplace", f"must be a bool, got {self.load_inplace!r}")
        if self.tensorizer_config_dict is not None:
            problem = "is not supported; adapters are read as PEFT saves them"
            raise InvalidRequestError("tensorizer_config_dict", problem)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path


def checked_id(field: str, value: object) -> int:
    if isinstance(value, numbers.Integral) and type(value) is not bool and 0 < int(value) < 2**63:
        return int(value)
    raise InvalidRequestError(field, f"must be an integer from 1 to 2**63 - 1, got {value!r}")


def _checked_text(field: str, value: object) -> str:
    if isinstance(value, str) and 0 < len(value) <= _LONGEST_TEXT and value.isprintable():
        return str(value)
    problem = f"must be printable text of 1 to {_LONGEST_TEXT} characters"
    raise InvalidRequestError(field, f"{problem}, got {reprlib.repr(value)}")


def check_adapter(adapter: object, config: EngineConfig) -> None:
    if not isinstance(adapter, LoRARequest):
        problem = f"must be hotloop's LoRARequest, got {reprlib.repr(adapter)}"
        raise InvalidRequestError("lora_request", problem)
    if config.lora is None:
        raise InvalidRequestError("lora_request", "needs an engine with enable_lora=True")


# Client to core


class AddLoRA(Message):
    """Read an adapter. The result is an `Added`."""

    adapter: LoRARequest
    insist: bool = False
    """Bind an unknown id to the adapter's digest even if the files no longer match it. So after
    a restart its requests fail, rather than get another model."""


class RemoveLoRA(Message):
    """The result is False if there was no such adapter. Requests already accepted finish."""

    id: int


class PinLoRA(Message):
    """Keep an adapter in a slot until it is removed. The result is True."""

    id: int


class ListLoRAs(Message):
    """The result is an `Adapters`."""


class Added(Message):
    adapter: LoRARequest
    """With its digest, and without `load_inplace`."""
    new: bool
    """False if it was loaded already."""


class Adapters(Message):
    """Every id that has been read and not removed. Each entry has its digest."""

    loaded: list[LoRARequest]
    evicted: list[LoRARequest] = []
    """Out of the host's cache, and read again on demand."""
    pinned: list[int] = []


# Core to workers. A key names one reading of an adapter's files.


class ReadAdapter(Message):
    """Start reading into the host's memory, on another thread."""

    key: int
    path: str


class CollectReads(Message):
    """The result is a `Reads`."""

    wait: float
    """The most seconds to wait for one."""
    awake: bool
    """Whether the model's weights may be looked at."""


class Read(msgspec.Struct):
    key: int
    digest: str = ""
    error: ErrorInfo | None = None


class Reads(Message):
    finished: list[Read]


class FillSlot(Message):
    """Copy an adapter to the device, after the steps in flight."""

    slot: int
    key: int


class DropAdapter(Message):
    key: int


Operation = AddLoRA | RemoveLoRA | PinLoRA | ListLoRAs
WorkerOperation = ReadAdapter | CollectReads | FillSlot | DropAdapter
Result = Added | Adapters | Reads

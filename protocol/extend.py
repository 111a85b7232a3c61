"""The control calls that run a caller's code on the workers, or save their weights."""

import hmac
import math
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from hotloop.protocol.codec import Message
from hotloop.protocol.errors import ErrorInfo
from hotloop.protocol.plain import Packed

ExportFormat = Literal["sharded_state", "tensorizer"]

_DATA_SUFFIXES = (".json", ".jinja", ".txt", ".model")


class CallWorkers(Message):
    """The result is a `Returned`. The code may do anything, so the call is never sent twice."""

    method: str | None
    """None to call `code`."""
    arguments: Packed
    """The pair (args, kwargs)."""
    code: bytes = b""
    """A pickled callable: the one pickle in this protocol."""
    key: bytes = b""
    """Shows that the sender started the engine."""
    timeout: float | None = None
    """How long the caller waits for the answer."""


class SaveWeights(Message):
    """Goes to one replica only, and is never sent twice."""

    format: ExportFormat
    folder: str
    pattern: str
    """Of the weight files' names, with {rank} and {part}."""
    max_size: int | None = None
    tokenizer_files: dict[str, bytes] = {}
    key: bytes = b""
    """Needed if one of the files could be a program."""
    id: str = ""
    step: Literal["write", "keep", "drop"] = "write"
    """The core sets these two. No rank's files take their places until all ranks have written."""


class Returned(Message):
    """Code may change weights and then raise, so its error travels beside that news."""

    values: list[Packed] = []
    """One for each worker."""
    error: ErrorInfo | None = None
    changed_weights: bool = False
    loaded: list[str] = []
    """The tensors that it wrote in full, which are valid from now on."""


Operation = CallWorkers | SaveWeights
Result = Returned


def refusal(operation: object, key: bytes) -> PermissionError | None:
    """Why a core whose starter holds `key` must not pass this operation on, if it must not."""
    if isinstance(operation, CallWorkers) and (operation.code or operation.method is None):
        what, instead = "a callable", "call a method of worker_extension_cls by its name"
    elif isinstance(operation, SaveWeights) and not all(
        name.endswith(_DATA_SUFFIXES) for name in operation.tokenizer_files
    ):
        what, instead = "a tokenizer's own code", "save only a tokenizer that is data"
    else:
        return None
    if key and hmac.compare_digest(operation.key, key):
        return None
    return PermissionError(
        f"{what} is accepted only from the process that started the engine; "
        f"a client that attached to it can {instead}"
    )


class Starter(msgspec.Struct):
    """What the starting process writes on a core's lifeline first, where nobody else can read."""

    key: bytes
    folders: list[str]
    """Where the starter imports its own modules from, such as its script's folder."""


def timeout_of(operation: object) -> float:
    """How many seconds a client waits for the answer."""
    return (isinstance(operation, CallWorkers) and operation.timeout) or math.inf


def timed_out(operation: object) -> TimeoutError:
    seconds = timeout_of(operation)
    return TimeoutError(f"the workers did not answer within {seconds:g} s; the call goes on")


def manifest_path(model: str | Path, loader_options: dict[str, Any], rank: int = 0) -> Path:
    """The file that describes a rank's saved weights, and holds their checksums."""
    uri, folder = loader_options.get("tensorizer_uri"), loader_options.get("tensorizer_dir")
    where = os.path.dirname(str(uri)) if uri else str(folder or model)
    return Path(os.path.expanduser(where), f"hotloop-rank-{rank}.json")

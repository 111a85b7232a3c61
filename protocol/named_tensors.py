"""Checks and describes the tensors that a trainer gives, without importing torch."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.live import TensorSpec

Named = list[tuple[str, Any]]


def collect(named_tensors: Any) -> Named:
    """All of them at once, since none may be written before the last has been checked."""
    pairs = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    torch = sys.modules.get("torch")
    given = []
    for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            problem = f"must be a dict or (name, tensor) pairs, got a {type(pair).__name__}"
            raise InvalidRequestError("named_tensors", problem)
        name, tensor = pair
        if not name.isprintable():
            raise InvalidRequestError("named_tensors", f"{name!r} is not a tensor's name")
        if torch is None or not isinstance(tensor, torch.Tensor):
            raise InvalidRequestError(name, f"must be a torch.Tensor, got {type(tensor).__name__}")
        if hasattr(tensor, "full_tensor"):
            raise InvalidRequestError(name, "is sharded; pass its full_tensor()")
        if tensor.is_meta or tensor.layout != torch.strided:
            problem = f"must be dense and hold data, got {tensor.layout} on {tensor.device}"
            raise InvalidRequestError(name, problem)
        given.append((name, tensor.detach()))
    return given


def specs(given: Named) -> list[TensorSpec]:
    return [TensorSpec(n, str(t.dtype).removeprefix("torch."), [*t.shape]) for n, t in given]

"""Checks a trainer's tensors against the whole model, and says which slots each one fills."""

from typing import NamedTuple

from hotloop.protocol import live
from hotloop.protocol.errors import InvalidRequestError
from hotloop.worker import weights
from hotloop.worker.models.aliases import Alias, Index, aliases_of
from hotloop.worker.models.base import TIED_HEAD, CausalLM

_FLOATS = ("float64", "float32", "float16", "bfloat16")


class Destination(NamedTuple):
    name: str
    """The model's name for the tensor, or "" for one that checkpoints hold and we do not use."""
    parts: dict[str, Index]
    """As in `Alias`."""


class Destinations:
    """Its answers are the same on every rank. It is out of date once experts have moved."""

    def __init__(self, model: CausalLM) -> None:
        self.slots, self.device = model.all_slots(), next(model.parameters()).device
        self._prefix, self._is_spare = model.prefix, model.is_spare
        self._known = aliases_of(model.whole) | {
            name: Alias(tuple(places[0].shape), {name: ()}) for name, places in self.slots.items()
        }
        if model.shape.tied:
            self._known[TIED_HEAD] = self._known[model.whole.embedding.name]

    def find(self, specs: list[live.TensorSpec]) -> list[Destination]:
        found: list[Destination] = []
        seen: set[str] = set()
        for spec in specs:
            name = spec.name.removeprefix(self._prefix)
            parts = self._parts(name, spec)
            # A state dict names a tied matrix twice. The two are compared when they arrive.
            claims = {name} if name == TIED_HEAD else {name, *parts}
            if not seen.isdisjoint(claims):
                raise InvalidRequestError(spec.name, "is given twice")
            seen |= claims
            found.append(Destination(name if len(parts) > 1 else next(iter(parts), ""), parts))
        return found

    def _parts(self, name: str, spec: live.TensorSpec) -> dict[str, Index]:
        if (known := self._known.get(name)) is None:
            if weights.is_ignorable(name) or self._is_spare(name):
                return {}
            last = next(name for name in reversed(self.slots) if name != TIED_HEAD)
            problem = f"is not a tensor of this model, whose names are like {self._prefix}{last}"
        elif spec.shape != list(known.shape):
            problem = f"has shape {spec.shape}, but the model's is {list(known.shape)}"
        elif spec.dtype not in _FLOATS:
            problem = f"is {spec.dtype}; send {', '.join(_FLOATS)}"
        else:
            return known.parts
        raise InvalidRequestError(spec.name, problem)

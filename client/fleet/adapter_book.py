"""The adapters that an engine knows: what each id stands for, and which are pinned."""

from hotloop.protocol import lora
from hotloop.protocol.lora import LoRARequest


class AdapterBook:
    def __init__(self) -> None:
        self.bound: dict[int, LoRARequest] = {}
        """By id, each with its digest, however it was loaded. The latest comes last."""
        self.pinned: set[int] = set()
        self.added: list[LoRARequest] = []
        """Those that `AddLoRA` loaded. It is replaced, never changed, since a `Status` holds it."""
        self.unshared: dict[int, set[int]] = {}
        """For each id that a request has bound, the replicas that are known to agree."""

    def learn(self, adapter: LoRARequest, replica: int) -> None:
        """A core has read an adapter."""
        id_ = adapter.lora_int_id
        known = self.bound.get(id_)
        if known is None or (known.digest, known.path) != (adapter.digest, adapter.path):
            self._bind(adapter)
            self.unshared[id_] = {replica}
        elif id_ in self.unshared:
            self.unshared[id_].add(replica)

    def add(self, adapter: LoRARequest) -> None:
        if not self.is_added(adapter.lora_int_id):
            self.added = [*self.added, adapter]
        self._bind(adapter)

    def is_added(self, id_: int) -> bool:
        return any(each.lora_int_id == id_ for each in self.added)

    def remove(self, id_: int) -> None:
        self.added = [each for each in self.added if each.lora_int_id != id_]
        self.bound.pop(id_, None)
        self.unshared.pop(id_, None)
        self.pinned.discard(id_)

    def replay(self) -> list[lora.AddLoRA | lora.PinLoRA]:
        """The calls that give a new core the same adapters."""
        calls: list[lora.AddLoRA | lora.PinLoRA] = []
        for id_, adapter in self.bound.items():
            calls.append(lora.AddLoRA(adapter, insist=True))
            if id_ in self.pinned:
                calls.append(lora.PinLoRA(id_))
        return calls

    def _bind(self, adapter: LoRARequest) -> None:
        id_ = adapter.lora_int_id
        self.bound.pop(id_, None)
        self.bound[id_] = adapter
        self.added = [adapter if each.lora_int_id == id_ else each for each in self.added]

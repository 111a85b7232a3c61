"""The control calls that manage LoRA adapters."""

from hotloop.client.control.base import Steps, control
from hotloop.protocol import lora
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.lora import LoRARequest


class AdapterCalls:
    config: EngineConfig

    @control
    def add_lora(self, lora_request: LoRARequest) -> Steps[bool]:
        """Read an adapter ahead of its requests. Returns False if it was loaded already."""
        lora.check_adapter(lora_request, self.config)
        return any(added.new for added in (yield lora.AddLoRA(lora_request)))

    @control
    def remove_lora(self, lora_id: int) -> Steps[bool]:
        """Free an id. Requests already accepted finish. Returns False if the id was unknown."""
        return any((yield lora.RemoveLoRA(lora.checked_id("lora_id", lora_id))))

    @control
    def pin_lora(self, lora_id: int) -> Steps[bool]:
        """Keep an adapter on the device until it is removed."""
        lora_id = lora.checked_id("lora_id", lora_id)
        # A request loads its adapter only on the replica that runs it.
        if adapter := _by_id((yield lora.ListLoRAs())).get(lora_id):
            yield lora.AddLoRA(adapter)
        return all((yield lora.PinLoRA(lora_id)))

    @control
    def list_loras(self) -> Steps[set[int]]:
        """The ids of the adapters that are in memory, on any replica."""
        replicas = yield lora.ListLoRAs()
        return {adapter.lora_int_id for replica in replicas for adapter in replica.loaded}

    @control
    def describe_loras(self) -> Steps[dict[int, LoRARequest]]:
        """Every id that is taken, in memory or not, with its name, path and digest."""
        return _by_id((yield lora.ListLoRAs()))


def _by_id(replicas: list[lora.Adapters]) -> dict[int, LoRARequest]:
    return {each.lora_int_id: each for one in replicas for each in (*one.evicted, *one.loaded)}

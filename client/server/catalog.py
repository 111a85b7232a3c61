"""The names that a request may give as its model: the model's own, and those of its adapters."""

import hashlib
import reprlib
import time
from collections.abc import Iterable

from msgspec.structs import replace

from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.errors import ApiError
from hotloop.client.server.replies import ModelCard, ModelList
from hotloop.client.server.settings import LoRAModule
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.lora import LoRARequest


class Catalog:
    """The supervisor keeps the list of adapters, so every frontend of an engine has the same."""

    def __init__(self, engine: ServedEngine, names: list[str] | None) -> None:
        self._engine = engine
        self.names = names or engine.engine_args.model_names
        self._created = int(time.time())
        self._unsupervised: list[LoRARequest] = []
        """With no supervisor, nobody else can add any."""

    async def start(self, modules: Iterable[LoRAModule]) -> None:
        for module in modules:
            try:
                await self._engine.add_lora(adapter := self._adapter(module))
            except InvalidRequestError as error:
                raise ConfigError(f"--lora-modules {module.name}: {error.problem}") from None
            if not self._engine.engine_args.multiprocess:
                self._unsupervised.append(adapter)

    async def find(self, name: str | None) -> LoRARequest | None:
        """The adapter of this name, or None for the model itself."""
        if not name or name in self.names:
            return None
        # The news of an adapter that another frontend has just loaded may still be on its way.
        if adapter := self._named(name) or await self._latest(name):
            return replace(adapter, digest=None)  # whatever its id stands for on arrival
        problem = f"the model {reprlib.repr(name)} is not served here; use {self.names[0]!r}"
        raise ApiError(404, problem, param="model", code="model_not_found")

    async def card(self, name: str) -> ModelCard:
        return self._card(name or self.names[0], await self.find(name))

    async def cards(self) -> ModelList:
        await self._refresh()
        adapters = (each.name for each in self._adapters if each.name not in self.names)
        cards = [self._card(name, None) for name in self.names]
        return ModelList(cards + [self._card(n, self._named(n)) for n in dict.fromkeys(adapters)])

    async def load(self, module: LoRAModule, in_place: bool) -> None:
        adapter = self._adapter(module)
        if known := await self._latest(module.name):
            if not in_place:
                problem = f"{module.name!r} is loaded already; unload it, or pass load_inplace"
                raise InvalidRequestError("lora_name", problem)
            adapter = replace(adapter, lora_int_id=known.lora_int_id)
        # Always in place, since a request that raced with an unload may have taken the id again.
        await self._engine.add_lora(replace(adapter, load_inplace=True))

    async def unload(self, name: str, id_: int | None) -> None:
        if (adapter := await self._latest(name)) is None:
            problem = f"no adapter is named {reprlib.repr(name)}"
            raise ApiError(404, problem, param="lora_name", code="model_not_found")
        if id_ not in (None, adapter.lora_int_id):
            raise InvalidRequestError("lora_int_id", f"{id_} is not the id of {name!r}; omit it")
        await self._engine.remove_lora(adapter.lora_int_id)

    @property
    def _adapters(self) -> list[LoRARequest]:
        return self._unsupervised or self._engine.added_adapters

    def _named(self, name: str) -> LoRARequest | None:
        return next((each for each in self._adapters if each.lora_name == name), None)

    async def _latest(self, name: str) -> LoRARequest | None:
        await self._refresh()
        return self._named(name)

    async def _refresh(self) -> None:
        if self._engine.config.lora is not None:
            await self._engine.refresh()

    def _adapter(self, module: LoRAModule) -> LoRARequest:
        """Its id follows from its name, so frontends agree on it without asking each other."""
        if module.name in self.names:
            raise InvalidRequestError("lora_name", f"{module.name!r} is the model's own name")
        digest = hashlib.sha256(module.name.encode(errors="replace")).digest()
        id_ = int.from_bytes(digest[:6]) + 2**48  # beyond the ids that people choose
        return LoRARequest(module.name, id_, module.path, module.base_model_name)

    def _card(self, name: str, adapter: LoRARequest | None) -> ModelCard:
        config = self._engine.config
        root = adapter.lora_path if adapter else config.model.name
        parent = (adapter.base_model_name or self.names[0]) if adapter else None
        return ModelCard(name, self._created, "hotloop", root, config.max_model_len, parent)

"""Answers the admin routes, each by the method of its name."""

import asyncio
import logging
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from hotloop.client.server.admin import messages
from hotloop.client.server.admin.folder import confine
from hotloop.client.server.admin.messages import Done, Options
from hotloop.client.server.catalog import Catalog
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.errors import ApiError
from hotloop.client.server.settings import LoRAModule
from hotloop.protocol.errors import (
    EngineUnavailableError,
    InsufficientMemoryError,
    InvalidRequestError,
    WeightUpdateError,
)

_log = logging.getLogger(__name__)


class Admin:
    def __init__(self, engine: ServedEngine, catalog: Catalog, folder: str | None) -> None:
        self._engine, self._catalog, self._folder = engine, catalog, folder

    async def answer(self, route: str, options: Options) -> Struct:
        """An admin may know why the engine refused a call, which other callers may not."""
        try:
            return await getattr(self, route)(options)
        except InvalidRequestError as error:
            if error.field == "lora_request":
                raise InvalidRequestError("lora_path", error.problem) from None
            raise
        except (EngineUnavailableError, InsufficientMemoryError) as error:
            raise ApiError(503, str(error), code="engine_unavailable") from None
        except ValueError as error:
            raise ApiError(400, str(error)) from None
        except WeightUpdateError as error:
            _log.error("a weight update failed: %s", error)
            raise ApiError(500, str(error), code="update_failed") from None

    async def sleep(self, options: messages.SleepOptions) -> Done:
        await self._engine.sleep(options.level, options.mode)
        return Done()

    async def wake_up(self, options: messages.WakeOptions) -> Done:
        await self._engine.wake_up(options.tags or None)
        return Done()

    async def is_sleeping(self, _: Options) -> messages.Sleeping:
        return messages.Sleeping(await self._engine.is_sleeping())

    async def pause(self, options: messages.PauseOptions) -> Done:
        await self._engine.pause_generation(**asdict(options))
        return Done("paused")

    async def resume(self, _: Options) -> Done:
        await self._engine.resume_generation()
        return Done("resumed")

    async def is_paused(self, _: Options) -> messages.Paused:
        return messages.Paused(await self._engine.is_paused())

    async def reset_prefix_cache(self, options: messages.ResetOptions) -> messages.Reset:
        running, external = options.reset_running_requests, options.reset_external
        return messages.Reset(await self._engine.reset_prefix_cache(running, external))

    async def reset_mm_cache(self, _: Options) -> Done:
        await self._engine.reset_mm_cache()
        return Done()

    async def load_adapter(self, options: messages.LoadAdapter) -> Done:
        path = await self._confine("lora_path", options.lora_path)
        module = LoRAModule(options.lora_name, path, options.base_model_name)
        await self._catalog.load(module, options.load_inplace)
        return Done()

    async def unload_adapter(self, options: messages.UnloadAdapter) -> Done:
        await self._catalog.unload(options.lora_name, options.lora_int_id)
        return Done()

    async def weights_version(self, _: Options) -> messages.Weights:
        return messages.Weights(await self._engine.get_weights_version())

    async def reload_weights(self, options: messages.Reload) -> messages.Weights:
        path = None if options.path is None else await self._confine("path", options.path)
        return messages.Weights(await self._engine.reload_weights(path))

    async def init_transfer(self, options: messages.InitTransfer) -> Done:
        await self._engine.init_weight_transfer_engine(**asdict(options.init_info))
        return Done()

    async def update_weights(self, options: messages.UpdateWeights) -> messages.Weights:
        info = options.update_info
        version = await self._engine.receive_weights(info.names, info.dtype_names, info.shapes)
        return messages.Weights(version)

    async def close_weight_transfer_engine(self, _: Options) -> Done:
        await self._engine.close_weight_transfer_engine()
        return Done()

    async def scale_elastic_ep(self, options: messages.Scale) -> messages.Scaled:
        size = options.new_data_parallel_size
        await self._engine.scale_elastic_ep(size, options.drain_timeout)
        return messages.Scaled(f"Scaled to {size} data parallel engines")

    async def expert_load(self, _: Options) -> messages.Experts:
        load = await self._engine.get_expert_load()
        return messages.Experts(load.imbalance, load.rebalances, load.layers)

    async def start_profile(self, _: Options) -> Done:
        await self._engine.start_profile()
        return Done()

    async def stop_profile(self, _: Options) -> messages.Traces:
        paths: Any = await self._engine.stop_profile()
        return messages.Traces([paths] if isinstance(paths, str) else paths or [])

    async def _confine(self, field: str, path: str) -> str:
        """On a thread, since the folder may be on a slow network drive."""
        return await asyncio.to_thread(confine, field, path, self._folder)

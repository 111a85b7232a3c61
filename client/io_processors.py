"""IO processors: plugins that turn a caller's data into prompts, and outputs into its result."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from hotloop.client.pooling.params import PoolingParams
from hotloop.client.prompts import PromptType, as_batch
from hotloop.protocol import plugins
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.params import RequestOutputKind, SamplingParams

GROUP = "hotloop.io_processors"


class IOProcessor:
    """The base of every IO processor. It runs in the client, and one object serves every call."""

    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        self.config = config
        self.tokenizer = tokenizer
        """The transformers tokenizer, or None."""

    def parse_data(self, data: object) -> Any:
        """Check what the caller sent, and return the input of `pre_process`. Raise to refuse it."""
        return data

    def merge_sampling_params(self, params: SamplingParams | None = None) -> SamplingParams | None:
        """The params for all of a call's prompts, given a copy of the caller's."""
        return params

    def merge_pooling_params(self, params: PoolingParams | None = None) -> PoolingParams | None:
        """The same for a pooling model, whose outputs are `PoolingRequestOutput`s."""
        return params

    def pre_process(self, prompt: Any, request_id: str) -> PromptType | Sequence[PromptType]:
        raise NotImplementedError

    def post_process(self, model_output: Sequence[Any], request_id: str) -> Any:
        """model_output: one finished output for each prompt, in the prompts' order."""
        raise NotImplementedError

    async def pre_process_async(self, prompt: Any, request_id: str) -> Any:
        """What `AsyncLLM` calls. By default a thread does the work, so that streams go on."""
        return await asyncio.to_thread(self.pre_process, prompt, request_id)

    async def post_process_async(self, model_output: Sequence[Any], request_id: str) -> Any:
        return await asyncio.to_thread(self.post_process, model_output, request_id)


def find_class(args: EngineArgs) -> type[IOProcessor] | None:
    """Only an installed plugin: an attached client takes this name from an engine."""
    if (name := args.io_processor_plugin) is None:
        return None
    if name not in (found := plugins.installed(GROUP)):
        raise ConfigError(
            f"io_processor_plugin={name!r} is not an entry point of the group {GROUP}; "
            f"installed here are: {', '.join(found) or 'none'}"
        )
    return plugins.import_class(f"the {GROUP} plugin {name!r}", found[name], IOProcessor)


def process(llm: Any, plugin: IOProcessor, data: object, params: Any, request_id: str) -> Any:
    prompts = as_batch(plugin.pre_process(_parse(plugin, data), request_id))
    outputs = _runner(llm)(prompts, _params(llm, plugin, params), use_tqdm=False)
    return plugin.post_process(outputs, request_id)


async def process_async(
    llm: Any, plugin: IOProcessor, data: object, params: Any, request_id: str
) -> Any:
    prompts = as_batch(await plugin.pre_process_async(_parse(plugin, data), request_id))
    params = _params(llm, plugin, params)
    tasks = [asyncio.create_task(_last(_runner(llm)(p, params, request_id))) for p in prompts]
    try:
        outputs = await asyncio.gather(*tasks)
    finally:  # one prompt's failure, or the caller's cancelling, aborts them all
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return await plugin.post_process_async(outputs, request_id)


async def _last(stream: Any) -> Any:
    return [output async for output in stream][-1]


def _parse(plugin: IOProcessor, prompt: object) -> Any:
    if not isinstance(prompt, Mapping) or prompt.keys() != {"data"}:
        raise InvalidRequestError("prompt", "must be a dict whose only key is 'data'")
    try:
        return plugin.parse_data(prompt["data"])
    except Exception as error:
        problem = f"{type(plugin).__name__} refused it: {plugins.summary(error)}"
        raise InvalidRequestError("data", problem) from error


def _runner(llm: Any) -> Any:
    return llm.encode if llm.config.model.pooling else llm.generate


def _params(llm: Any, plugin: IOProcessor, given: object) -> SamplingParams | PoolingParams | None:
    if llm.config.model.pooling:
        if not isinstance(given, PoolingParams | None):
            problem = f"must be hotloop's PoolingParams, got {type(given)}"
            raise InvalidRequestError("pooling_params", problem)
        return plugin.merge_pooling_params(given and given.clone())
    if not isinstance(given, SamplingParams | None):
        problem = f"must be hotloop's SamplingParams, got {type(given)}"
        raise InvalidRequestError("sampling_params", problem)
    merged = plugin.merge_sampling_params(given and given.clone())
    params = (merged or llm.get_default_sampling_params()).clone()
    params.output_kind = RequestOutputKind.FINAL_ONLY
    return params

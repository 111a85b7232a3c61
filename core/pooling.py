"""Pooling in the core: its settings, an encoder's admission, and the end of its requests."""

import time

import numpy as np
from msgspec.structs import replace

from hotloop.core.addon import Addon
from hotloop.core.batch import Batch
from hotloop.core.request import Request
from hotloop.core.scheduler import Scheduler
from hotloop.core.settle import started
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig, KVGroup, MemoryReport
from hotloop.protocol.errors import ConfigError, ErrorInfo, RequestFailedError
from hotloop.protocol.messages import Delta, Finished, NewRequest
from hotloop.protocol.plan import StepResult
from hotloop.protocol.transfer import PAIR

_NOT_NUMBERS = "the model's output is not all numbers (as when float16 overflows)"


def fit_config(args: EngineArgs, config: EngineConfig) -> EngineConfig:
    """Refuse what cannot go with pooling, and set the defaults that differ for it."""
    if (info := config.model.pooling) is None:
        return config
    # Any other pooling reads hidden states that the cache does not keep.
    reuses = info.causal and info.mode == "LAST"
    if config.model.media:
        raise ConfigError(f"{config.model.name} takes images or audio, and so cannot pool")
    if config.kv_transfer and config.kv_transfer.is_pair:
        raise ConfigError(f"{PAIR} cannot be used by a pooling model, which has no decodes")
    if (config.kv_transfer or config.kv_offloading_bytes) and not reuses:
        name = "kv_transfer_config" if config.kv_transfer else "kv_offloading_size"
        raise ConfigError(
            f"{name} needs a model that can reuse a prefix, which among pooling models is a "
            "decoder that pools its last token"
        )
    context, tokens = config.max_model_len, config.max_num_batched_tokens
    if args.max_model_len is None:
        context = min(context, info.max_seq_length or context)
    if not info.causal and tokens < context:
        if args.max_num_batched_tokens:
            raise ConfigError(
                f"max_num_batched_tokens={tokens} is less than the context of {context}, but an "
                "encoder reads a prompt in one step; raise it, or lower max_model_len"
            )
        tokens = context
    groups = config.kv_groups
    if not info.causal:  # a stage's layers take turns with one plane
        firsts = (config.layers_of(stage).start for stage in range(config.parallel.pipeline))
        groups = (KVGroup("full", tuple(firsts), config.block_size, causal=False),)
    return replace(
        config,
        kv_groups=groups,
        max_model_len=context,
        max_num_batched_tokens=tokens,
        enable_prefix_caching=config.enable_prefix_caching and reuses,
    )


def fit_memory(args: EngineArgs, config: EngineConfig, memory: MemoryReport) -> MemoryReport:
    """An encoder keeps no KV, so by default it gets the blocks of the steps in flight."""
    if not is_encoder(config) or args.kv_cache_memory_bytes or args.num_gpu_blocks_override:
        return memory
    step = config.max_num_batched_tokens // config.block_size + config.max_num_seqs
    blocks = step * (config.parallel.pipeline + 1)
    return replace(memory, max_blocks=min(memory.max_blocks, blocks))


def is_encoder(config: EngineConfig) -> bool:
    return config.model.pooling is not None and not config.model.pooling.causal


class WholePrompts(Addon):
    """An encoder's tokens attend to all of their prompt, so a prompt is never cut into chunks."""

    def __init__(self, config: EngineConfig) -> None:
        self._vocab_size = np.int32(config.model.vocab_size)

    def accept(self, source: NewRequest) -> NewRequest:
        if not source.pooling or (types := source.pooling.token_types) is None:
            return source
        # The model takes them apart again, so token types need no table of their own.
        return replace(source, prompt=source.prompt + types * self._vocab_size)

    def admits(self, request: Request, batch: Batch) -> bool:
        return request.prompt_len <= batch.budget


def settle_pooled(scheduler: Scheduler, batch: Batch, result: StepResult) -> None:
    """As `settle`. Where a generating request would draw its first token, this one ends."""
    now, version = time.monotonic(), scheduler.kv.weights_version
    for run, pooled in zip(batch.sampled, result.pooled, strict=True):
        if run.ended:
            continue
        request, end = run.request, Finished("stop", pooled=pooled)
        if not np.isfinite(pooled).all():
            end = Finished("error", error=ErrorInfo.of(RequestFailedError(_NOT_NUMBERS)))
        scheduler.metrics.first_token(request, now)
        request.last_token_at = now
        delta = Delta(request.id, [], None, started(request), end, version)
        request.outbox[request.client].append(delta)
        scheduler.remove(request, end.reason)

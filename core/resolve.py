"""Fills in every default, from the arguments, the checkpoint and the device."""

from hotloop.core.connectors.settings import resolve_connectors
from hotloop.core.cross_attention import cross_groups
from hotloop.core.executor.base import Report
from hotloop.core.kv_groups import with_windows
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import (
    DeviceInfo,
    DTypeName,
    EngineConfig,
    KVGroup,
    LoRAConfig,
    ModelInfo,
    ParallelConfig,
)
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.experts import EPLBConfig

_LARGE_GPU_BYTES = 70 * 2**30
_DTYPES: dict[str | None, DTypeName] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}
# Beyond 64 tokens, padding is at most a quarter of a batch.
_GRAPH_SIZES = (
    *(1, 2, 4),
    *range(8, 64, 8),
    *range(64, 256, 16),
    *(256, 320, 384),  # cuBLAS is no faster at the sizes between, and slower at 448 than at 512
    *range(512, 1024, 64),
    *range(1024, 2049, 128),
)


def resolve_config(
    args: EngineArgs, model: ModelInfo, device: DeviceInfo, report: Report
) -> EngineConfig:
    """All but the size of the KV cache, which has to wait until memory is measured."""
    gpu = device.kind == "cuda"
    if not gpu:
        seqs, tokens = 128, 2048
    elif device.total_bytes < _LARGE_GPU_BYTES:
        seqs, tokens = 256, 8192
    else:
        seqs, tokens = 1024, 16384
    tokens = args.max_num_batched_tokens or max(tokens, args.max_num_seqs or 0)
    if (args.max_num_seqs or 0) > tokens:
        raise ConfigError(
            f"max_num_seqs={args.max_num_seqs} is more than max_num_batched_tokens={tokens}, "
            "but each running request needs a token of every step"
        )
    dtype = _dtype(args, model, gpu)
    if args.batch_invariant and (not gpu or dtype == "float32"):
        raise ConfigError(
            f"batch_invariant=True needs a GPU and a 16-bit dtype, not {device.name} and {dtype}: "
            "the libraries used otherwise sum in an order that depends on the batch"
        )
    block_size = args.block_size or (64 if gpu else 16)
    vocab, cross = model.vocab_size, cross_groups(args, model, block_size)
    kv_transfer, offloading_bytes = resolve_connectors(args)
    config = EngineConfig(
        model=model,
        device=device,
        dtype=dtype,
        kv_groups=(KVGroup("full", tuple(range(model.num_layers)), block_size), *cross),
        max_model_len=_context(args, model, report),
        max_num_seqs=args.max_num_seqs or min(seqs, tokens),
        max_num_batched_tokens=tokens,
        load_format=args.load_format,
        loader_options=args.model_loader_extra_config or {},
        kv_cache_dtype=args.kv_cache_dtype,
        quantization=args.quantization,
        batch_invariant=args.batch_invariant,
        enable_prefix_caching=args.enable_prefix_caching,
        async_scheduling=args.async_scheduling,
        scheduling_policy=args.scheduling_policy,
        graph_sizes=_graph_sizes(args, gpu, tokens),
        logprobs_mode=args.logprobs_mode,
        max_logprobs=vocab if args.max_logprobs == -1 else min(args.max_logprobs, vocab),
        lora=_lora(args),
        speculation=args.speculative_config,
        parallel=_parallel(args, model),
        kv_transfer=kv_transfer,
        kv_offloading_bytes=offloading_bytes,
        enable_sleep_mode=args.enable_sleep_mode,
        worker_extension_cls=args.worker_extension_cls,
        logits_processors=tuple(args.logits_processors or ()),
        profiler=args.profiler_config,
        data_parallel_size=args.data_parallel_size,
        log_interval=None if args.disable_log_stats else args.stats_interval,
    )
    return with_windows(config, report)


def _lora(args: EngineArgs) -> LoRAConfig | None:
    if not args.enable_lora:
        return None
    return LoRAConfig(args.max_loras, args.max_lora_rank, args.max_cpu_loras or args.max_loras)


def _parallel(args: EngineArgs, model: ModelInfo) -> ParallelConfig:
    if args.eplb_config and not args.enable_eplb:
        raise ConfigError("eplb_config needs enable_eplb=True")
    if args.enable_eplb and not args.enable_expert_parallel:
        raise ConfigError("enable_eplb needs enable_expert_parallel=True")
    if args.enable_expert_parallel and args.batch_invariant:
        raise ConfigError(
            "batch_invariant=True cannot be honoured with enable_expert_parallel=True: the order "
            "in which experts' outputs are summed depends on where they are, and on the batch"
        )
    eplb = (args.eplb_config or EPLBConfig()) if args.enable_eplb else None
    stages = _stages(args, model.num_layers)
    return ParallelConfig(args.tensor_parallel_size, stages, args.enable_expert_parallel, eplb)


def _stages(args: EngineArgs, layers: int) -> tuple[int, ...]:
    count, given = args.pipeline_parallel_size, args.pipeline_layer_partition
    if count > layers:
        raise ConfigError(
            f"pipeline_parallel_size={count} is more than the model's {layers} layers; "
            f"use 1 to {layers}"
        )
    if given is not None and (len(given), sum(given)) != (count, layers):
        raise ConfigError(
            f"pipeline_layer_partition={given} must have pipeline_parallel_size={count} numbers "
            f"that add up to the model's {layers} layers"
        )
    # The last stage also runs the output head, so the earlier ones take the remainder.
    even = [layers // count + (stage < layers % count) for stage in range(count)]
    return tuple(given or even) if count > 1 else ()


def _dtype(args: EngineArgs, model: ModelInfo, gpu: bool) -> DTypeName:
    if args.dtype != "auto":
        return _DTYPES[args.dtype]
    if not gpu:
        return "float32"  # most CPUs multiply 16-bit floats several times more slowly
    return "float16" if _DTYPES.get(model.dtype) == "float16" else "bfloat16"


def _context(args: EngineArgs, model: ModelInfo, report: Report) -> int:
    """The context before memory is considered."""
    asked, usual = args.max_model_len, model.usual_context
    if asked is None and usual:
        report(f"The context is {usual:,} tokens; max_model_len may be {model.max_positions:,}")
        return usual
    if asked is None or asked == -1:
        return model.max_positions
    if asked > model.max_positions:
        raise ConfigError(
            f"max_model_len={asked} is longer than the {model.max_positions} positions that "
            f"{model.name} covers; lower it or, if it uses RoPE, extend that through hf_overrides"
        )
    return asked


def _graph_sizes(args: EngineArgs, gpu: bool, max_tokens: int) -> tuple[int, ...]:
    asked = args.cudagraph_capture_sizes
    if asked and not gpu:
        raise ConfigError("cudagraph_capture_sizes needs a CUDA device; this engine is on a CPU")
    if asked and max(asked) > max_tokens:
        raise ConfigError(
            f"cudagraph_capture_sizes holds {max(asked)}, more than the "
            f"max_num_batched_tokens of {max_tokens}"
        )
    if asked is not None:
        return tuple(sorted(set(asked)))
    if args.enforce_eager or not gpu:
        return ()
    return tuple(sorted({min(size, max_tokens) for size in _GRAPH_SIZES}))

"""Sizes the KV cache from what a worker measured, and fits the context to it."""

import bisect
import math

from msgspec.structs import replace

from hotloop.core.executor.base import Report
from hotloop.core.kv_policies import policies_of
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig, MemoryReport
from hotloop.protocol.errors import ConfigError, InsufficientMemoryError, in_units

_GPU_SHARE = 0.92
_CPU_CACHE_BYTES = 4 * 2**30


def tightest(args: EngineArgs, config: EngineConfig, ranks: list[MemoryReport]) -> MemoryReport:
    """One report for all ranks, such that a number of blocks that it allows fits each of them."""
    sharers = config.device.sharers
    # Each measured what all of a device's ranks had left, and allowed for its own step only.
    spare = [(each.available - (sharers - 1) * each.working) // sharers for each in ranks]
    ranks = [replace(each, available=size) for each, size in zip(ranks, spare, strict=True)]
    least = min(ranks, key=lambda r: (_wanted_bytes(args, config, r)[0] // r.block, -r.block))
    return replace(
        least,
        available=min(each.available * least.block // each.block for each in ranks),
        max_blocks=min(each.max_blocks for each in ranks),
        draft_share=ranks[-1].draft_share,
    )


def size_cache(
    args: EngineArgs, config: EngineConfig, memory: MemoryReport, report: Report
) -> EngineConfig:
    """Afterwards the longest admissible request fits the cache alone, so none can block others."""
    wanted, cause = _wanted_bytes(args, config, memory)
    exact = args.kv_cache_memory_bytes or args.num_gpu_blocks_override
    if wanted > memory.available:
        if exact:
            raise InsufficientMemoryError(
                f"{cause} asks for {in_units(wanted)} of KV cache, but the device has only "
                f"{in_units(memory.available)} to spare: "
                f"{in_units(wanted - memory.available)} is missing"
            )
        report(f"The KV cache is {in_units(wanted - memory.available)} smaller for lack of memory")
        wanted, cause = memory.available, "the memory that other processes leave free"

    if exact and wanted // memory.block > memory.max_blocks:
        raise ConfigError(f"{cause} is more than the {memory.max_blocks} blocks that kernels reach")
    num_blocks = min(max(wanted, 0) // memory.block, memory.max_blocks)
    context = _fit_context(args, config, num_blocks)
    if (blocks := _blocks_for(config, context)) > num_blocks:
        needed = blocks * memory.block
        raise InsufficientMemoryError(
            f"a context of {context} tokens needs {in_units(needed)} of KV cache ({blocks} "
            f"blocks), but {cause} allows {in_units(wanted)} ({num_blocks} blocks) beside "
            f"{in_units(memory.weights + memory.working)} of weights and working memory: "
            f"{in_units(needed - wanted)} is missing. Allow more, or lower max_model_len "
            "(-1 takes the longest that fits)"
        )
    if context < config.max_model_len:
        report(f"The context is limited to {context:,} tokens, the most that the KV cache holds")
    tokens = num_blocks * config.block_size
    if len(config.kv_groups) > 1 or config.kv_groups[0].kind != "full":
        tokens = num_blocks * context // blocks  # as requests that fill the context
    report(
        f"Memory plan: weights {in_units(memory.weights)}, working memory "
        f"{in_units(memory.working)}, KV cache {in_units(num_blocks * memory.block)} "
        f"({tokens:,} tokens; context {context:,})"
    )
    return replace(config, num_blocks=num_blocks, max_model_len=context, memory=memory)


def _wanted_bytes(args: EngineArgs, config: EngineConfig, memory: MemoryReport) -> tuple[int, str]:
    """The cache size that the arguments ask for, and the argument that decided it."""
    if args.num_gpu_blocks_override:
        blocks = args.num_gpu_blocks_override
        return blocks * memory.block, f"num_gpu_blocks_override={blocks}"
    if args.kv_cache_memory_bytes:
        return args.kv_cache_memory_bytes, f"kv_cache_memory_bytes={args.kv_cache_memory_bytes}"
    longest = _blocks_for(config, config.max_model_len) * memory.block
    if config.device.kind == "cpu" and args.gpu_memory_utilization is None:
        usual = _CPU_CACHE_BYTES // config.device.sharers
        modest = min(usual, memory.available // 2, config.max_num_seqs * longest)
        return max(modest, longest if args.max_model_len else 0), "the default on a CPU"
    share = args.gpu_memory_utilization or _GPU_SHARE
    budget = int(share * config.device.total_bytes) // config.device.sharers
    return budget - memory.weights - memory.working, f"gpu_memory_utilization={share}"


def _fit_context(args: EngineArgs, config: EngineConfig, num_blocks: int) -> int:
    if args.max_model_len not in (None, -1):
        return config.max_model_len
    stride = math.lcm(*(group.block_size for group in config.kv_groups))
    lengths = range(stride, config.max_model_len + stride, stride)
    fits = bisect.bisect_right(lengths, num_blocks, key=lambda n: _blocks_for(config, n)) * stride
    return min(config.max_model_len, max(fits, stride, 2))


def _blocks_for(config: EngineConfig, tokens: int) -> int:
    return sum(policy.most_held(0, tokens) for policy in policies_of(config))

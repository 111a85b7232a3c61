"""Works out how much memory the engine needs beside its weights and its KV cache."""

import contextlib
from collections.abc import Iterator

import torch

from hotloop.protocol.config import EngineConfig, MemoryReport
from hotloop.protocol.errors import InsufficientMemoryError, in_units
from hotloop.worker import warmup
from hotloop.worker.device import free_bytes
from hotloop.worker.runner import Runner
from hotloop.worker.sampler import SLICE

# What the driver holds for us is allowed for, not measured: free memory, the only gauge there
# is, also moves whenever another process allocates.
_BYTES_PER_GRAPH = 2**20
_SAFETY_BYTES = 256 * 2**20


@contextlib.contextmanager
def room_for_a_step(config: EngineConfig, weights: int) -> Iterator[None]:
    """Explain running out of memory before there is any KV cache."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise InsufficientMemoryError(
            f"beside {in_units(weights)} of weights, {config.device.name} has no room for a step "
            f"of {config.max_num_batched_tokens} tokens; lower max_num_batched_tokens. {error}"
        ) from None


def measure(runner: Runner, weights: int, held_before: int) -> MemoryReport:
    """held_before: what this process had reserved on the GPU before the model was loaded."""
    weights += runner.drafter_bytes
    device, tokens = runner.device, runner.config.max_num_batched_tokens
    if device.type == "cuda":
        peak = warmup.peak_bytes(runner)
        # As in vLLM, the CUDA context and the graphs lie outside gpu_memory_utilization.
        available = free_bytes(device) - peak - graph_bytes(runner) - _SAFETY_BYTES
        working = torch.cuda.memory_reserved(device) - held_before - weights + peak
    else:  # an estimate, since a trial would take seconds
        working = 4 * _logit_bytes(runner) + _activation_bytes(runner, tokens)
        if runner.encoder:
            rows = runner.encoder.spec.most_rows
            working += runner.encoder.outputs.nbytes + _activation_bytes(runner, rows)
        available = free_bytes(device) - working
    block = sum(cache.block_bytes for cache in runner.caches)
    most = min(cache.max_blocks for cache in runner.caches)
    return MemoryReport(weights, working, available, block, most, runner.draft_share)


def graph_bytes(runner: Runner) -> int:
    """An estimate of the graphs' shared pool and of their own size."""
    sizes = runner.config.graph_sizes
    if not sizes:
        return 0
    own = len(runner.graph_functions()) * _BYTES_PER_GRAPH
    return own + _logit_bytes(runner) + _activation_bytes(runner, sizes[-1])


def _logit_bytes(runner: Runner) -> int:
    copies = 1 if runner.ranks.tensor.size == 1 else 3  # a rank's own, gathered, and in order
    return copies * min(SLICE, runner.inputs.max_sampled) * runner.config.model.vocab_size * 4


def _activation_bytes(runner: Runner, tokens: int) -> int:
    """A layer's tensors come to about sixteen hidden states a token."""
    return 16 * tokens * runner.sampler.hidden[0].nbytes

"""What a block's bytes depend on beside its key, so that only equal engines share blocks."""

from hashlib import sha256

import msgspec

from hotloop.core.executor.base import Executor
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.pair import FORMAT_VERSION, Identity
from hotloop.protocol.transfer import Hashes, HashWeights

_LABELS = ("_name_or_path", "transformers_version")


def identify(config: EngineConfig, executor: Executor) -> Identity:
    """Reads the weights themselves: two engines' names and versions say nothing about them."""
    hashes, model = executor.call(HashWeights()), config.model
    assert isinstance(hashes, Hashes)
    drafter = model.drafter if model.drafter and model.drafter.folder else None
    fields = {
        "format version": FORMAT_VERSION,
        "config.json": digest({k: v for k, v in model.hf_config.items() if k not in _LABELS}),
        "long RoPE": config.max_model_len > (model.usual_context or config.max_model_len),
        "weights": digest(hashes.weights),
        "dtype": config.dtype,
        "kv_cache_dtype": config.kv_cache_dtype.removesuffix("_e4m3"),
        "quantization": config.quantization,
        "batch_invariant": config.batch_invariant,
        "block_size": config.block_size,
        "KV groups": digest(config.kv_groups),
        "tensor_parallel_size": config.parallel.tensor,
        "pipeline_layer_partition": config.parallel.stages or None,
        "drafter": drafter and f"{drafter.method} {digest(drafter.hf_config)}",
        "bytes in a block": hashes.block_bytes,
    }
    return {name: str(value) for name, value in fields.items()}


def digest(value: object) -> str:
    return sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:32]

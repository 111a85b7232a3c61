"""The least time in which a device could run a workload, given the model's shape.

Every step reads the weights once and every token is multiplied by them. Those two overlap, so the
slower one counts. Decoding also reads each request's KV cache, and that time is added: an engine
that overlapped attention with the matrix products could pass the limit on a large batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from bench.hardware import Device
from bench.shape import Shape

Lengths = Sequence[tuple[int, int]]
"""The input and output tokens of each request."""


@dataclass(frozen=True)
class Limits:
    weight_read: float
    """Seconds to read all the weights that a step uses."""
    kv_read: float
    """Seconds to read one token's keys and values."""
    layers: float
    """Seconds of arithmetic to take one token through the layers' matrices."""
    head: float
    """Seconds of arithmetic for one token's logits."""
    pair: float
    """Seconds of arithmetic for one prompt token to attend to another."""

    @classmethod
    def of(cls, shape: Shape, device: Device, settings: Mapping[str, Any]) -> Self:
        """`settings` are `LLM` arguments. FP8 leaves the output head in the model's type."""
        size = 4 if settings["dtype"] in ("float32", "float") else 2
        if settings["dtype"] == "auto" and device.kind == "cpu":
            size = 4
        fp8 = settings.get("quantization") == "fp8"
        kv_size = 1 if settings.get("kv_cache_dtype", "").startswith("fp8") else size
        weight_bytes = shape.layer_weights * (1 if fp8 else size) + shape.head_weights * size
        return cls(
            weight_read=weight_bytes / device.bytes_per_second,
            kv_read=2 * shape.layers * shape.kv_width * kv_size / device.bytes_per_second,
            layers=2 * shape.layer_weights / (device.fp8_flops if fp8 else device.flops),
            head=2 * shape.head_weights / device.flops,
            pair=4 * shape.layers * shape.query_width / device.flops,
        )

    def step_seconds(self, batch: int, context: float) -> float:
        """One decode step of `batch` requests that each hold `context` tokens."""
        products = max(self.weight_read, batch * (self.layers + self.head))
        return products + batch * context * self.kv_read

    def batch_seconds(self, lengths: Lengths, shared: int = 0) -> float:
        """Requests submitted at once, whose first `shared` tokens are computed and read as one."""
        steps = max(out for _, out in lengths)
        tokens = shared + sum(inp - shared + out - 1 for inp, out in lengths)
        pairs = (shared**2 + sum(inp**2 - shared**2 for inp, _ in lengths)) / 2
        sampled = sum(out for _, out in lengths)
        arithmetic = tokens * self.layers + pairs * self.pair + sampled * self.head
        kv = shared * (steps - 1) + sum(
            (out - 1) * (inp - shared + out / 2) for inp, out in lengths
        )
        return max(steps * self.weight_read, arithmetic) + kv * self.kv_read

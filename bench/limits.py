"""The least time in which a device could run a workload, given the model's shape.

Every step reads the weights once and every token is multiplied by them. Those two overlap, so the
slower one counts. Decoding also reads each request's KV cache, and that time is added: an engine
that overlapped attention with the matrix products could pass the limit on a large batch.

Of a model's experts, a step reads those that its tokens would choose at random.
"""

import math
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
    """Seconds to read all the weights that every step uses."""
    kv_read: float
    """Seconds to read one token's keys and values."""
    layers: float
    """Seconds of arithmetic to take one token through the layers' matrices."""
    head: float
    """Seconds of arithmetic for one token's logits."""
    pair: float
    """Seconds of arithmetic for one prompt token to attend to another."""
    expert_read: float = 0.0
    """Seconds to read one expert of every layer."""
    experts: int = 0
    top_k: int = 0
    capacity: float = math.inf
    """The tokens that the KV cache holds, if the settings say."""

    @classmethod
    def of(cls, shape: Shape, device: Device, settings: Mapping[str, Any]) -> Self:
        """`settings` are `LLM` arguments. FP8 leaves the output head in the model's type."""
        size = 4 if settings["dtype"] in ("float32", "float") else 2
        if settings["dtype"] == "auto" and device.kind == "cpu":
            size = 4
        fp8 = settings.get("quantization") == "fp8"
        kv_size = 1 if settings.get("kv_cache_dtype", "").startswith("fp8") else size
        size = 2 if shape.is_saved_in_16_bits else size  # whatever the type of the arithmetic
        weight_bytes = shape.layer_weights * (1 if fp8 else size) + shape.head_weights * size
        kv_bytes = 2 * shape.layers * shape.kv_width * kv_size
        expert = shape.expert_weights // max(shape.experts, 1)
        active = shape.layer_weights + shape.top_k * expert
        return cls(
            weight_read=weight_bytes / device.bytes_per_second,
            kv_read=kv_bytes / device.bytes_per_second,
            layers=2 * active / (device.fp8_flops if fp8 else device.flops),
            head=2 * shape.head_weights / device.flops,
            pair=4 * shape.layers * shape.query_width / device.flops,
            expert_read=expert * (1 if fp8 else size) / device.bytes_per_second,
            experts=shape.experts,
            top_k=shape.top_k,
            capacity=(settings.get("kv_cache_memory_bytes") or math.inf) / kv_bytes,
        )

    def experts_touched(self, tokens: float) -> float:
        """The distinct experts that this many tokens are expected to choose in a layer."""
        return self.experts and self.experts * (1 - (1 - self.top_k / self.experts) ** tokens)

    def read_seconds(self, tokens: float) -> float:
        """Reading the weights that a step of this many tokens uses."""
        return self.weight_read + self.experts_touched(tokens) * self.expert_read

    def step_seconds(self, batch: int, context: float) -> float:
        """One decode step of `batch` requests that each hold `context` tokens."""
        products = max(self.read_seconds(batch), batch * (self.layers + self.head))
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
        prompts = tokens - sampled + len(lengths)
        running = (sum(out > step for _, out in lengths) for step in range(1, steps))
        reading = sum(map(self.read_seconds, (prompts, *running)))
        # A cache that cannot hold every request at once spreads them over more steps.
        if (crowded := kv / self.capacity) > steps:
            reading = crowded * self.read_seconds(sampled / crowded)
        return max(reading, arithmetic) + kv * self.kv_read

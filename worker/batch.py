"""What a model is told about a step, and its way into attention and the KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from hotloop.kernels.rope import HeadTransform, rope_and_cache, rope_queries
from hotloop.worker.kv_cache import KVCache

Attend = Callable[[Tensor, Tensor, Tensor, float, float], None]
"""(queries, one layer's cache, out, scale, soft cap or 0)"""


class ImageInputs(NamedTuple):
    outputs: Tensor
    """[rows, hidden_size]: the encoder's cache."""
    sources: Tensor
    """[tokens]: each one's row of `outputs`, or -1 for text."""
    shifts: Tensor
    """[tokens, 3]: M-RoPE's positions, less the plain ones."""
    order: Tensor
    """[tokens]: 0, 1, 2 and so on."""
    cos_sin: Tensor | None = None
    """[tokens, head_size], once the model has worked out its M-RoPE."""


@dataclass(slots=True)
class Batch:
    ids: Tensor
    """[tokens]"""
    positions: Tensor
    """[tokens]"""
    slots: list[Tensor]
    """[tokens] for each KV group"""
    attention: list[Attend]
    """For each KV group."""
    cache: KVCache
    wanted: Tensor | None = None
    """Indices of the only tokens whose final hidden states are needed."""
    taps: Sequence[tuple[int, Tensor]] = ()
    """Where to copy the inputs of some layers, [tokens, hidden_size] each."""
    received: Tensor | None = None
    """[tokens, hidden_size]: the residual stream from the previous stage of a pipeline."""
    images: ImageInputs | None = None

    def attend(
        self, layer: int, qkv: Tensor, transform: HeadTransform, scale: float, soft_cap: float = 0.0
    ) -> Tensor:
        """Cache a layer's keys and values, then attend. Returns [tokens, heads * head_size].

        The layer's KV group says which keys a token sees.
        """
        group, cache = self.cache.layers[layer]
        queries = rope_and_cache(qkv, cache, self.positions, self.slots[group], transform)
        return self.read(layer, queries, scale, soft_cap)

    def share(
        self, layer: int, q: Tensor, transform: HeadTransform, scale: float, soft_cap: float = 0.0
    ) -> Tensor:
        """`attend` for a later layer that has only queries, [tokens, heads * head_size]."""
        queries = q.view(len(q), -1, self.cache.layers[layer][1].shape[4])
        rope_queries(queries, self.positions, transform)
        return self.read(layer, queries, scale, soft_cap)

    def read(self, layer: int, queries: Tensor, scale: float, soft_cap: float = 0.0) -> Tensor:
        """Attend to what `layer` has cached, and write nothing.

        queries: [tokens, heads, head_size], with each token's heads side by side in memory.
        """
        group, cache = self.cache.layers[layer]
        out = queries.new_empty(queries.shape[0], queries.shape[1] * queries.shape[2])
        self.attention[group](queries, cache, out, scale, soft_cap)
        return out

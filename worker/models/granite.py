"""Dense Granite: Llama with constant factors on its embeddings, scores, residuals and logits."""

from typing import Any

import msgspec
from torch import Tensor

from hotloop.worker.batch import Batch
from hotloop.worker.models.base import Positive, parse
from hotloop.worker.models.layers import Normalization
from hotloop.worker.models.llama import Attending, Llama


class Factors(msgspec.Struct):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


class Granite(Llama):
    """The stream is kept divided by `residual_multiplier`, so that products add to it unscaled.

    Only norms read the stream, and their results are the same once their epsilon is scaled too.
    """

    architectures = ("GraniteForCausalLM", "GraniteModel")
    config_keys = (*Llama.config_keys, *Factors.__struct_fields__)

    def __init__(self, hf_config: dict[str, Any], layers: range, context: int) -> None:
        super().__init__(hf_config, layers, context)
        factors = self.factors = parse(hf_config, Factors)
        for module in self.modules():
            if isinstance(module, Normalization):
                module.eps /= factors.residual_multiplier**2
            elif isinstance(module, Attending):
                module.scale = factors.attention_multiplier

    def embed(self, batch: Batch) -> Tensor:
        factors = self.factors
        return super().embed(batch).mul_(factors.embedding_multiplier / factors.residual_multiplier)

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).div_(self.factors.logits_scaling)

"""EAGLE-3: one layer over the states of several target layers, with a head for common tokens."""

from typing import Any, Literal

import msgspec
import torch
from torch import Tensor

from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.protocol.errors import CheckpointError, ConfigError
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import Positive, Size, parse
from hotloop.worker.models.granite import Granite
from hotloop.worker.models.layers import Linear, Normalization
from hotloop.worker.models.llama import Layer
from hotloop.worker.speculation.models.base import Source, Tensors
from hotloop.worker.speculation.models.eagle import Embedder, blueprint, scaled, settled


class Nested(msgspec.Struct):
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    use_aux_hidden_state: bool = True


class Settings(msgspec.Struct):
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    eagle_config: Nested | None = None
    transformer_layer_config: dict[str, Any] | None = None
    """Where the speculators format keeps what the others have at the top."""
    norm_before_residual: bool = False
    norm_output: bool = False
    logit_scale: Positive = 1.0
    num_hidden_layers: Literal[1] = 1

    def taps(self, layers: int) -> tuple[int, ...]:
        """At the top, ids count layers' inputs, as in vLLM. Nested, their outputs, as in SGLang."""
        nested = self.eagle_config or Nested()
        if self.norm_output or not nested.use_aux_hidden_state:
            key = "norm_output=true" if self.norm_output else "use_aux_hidden_state=false"
            raise CheckpointError(f"config.json: {key} is not supported")
        taps = (
            self.eagle_aux_hidden_state_layer_ids
            or [layer + 1 for layer in nested.eagle_aux_hidden_state_layer_ids or ()]
            or [2, layers // 2, layers - 3]
        )
        if taps != sorted(set(taps) & set(range(layers))):
            raise ConfigError(
                f"it reads the inputs of layers {taps}, which must ascend and be among the "
                f"target's {layers} layers; see eagle_aux_hidden_state_layer_ids in its config.json"
            )
        return tuple(taps)


class Eagle3(Embedder):
    def __init__(self, source: Source) -> None:
        target, tensors = source.target, source.tensors
        hf_config = source.hf_config
        hf_config = hf_config | (parse(hf_config, Settings).transformer_layer_config or {})
        settings = parse(hf_config, Settings)
        at = "midlayer" if any(name.startswith("midlayer.") for name in tensors) else "layers.0"
        model = blueprint(source, hf_config, at)
        size, vocab = model.shape.hidden_size, model.shape.vocab_size
        source.check_hidden_size(settings.target_hidden_size or size)
        rows = settings.draft_vocab_size or vocab
        super().__init__(source, model, rows if rows != vocab or "d2t" in tensors else None)

        self.taps = settings.taps(target.shape.num_layers)
        # Granite keeps its stream divided by this, and the drafter was trained on the real one.
        self.tap_scale = target.factors.residual_multiplier if isinstance(target, Granite) else 1.0
        self.norm_before_residual = settings.norm_before_residual
        eps = model.settings.rms_norm_eps
        self.fc = Linear(len(self.taps) * target.shape.hidden_size, {"fc": size})
        self.hidden_norm = Normalization(f"{at}.hidden_norm", size, eps)
        self.layer = Layer(0, at, model, inputs=2 * size)
        self.layers.append(self.layer)
        self.norm = Normalization("norm", size, eps)
        self.head, self.scale = Linear(size, {"lm_head": rows}), settings.logit_scale

    def load(self, tensors: Tensors) -> None:
        tensors.pop("t2d", None)  # which tokens d2t names, for training
        if self.vocabulary.scored is not None:
            self.vocabulary.load(tensors, "d2t", offsets=True)
        super().load(tensors)

    def read(self, batch: Batch, hidden: Tensor | None, auxiliary: Tensor | None) -> Tensor:
        assert auxiliary is not None
        return self.extend(0, batch, scaled(self.fc(Stream(auxiliary)), self.tap_scale))

    def extend(self, depth: int, batch: Batch, states: Tensor) -> Tensor:
        layer = self.layer
        embedded = add_norm(Stream(self.embed(batch.ids)), layer.attention_norm.operand).values
        normalized = add_norm(Stream(states), self.hidden_norm.operand).values
        qkv = layer.qkv(Stream(torch.cat((embedded, normalized), dim=1)))
        stream = Stream(normalized if self.norm_before_residual else states)
        layer.finish(stream, batch.attend(0, qkv, layer.transform, layer.scale))
        return settled(stream)

    def logits(self, depth: int, states: Tensor) -> Tensor:
        logits = self.head(Stream(states), self.norm, dtype=torch.float32)
        return self.vocabulary.to_target(scaled(logits, self.scale))

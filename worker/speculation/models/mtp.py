"""MiMo's multi-token prediction: a layer that was trained with the model, and is saved with it."""

import msgspec
import torch
from torch import Tensor

from hotloop.kernels.norm import add_norm
from hotloop.kernels.operands import Stream
from hotloop.protocol.errors import ConfigError
from hotloop.worker import models
from hotloop.worker.batch import Batch
from hotloop.worker.models.base import parse
from hotloop.worker.models.layers import Linear, Normalization
from hotloop.worker.models.llama import Layer, MiMo
from hotloop.worker.speculation.models.base import DraftModel, Source, Tensors
from hotloop.worker.speculation.models.vocabulary import Vocabulary

_AT = "mtp_layers.0"


class Settings(msgspec.Struct):
    num_nextn_predict_layers: int = 0


class MultiTokenPredictor(DraftModel):
    """The first prediction layer drafts every depth, from its own last state."""

    borrows_head = True

    def __init__(self, source: Source) -> None:
        super().__init__()
        if models.family_of(source.hf_config) is not MiMo:
            raise ConfigError(
                f"a {source.hf_config['model_type']} model has no prediction layer; MiMo has one"
            )
        if (count := parse(source.hf_config, Settings).num_nextn_predict_layers) < 1:
            raise ConfigError(f"it has no prediction layer: num_nextn_predict_layers is {count}")
        model = MiMo.blueprint(source.hf_config, source.context)
        size, eps = model.shape.hidden_size, model.settings.rms_norm_eps
        source.check_hidden_size(size)
        self.vocabulary = Vocabulary(source, model.shape.vocab_size)
        self.state_size, self.attention = size, model.shape._replace(num_layers=1)
        self.hidden_norm = Normalization(f"{_AT}.hidden_layernorm", size, eps)
        self.token_norm = Normalization(f"{_AT}.token_layernorm", size, eps)
        self.projection = Linear(2 * size, {f"{_AT}.input_proj": size})
        self.layer = Layer(0, _AT, model)
        self.layers.extend((self.projection, self.layer))
        self.norm = Normalization(f"{_AT}.final_layernorm", size, eps)
        self._embed, self._head = source.target.embedding.forward, source.target.logits

    def load(self, tensors: Tensors) -> None:
        super().load({name: t for name, t in tensors.items() if name.startswith(f"{_AT}.")})

    def read(self, batch: Batch, hidden: Tensor | None, auxiliary: Tensor | None) -> Tensor:
        assert hidden is not None
        return self.extend(0, batch, hidden)

    def extend(self, depth: int, batch: Batch, states: Tensor) -> Tensor:
        before = add_norm(Stream(states), self.hidden_norm.operand).values
        token = add_norm(Stream(self._embed(batch.ids)), self.token_norm.operand).values
        stream = Stream(self.projection(Stream(torch.cat((before, token), dim=1))))
        self.layer.finish(stream, self.layer.attend(stream, batch))
        return add_norm(stream, self.norm.operand).values

    def logits(self, depth: int, states: Tensor) -> Tensor:
        return self._head(states)

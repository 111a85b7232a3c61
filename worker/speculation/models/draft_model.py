"""A smaller language model of any family, which reads the target's tokens and nothing else."""

from dataclasses import replace

from torch import Tensor

from hotloop.worker import fp8_config, models, weights
from hotloop.worker.batch import Batch
from hotloop.worker.models import aliases
from hotloop.worker.speculation.models.base import DraftModel, Source, Tensors
from hotloop.worker.speculation.models.vocabulary import Vocabulary


class SmallModel(DraftModel):
    reads_target = False

    def __init__(self, source: Source) -> None:
        super().__init__()
        family = models.family_of(source.hf_config)
        fp8_config.check(source.hf_config.get("quantization_config"))
        shape = self.attention = family.describe(source.hf_config)
        self.state_size = shape.hidden_size
        self.vocabulary = Vocabulary(source, shape.vocab_size)
        self.model = family(source.hf_config, range(shape.num_layers), source.context)
        self.layers = self.model.layers

    def load(self, tensors: Tensors) -> None:
        named = {name.removeprefix(self.model.prefix): each for name, each in tensors.items()}
        weights.load_weights(self.model, aliases.resolve(self.model, named))

    def read(self, batch: Batch, hidden: Tensor | None, auxiliary: Tensor | None) -> Tensor:
        return self.model(replace(batch, ids=self.vocabulary.to_drafter(batch.ids)))

    def extend(self, depth: int, batch: Batch, states: Tensor) -> Tensor:
        return self.read(batch, None, None)

    def logits(self, depth: int, states: Tensor) -> Tensor:
        return self.vocabulary.to_target(self.model.logits(states))

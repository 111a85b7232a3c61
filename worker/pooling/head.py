"""Gives any model a pooling head in place of its output head."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hotloop.kernels.operands import Stream
from hotloop.protocol.config import ModelInfo
from hotloop.protocol.pooling import PoolingInfo
from hotloop.worker.models.base import TIED_HEAD, CausalLM
from hotloop.worker.models.layers import Linear
from hotloop.worker.tensor_files import Stored, list_tensors

_HEADS = ("pooler", "classifier", "score", "cls", "lm_head")
"""What the tensors of checkpoints' heads start with."""


class Head(nn.ModuleList):
    """Every rank holds all of it."""

    def __init__(self, info: PoolingInfo, width: int) -> None:
        inputs = [width, *(dense.outputs for dense in info.head)]
        super().__init__(
            Linear(size, {dense.name: dense.outputs}, dense.bias)
            for size, dense in zip(inputs, info.head, strict=False)
        )
        self._tanh = [dense.tanh for dense in info.head]

    def forward(self, x: Tensor) -> Tensor:
        """float32 [count, info.width], from [count, hidden_size] in any float type."""
        products: list[Any] = list(self)
        for product, tanh in zip(products, self._tanh, strict=True):
            x = product(Stream(x.to(product.weight.dtype)), dtype=torch.float32)
            x = x.tanh() if tanh else x
        return x.float()


def attach(model: CausalLM, info: PoolingInfo) -> None:
    """Before the model is cut. The head becomes its `logits`, where an adapter can reach it."""
    model.pooling_head = head = Head(info, model.shape.hidden_size)
    used = {dense.name.partition(".")[0] for dense in info.head}
    unused = {name.partition(".")[0] for name in (*_HEADS, *model.head.sources)} - used
    # A tied matrix may be stored under the output head's name alone.
    needed = (TIED_HEAD,) if model.shape.tied else ()
    is_spare = model.is_spare
    vars(model)["logits"] = head
    vars(model)["is_spare"] = lambda name: (
        is_spare(name) or (name.partition(".")[0] in unused and name not in needed)
    )
    model.head.sources = {}


def drop_output_head(model: CausalLM) -> None:
    """After the model is cut, which needs its size, and before it is given memory."""
    if hasattr(model, "head"):  # a pipeline's earlier stages have none
        del model.head


def tensors_apart(model: ModelInfo, own: dict[str, Stored]) -> dict[str, Stored]:
    """Those of sentence-transformers' Dense modules, each of which has a folder of its own."""
    return {
        f"{dense.folder}.{name}": stored
        for dense in (model.pooling.head if model.pooling else ())
        if dense.folder and f"{dense.name}.weight" not in own
        for name, stored in list_tensors(Path(model.folder, dense.folder), "").items()
    }

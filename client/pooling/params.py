"""What a caller can ask of a pooling request, and what that means for one model."""

import copy
import reprlib
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import msgspec
import numpy as np

from hotloop.protocol.config import ModelInfo
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.params import RequestOutputKind
from hotloop.protocol.pooling import Activation, PoolingInfo
from hotloop.protocol.tasks import PoolingTask
from hotloop.protocol.validate import is_integer

Side = Literal["query", "document"]

_SMALLEST_NORM = 1e-12
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


class PoolingParams(msgspec.Struct, kw_only=True, omit_defaults=True):
    """How to pool one prompt. None leaves a choice to the model."""

    task: PoolingTask | None = None
    dimensions: int | None = None
    """Keep this many leading values of an embedding, before it is normalized."""
    use_activation: bool | None = None
    """Whether to normalize an embedding, or to turn a classifier's logits into probabilities."""
    normalize: bool | None = None
    """An embedding model's other name for `use_activation`."""
    truncate_prompt_tokens: int | None = None
    """Cut the prompt's end to fit this many tokens, or with -1 the context."""
    prompt_name: str | None = None
    """Which of the checkpoint's sentence-transformers prompts goes before the text."""
    output_kind: RequestOutputKind = RequestOutputKind.FINAL_ONLY

    def __post_init__(self) -> None:
        self.check()

    def clone(self) -> "PoolingParams":
        return copy.copy(self)

    def check(self) -> None:
        keep, size, tasks = self.truncate_prompt_tokens, self.dimensions, get_args(PoolingTask)
        rules = {
            "task": (f"one of {', '.join(tasks)}", self.task in tasks),
            "dimensions": ("a positive integer", is_integer(size) and (size or 0) > 0),
            "use_activation": ("True or False", isinstance(self.use_activation, bool)),
            "normalize": ("True or False", isinstance(self.normalize, bool)),
            "truncate_prompt_tokens": ("a length, or -1", is_length(keep)),
            "prompt_name": ("text", isinstance(self.prompt_name, str)),
            "output_kind": ("FINAL_ONLY", self.output_kind is RequestOutputKind.FINAL_ONLY),
        }
        for name, (expected, is_met) in rules.items():
            if (value := getattr(self, name)) is not None and not is_met:
                raise InvalidRequestError(name, f"must be {expected}, got {reprlib.repr(value)}")
        if {self.normalize, self.use_activation} == {True, False}:
            raise InvalidRequestError("normalize", "contradicts use_activation; give one of them")


def is_length(value: object) -> bool:
    return is_integer(value) and (value == -1 or 0 < int(value) < 2**31)  # type: ignore[call-overload]


@dataclass(frozen=True, slots=True)
class Recipe:
    """`PoolingParams`, checked against a model and with its defaults filled in."""

    per_token: bool
    dimensions: int | None
    activation: Activation
    keep: int | None
    prompt: str
    names_prompt: bool
    side: Side | None = None

    @classmethod
    def of(cls, params: PoolingParams | None, task: str | None, model: ModelInfo) -> Self:
        """task: the one that the caller's method or route stands for, if it stands for one."""
        params = PoolingParams() if params is None else params
        if not isinstance(params, PoolingParams):
            problem = f"must be hotloop's PoolingParams, got {type(params)}"
            raise InvalidRequestError("pooling_params", problem)
        params.check()
        if task and params.task and task != params.task:
            raise InvalidRequestError("task", f"is {params.task!r}, but this call is for {task!r}")
        task = task or params.task or (model.tasks[0] if model.pooling else "embed")
        model.check_task(task)
        if (info := model.pooling) is None:
            raise InvalidRequestError("pooling_task", f"{task!r} is not a pooling task")
        for name in ("dimensions", "normalize") if info.labels else ():
            if getattr(params, name) is not None:
                raise InvalidRequestError(name, f"is for embeddings; {model.name} is a classifier")
        choices = (params.use_activation, params.normalize, info.use_activation)
        is_active = next(choice for choice in choices if choice is not None)
        return cls(
            per_token=task.startswith("token_"),
            dimensions=_dimensions(params.dimensions, info),
            activation=info.activation if is_active else "identity",
            keep=params.truncate_prompt_tokens,
            prompt=_prompt(params.prompt_name, info),
            names_prompt=params.prompt_name is not None,
        )

    def on(self, side: Side, info: PoolingInfo) -> Self:
        """For one of two texts that are embedded apart. `prompt_name` is for the query."""
        if side == "query" and self.names_prompt:
            return replace(self, side=side)
        name = next((name for name in _PROMPT_NAMES[side] if name in info.prompts), None)
        return replace(self, side=side, prompt=_prompt(name, info), names_prompt=False)

    def finish(self, pooled: np.ndarray) -> np.ndarray:
        """A new array, from the engine's read-only [width] or [tokens, width]."""
        x = pooled[..., : self.dimensions]
        if self.activation == "normalize":
            return unit(x)
        if self.activation == "sigmoid":
            return np.exp(-np.logaddexp(0, -x))
        if self.activation == "softmax":
            x = np.exp(x - x.max(-1, keepdims=True))
            return x / x.sum(-1, keepdims=True)
        return x.copy()


def unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), _SMALLEST_NORM)


def _dimensions(asked: int | None, info: PoolingInfo) -> int | None:
    if asked is None:
        return info.dimensions
    if problem := info.refuse_dimensions(asked):
        raise InvalidRequestError("dimensions", problem)
    return int(asked)


def _prompt(name: str | None, info: PoolingInfo) -> str:
    if name is not None and name not in info.prompts:
        known = ", ".join(info.prompts) or "none"
        problem = f"{reprlib.repr(name)} is not among the checkpoint's prompts, which are: {known}"
        raise InvalidRequestError("prompt_name", problem)
    return info.prompts.get(name or info.default_prompt_name or "", "")

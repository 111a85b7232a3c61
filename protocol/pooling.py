"""Pooling as it crosses processes: its engine argument, a checkpoint's settings, one request's."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from hotloop.protocol.errors import InvalidRequestError

Mode = Literal["CLS", "LAST", "MEAN", "MAX", "MEAN_SQRT_LEN", "WEIGHTED_MEAN"]
Activation = Literal["identity", "normalize", "sigmoid", "softmax"]
Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]


class PoolerConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """Replaces what the checkpoint says about pooling."""

    pooling_type: Mode | Literal["ALL"] | None = None
    """With ALL, the engine has only the task that gives a vector for each token."""
    seq_pooling_type: Mode | None = None
    tok_pooling_type: Literal["ALL"] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    """An embedding model's other name for `use_activation`."""
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Dense(msgspec.Struct, frozen=True):
    """One product of the head that follows pooling."""

    name: str
    outputs: Size
    bias: bool = True
    tanh: bool = False
    folder: str | None = None
    """Of its own weights, if they are not with the model's."""


class Chat(msgspec.Struct, frozen=True):
    """How texts go into the chat template, for a model that was trained to read them there."""

    as_parts: bool = False
    """Whether a message's content is a list of parts, and not plain text."""
    arguments: dict[str, bool | int | str | None] = {}


class PoolingInfo(msgspec.Struct, frozen=True, kw_only=True):
    """How a model's hidden states become its result."""

    mode: Mode
    head: tuple[Dense, ...] = ()
    width: int
    """Of the result, before `dimensions`."""
    activation: Activation = "normalize"
    use_activation: bool = True
    dimensions: Size | None = None
    allowed_dimensions: tuple[Size, ...] | None = None
    labels: tuple[str, ...] = ()
    """Empty unless the model is a classifier."""
    causal: bool = True
    token_types: int = 1
    max_seq_length: Size | None = None
    lower_case: bool = False
    chat: Chat | None = None
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    include_prompt: bool = True

    def refuse_dimensions(self, count: int) -> str:
        """Why an embedding cannot be cut to this length, if it cannot."""
        if count > self.width:
            return f"must be at most the embedding's {self.width}, got {count}"
        if count == self.width or self.allowed_dimensions is None:
            return ""
        allowed = sorted({*self.allowed_dimensions, self.width})
        return "" if count in allowed else f"must be one of {allowed} for this model, got {count}"


class Pool(msgspec.Struct, omit_defaults=True):
    """What the core and the worker know of a pooling request beside its tokens."""

    per_token: bool = False
    skip: int = 0
    """Leading tokens that the model reads but that pooling leaves out."""
    token_types: np.ndarray | None = None
    """int32, one for each token. None stands for zeros."""

    def check(self, length: int, info: PoolingInfo) -> None:
        if not 0 <= self.skip < length:
            raise InvalidRequestError(
                "prompt", f"has {length} tokens, and pooling would leave out {self.skip} of them"
            )
        if (types := self.token_types) is None:
            return
        if types.dtype != np.int32 or types.shape != (length,):
            raise InvalidRequestError(
                "token_type_ids", f"has {types.size} entries for a prompt of {length} tokens"
            )
        for value in (int(types.min()), int(types.max())):
            if not 0 <= value < info.token_types:
                raise InvalidRequestError(
                    "token_type_ids", f"must be in [0, {info.token_types - 1}], got {value}"
                )

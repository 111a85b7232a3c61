"""The bodies that the server sends. A field that has a default is left out while it holds it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from hotloop.protocol.messages import FinishReason

ChatFinishReason = Literal["stop", "length", "tool_calls", "abort"]
WeightsVersion = Annotated[int, Meta(description="Of the weights that made the latest token.")]


class ErrorDetail(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(Struct):
    error: ErrorDetail


class PromptTokensDetails(Struct):
    cached_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class RankedLogprob(Struct):
    logprob: float
    rank: int | None
    decoded_token: str | None


PromptLogprobs = list[dict[int, RankedLogprob] | None]


class CompletionLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Struct, omit_defaults=True):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(Struct, tag_field="object", tag="text_completion", omit_defaults=True):
    """A whole reply, or one event of a stream."""

    id: str
    created: int
    model: str
    weights_version: WeightsVersion
    choices: list[CompletionChoice]
    usage: Usage | None = None


class TopLogprob(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Struct):
    content: list[ChatLogprob]


class Function(Struct, omit_defaults=True):
    arguments: str
    name: str | None = None
    """In a stream, only a call's first chunk has it."""


class ToolCall(Struct, tag_field="type", tag="function"):
    id: str
    function: Function


class ChatMessage(Struct, omit_defaults=True):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning: str | None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(Struct, omit_defaults=True):
    index: int
    message: ChatMessage
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None
    stop_reason: int | str | None
    token_ids: list[int] | None = None


class ChatCompletion(Struct, tag_field="object", tag="chat.completion", omit_defaults=True):
    id: str
    created: int
    model: str
    weights_version: WeightsVersion
    choices: list[ChatChoice]
    usage: Usage
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class ToolCallDelta(Struct, omit_defaults=True):
    index: int
    function: Function
    id: str | None = None
    type: Literal["function"] | None = None


class ChatDelta(Struct, omit_defaults=True):
    content: str | None = None
    role: Literal["assistant"] | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCallDelta] | None = None


class ChatChunkChoice(Struct, omit_defaults=True):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: ChatFinishReason | None
    stop_reason: int | str | None = None
    token_ids: list[int] | None = None


class ChatChunk(Struct, tag_field="object", tag="chat.completion.chunk", omit_defaults=True):
    id: str
    created: int
    model: str
    weights_version: WeightsVersion
    choices: list[ChatChunkChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(Struct):
    prompt: str


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str
    root: str
    max_model_len: int
    parent: str | None
    """For an adapter, the model that it changes."""


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


class Status(Struct):
    status: Literal["ok"] = "ok"


class Version(Struct):
    version: str

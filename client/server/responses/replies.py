"""A response, its output items, and the events of its stream."""

from typing import Any, Literal

from msgspec import Struct

from hotloop.client.server.replies import ChatLogprob, ErrorDetail, WeightsVersion
from hotloop.client.server.requests import ReasoningOptions, TextOptions, ToolChoice

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[ChatLogprob]
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: Literal["assistant"] = "assistant"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: tuple[()] = ()


class CallItem(Struct, tag="function_call"):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str


Item = MessageItem | ReasoningItem | CallItem


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int
    """The prompt's tokens that this request added to the prefix cache."""


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class ResponseUsage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class ResponseError(Struct):
    code: Literal["server_error", "invalid_prompt"]
    message: str


class Response(Struct, tag_field="object", tag="response", kw_only=True):
    id: str
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    output: list[Item] = []
    usage: ResponseUsage | None = None
    weights_version: WeightsVersion | None = None
    incomplete_details: IncompleteDetails | None = None
    error: ResponseError | None = None
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    text: TextOptions
    reasoning: ReasoningOptions | None
    tools: list[dict[str, Any]]
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    metadata: dict[str, str]
    store: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"


class ResponseEvent(Struct):
    """Sent under its `type`, which is the event's name too."""

    type: str
    sequence_number: int


class StatusEvent(ResponseEvent):
    type: Literal[
        "response.created",
        "response.in_progress",
        "response.completed",
        "response.incomplete",
        "response.failed",
    ]
    response: Response


class ItemEvent(ResponseEvent):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: Item


class InItemEvent(ResponseEvent):
    output_index: int
    item_id: str


class PartEvent(InItemEvent):
    type: Literal["response.content_part.added", "response.content_part.done"]
    part: OutputText | ReasoningText
    content_index: int = 0


class TextDelta(InItemEvent):
    type: Literal["response.output_text.delta"]
    delta: str
    logprobs: list[ChatLogprob]
    content_index: int = 0


class TextDone(InItemEvent):
    type: Literal["response.output_text.done"]
    text: str
    logprobs: list[ChatLogprob]
    content_index: int = 0


class ReasoningDelta(InItemEvent):
    type: Literal["response.reasoning_text.delta"]
    delta: str
    content_index: int = 0


class ReasoningDone(InItemEvent):
    type: Literal["response.reasoning_text.done"]
    text: str
    content_index: int = 0


class ArgumentsDelta(InItemEvent):
    type: Literal["response.function_call_arguments.delta"]
    delta: str


class ArgumentsDone(InItemEvent):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class ErrorEvent(ResponseEvent):
    """The openai SDK raises on `error`; other clients read the fields beside it."""

    type: Literal["error"]
    code: str | None
    message: str
    param: str | None
    error: ErrorDetail


EVENTS = (
    StatusEvent,
    ItemEvent,
    PartEvent,
    TextDelta,
    TextDone,
    ReasoningDelta,
    ReasoningDone,
    ArgumentsDelta,
    ArgumentsDone,
    ErrorEvent,
)

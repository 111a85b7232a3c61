"""The bodies that callers send. A null means the same as a missing field, except where noted."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from hotloop.client.server import limits

Count = Annotated[int, Meta(ge=0)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)]

_TEXT_PART = {"type": "object", "required": ["type", "text"]}
_CONTENT = {
    "type": ["string", "array", "null"],
    "items": {"anyOf": [{"type": "string"}, _TEXT_PART]},
}
_MESSAGE = {"required": ["role"], "properties": {"role": {"type": "string"}, "content": _CONTENT}}
# Not a struct, which would drop the keys that only some templates know.
Message = Annotated[dict[str, Any], Meta(extra_json_schema=_MESSAGE)]
Messages = Annotated[list[Message], Meta(min_length=1)]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class ResponseFormat(Struct):
    type: Literal["text"]


class ModelRequest(Struct, kw_only=True):
    model: str | None = None


class SamplingFields(ModelRequest, kw_only=True):
    """The fields that mean the same in `SamplingParams`."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: int | None = None
    min_tokens: Count | None = None
    stop: StopString | StopStrings | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[Count] | None = None
    bad_words: list[str] | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: Count | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: Annotated[str, Meta(max_length=256)] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    user: Annotated[str, Meta(description="A label with no effect on the reply.")] | None = None


class CompletionRequest(GenerationRequest, kw_only=True):
    """`prompt` is a text, token ids, or a list of either. A null `max_tokens` means no limit."""

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Count | UnsetType | None = UNSET
    echo: bool | None = None
    logprobs: Count | None = None


class ChatRequest(GenerationRequest, kw_only=True):
    """`max_completion_tokens` takes precedence over its older name, `max_tokens`."""

    messages: Messages
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class TokenizeRequest(ModelRequest, kw_only=True):
    """Holds either `prompt` or `messages`."""

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(ModelRequest, kw_only=True):
    tokens: list[Count]

"""The bodies that callers send. A null means the same as a missing field, except where noted."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from hotloop.client.server import limits
from hotloop.client.server.assistant.tools import MAX_TOOLS
from hotloop.protocol.validate import MAX_BAD_WORDS

Count = Annotated[int, Meta(ge=0)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_LENGTH)]
StopStrings = Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)]

_TEXT_PART = {"type": "object", "required": ["type"]}
_CONTENT = {
    "type": ["string", "array", "null"],
    "items": {"anyOf": [{"type": "string"}, _TEXT_PART]},
}
_MESSAGE = {"required": ["role"], "properties": {"role": {"type": "string"}, "content": _CONTENT}}
# Not a struct, which would drop the keys that only some templates know.
Message = Annotated[dict[str, Any], Meta(extra_json_schema=_MESSAGE)]
Messages = Annotated[list[Message], Meta(min_length=1)]

_TOOL = {"required": ["type"], "properties": {"type": {"const": "function"}}}
Tool = Annotated[dict[str, Any], Meta(extra_json_schema=_TOOL)]
Tools = Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["auto", "none", "required"] | dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Schema = dict[str, Any]
Label = Annotated[str, Meta(description="A label with no effect on the reply.")]


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class NamedSchema(Struct, omit_defaults=True):
    """The schema is enforced whatever `strict` says."""

    schema: Schema | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Annotated[None, Meta(description="It belongs inside json_schema.")] = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """Holds one of `json`, `regex`, `choice`, `grammar` and `json_object`."""

    json: Schema | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    whitespace_pattern: str | None = None
    structural_tag: None = None


class ModelRequest(Struct, kw_only=True):
    model: str | None = None


class SamplingFields(ModelRequest, kw_only=True):
    """The fields that mean the same in `SamplingParams`."""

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
    bad_words: Annotated[list[StopString], Meta(max_length=MAX_BAD_WORDS)] | None = None
    skip_special_tokens: bool | None = None


class GenerationRequest(SamplingFields, kw_only=True):
    stream: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: Annotated[str, Meta(max_length=limits.MAX_REQUEST_ID)] | None = None
    return_tokens_as_token_ids: bool | None = None
    vllm_xargs: Annotated[dict[str, Any], Meta(description="For logits processors.")] | None = None
    user: Label | None = None
    safety_identifier: Label | None = None
    prompt_cache_key: Label | None = None
    metadata: dict[str, Label] | None = None


class ChoicesRequest(GenerationRequest, kw_only=True):
    """What chat and text completions share."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool | None = None


class CompletionRequest(ChoicesRequest, kw_only=True):
    """`prompt` is a text, token ids, or a list of either. A null `max_tokens` means no limit."""

    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    max_tokens: Count | UnsetType | None = UNSET
    echo: bool | None = None
    logprobs: Count | None = None


class ChatRequest(ChoicesRequest, kw_only=True):
    """`max_completion_tokens` takes precedence over its older name, `max_tokens`."""

    messages: Messages
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None


class TextFormat(NamedSchema, kw_only=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Struct, omit_defaults=True):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct):
    """Reasoning is returned in full, so "auto" chooses no summary."""

    effort: Effort | None = None
    summary: Literal["auto"] | None = None
    generate_summary: Literal["auto"] | None = None


class ResponseStreamOptions(Struct):
    """Usage is always included."""

    include_usage: Literal[True] | None = None
    include_obfuscation: Literal[False] | None = None


class ResponseRequest(GenerationRequest, kw_only=True):
    """`input` is a text, or messages, reasoning, function calls and their outputs."""

    input: str | Annotated[list[dict[str, Any]], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    tools: Tools | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] | None = (
        None
    )
    top_logprobs: Count | None = None
    stream_options: ResponseStreamOptions | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    @property
    def logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ())


class TokenizeRequest(ModelRequest, kw_only=True):
    """Holds either `prompt` or `messages`."""

    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    reasoning_effort: Effort | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(ModelRequest, kw_only=True):
    tokens: list[Count]

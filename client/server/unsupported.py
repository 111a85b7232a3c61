"""The fields of OpenAI's and vLLM's APIs that this server knows of and cannot honour."""

from collections.abc import Mapping
from typing import Any

from hotloop.protocol.errors import InvalidRequestError

_TOOLS = "tool calling is not supported"
_STRUCTURE = "structured output is not supported"
_BEAMS = "beam search is not supported"
_MEDIA = "only text is supported"
_REASONING = "not supported; a template's own switches go in chat_template_kwargs"
_OTHER = "not supported by this server"

# The reason for refusing each, then the values besides null that ask for nothing.
_FIELDS: dict[str, tuple[Any, ...]] = {
    "tools": (_TOOLS, []),
    "tool_choice": (_TOOLS, "none", "auto"),
    "parallel_tool_calls": (_TOOLS, True, False),
    "functions": (_TOOLS, []),
    "function_call": (_TOOLS, "none", "auto"),
    "web_search_options": (_TOOLS,),
    "response_format": (_STRUCTURE, {"type": "text"}),
    "structured_outputs": (_STRUCTURE,),
    "structural_tag": (_STRUCTURE,),
    "guided_json": (_STRUCTURE,),
    "guided_regex": (_STRUCTURE,),
    "guided_choice": (_STRUCTURE,),
    "guided_grammar": (_STRUCTURE,),
    "guided_decoding_backend": (_STRUCTURE,),
    "guided_whitespace_pattern": (_STRUCTURE,),
    "use_beam_search": (_BEAMS, False),
    "length_penalty": (_BEAMS, 1),
    "early_stopping": (_BEAMS, False),
    "best_of": ("not supported; use n, and choose among the samples", 1),
    "modalities": (_MEDIA, ["text"]),
    "audio": (_MEDIA,),
    "mm_processor_kwargs": (_MEDIA, {}),
    "media_io_kwargs": (_MEDIA, {}),
    "prompt_embeds": (_MEDIA,),
    "reasoning_effort": (_REASONING,),
    "thinking_token_budget": (_REASONING,),
    "include_reasoning": (_REASONING, True),
    "documents": ("not supported; pass them in chat_template_kwargs", []),
    "chat_template": ("a request may not supply one; start the server with --chat-template",),
    "echo": ("only /v1/completions can echo", False),
    "suffix": (_OTHER, ""),
    "store": (_OTHER, False),
    "service_tier": (_OTHER, "auto", "default"),
    "verbosity": (_OTHER, "medium"),
    "prediction": (_OTHER,),
    "logits_processors": (_OTHER, []),
    "logprob_token_ids": (_OTHER, []),
    "truncation_side": (_OTHER, "left"),
    "repetition_detection": (_OTHER,),
    "spaces_between_special_tokens": (_OTHER, True),
    "kv_transfer_params": (_OTHER, {}),
    "vllm_xargs": (_OTHER, {}),
}
NAMES = frozenset(_FIELDS)


def refuse(body: Mapping[str, Any], honoured: frozenset[str]) -> None:
    """Raise for the first field that asks for what we lack. `honoured` are the route's own."""
    for name, value in body.items():
        if name not in NAMES or value is None:
            continue
        reason, *neutral = _FIELDS[name]
        # `response_format` is a route's own field only so that the schema shows its one value.
        if value not in neutral and (name not in honoured or name == "response_format"):
            raise InvalidRequestError(name, reason)

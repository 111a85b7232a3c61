"""The fields of OpenAI's and vLLM's APIs that this server knows of and cannot honour."""

from collections.abc import Mapping
from typing import Any

from hotloop.client.server.pooling_messages import PoolingRequest
from hotloop.client.server.requests import ModelRequest, ResponseRequest
from hotloop.protocol.errors import InvalidRequestError

_CHAT = "needs a conversation: use /v1/chat/completions or /v1/responses"
_BUILT_IN = "only function tools are supported"
_STATELESS = "this server stores nothing; send the whole conversation with each request"
_BEAMS = "beam search is not supported"
_MEDIA = "replies are only text"
_OTHER = "not supported by this server"

# The reason for refusing each, then the values besides null that ask for nothing.
_FIELDS: dict[str, tuple[Any, ...]] = {
    "tools": (_CHAT, []),
    "tool_choice": (_CHAT, "none", "auto"),
    "parallel_tool_calls": (_CHAT, True, False),
    "reasoning_effort": ("only chat completions take it; /v1/responses has reasoning.effort",),
    "reasoning": ("only /v1/responses takes it; chat completions have reasoning_effort", {}),
    "max_output_tokens": ("only /v1/responses takes it; use max_tokens",),
    "top_logprobs": ("/v1/completions takes their number as logprobs", 0),
    "continue_final_message": ("only chat completions take it", False),
    "add_generation_prompt": ("only chat completions take it", True),
    "include_reasoning": ("only chat completions take it", True),
    "functions": ("not supported; use tools", []),
    "function_call": ("not supported; use tool_choice", "none", "auto"),
    "web_search_options": (_BUILT_IN,),
    "max_tool_calls": (_BUILT_IN,),
    "structural_tag": ("not supported; use a grammar in structured_outputs",),
    "guided_decoding_backend": ("grammars are enforced by llguidance", "auto", "guidance"),
    "store": (_STATELESS, False),
    "previous_response_id": (_STATELESS,),
    "conversation": (_STATELESS,),
    "background": (_STATELESS, False),
    "context_management": (_STATELESS, []),
    "prompt_cache_retention": (_OTHER, "in_memory", "in-memory"),
    "prompt_cache_options": (_OTHER, {}),
    "moderation": (_OTHER,),
    "truncation": ("not supported; use truncate_prompt_tokens", "disabled"),
    "use_beam_search": (_BEAMS, False),
    "length_penalty": (_BEAMS, 1),
    "early_stopping": (_BEAMS, False),
    "best_of": ("not supported; use n, and choose among the samples", 1),
    "modalities": (_MEDIA, ["text"]),
    "audio": (_MEDIA,),
    "mm_processor_kwargs": (_CHAT, {}),
    "media_io_kwargs": (_OTHER, {}),
    "prompt_embeds": (_OTHER,),
    "thinking_token_budget": (_OTHER,),
    "documents": ("not supported; pass them in chat_template_kwargs", []),
    "chat_template": ("a request may not supply one; start the server with --chat-template",),
    "echo": ("only /v1/completions can echo", False),
    "suffix": (_OTHER, ""),
    "service_tier": (_OTHER, "auto", "default"),
    "verbosity": (_OTHER, "medium"),
    "prediction": (_OTHER,),
    "logits_processors": (_OTHER, []),
    "logprob_token_ids": (_OTHER, []),
    "truncation_side": (_OTHER, "left"),
    "repetition_detection": (_OTHER,),
    "spaces_between_special_tokens": (_OTHER, True),
    "kv_transfer_params": (_OTHER, {}),
}
# These are other routes' own, and a caller who sends one here expects it to have an effect.
_IN_RESPONSES: dict[str, tuple[Any, ...]] = {
    "n": ("a response has one output; use /v1/chat/completions", 1),
    "prompt": ("stored prompts are not supported; use input",),
    "max_tokens": ("use max_output_tokens",),
    "max_completion_tokens": ("use max_output_tokens",),
    "response_format": ("use text.format", {"type": "text"}),
    "logprobs": ('use include=["message.output_text.logprobs"]', False),
    "prompt_logprobs": (_OTHER,),
    "return_token_ids": (_OTHER, False),
}
_IN_POOLING: dict[str, tuple[Any, ...]] = {
    "messages": ("conversations are not pooled; apply the template, and send the text",),
    "stream": ("a pooled result comes whole", False),
    "dimensions": ("only /v1/embeddings takes it",),
    "normalize": ("only /v1/embeddings takes it; use use_activation",),
    "activation": ("use use_activation",),
    "softmax": ("use use_activation",),
    "max_tokens_per_doc": ("not supported; use truncate_prompt_tokens", 0),
    "max_tokens_per_query": ("not supported; use truncate_prompt_tokens", 0),
    "max_chunks_per_doc": (_OTHER,),
    "rank_fields": (_OTHER, []),
}


def refuse(body: Mapping[str, Any], kind: type[ModelRequest]) -> list[str]:
    """Raise for the first field that asks for what we lack. Returns the fields we do not know."""
    known = _FIELDS | _IN_RESPONSES if kind is ResponseRequest else _FIELDS
    known = known | _IN_POOLING if issubclass(kind, PoolingRequest) else known
    honoured = frozenset(kind.__struct_fields__)
    others = [name for name in body if name not in honoured]
    for name in others:
        if name in known and body[name] is not None and body[name] not in known[name][1:]:
            raise InvalidRequestError(name, known[name][0])
    return [name for name in others if name not in known]

"""The one validator. Clients run it to fail early, and the core runs it again on all it gets."""

from __future__ import annotations

import math
import numbers
import reprlib
import struct
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np

from hotloop.protocol import extra_args, media
from hotloop.protocol.errors import InvalidRequestError

if TYPE_CHECKING:
    from hotloop.protocol.config import EngineConfig
    from hotloop.protocol.grammar import StructuredOutputsParams
    from hotloop.protocol.messages import NewRequest
    from hotloop.protocol.params import SamplingParams, TokenParams

MAX_N = 16_384
MAX_STOP_STRINGS = 1024
MAX_CACHE_SALT = 1024
MAX_GRAMMAR = 2**20
# These four size the per-request tables on the device.
MAX_LOGIT_BIASES = 1024
MAX_STOP_TOKENS = 256
MAX_BAD_WORDS = 512
MAX_BAD_WORD_TOKENS = 2048

ID_COLLECTIONS = (list, tuple, set, frozenset, range, np.ndarray)
_INT64 = 2**63 - 1
_STRUCTURES = ("json", "regex", "choice", "grammar", "json_object")
_STRUCTURE_TYPES: dict[str, type] = {
    **dict.fromkeys(("regex", "grammar", "whitespace_pattern"), str),
    **dict.fromkeys(("json_object", "disable_any_whitespace"), bool),
    "disable_additional_properties": bool,
}


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and type(value) is not bool)


def check_sampling_params(params: SamplingParams) -> None:
    """Check all that does not depend on the model."""
    _check_token_params(params)
    _integer("n", params.n, 1, MAX_N)
    extra_args.checked_copy(params.extra_args, copies=int(params.n))
    for name in ("include_stop_str_in_output", "detokenize", "skip_special_tokens"):
        _flag(name, getattr(params, name))
    _strings("stop", [params.stop] if isinstance(params.stop, str) else params.stop)
    _at_most("stop", len(params.stop_strings), MAX_STOP_STRINGS, "strings")
    _strings("bad_words", params.bad_words)
    if params.stop and not params.detokenize:
        raise InvalidRequestError("stop", "stop strings need detokenize=True")
    kind = type(params.output_kind)  # vLLM's class has the same name, and equals none of ours
    if (kind.__module__, kind.__name__) != ("hotloop.protocol.params", "RequestOutputKind"):
        raise _wrong("output_kind", "hotloop's RequestOutputKind", params.output_kind)
    if params.structured_outputs is not None:
        check_structured_outputs(params.structured_outputs)


def check_structured_outputs(params: StructuredOutputsParams) -> None:
    """Check the options' types and that they go together. Compiling checks their content."""
    field = "structured_outputs"
    if type(params).__name__ != "StructuredOutputsParams":
        raise _wrong(field, "a StructuredOutputsParams", params)
    if params.structural_tag is not None:
        raise InvalidRequestError(field, "structural_tag is not supported; write it as a grammar")
    for name, kind in _STRUCTURE_TYPES.items():
        if not isinstance(value := getattr(params, name), kind | None):
            problem = f"{name} must be a {kind.__name__}, got {reprlib.repr(value)}"
            raise InvalidRequestError(field, problem)
        if isinstance(value, str):
            check_grammar_text(field, value)
    given = [name for name in _STRUCTURES if getattr(params, name) is not None]
    if params.json_object is False:
        given.remove("json_object")
    if len(given) != 1:
        raise _wrong(field, f"given exactly one of {', '.join(_STRUCTURES)}", given)
    if (choice := params.choice) is not None:
        listed = isinstance(choice, list | tuple) and all(isinstance(x, str) for x in choice)
        if not listed or not choice:
            problem = f"choice must be a list of one or more strings, got {reprlib.repr(choice)}"
            raise InvalidRequestError(field, problem)
        check_grammar_text(field, "|".join(choice))
    spaced = params.whitespace_pattern is not None
    if spaced and params.disable_any_whitespace:
        raise InvalidRequestError(field, "give whitespace_pattern or disable_any_whitespace")
    for_json = spaced or params.disable_any_whitespace or params.disable_additional_properties
    if for_json and not given[0].startswith("json"):
        raise InvalidRequestError(
            field,
            "whitespace_pattern, disable_any_whitespace and disable_additional_properties apply "
            f"to JSON, not to {given[0]}",
        )


def check_grammar_text(field: str, text: str) -> None:
    _at_most(field, len(text), MAX_GRAMMAR, "characters")
    _strings(field, [text] if text else None)


def token_array(field: str, ids: Any) -> np.ndarray:
    """Copy a caller's token ids into an int32 array, refusing anything but integers."""
    if hasattr(ids, "tolist"):
        ids = ids.tolist()
    if not isinstance(ids, list | tuple | range):
        raise _wrong(field, "a list of token ids", ids)
    try:
        return np.frombuffer(struct.pack(f"{len(ids)}i", *ids), dtype=np.int32)
    except (struct.error, TypeError):
        bad = next(x for x in ids if not is_integer(x) or not -(2**31) <= x < 2**31)
        raise InvalidRequestError(field, f"{reprlib.repr(bad)} is not a token id") from None


def check_request(request: NewRequest, config: EngineConfig) -> None:
    """Check a request against the engine that is to run it."""
    params, vocab = request.params, config.model.vocab_size
    _check_prompt(request.prompt, config)
    _check_pooling(request, config)
    _check_token_params(params)
    extra_args.checked_copy(params.extra_args)
    unfinished = min(len(request.prompt), params.max_tokens or len(request.prompt)) - 1
    _integer("resumed", request.resumed, 0, unfinished)
    given = request.prompt[: len(request.prompt) - request.resumed]
    media.check_media(request.media, given, config.model.media)
    if params.seed is None:
        raise InvalidRequestError("seed", "a request needs a seed by the time it reaches the core")
    _in_vocabulary("stop_token_ids", params.stop_token_ids, vocab)
    _in_vocabulary("allowed_token_ids", params.allowed_token_ids, vocab)
    _in_vocabulary("logit_bias", params.logit_bias, vocab)
    _in_vocabulary("eos_token_ids", request.eos_token_ids, vocab)
    stops = len(params.stop_token_ids or ()) + len(request.eos_token_ids)
    _at_most("stop_token_ids", stops, MAX_STOP_TOKENS, "ids with the end-of-sequence ids")
    _check_bad_words(request.bad_word_ids, vocab)
    if request.grammar is not None:
        check_grammar_text("structured_outputs", request.grammar.text)
        if not stops:
            raise InvalidRequestError(
                "structured_outputs",
                "this model has no end-of-sequence token to end the output; give stop_token_ids",
            )
    for name in ("logprobs", "prompt_logprobs"):
        count = getattr(params, name)
        if count is not None and (vocab if count == -1 else count) > config.max_logprobs:
            raise InvalidRequestError(
                name, f"{count} is beyond this engine's max_logprobs of {config.max_logprobs}"
            )
    _integer("priority", request.priority, -_INT64, _INT64)
    if request.priority and config.scheduling_policy != "priority":
        raise InvalidRequestError(
            "priority", f"{request.priority} needs an engine with scheduling_policy='priority'"
        )
    _number("arrival_time", request.arrival_time, -1e18, 1e18)
    if request.cache_salt is not None:
        _strings("cache_salt", [request.cache_salt])
        _at_most("cache_salt", len(request.cache_salt), MAX_CACHE_SALT, "characters")


def _check_prompt(prompt: np.ndarray, config: EngineConfig) -> None:
    if prompt.dtype != np.int32 or prompt.ndim != 1:
        raise InvalidRequestError("prompt_token_ids", "must be a flat array of 32-bit integers")
    if not len(prompt):
        raise InvalidRequestError("prompt", "is empty; it needs at least one token")
    if config.model.pooling and len(prompt) > config.max_model_len:
        raise InvalidRequestError(
            "prompt",
            f"has {len(prompt)} tokens, but the context (max_model_len) is "
            f"{config.max_model_len}; truncate_prompt_tokens=-1 would cut it to fit",
        )
    if not config.model.pooling and len(prompt) >= config.max_model_len:
        raise InvalidRequestError(
            "prompt",
            f"has {len(prompt)} tokens, but the context (max_model_len) of {config.max_model_len} "
            f"fits at most {config.max_model_len - 1} beside one generated token",
        )
    extremes = (int(prompt.min()), int(prompt.max()))
    _in_vocabulary("prompt_token_ids", extremes, config.model.vocab_size)


def _check_pooling(request: NewRequest, config: EngineConfig) -> None:
    model, pool, params = config.model, request.pooling, request.params
    if (pool is None) != (model.pooling is None):
        model.check_task("embed" if model.pooling is None else "generate")
    if pool is None or model.pooling is None:
        return
    if request.grammar or request.resumed or params.prompt_logprobs is not None:
        raise InvalidRequestError("pooling", "cannot go with a grammar, logprobs or earlier output")
    if not any(task.startswith("token_") == pool.per_token for task in model.tasks):
        model.check_task("token_embed" if pool.per_token else "embed")
    pool.check(len(request.prompt), model.pooling)


def _check_token_params(params: TokenParams) -> None:
    _number("temperature", params.temperature, 0, 1e6)
    _number("top_p", params.top_p, 0, 1, above=True)
    _integer("top_k", params.top_k, -1, _INT64)
    _number("min_p", params.min_p, 0, 1)
    _number("presence_penalty", params.presence_penalty, -2, 2)
    _number("frequency_penalty", params.frequency_penalty, -2, 2)
    _number("repetition_penalty", params.repetition_penalty, 1e-6, 1e6)
    _flag("ignore_eos", params.ignore_eos)
    if params.seed is not None:
        _integer("seed", params.seed, -(2**63), 2**64 - 1)
    if params.max_tokens is not None:
        _integer("max_tokens", params.max_tokens, 1, _INT64)
    _integer("min_tokens", params.min_tokens, 0, _INT64)
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise _wrong("min_tokens", f"at most max_tokens ({params.max_tokens})", params.min_tokens)
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(params, name) is not None:
            _integer(name, getattr(params, name), -1, _INT64)
    _token_ids("stop_token_ids", params.stop_token_ids)
    _token_ids("allowed_token_ids", params.allowed_token_ids)
    if params.allowed_token_ids is not None and not len(params.allowed_token_ids):
        raise InvalidRequestError("allowed_token_ids", "is empty; pass None to allow every token")
    if params.logit_bias is not None:
        if not isinstance(params.logit_bias, dict):
            raise _wrong("logit_bias", "a dict from token id to bias", params.logit_bias)
        _at_most("logit_bias", len(params.logit_bias), MAX_LOGIT_BIASES, "entries")
        _token_ids("logit_bias", list(params.logit_bias))
        for bias in params.logit_bias.values():
            _number("logit_bias", bias, -1e30, 1e30)


def _check_bad_words(words: list[list[int]], vocab: int) -> None:
    _at_most("bad_words", len(words), MAX_BAD_WORDS, "token sequences")
    _at_most("bad_words", sum(map(len, words)), MAX_BAD_WORD_TOKENS, "tokens")
    for word in words:
        if not word:
            raise InvalidRequestError("bad_words", "holds a word that has no tokens")
        _in_vocabulary("bad_words", word, vocab)


def _wrong(field: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(field, f"must be {expected}, got {reprlib.repr(value)}")


def _flag(field: str, value: object) -> None:
    if not isinstance(value, bool):
        raise _wrong(field, "True or False", value)


def _integer(field: str, value: Any, low: int, high: int) -> None:
    if not is_integer(value) or value < low:
        raise _wrong(field, f"an integer of at least {low}", value)
    if value > high:
        raise _wrong(field, f"at most {high}", value)


def _number(field: str, value: Any, low: float, high: float, above: bool = False) -> None:
    real = type(value) is float or (isinstance(value, numbers.Real) and type(value) is not bool)
    if not real or not -math.inf < value < math.inf:
        raise _wrong(field, "a finite number", value)
    if not low <= value <= high or (above and value == low):
        raise _wrong(field, f"in {'(' if above else '['}{low:g}, {high:g}]", value)


def _at_most(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError(field, f"has {count} {unit}; the limit is {limit}")


def _strings(field: str, values: object) -> None:
    if values is None:
        return
    if not isinstance(values, list | tuple | set | frozenset):
        raise _wrong(field, "a list of strings", values)
    for value in values:
        if not isinstance(value, str) or not value:
            raise _wrong(field, "non-empty text", value)
        if not value.isascii() and any("\ud800" <= c <= "\udfff" for c in value):
            raise _wrong(field, "valid Unicode, without lone surrogates", value)


def _token_ids(field: str, ids: object) -> None:
    if ids is None:
        return
    if not isinstance(ids, ID_COLLECTIONS) or getattr(ids, "ndim", 1) != 1:
        raise _wrong(field, "a list of token ids", ids)
    for token in ids:
        if not is_integer(token) or not 0 <= token < 2**31:
            raise InvalidRequestError(field, f"{reprlib.repr(token)} is not a token id")


def _in_vocabulary(field: str, ids: Collection[int] | None, vocab: int) -> None:
    for token in ids or ():
        if not 0 <= token < vocab:
            raise InvalidRequestError(
                field, f"token id {token} is outside the vocabulary (0 to {vocab - 1})"
            )

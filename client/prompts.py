"""The forms that a prompt can take, and their way to token ids."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NotRequired, Self, TypedDict

import numpy as np

from hotloop.client.media.reader import MediaReader
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol import validate
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.media import MediaItem


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    """Only requests with the same salt share cached prefixes."""
    multi_modal_data: NotRequired[dict[str, Any]]
    """By modality, such as "image": one item or a list of them."""
    mm_processor_kwargs: NotRequired[dict[str, Any]]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The text that the ids came from. It is only handed back, in `RequestOutput.prompt`."""
    cache_salt: NotRequired[str]
    multi_modal_data: NotRequired[dict[str, Any]]
    mm_processor_kwargs: NotRequired[dict[str, Any]]
    token_type_ids: NotRequired[list[int]]
    """For an encoder that pools."""


class ExplicitEncoderDecoderPrompt(TypedDict):
    encoder_prompt: TextPrompt | TokensPrompt
    """With the audio, and no text."""
    decoder_prompt: str | TextPrompt | TokensPrompt | list[int] | None


PromptType = str | TextPrompt | TokensPrompt | ExplicitEncoderDecoderPrompt | list[int]

_MEDIA_KEYS = ("multi_modal_data", "mm_processor_kwargs")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "cache_salt", *_MEDIA_KEYS)
_TOKENIZATION_KEYS = ("add_special_tokens", "truncation", "max_length", "truncate_prompt_tokens")


@dataclass(slots=True)
class Prompt:
    text: str | None
    token_ids: np.ndarray
    cache_salt: str | None
    media: list[MediaItem] = field(default_factory=list)


@dataclass(frozen=True)
class Tokenization:
    """What `tokenization_kwargs` asks for."""

    add_special_tokens: bool | None = None
    max_length: int | None = None
    keep_last: int | None = None
    cuts_start: bool = False
    """Whether `max_length` keeps the end, as the tokenizer says."""

    @classmethod
    def of(cls, kwargs: Mapping[str, Any] | None, max_model_len: int) -> Self:
        options = _checked_tokenization(kwargs)
        if options.get("max_length") and not options.get("truncation"):
            raise _bad_tokenization("max_length needs truncation=True")
        longest = max_model_len - 1
        keep_last = int(options.get("truncate_prompt_tokens") or 0) or None
        return cls(
            options.get("add_special_tokens"),
            int(options.get("max_length") or longest) if options.get("truncation") else None,
            longest if keep_last == -1 else keep_last,
        )


def for_chat(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """`tokenization_kwargs` for text from a template, which writes the special tokens itself."""
    return {"add_special_tokens": False, **_checked_tokenization(kwargs)}


def as_batch(prompts: PromptType | Iterable[PromptType]) -> list[Any]:
    """A list of prompts, from one prompt or from any collection of them."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(prompts)
    return [batch] if batch and validate.is_integer(batch[0]) else batch


def text_of(prompt: Any) -> str | None:
    """A prompt's text, if it has any, however faulty the rest of it is."""
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def has_media(prompt: Any) -> bool:
    keys = (*_MEDIA_KEYS, "encoder_prompt")
    return isinstance(prompt, Mapping) and any(prompt.get(key) is not None for key in keys)


def read_prompts(
    prompts: Sequence[Any], tokenizer: Tokenizer | None, options: Tokenization, media: MediaReader
) -> list[Prompt | InvalidRequestError]:
    """Token ids for each prompt, or the reason that it has none. Texts are tokenized together."""
    results: list[Prompt | InvalidRequestError] = []
    untokenized: list[tuple[Prompt, str]] = []
    prompts = list(prompts)
    if tokenizer is not None and options.max_length:
        options = replace(options, cuts_start=tokenizer.cuts_starts)
    for index, given in enumerate(prompts):
        try:
            given = prompts[index] = media.flattened(given)
            prompt, text = _parse(given, tokenizer is not None, options)
        except InvalidRequestError as error:
            results.append(error)
            continue
        results.append(prompt)
        if text is not None:
            untokenized.append((prompt, text))
    if tokenizer is not None and untokenized:
        texts = [text for _, text in untokenized]
        batch = tokenizer.encode(texts, options.add_special_tokens is not False, options.max_length)
        for (prompt, _), token_ids in zip(untokenized, batch, strict=True):
            prompt.token_ids = _truncate(np.array(token_ids, np.int32), options)
    for index, (given, result) in enumerate(zip(prompts, results, strict=True)):
        if isinstance(result, Prompt) and has_media(given):
            try:
                _add_media(result, given, options, media)
            except InvalidRequestError as error:
                results[index] = error
    return results


def _add_media(
    prompt: Prompt, given: Mapping[str, Any], options: Tokenization, media: MediaReader
) -> None:
    prompt.token_ids, prompt.media = media.read(prompt.token_ids, *map(given.get, _MEDIA_KEYS))
    if len(_truncate(prompt.token_ids, options)) < len(prompt.token_ids):
        raise _bad_tokenization(
            f"a prompt cannot be truncated once it has media; it has {len(prompt.token_ids)} tokens"
        )


def _parse(given: Any, has_tokenizer: bool, options: Tokenization) -> tuple[Prompt, str | None]:
    """The prompt, and its text if that has yet to be tokenized."""
    if isinstance(given, Prompt):  # the server has prepared it, away from the event loop
        return given, None
    fields = _fields_of(given)
    text, salt = fields.get("prompt"), fields.get("cache_salt")
    if not isinstance(text, str | None):
        raise InvalidRequestError("prompt", f"must be text, got {reprlib.repr(text)}")
    if (ids := fields.get("prompt_token_ids")) is not None:
        if options.add_special_tokens:
            raise _bad_tokenization("add_special_tokens=True needs a text prompt, not token ids")
        token_ids = validate.token_array("prompt_token_ids", ids)
        return Prompt(text, _truncate(token_ids, options), salt), None
    if not text:
        raise InvalidRequestError("prompt", "is empty; it needs text or prompt_token_ids")
    if not has_tokenizer:
        raise InvalidRequestError(
            "prompt", "is text, but skip_tokenizer_init=True; pass prompt_token_ids"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError("prompt", f"has a lone surrogate at {error.start}") from None
    return Prompt(text, np.empty(0, np.int32), salt), text


def _fields_of(given: Any) -> Mapping[str, Any]:
    if isinstance(given, str):
        return {"prompt": given}
    if isinstance(given, list | tuple | np.ndarray):
        return {"prompt_token_ids": given}
    if not isinstance(given, Mapping):
        raise InvalidRequestError(
            "prompt", f"must be text, token ids or a dict, got {reprlib.repr(given)}"
        )
    for key in given:
        if key not in _PROMPT_KEYS:
            raise InvalidRequestError(
                "prompt", f"the key {key!r} is not supported; use {', '.join(_PROMPT_KEYS)}"
            )
    return given


def _truncate(token_ids: np.ndarray, options: Tokenization) -> np.ndarray:
    if length := options.max_length:
        token_ids = token_ids[-length:] if options.cuts_start else token_ids[:length]
    return token_ids[-options.keep_last :] if options.keep_last else token_ids


def _checked_tokenization(kwargs: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options that are set. None stands for the default."""
    if not isinstance(kwargs, Mapping | None):
        raise _bad_tokenization(f"must be a dict, got {reprlib.repr(kwargs)}")
    options = dict(kwargs or {})
    for name, value in options.items():
        _check_tokenization_option(name, value)
    return {name: value for name, value in options.items() if value is not None}


def _check_tokenization_option(name: str, value: Any) -> None:
    if name not in _TOKENIZATION_KEYS:
        raise _bad_tokenization(f"{name!r} is not supported; use {', '.join(_TOKENIZATION_KEYS)}")
    if value is None or (name == "truncate_prompt_tokens" and value == -1):
        return
    if name in ("add_special_tokens", "truncation"):
        if not isinstance(value, bool):
            raise _bad_tokenization(f"{name} must be True or False, got {value!r}")
    elif not validate.is_integer(value) or not 0 < value < 2**31:
        raise _bad_tokenization(f"{name} must be a positive integer, got {value!r}")


def _bad_tokenization(problem: str) -> InvalidRequestError:
    return InvalidRequestError("tokenization_kwargs", problem)

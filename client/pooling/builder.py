"""Builds checked pooling requests. They run as a request with one sample that gains no token."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hotloop.client.builder import RequestBuilder
from hotloop.client.options import Options
from hotloop.client.pooling.outputs import PoolingOutput, PoolingRequestOutput
from hotloop.client.pooling.params import PoolingParams, Recipe
from hotloop.client.pooling.template import Template
from hotloop.client.pooling.text import Frame
from hotloop.client.prompts import Prompt, Tokenization, text_of
from hotloop.client.request import Request
from hotloop.client.rows import attempt
from hotloop.client.sample import Sample
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol import validate
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.messages import Delta, NewRequest
from hotloop.protocol.params import RequestOutputKind, SamplingParams
from hotloop.protocol.pooling import Pool

Given = tuple[Any, ...]
"""One prompt, or the two of a pair that a cross-encoder reads together."""


@dataclass(slots=True)
class Input:
    prompt: Prompt
    pool: Pool
    recipe: Recipe


class PooledSample(Sample):
    def __init__(self, submitted: NewRequest, options: Options) -> None:
        super().__init__(0, submitted, options)
        self.pooled: np.ndarray | None = None

    def add(self, delta: Delta) -> None:
        super().add(delta)
        self.pooled = delta.finished.pooled if delta.finished else None


class PoolingRequest(Request):
    def __init__(self, built: Request, options: Options, recipe: Recipe) -> None:
        self._sample, self._recipe = PooledSample(built.samples[0].submitted, options), recipe
        super().__init__(built.request_id, built.prompt, options, [self._sample], built.metrics, 1)

    def take_output(self) -> Any:
        pooled = self._sample.pooled
        data = np.empty(0, np.float32) if pooled is None else self._recipe.finish(pooled)
        return PoolingRequestOutput(
            self.request_id,
            PoolingOutput(data),
            self.prompt.token_ids.tolist(),
            self._num_cached_tokens,
            self.finished,
            self.metrics,
            self.weights_version,
            self.error,
        )


class PoolingBuilder:
    """Safe on any thread."""

    def __init__(
        self, builder: RequestBuilder, config: EngineConfig, tokenizer: Tokenizer | None
    ) -> None:
        self._builder, self._config, self._tokenizer = builder, config, tokenizer
        params = SamplingParams(max_tokens=1, seed=0, detokenize=False)
        self._options = builder.options(params, RequestOutputKind.FINAL_ONLY)
        chat = config.model.pooling.chat if config.model.pooling else None
        self._template = Template(tokenizer, chat) if tokenizer and chat else None
        self._cuts_starts = bool(tokenizer and tokenizer.cuts_starts)

    def recipe(
        self, params: PoolingParams | None, task: str | None, keep: int | None = None
    ) -> Recipe:
        """keep: a `truncate_prompt_tokens` for params that have none."""
        recipe = Recipe.of(params, task, self._config.model)
        PoolingParams(truncate_prompt_tokens=keep)  # checks it
        return replace(recipe, keep=recipe.keep or keep)

    def read(
        self,
        rows: Sequence[Given],
        recipes: Sequence[Recipe],
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> list[Input | InvalidRequestError]:
        """Each row's tokens, or the reason that it has none. Texts are tokenized together."""
        asked = Tokenization.of(tokenization_kwargs, self._config.max_model_len + 1)
        edited = [attempt(self._edited, *each, asked) for each in zip(rows, recipes, strict=True)]
        parts = [part for row in edited if isinstance(row, list) for part in row]
        read = iter(self._builder.prompts(parts, {"add_special_tokens": False}))
        prompts = [[next(read) for _ in row] if isinstance(row, list) else row for row in edited]
        return [
            attempt(self._join, *each, asked) for each in zip(rows, prompts, recipes, strict=True)
        ]

    def request(self, request_id: str, read: Input, **options: Any) -> PoolingRequest:
        """options: those of `RequestBuilder.request`."""
        built = self._builder.request(
            request_id, read.prompt, self._options, pooling=read.pool, **options
        )
        return PoolingRequest(built, self._options, read.recipe)

    def one(
        self,
        request_id: str,
        prompt: Any,
        params: PoolingParams | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        **options: Any,
    ) -> PoolingRequest:
        recipe = self.recipe(params, None)
        (read,) = self.read([(prompt,)], [recipe], tokenization_kwargs)
        if isinstance(read, InvalidRequestError):
            raise read
        return self.request(request_id, read, **options)

    @cached_property
    def _frames(self) -> dict[int, Frame]:
        make = self._tokenizer
        return {n: Frame.of(make, n) if make else Frame.bare(n) for n in (1, 2)}

    def _template_for(self, given: Given, asked: Tokenization) -> Template | None:
        """It takes the place of the special tokens, and so goes where they would."""
        return self._template if _is_framed(given, asked) else None

    def _edited(self, given: Given, recipe: Recipe, asked: Tokenization) -> list[Any]:
        """Without token types, and with its text as sentence-transformers would have it."""
        parts = [
            {k: v for k, v in x.items() if k != "token_type_ids"} if isinstance(x, Mapping) else x
            for x in given
        ]
        texts = [text_of(part) if _is_text(part) else None for part in parts]
        if template := self._template_for(given, asked):
            fields = {k: v for x in parts if isinstance(x, Mapping) for k, v in x.items()}
            return [fields | {"prompt": template.write(texts, recipe)}]
        for index, (part, text) in enumerate(zip(parts, texts, strict=True)):
            if text:
                text = self._cased(text if index else recipe.prompt + text)
                parts[index] = (part if isinstance(part, dict) else {}) | {"prompt": text}
        return parts

    def _cased(self, text: str) -> str:
        info = self._config.model.pooling
        return text.lower() if info and info.lower_case else text

    def _join(self, given: Given, read: list[Any], recipe: Recipe, asked: Tokenization) -> Input:
        for part in read:
            if isinstance(part, InvalidRequestError):
                raise part
            if part.media:
                raise InvalidRequestError("multi_modal_data", "is not supported by pooling tasks")
        info, limit = self._config.model.pooling, self._limit(recipe, asked)
        assert info is not None
        is_text = all(map(_is_text, given))
        if not is_text and (recipe.names_prompt or asked.add_special_tokens):
            name = "prompt_name" if recipe.names_prompt else "add_special_tokens"
            raise InvalidRequestError(name, "needs a text prompt, not token ids")
        texts = [part.token_ids.tolist() for part in read]
        keep_ends = is_text and self._cuts_starts
        frame = Frame.bare(len(texts))
        if template := self._template_for(given, asked):
            if limit and len(texts[0]) > limit and not keep_ends:
                frame = template.ending(len(given), recipe)
        elif _is_framed(given, asked):
            frame = self._frames[len(given)]
        ids, types = frame.fill(texts, limit, keep_ends)
        pool = Pool(recipe.per_token, token_types=_own_types(given, len(texts[0]), limit))
        if pool.token_types is None and info.token_types > 1 and any(types):
            pool.token_types = np.array(types, np.int32)
        if is_text and recipe.prompt and not (info.include_prompt or template):
            pool.skip = self._prompt_length(recipe.prompt, frame)
        salt = next((part.cache_salt for part in read if part.cache_salt is not None), None)
        return Input(Prompt(read[0].text, np.array(ids, np.int32), salt), pool, recipe)

    def _limit(self, recipe: Recipe, asked: Tokenization) -> int | None:
        context = self._config.max_model_len
        limits = [n for n in (recipe.keep, asked.keep_last, asked.max_length) if n is not None]
        if (longest := max(limits, default=0)) > context:
            problem = f"{longest} is more than the context (max_model_len) of {context}"
            raise InvalidRequestError("truncate_prompt_tokens", problem)
        return min((context if n == -1 else n for n in limits), default=None)

    def _prompt_length(self, prompt: str, frame: Frame) -> int:
        """With the special tokens before it."""
        assert self._tokenizer is not None
        (ids,) = self._tokenizer.encode([self._cased(prompt)], add_special_tokens=False)
        return len(ids) + [token for token, _ in frame.places].index(None)


def _is_text(prompt: Any) -> bool:
    if isinstance(prompt, Mapping):
        return prompt.get("prompt_token_ids") is None
    return isinstance(prompt, str)


def _is_framed(given: Given, asked: Tokenization) -> bool:
    """A lone list of ids is the whole prompt, but a pair has yet to be put together."""
    return (len(given) == 2 or _is_text(given[0])) and asked.add_special_tokens is not False


def _own_types(given: Given, length: int, limit: int | None) -> np.ndarray | None:
    """Those that the caller gave beside `prompt_token_ids`."""
    found = [part.get("token_type_ids") for part in given if isinstance(part, Mapping)]
    if all(each is None for each in found):
        return None
    if len(given) > 1 or _is_text(given[0]):
        raise InvalidRequestError("token_type_ids", "go with one prompt's prompt_token_ids")
    if len(types := validate.token_array("token_type_ids", found[0])) != length:
        problem = f"must have one entry for each of {length} tokens, got {reprlib.repr(found[0])}"
        raise InvalidRequestError("token_type_ids", problem)
    return types[:limit]

"""A text completion of one or more prompts, from its request to its reply."""

from typing import Any

from msgspec import UNSET, Struct

from hotloop.client.outputs import CompletionOutput, RequestOutput
from hotloop.client.server import limits, logprobs, structure
from hotloop.client.server.generation import Generation, Origin
from hotloop.client.server.replies import Completion, CompletionChoice, CompletionLogprobs
from hotloop.client.server.requests import CompletionRequest
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.protocol.errors import InvalidRequestError

_DEFAULT_MAX_TOKENS = 16

_MOST_SKIPPED = 8
"""Characters in a row that a tokenizer may have dropped."""


def prompts_of(request: CompletionRequest) -> list[Any]:
    """Each is a text or a list of token ids."""
    given = request.prompt
    prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(prompts) > limits.MAX_PROMPTS:
        raise InvalidRequestError(
            "prompt", f"has {len(prompts)} prompts; the limit is {limits.MAX_PROMPTS}"
        )
    return prompts


class TextGeneration(Generation):
    def __init__(self, origin: Origin, request: CompletionRequest) -> None:
        super().__init__(origin, request, "cmpl-")
        self._request = request
        self._n = request.n or 1
        self._only_echo = request.max_tokens == 0 and not request.max_completion_tokens
        self._lengths: dict[int, int] = {}
        """How far into its text each choice that has begun has come."""
        self._pieces = None
        if (tokenizer := origin.engine.tokenizer) is not None:
            keep_special = request.skip_special_tokens is False
            self._pieces = tokenizer.all_pieces if keep_special else tokenizer.plain_pieces
        prompts = [
            {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
            for prompt in prompts_of(request)
        ]
        # True is the default, and like it adds nothing to token ids.
        add_special_tokens = False if request.add_special_tokens is False else None
        self._build(request, prompts, self._settings(), add_special_tokens)
        self._check_repeats()

    def _check_repeats(self) -> None:
        """These cost the engine next to nothing, so nothing else would bound the reply's size."""
        request, top = self._request, self._params.prompt_logprobs
        asking = [name for name in ("echo", "return_token_ids") if getattr(request, name)]
        asking += [] if request.prompt_logprobs is None else ["prompt_logprobs"]
        count = self._prompt_tokens * self._n * (1 + (top or 0))
        if asking and count > limits.MAX_REPEATED:
            raise InvalidRequestError(
                asking[0],
                f"the reply would repeat {count} prompt tokens and logprobs over all its choices; "
                f"the limit is {limits.MAX_REPEATED}",
            )

    def _settings(self) -> dict[str, Any]:
        request = self._request
        settings: dict[str, Any] = {"max_tokens": request.max_tokens, "logprobs": request.logprobs}
        settings["structured_outputs"] = structure.constraint_of(request)
        if request.max_completion_tokens is not None:
            settings["max_tokens"] = request.max_completion_tokens
        elif request.max_tokens is UNSET:
            settings["max_tokens"] = self._defaults.get("max_tokens", _DEFAULT_MAX_TOKENS)
        elif self._only_echo:
            if not request.echo:
                raise InvalidRequestError("max_tokens", "must be at least 1, unless echo=true")
            settings["max_tokens"] = 1  # the engine always samples, and `_take` drops the token
        if request.echo and request.logprobs is not None:
            if request.prompt_logprobs not in (None, request.logprobs):
                raise InvalidRequestError("prompt_logprobs", "must equal logprobs when echo=true")
            settings["prompt_logprobs"] = request.logprobs
        return settings

    def _take(self, position: int) -> RequestOutput:
        output = super()._take(position)
        if self._only_echo:
            self._completion_tokens = 0
            output.outputs = [
                CompletionOutput(sample.index, "", [], finish_reason="length")
                for sample in output.outputs
            ]
        return output

    def _write_whole(self, outputs: list[RequestOutput]) -> Struct:
        choices = [
            self._choice(position, output, sample)
            for position, output in enumerate(outputs)
            for sample in output.outputs
        ]
        return Completion(*self._head, choices, self._usage())

    def _write_chunks(self, position: int, output: RequestOutput, ready: list[Struct]) -> None:
        usage = self._usage() if self._continuous_usage else None
        for sample in output.outputs:
            ready.append(Completion(*self._head, [self._choice(position, output, sample)], usage))

    def _write_end(self) -> list[Struct]:
        return [Completion(*self._head, [], self._usage())] if self._final_usage else []

    def _choice(
        self, position: int, output: RequestOutput, sample: CompletionOutput
    ) -> CompletionChoice:
        index = position * self._n + sample.index
        choice = CompletionChoice(index, "", None, sample.finish_reason, sample.stop_reason)
        if index not in self._lengths:
            self._begin(choice, output)
        choice.text += sample.text
        if self._with_ids:
            choice.token_ids = sample.token_ids
        if self._request.logprobs is not None:
            self._add_logprobs(choice, sample)
        return choice

    def _begin(self, choice: CompletionChoice, output: RequestOutput) -> None:
        if self._with_ids:
            choice.prompt_token_ids = output.prompt_token_ids
        if self._request.prompt_logprobs is not None:
            choice.prompt_logprobs = logprobs.for_prompt(output.prompt_logprobs)
        if self._request.echo:
            choice.text = self._prompt_text(output)
            if self._request.logprobs is not None:
                choice.logprobs = self._echo_logprobs(output, choice.text)
        self._lengths[choice.index] = len(choice.text)

    def _add_logprobs(self, choice: CompletionChoice, sample: CompletionOutput) -> None:
        choice.logprobs = choice.logprobs or CompletionLogprobs([], [], [], [])
        offset = self._lengths[choice.index]
        for token_id, position in zip(sample.token_ids, sample.logprobs or (), strict=True):
            logprobs.add_position(choice.logprobs, token_id, position, offset, self._as_ids)
            if self._pieces is not None and self._pieces[token_id]:
                offset += len(position[token_id].decoded_token or "")
        self._lengths[choice.index] = offset

    def _prompt_text(self, output: RequestOutput) -> str:
        if output.prompt is not None and self._request.truncate_prompt_tokens is None:
            return output.prompt
        if self._pieces is None:
            return ""
        return Detokenizer(self._pieces).push(output.prompt_token_ids)

    def _echo_logprobs(self, output: RequestOutput, text: str) -> CompletionLogprobs:
        first, *rest = output.prompt_token_ids
        tokenizer = self._engine.tokenizer
        piece = None if tokenizer is None else tokenizer.all_pieces.opening(first)
        echoed = logprobs.starting_with(first, piece, self._as_ids)
        _, end = _span(text, 0, (piece or b"").decode(errors="ignore"))
        for token_id, position in zip(rest, (output.prompt_logprobs or [])[1:], strict=True):
            assert position is not None
            start, end = _span(text, end, position[token_id].decoded_token or "")
            logprobs.add_position(echoed, token_id, position, start, self._as_ids)
        return echoed


def _span(text: str, offset: int, token: str) -> tuple[int, int]:
    """Where a token begins and ends, if the last one ended at `offset`.

    The text lacks a token or a space that the tokenizer added, and has characters that it dropped.
    """
    for spelling in (token, token.removeprefix(" ")):
        if text.startswith(spelling, offset):
            return offset, offset + len(spelling)
    found = text.find(token, offset, offset + _MOST_SKIPPED + len(token))
    is_dropped = found > 0 and not any(map(str.isalnum, text[offset:found]))
    return (found, found + len(token)) if is_dropped else (offset, offset)

"""`LLM`: runs a batch of prompts or conversations to the end."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self, Unpack

from hotloop.client.frontend import Attachment, BlockingFrontend
from hotloop.client.llm_engine import LLMEngine
from hotloop.client.options import Options
from hotloop.client.outputs import RequestOutput
from hotloop.client.pooling.builder import Given
from hotloop.client.pooling.calls import PoolingCalls
from hotloop.client.pooling.outputs import refused
from hotloop.client.progress import ProgressBar
from hotloop.client.prompts import PromptType, as_batch, for_chat, text_of
from hotloop.client.request import Request
from hotloop.client.speech.audio import Audio
from hotloop.client.speech.transcription import TranscribeOptions, Transcriber, Transcription
from hotloop.client.text.chat import ChatFormat, Conversation
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.lora import LoRARequest
from hotloop.protocol.params import RequestOutputKind, SamplingParams

OnError = Literal["raise", "return"]
BatchParams = SamplingParams | Sequence[SamplingParams | None] | None
BatchAdapters = LoRARequest | Sequence[LoRARequest | None] | None
UseTqdm = bool | Callable[..., Any]


class LLM(BlockingFrontend, PoolingCalls):
    """Starts an engine for `model`. The keyword arguments are those of `EngineArgs`."""

    def __init__(self, model: str | Attachment, **engine_args: Any) -> None:
        source = model if isinstance(model, Attachment) else EngineArgs(model, **engine_args)
        self.llm_engine = LLMEngine(source)
        """The same engine, for adding requests one by one and stepping."""
        self._share(self.llm_engine)
        self._request_ids = map(str, itertools.count())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: BatchAdapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
    ) -> list[RequestOutput]:
        """Complete each prompt, and return the results in the same order.

        `sampling_params`, `lora_request` and `priority` are one value for all prompts, or a list
        with one for each. By default a bad prompt raises before anything runs. With
        `on_error="return"` its result carries the error, and the others run.
        """
        batch = as_batch(prompts)
        rows = self._prepare(
            batch, sampling_params, lora_request, priority, tokenization_kwargs, on_error
        )
        return self._run(rows, use_tqdm, on_error)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: BatchParams = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: BatchAdapters = None,
        chat_template: str | os.PathLike[str] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each in a list. Otherwise like `generate`."""
        self.config.model.check_task("generate")
        chat_format = ChatFormat.of(
            self.get_tokenizer(),
            chat_template,
            add_generation_prompt,
            continue_final_message,
            tools,
            chat_template_kwargs,
        )
        media = (self._builder.media.modality, mm_processor_kwargs)
        texts = [_attempt(chat_format.prompt, each, *media) for each in _conversations(messages)]
        tokenization = for_chat(tokenization_kwargs)
        rows = self._prepare(texts, sampling_params, lora_request, priority, tokenization, on_error)
        return self._run(rows, use_tqdm, on_error)

    def transcribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcription:
        """Write down a recording of any length: a path, a file's bytes, or (samples, rate)."""
        job = Transcriber(self.config, self._tokenizer, audio, options)
        while job.windows:
            results = self.generate(job.prompts, job.params, use_tqdm=False)
            job.accept([result.outputs[0] for result in results])
        return job.result()

    def _prepare(
        self,
        batch: list[Any],
        params: BatchParams,
        lora_request: BatchAdapters,
        priority: int | Sequence[int] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        on_error: OnError,
    ) -> list[Request | RequestOutput]:
        """A request for each row that can run, and a result for each that cannot."""
        _check_on_error(on_error)
        priorities = _one_each("priority", 0 if priority is None else priority, len(batch))
        adapters = _one_each("lora_request", lora_request, len(batch))
        options = self._options(_one_each("sampling_params", params, len(batch)))
        prompts = self._builder.prompts(batch, tokenization_kwargs)
        rows: list[Request | RequestOutput] = []
        for row, given in enumerate(batch):
            request_id = next(self._request_ids)
            # `chat` gives an error in place of a conversation that it could not render.
            prompt = given if isinstance(given, InvalidRequestError) else prompts[row]
            build = partial(self._builder.request, adapter=adapters[row])
            built = _attempt(build, request_id, prompt, options[row], priorities[row])
            if isinstance(built, Request):
                rows.append(built)
            elif on_error == "return":
                rows.append(RequestOutput.refused(request_id, text_of(given), built))
            else:
                raise _located(built, row, len(batch))
        return rows

    def _pool(  # type: ignore[override]
        self,
        batch: list[Given],
        params: Any,
        task: str | None,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: BatchAdapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
    ) -> list[Any]:
        """What `generate` is to prompts, for every pooling task."""
        _check_on_error(on_error)
        priorities = _one_each("priority", 0 if priority is None else priority, len(batch))
        adapters = _one_each("lora_request", lora_request, len(batch))
        each = _one_each("pooling_params", params, len(batch))
        distinct = {id(one): one for one in each or [params or None]}
        recipe = partial(self._pooling.recipe, task=task, keep=truncate_prompt_tokens)
        recipes = {key: recipe(one) for key, one in distinct.items()}
        given = [(row, recipes[id(one)]) for row, one in zip(batch, each, strict=True)]
        rows: list[Any] = []
        for row, read in enumerate(self._pooling.read(given, tokenization_kwargs)):
            request_id = next(self._request_ids)
            build = partial(self._pooling.request, priority=priorities[row], adapter=adapters[row])
            if isinstance(built := _attempt(build, request_id, read), Request):
                rows.append(built)
            elif on_error == "return":
                rows.append(refused(request_id, built))
            else:
                raise _located(built, row, len(batch))
        return self._run(rows, use_tqdm, on_error)

    def _options(self, params: list[Any]) -> list[Options | InvalidRequestError]:
        """Each row's checked params. An object that many rows share is checked once."""
        final = RequestOutputKind.FINAL_ONLY
        distinct = {id(each): each for each in params}
        options = {key: _attempt(self._builder.options, p, final) for key, p in distinct.items()}
        return [options[id(each)] for each in params]

    def _run(
        self, rows: list[Request | RequestOutput], use_tqdm: UseTqdm, on_error: OnError
    ) -> list[RequestOutput]:
        """Submit the rows that are requests, and put each one's result in its place."""
        requests = {row: index for index, row in enumerate(rows) if isinstance(row, Request)}
        results: list[Any] = list(rows)
        finished: list[Request] = []
        bar = None
        with self._turn:
            try:
                generated_before = self._session.generated_tokens
                self._session.submit(requests, finished.append)
                bar = ProgressBar(len(requests), use_tqdm) if use_tqdm and requests else None
                done = tokens_in = 0
                while done < len(requests):
                    self._session.wait()
                    for request in finished[done:]:
                        if request.error is not None and on_error == "raise":
                            raise _located(request.error, requests[request], len(rows))
                        results[requests[request]] = request.take_output()
                        tokens_in += len(request.prompt.token_ids)
                    done = len(finished)
                    if bar is not None:
                        tokens_out = self._session.generated_tokens - generated_before
                        bar.update(done, tokens_in, tokens_out)
            except BaseException:
                self._session.abort(requests)
                raise
            finally:
                if bar is not None:
                    bar.close()
        return results


def _check_on_error(on_error: object) -> None:
    if on_error not in ("raise", "return"):
        raise InvalidRequestError("on_error", f"must be 'raise' or 'return', got {on_error!r}")


def _attempt(function: Callable[..., Any], *args: Any) -> Any:
    """The function's result, or the error that it raises or that one of its arguments is."""
    for arg in args:
        if isinstance(arg, InvalidRequestError):
            return arg
    try:
        return function(*args)
    except InvalidRequestError as error:
        return error


def _located(error: Exception, row: int, count: int) -> Exception:
    if count > 1:
        error.add_note(f"This is about prompt {row} of {count}, counting from 0.")
    return error


def _one_each(field: str, value: Any, count: int) -> list[Any]:
    """A value for each of `count` prompts, from one for all or from a list."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(field, f"has {len(value)} entries for {count} prompts")
    return list(value)


def _conversations(messages: Any) -> list[Any]:
    is_batch = isinstance(messages, list | tuple) and not any(
        isinstance(entry, Mapping) for entry in messages[:1]
    )
    return list(messages) if is_batch else [messages]

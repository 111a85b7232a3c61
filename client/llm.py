"""`LLM`: runs a batch of prompts or conversations to the end."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self, Unpack

from hotloop.client.frontend import Attachment, BlockingFrontend
from hotloop.client.llm_engine import LLMEngine
from hotloop.client.options import Options
from hotloop.client.outputs import RequestOutput
from hotloop.client.pooling.builder import Given
from hotloop.client.pooling.calls import PoolingCalls
from hotloop.client.pooling.outputs import refused
from hotloop.client.pooling.scoring import Scoring
from hotloop.client.progress import ProgressBar
from hotloop.client.prompts import PromptType, as_batch, for_chat, text_of
from hotloop.client.request import Request
from hotloop.client.rows import BatchAdapters, BatchPriority, OnError, Rows, attempt
from hotloop.client.speech.audio import Audio
from hotloop.client.speech.transcription import TranscribeOptions, Transcriber, Transcription
from hotloop.client.text.chat import ChatFormat, Conversation
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.params import RequestOutputKind, SamplingParams

BatchParams = SamplingParams | Sequence[SamplingParams | None] | None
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
        priority: BatchPriority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
    ) -> list[RequestOutput]:
        """Complete each prompt, and return the results in the same order.

        `sampling_params`, `lora_request` and `priority` are one value for all prompts, or a list
        with one for each. By default a bad prompt raises before anything runs. With
        `on_error="return"` its result carries the error, and the others run.
        """
        batch = as_batch(prompts)
        rows = Rows(len(batch), priority, lora_request, on_error)
        self._add_prompts(rows, batch, sampling_params, tokenization_kwargs)
        return self._run(rows, use_tqdm)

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
        priority: BatchPriority = None,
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
        texts = [attempt(chat_format.prompt, each, *media) for each in _conversations(messages)]
        rows = Rows(len(texts), priority, lora_request, on_error)
        self._add_prompts(rows, texts, sampling_params, for_chat(tokenization_kwargs))
        return self._run(rows, use_tqdm)

    def transcribe(self, audio: Audio, **options: Unpack[TranscribeOptions]) -> Transcription:
        """Write down a recording of any length: a path, a file's bytes, or (samples, rate)."""
        job = Transcriber(self.config, self._tokenizer, audio, options)
        while job.windows:
            results = self.generate(job.prompts, job.params, use_tqdm=False)
            job.accept([result.outputs[0] for result in results])
        return job.result()

    def _add_prompts(
        self,
        rows: Rows,
        batch: list[Any],
        params: BatchParams,
        tokenization_kwargs: Mapping[str, Any] | None,
    ) -> None:
        options = self._options(rows.one_each("sampling_params", params))
        prompts = self._builder.prompts(batch, tokenization_kwargs)
        for row, given in enumerate(batch):
            request_id = next(self._request_ids)
            # `chat` gives an error in place of a conversation that it could not render.
            prompt = given if isinstance(given, InvalidRequestError) else prompts[row]
            refuse = partial(RequestOutput.refused, request_id, text_of(given))
            rows.add(self._builder.request, request_id, prompt, options[row], refuse=refuse)

    def _pool(  # type: ignore[override]
        self,
        batch: list[Given],
        params: Any,
        task: str | None,
        scoring: Scoring | None = None,
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: BatchAdapters = None,
        priority: BatchPriority = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        on_error: OnError = "raise",
    ) -> list[Any]:
        """What `generate` is to prompts, for every pooling task."""
        rows = Rows(len(batch), priority, lora_request, on_error)
        each = rows.one_each("pooling_params", params)
        distinct = {id(one): one for one in each or [params or None]}
        recipe = partial(self._pooling.recipe, task=task, keep=truncate_prompt_tokens)
        checked = {key: recipe(one) for key, one in distinct.items()}
        recipes = [checked[id(one)] for one in each]
        recipes = scoring.by_side(recipes) if scoring else recipes
        for read in self._pooling.read(batch, recipes, tokenization_kwargs):
            request_id = next(self._request_ids)
            rows.add(self._pooling.request, request_id, read, refuse=partial(refused, request_id))
        return self._run(rows, use_tqdm)

    def _options(self, params: list[Any]) -> list[Options | InvalidRequestError]:
        """Each row's checked params. An object that many rows share is checked once."""
        final = RequestOutputKind.FINAL_ONLY
        distinct = {id(each): each for each in params}
        options = {key: attempt(self._builder.options, p, final) for key, p in distinct.items()}
        return [options[id(each)] for each in params]

    def _run(self, rows: Rows, use_tqdm: UseTqdm) -> list[Any]:
        """Submit the requests, and wait for the result of each."""
        requests = rows.requests
        finished: list[Request] = []
        bar = None
        done = tokens_in = 0

        def has_news() -> bool:
            return len(finished) > done

        try:
            with self._turn:
                generated_before = self._session.generated_tokens
                self._session.submit(requests, finished.append)
            bar = ProgressBar(len(requests), use_tqdm) if use_tqdm and requests else None
            while done < len(requests):
                self._wait(has_news)
                for request in finished[done:]:
                    rows.finish(request)
                    tokens_in += len(request.prompt.token_ids)
                    done += 1
                if bar is not None:
                    bar.update(done, tokens_in, self._session.generated_tokens - generated_before)
        except BaseException:
            with self._turn:
                self._session.abort(requests)
            raise
        finally:
            if bar is not None:
                bar.close()
        return rows.results


def _conversations(messages: Any) -> list[Any]:
    is_batch = isinstance(messages, list | tuple) and not any(
        isinstance(entry, Mapping) for entry in messages[:1]
    )
    return list(messages) if is_batch else [messages]

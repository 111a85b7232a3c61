"""Transcribes audio of any length: it says which prompts to run, and joins what comes back."""

import asyncio
import reprlib
import uuid
import zlib
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

import numpy as np
from msgspec.structs import replace

from hotloop.client.outputs import CompletionOutput, RequestOutput
from hotloop.client.speech import audio as reading
from hotloop.client.speech.features import cut
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import EngineUnavailableError, InvalidRequestError
from hotloop.protocol.params import RequestOutputKind, SamplingParams
from hotloop.protocol.speech import HOP, SAMPLE_RATE, SpeechInfo

_LONGEST_HINT = 2**14
_LEAST_REST = SAMPLE_RATE // 2
"""Less audio than this, after a window's last segment, holds no word worth another pass."""


class TranscribeOptions(TypedDict, total=False):
    language: str | None
    """An ISO 639-1 code, such as "en". By default the checkpoint's, or else detected."""
    task: Literal["transcribe", "translate"]
    """Whisper translates only into English."""
    prompt: str | None
    """Text that is taken to come before each window, to suggest spellings and style."""
    timestamps: bool
    """Whether the model times each phrase. Otherwise a segment is a whole window."""
    sampling_params: SamplingParams | None
    """For each window. By default it is decoded greedily. It is decoded to its end unless
    `max_tokens` is changed from its default."""
    max_seconds: float


@dataclass(slots=True)
class Segment:
    start: float
    """In seconds."""
    end: float
    text: str
    token_ids: list[int]
    window_start: float
    avg_logprob: float | None
    """Over its window, if the sampling params ask for logprobs."""
    is_cut: bool = False
    """Whether `max_tokens` or the context ended it, so that words may be missing."""

    @property
    def compression_ratio(self) -> float:
        """A high one shows that the model repeats itself."""
        return len(data := self.text.encode()) / len(zlib.compress(data))


@dataclass(slots=True)
class Transcription:
    text: str
    language: str
    duration: float
    """In seconds."""
    segments: list[Segment] = field(default_factory=list)


class Transcriber:
    """Run `prompts` with `params` as one batch and `accept` the outputs, until there are none.

    Building it decodes the audio, which takes too long for an event loop.
    """

    def __init__(
        self,
        config: EngineConfig,
        tokenizer: Tokenizer | None,
        audio: reading.Audio,
        options: TranscribeOptions,
    ) -> None:
        config.model.check_task("transcription")
        if tokenizer is None:
            raise InvalidRequestError("audio", "needs a tokenizer, but skip_tokenizer_init=True")
        _check(options)
        self._speech, self._tokenizer = SpeechInfo.of(config.model), tokenizer
        language, task = self._saved_choices()
        self._task = self._task_token(options.get("task", task))
        self._timed = options.get("timestamps", False)
        asked = options.get("language")
        self._language = self._language_token(language if asked is None else asked)
        self._hint = self._hint_tokens(options.get("prompt"), config.max_model_len)
        params = options.get("sampling_params") or SamplingParams(temperature=0)
        most = None if params.max_tokens == SamplingParams().max_tokens else params.max_tokens
        self._params = replace(params, max_tokens=most, output_kind=RequestOutputKind.FINAL_ONLY)
        self._samples = reading.load(audio, options.get("max_seconds", reading.MAX_SECONDS))
        self.windows = cut(self._samples, self._speech.window)
        """Those that are still to be transcribed."""
        self._segments: list[Segment] = []

    @property
    def is_detecting(self) -> bool:
        """Whether the next batch only finds out the language."""
        return self._language is None and self._speech.is_multilingual

    @property
    def params(self) -> SamplingParams:
        if not self.is_detecting:
            return self._params
        return SamplingParams(temperature=0, max_tokens=1, output_kind=self._params.output_kind)

    @property
    def prompts(self) -> list[Any]:
        speech, windows = self._speech, self.windows
        if self.is_detecting:
            ids, windows = [speech.decoder_start_token_id], windows[:1]
        else:
            ids = [*self._hint, speech.decoder_start_token_id]
            ids += [] if self._language is None else [self._language, self._task]
            ids += [] if self._timed else [speech.no_timestamps_token_id]
        clips = (self._samples[window.start : window.stop] for window in windows)
        return [{"prompt_token_ids": ids, "multi_modal_data": {"audio": clip}} for clip in clips]

    def accept(self, outputs: list[CompletionOutput]) -> None:
        if any(output.finish_reason == "abort" for output in outputs):
            raise EngineUnavailableError("the engine aborted a part of the transcription")
        if self.is_detecting:
            (self._language,) = outputs[0].token_ids
            return
        rests = [self._read(*pair) for pair in zip(self.windows, outputs, strict=True)]
        self.windows = [rest for rest in rests if len(rest) >= _LEAST_REST]

    def result(self) -> Transcription:
        segments = sorted(self._segments, key=lambda segment: segment.window_start)
        text = "".join(segment.text for segment in segments).strip()
        language = "en" if self._language is None else self._code(self._language)
        return Transcription(text, language, len(self._samples) / SAMPLE_RATE, segments)

    def _read(self, window: range, output: CompletionOutput) -> range:
        """Keep a window's segments, and return the part of it that the model left for later."""
        logprob, ids = output.cumulative_logprob, output.token_ids
        mean = None if logprob is None else logprob / len(ids)

        def keep(start: int, end: int, said: list[int], text: str | None = None) -> None:
            if text is None:
                pieces = self._tokenizer.plain_pieces
                text = b"".join(pieces[token] for token in said).decode(errors="replace")
            if text:
                times = (start / SAMPLE_RATE, end / SAMPLE_RATE)
                is_cut = end == window.stop and output.finish_reason == "length"
                segment = Segment(*times, text, said, window.start / SAMPLE_RATE, mean, is_cut)
                self._segments.append(segment)

        if not self._timed:
            said = [token for token in ids if token < self._speech.end]
            keep(window.start, window.stop, said, output.text)
            return range(0)
        start, said, is_open = window.start, [], False
        for token in ids:
            if token < self._speech.end:
                said.append(token)
            elif (position := token - self._speech.first_timestamp) >= 0:
                time = min(window.start + 2 * HOP * position, window.stop)
                keep(start, time, said)
                start, said, is_open = time, [], not said
        # A segment that was opened and never closed is Whisper's way to ask for the rest again.
        unfinished = is_open or output.finish_reason == "length"
        if unfinished and min(start - window.start, window.stop - start) >= _LEAST_REST:
            return range(start, window.stop)
        keep(start, window.stop, said)
        return range(0)

    def _saved_choices(self) -> tuple[str | None, str]:
        """The checkpoint's language and task, as transformers reads them."""
        speech = self._speech
        if not speech.is_multilingual:
            return None, "transcribe"
        if speech.language or speech.task:
            from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

            name = (speech.language or "").lower().strip("<|>")
            return TO_LANGUAGE_CODE.get(name, name) or None, speech.task or "transcribe"
        forced = dict(speech.forced_decoder_ids)
        token, translates = forced.get(1) or 0, forced.get(2) == speech.translate
        language = self._code(token) if token in speech.languages else None
        return language, "translate" if translates else "transcribe"

    def _task_token(self, task: str) -> int:
        if task == "translate" and not self._speech.is_multilingual:
            raise InvalidRequestError("task", "this model knows only English, and cannot translate")
        return self._speech.translate if task == "translate" else self._speech.transcribe

    def _language_token(self, language: str | None) -> int | None:
        speech = self._speech
        known: dict[str, int | None] = {"en": None}
        if speech.is_multilingual:
            known = {self._code(token): token for token in speech.languages}
        if language is not None and language not in known:
            problem = f"{reprlib.repr(language)} is not one of this model's: {', '.join(known)}"
            raise InvalidRequestError("language", problem)
        return None if language is None else known[language]

    def _code(self, language: int) -> str:
        return self._tokenizer.all_pieces[language].decode().strip("<|>")

    def _hint_tokens(self, prompt: str | None, context: int) -> list[int]:
        """As in Whisper, only its end is kept, so that half of the context is left."""
        if not (text := (prompt or "").strip()):
            return []
        (ids,) = self._tokenizer.encode([" " + text[-_LONGEST_HINT:]], add_special_tokens=False)
        if marks := [token for token in ids if token >= self._speech.end]:
            mark = self._tokenizer.all_pieces[marks[0]].decode()
            raise InvalidRequestError("prompt", f"must be plain text, but holds {mark}")
        return [self._speech.previous, *ids[-max(context // 2 - 1, 1) :]]


async def run_streams(
    job: Transcriber, generate: Callable[[Any, SamplingParams, str], AsyncIterator[RequestOutput]]
) -> Transcription:
    label = f"transcribe-{uuid.uuid4().hex}"

    async def run(prompt: Any) -> CompletionOutput:
        return [each async for each in generate(prompt, job.params, label)][-1].outputs[0]

    while job.windows:
        tasks = [asyncio.create_task(run(prompt)) for prompt in job.prompts]
        try:
            job.accept(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()
    return job.result()


def _check(options: TranscribeOptions) -> None:
    kinds: dict[str, Any] = {
        "language": str | None,
        "task": str,
        "prompt": str | None,
        "timestamps": bool | np.bool_,
        "sampling_params": SamplingParams | None,
        "max_seconds": int | float,
    }
    for name, value in options.items():
        if name not in kinds:
            raise InvalidRequestError(name, f"is not an option; use {', '.join(kinds)}")
        if not isinstance(value, kinds[name]):
            raise InvalidRequestError(name, f"must be {kinds[name]}, got {reprlib.repr(value)}")
    if (task := options.get("task", "transcribe")) not in ("transcribe", "translate"):
        raise InvalidRequestError("task", f"must be 'transcribe' or 'translate', got {task!r}")
    if (params := options.get("sampling_params")) and (params.n != 1 or not params.detokenize):
        raise InvalidRequestError("sampling_params", "a transcript needs n=1 and detokenize=True")

"""A transcription or a translation, from its form to its reply."""

import contextlib
import math
import uuid
from collections.abc import AsyncIterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from hotloop.client.outputs import CompletionOutput
from hotloop.client.request import Request
from hotloop.client.server import speech_messages as messages
from hotloop.client.server.admission import Admission
from hotloop.client.server.engine import Run, ServedEngine
from hotloop.client.server.errors import ApiError
from hotloop.client.server.fields import Renaming
from hotloop.client.server.generation import Stream
from hotloop.client.server.offload import HEAVY_WEIGHT, INLINE_WEIGHT, Offload
from hotloop.client.speech.transcription import (
    Segment,
    TranscribeOptions,
    Transcriber,
    Transcription,
)
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.params import RequestOutputKind, SamplingParams

_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed")
_SAMPLING_FIELDS = (*_SAMPLING, "frequency_penalty", "presence_penalty", "repetition_penalty")
_WINDOW_WEIGHT = 2**16


class Speech:
    def __init__(
        self,
        engine: ServedEngine,
        request: messages.TranscriptionRequest,
        trace_headers: Mapping[str, str] | None,
        offload: Offload,
    ) -> None:
        self._engine, self._trace_headers, self._offload = engine, trace_headers, offload
        self._request, self._label = request, f"transcribe-{uuid.uuid4().hex}"
        self._timed = request.response_format not in ("json", "text")
        self._translates = isinstance(request, messages.TranslationRequest)
        if request.stream and self._timed:
            problem = f"needs response_format json or text, not {request.response_format}"
            raise InvalidRequestError("stream", problem)
        if request.timestamp_granularities and not self._timed:
            problem = "needs response_format verbose_json, srt or vtt"
            raise InvalidRequestError("timestamp_granularities", problem)

    @contextlib.asynccontextmanager
    async def answer(self, admission: Admission) -> AsyncIterator[Struct | str | Stream]:
        """As `Service.answer`. Each window counts as a sequence."""
        with admission.hold(1), _naming():
            # However small a file is, it may decode to an hour of samples.
            job = await self._offload.run(HEAVY_WEIGHT + 1, self._start)
            with admission.hold(min(len(job.windows), admission.limit) - 1):
                while job.is_detecting or (job.windows and not self._request.stream):
                    job.accept(await self._run(await self._build(job, job.params)))
                if not self._request.stream:
                    yield self._write(job.result())
                    return
                params = replace(job.params, output_kind=RequestOutputKind.DELTA)
                requests = await self._build(job, params)
                with self._engine.run(requests) as run:
                    async with contextlib.aclosing(_events(requests, run)) as events:
                        yield events

    def _start(self) -> Transcriber:
        request = self._request
        given = {name: getattr(request, name) for name in _SAMPLING_FIELDS}
        params = SamplingParams(
            **{name: value for name, value in given.items() if value is not None},
            max_tokens=None,
            logprobs=0 if request.response_format == "verbose_json" else None,
        )
        options = TranscribeOptions(
            language=request.language or None,
            task="translate" if self._translates else "transcribe",
            prompt=request.prompt,
            timestamps=self._timed,
            sampling_params=params,
        )
        data, request.file = request.file, b""
        return Transcriber(self._engine.config, self._engine.tokenizer, data, options)

    async def _build(self, job: Transcriber, params: SamplingParams) -> list[Request]:
        prompts, whole = job.prompts, {"truncate_prompt_tokens": None}
        return await self._offload.run(
            INLINE_WEIGHT + len(prompts) * _WINDOW_WEIGHT,
            lambda: self._engine.build(
                self._label, prompts, params, whole, 0, self._trace_headers, None
            ),
        )

    async def _run(self, requests: list[Request]) -> list[CompletionOutput]:
        with self._engine.run(requests) as run:
            while run.unfinished:
                await run.wait()
                run.take()
        return [_output(request) for request in requests]

    def _write(self, result: Transcription) -> Struct | str:
        usage = messages.AudioUsage(math.ceil(result.duration))
        match self._request.response_format:
            case "json":
                return messages.Transcript(result.text, usage)
            case "text":
                return result.text + "\n"
            case "srt":
                return "".join(f"{n}\n{_cue(s, ',')}" for n, s in enumerate(result.segments, 1))
            case "vtt":
                return "WEBVTT\n\n" + "".join(_cue(segment, ".") for segment in result.segments)
        segments = [
            messages.TranscriptSegment(
                *(index, round(100 * each.window_start), each.start, each.end, each.text),
                *(each.token_ids, self._request.temperature, each.avg_logprob),
                each.compression_ratio,
            )
            for index, each in enumerate(result.segments)
        ]
        return messages.VerboseTranscript(
            result.text,
            usage,
            "translate" if self._translates else "transcribe",
            result.language,
            result.duration,
            segments,
        )


async def _events(requests: list[Request], run: Run) -> Stream:
    """The windows run together, and each one's text waits for those before it."""
    sent = held = ""
    try:
        for request in requests:
            while True:
                finished = request.finished
                run.take()
                # The deltas add up to the whole text, which has no space at either end.
                text = held + _output(request).text
                text = text if sent else text.lstrip()
                delta = text.rstrip()
                sent, held = sent + delta, text[len(delta) :]
                if delta:
                    yield [messages.TranscriptDelta(delta)]
                if finished:
                    break
                if not request.finished:
                    await run.wait()
        yield [messages.TranscriptDone(sent)]
    except Exception as error:
        yield [ApiError.of(error).response()]


def _output(request: Request) -> CompletionOutput:
    (output,) = request.take_output().outputs or [CompletionOutput(0, "", [])]
    if output.finish_reason == "abort":  # as by a pause; what there is would pass for the whole
        raise ApiError(503, "the engine aborted the transcription", code="engine_unavailable")
    return output


def _cue(segment: Segment, point: str) -> str:
    def clock(time: float) -> str:
        seconds, thousandths = divmod(round(1000 * time), 1000)
        hours, minutes = divmod(seconds // 60, 60)
        return f"{hours:02}:{minutes:02}:{seconds % 60:02}{point}{thousandths:03}"

    text = " ".join(segment.text.replace("-->", "->").split())  # either would end the cue
    return f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n"


def _naming() -> Renaming:
    return Renaming(lambda field: {"audio": "file", "task": "model"}.get(field, field))

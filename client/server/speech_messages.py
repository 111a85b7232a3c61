"""The forms and replies of the audio routes."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from hotloop.client.server.requests import ModelRequest

Upload = Annotated[
    bytes,
    Meta(
        description="wav, flac, mp3, ogg, m4a or webm, at any sample rate.",
        extra_json_schema={"format": "binary", "contentEncoding": "binary"},
    ),
]


class TranscriptionRequest(ModelRequest, kw_only=True, forbid_unknown_fields=True):
    file: Upload
    language: Annotated[str, Meta(description="ISO 639-1. Detected if absent.")] | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    stream: bool = False
    timestamp_granularities: list[Literal["segment"]] = field(
        default_factory=list, name="timestamp_granularities[]"
    )
    chunking_strategy: Literal["auto"] | None = None
    temperature: Annotated[float, Meta(ge=0)] = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None


class TranslationRequest(TranscriptionRequest, kw_only=True):
    """`language` is the audio's. The text is English."""


class AudioUsage(Struct, tag_field="type", tag="duration"):
    seconds: int


class Transcript(Struct):
    text: str
    usage: AudioUsage


class TranscriptSegment(Struct):
    id: int
    seek: Annotated[int, Meta(description="Where its window starts, in hundredths of a second.")]
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float | None
    compression_ratio: float
    no_speech_prob: None = None


class VerboseTranscript(Transcript):
    task: Literal["transcribe", "translate"]
    language: str
    duration: float
    segments: list[TranscriptSegment]


class TranscriptDelta(Struct, tag_field="type", tag="transcript.text.delta"):
    delta: str


class TranscriptDone(Struct, tag_field="type", tag="transcript.text.done"):
    text: str

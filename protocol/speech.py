"""What a client and a worker both have to know of a speech model."""

from typing import Annotated, Literal, Self

import msgspec

from hotloop.protocol.config import ModelInfo
from hotloop.protocol.errors import CheckpointError

SAMPLE_RATE = 16_000
FFT = 400
HOP = 160
"""Samples between two frames of features. The encoder makes one position of two frames."""
FILES = ("generation_config.json", "preprocessor_config.json")

_FEATURES = {"sampling_rate": SAMPLE_RATE, "n_fft": FFT, "hop_length": HOP, "dither": 0}
_MULTILINGUAL_VOCABULARY = 51_865

Index = Annotated[int, msgspec.Meta(ge=0)]


class SpeechInfo(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are named as in a Whisper's config.json and generation_config.json.

    Its vocabulary is text, the end, the start, the languages, the two tasks, three other marks,
    <|notimestamps|>, and a timestamp for each position of the encoder.
    """

    num_mel_bins: int = 80
    max_source_positions: int = 1500
    decoder_start_token_id: int
    no_timestamps_token_id: int
    is_multilingual: bool
    suppress_tokens: tuple[Index, ...] = ()
    begin_suppress_tokens: tuple[Index, ...] = ()
    max_initial_timestamp_index: Index = 2**30
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: tuple[tuple[Index, Index | None], ...] = ()
    """The older way in which a fine-tuned checkpoint fixes its language and task."""

    @classmethod
    def of(cls, model: ModelInfo) -> Self:
        """Older checkpoints keep everything in config.json, and leave some of it unsaid."""
        assert model.media
        generation, features = (model.media.files.get(name, {}) for name in FILES)
        positions, vocab = model.media.most_rows, model.vocab_size
        usual = {
            "no_timestamps_token_id": vocab - positions - 2,
            "is_multilingual": vocab >= _MULTILINGUAL_VOCABULARY,
        }
        given = {k: v for k, v in (model.hf_config | generation).items() if v is not None}
        try:
            speech = msgspec.convert(usual | given, cls)
        except msgspec.ValidationError as error:
            raise CheckpointError(f"generation_config.json: {error}") from None
        if not 0 < speech.end < speech.translate - 1 or speech.first_timestamp >= vocab:
            raise CheckpointError(
                f"generation_config.json: decoder_start_token_id={speech.decoder_start_token_id} "
                f"and no_timestamps_token_id={speech.no_timestamps_token_id} do not fit Whisper's "
                f"order of tokens in a vocabulary of {vocab}"
            )
        for name, value in (_FEATURES | {"feature_size": speech.num_mel_bins}).items():
            if features.get(name, value) != value:
                raise CheckpointError(
                    f"preprocessor_config.json: {name} must be {value}, got {features[name]!r}"
                )
        return speech

    @property
    def features_shape(self) -> tuple[int, int]:
        return self.num_mel_bins, 2 * self.max_source_positions

    @property
    def window(self) -> int:
        """The samples that the encoder hears at once."""
        return 2 * self.max_source_positions * HOP

    @property
    def end(self) -> int:
        """Every token before this one is text."""
        return self.decoder_start_token_id - 1

    @property
    def languages(self) -> range:
        return range(self.decoder_start_token_id + 1, self.translate)

    @property
    def translate(self) -> int:
        return self.no_timestamps_token_id - 5

    @property
    def transcribe(self) -> int:
        return self.no_timestamps_token_id - 4

    @property
    def previous(self) -> int:
        """<|startofprev|>, which opens the text that came before the audio."""
        return self.no_timestamps_token_id - 2

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1

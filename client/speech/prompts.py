"""A speech model's prompts: the forms that they take, and the way from their audio to an item."""

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotloop.client.speech import audio
from hotloop.client.speech.features import log_mel
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.media import FIELD, MediaItem, make_item
from hotloop.protocol.speech import SAMPLE_RATE, SpeechInfo

_PAIR = ("encoder_prompt", "decoder_prompt")


class AudioProcessor:
    def __init__(self, args: EngineArgs, config: EngineConfig, tokenizer: Tokenizer | None) -> None:
        self.speech = SpeechInfo.of(config.model)

    def __call__(
        self, token_ids: np.ndarray, given: Any, options: Mapping[str, Any]
    ) -> tuple[np.ndarray, list[MediaItem]]:
        if options:
            raise InvalidRequestError("mm_processor_kwargs", "audio takes none")
        # A list that ends with a number is one clip: its samples, or those and their rate.
        are_clips = isinstance(given, list) and not (given and np.isscalar(given[-1]))
        clips = given if are_clips else [] if given is None else [given]
        if len(clips) != 1:
            problem = f"this model needs exactly one audio item, got {len(clips)}"
            raise InvalidRequestError(FIELD, problem)
        samples, rate = audio.read_array(clips[0])
        if len(samples) * SAMPLE_RATE > self.speech.window * rate:
            raise InvalidRequestError(
                "audio",
                f"lasts {len(samples) / rate:g} s, but a prompt takes at most "
                f"{self.speech.window / SAMPLE_RATE:g} s; `transcribe` takes any length",
            )
        samples = audio.to_model_rate(samples, rate)[: self.speech.window]
        return token_ids, [make_item(log_mel(samples, self.speech))]


def is_pair(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and any(key in prompt for key in _PAIR)


def joined(pair: Mapping[str, Any], start: int) -> dict[str, Any]:
    """vLLM's explicit encoder/decoder prompt, as the decoder's prompt with the encoder's audio."""
    encoder, decoder = (pair.get(key) for key in _PAIR)
    if not isinstance(encoder, Mapping) or encoder.get("prompt") or encoder.get("prompt_token_ids"):
        problem = f"must hold only audio in multi_modal_data, got {reprlib.repr(encoder)}"
        raise InvalidRequestError("encoder_prompt", problem)
    if not isinstance(decoder, Mapping):
        key = "prompt" if isinstance(decoder, str) else "prompt_token_ids"
        decoder = {key: [start] if decoder is None else decoder}
    if FIELD in decoder:
        raise InvalidRequestError("decoder_prompt", "takes no audio; give it to encoder_prompt")
    heard = {k: v for k, v in encoder.items() if k not in ("prompt", "prompt_token_ids")}
    return {k: v for k, v in pair.items() if k not in _PAIR} | heard | dict(decoder)

"""Turns a prompt's `multi_modal_data` into the items that the engine's model takes."""

import reprlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from hotloop.client.media.images import ImageProcessor
from hotloop.client.speech.prompts import AudioProcessor, is_pair, joined
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from hotloop.protocol.media import FIELD, MediaItem


class Processor(Protocol):
    def __call__(
        self, token_ids: np.ndarray, given: Any, options: Mapping[str, Any]
    ) -> tuple[np.ndarray, list[MediaItem]]:
        """The prompt's final tokens and its items. Several threads may call it at once.

        given: what `multi_modal_data` has for the modality. options: `mm_processor_kwargs`.
        """


PROCESSORS: dict[str, Callable[[EngineArgs, EngineConfig, Tokenizer | None], Processor]] = {
    "audio": AudioProcessor,
    "image": ImageProcessor,
}
"""By modality."""


class MediaReader:
    def __init__(self, args: EngineArgs, config: EngineConfig, tokenizer: Tokenizer | None) -> None:
        spec, self._name = config.model.media, config.model.name
        self.modality = spec.modality if spec else None
        if args.mm_processor_kwargs and self.modality != "image":
            raise ConfigError(
                f"mm_processor_kwargs cannot be honoured: {self._name} reads no images"
            )
        self._barred = {kind for kind, most in (args.limit_mm_per_prompt or {}).items() if not most}
        self._processor = PROCESSORS[spec.modality](args, config, tokenizer) if spec else None

    def flattened(self, prompt: Any) -> Any:
        """An explicit encoder/decoder prompt as an ordinary one. Any other stays as it is."""
        if not is_pair(prompt):
            return prompt
        if not isinstance(self._processor, AudioProcessor):
            raise InvalidRequestError("encoder_prompt", f"{self._name} is not an encoder-decoder")
        return joined(prompt, self._processor.speech.decoder_start_token_id)

    def read(
        self, token_ids: np.ndarray, data: Any, options: Any
    ) -> tuple[np.ndarray, list[MediaItem]]:
        for field, value in ((FIELD, data), ("mm_processor_kwargs", options)):
            if not isinstance(value, Mapping | None):
                raise InvalidRequestError(field, f"must be a dict, got {reprlib.repr(value)}")
        for modality in data or ():
            self._require(modality)
        if self._processor is None:
            if options:
                raise InvalidRequestError("mm_processor_kwargs", f"{self._name} takes only text")
            return token_ids, []
        return self._processor(token_ids, (data or {}).get(self.modality), options or {})

    def _require(self, modality: object) -> None:
        if modality != self.modality or modality is None:
            takes = f"text and {self.modality}" if self.modality else "only text"
            raise InvalidRequestError(FIELD, f"has {modality!r}, but {self._name} takes {takes}")
        if modality in self._barred:
            raise InvalidRequestError(FIELD, f"has {modality!r}, but limit_mm_per_prompt allows 0")

"""Prepares a prompt's images: each placeholder grows to the tokens that its image fills."""

import functools
import os
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from hotloop.client.media import sources
from hotloop.client.media.decoding import to_rgb
from hotloop.client.media.layouts import LAYOUTS, Layout
from hotloop.client.text.tokenizer import Tokenizer
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import CheckpointError, ConfigError, InvalidRequestError
from hotloop.protocol.media import FIELD, MediaItem, make_item

_OPTIONS = "mm_processor_kwargs"
_MOST_IMAGES = 32
_MOST_ASPECT = 200


class ImageProcessor:
    def __init__(self, args: EngineArgs, config: EngineConfig, tokenizer: Tokenizer | None) -> None:
        assert config.model.media
        self._spec, self._tokenizer = config.model.media, tokenizer
        self._context, self._most_pixels = config.max_model_len, args.max_image_pixels
        self._most_images = (args.limit_mm_per_prompt or {}).get("image", _MOST_IMAGES)
        self._sources = sources.Sources(args)
        self._kind = LAYOUTS[config.model.hf_config["model_type"]]
        self._encode = functools.lru_cache(1024)(self._tokenize)

        files = self._spec.files
        saved = files.get("processor_config.json", {}).get("image_processor")
        saved = saved or files.get("preprocessor_config.json", {})
        try:
            given = self._kind.respell({k: v for k, v in saved.items() if v is not None})
            self._layout = msgspec.convert(given, self._kind)
        except (msgspec.ValidationError, AttributeError) as error:
            raise CheckpointError(f"the checkpoint's image processor settings: {error}") from None
        try:
            self._layout = self._with(args.mm_processor_kwargs or {})
            self._layout.plan((self._spec.cell,) * 2, self._spec)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from None
        # The tokenizer's own template may be the text model's, which knows no images.
        template = files.get("chat_template.json", {}).get("chat_template")
        is_own = args.tokenizer in (None, args.model, config.model.folder)
        if tokenizer and isinstance(template, str) and is_own and not args.chat_template:
            tokenizer.pretrained.chat_template = template

    def __call__(
        self, token_ids: np.ndarray, given: Any, options: Mapping[str, Any]
    ) -> tuple[np.ndarray, list[MediaItem]]:
        images = [] if given is None else given if isinstance(given, list | tuple) else [given]
        spec, layout = self._spec, self._with(options)
        places = np.flatnonzero(token_ids == spec.token_id)
        self._check_count(len(images), len(places))
        deadline = time.monotonic() + sources.FETCH_SECONDS
        parts, items, length, done = [], [], len(token_ids), 0
        for place, source in zip(places.tolist(), images, strict=True):
            source = self._read(source, deadline)
            fetched = time.monotonic()
            image = to_rgb(source, self._most_pixels)
            _check_aspect(image.size)
            cutting = layout.plan(image.size, spec)
            self._check_length(length + cutting.rows - 1, cutting.rows, image.size)
            tokens = np.array(layout.tokens(cutting, spec, self._encode), np.int32)
            parts += [token_ids[done:place], tokens]
            length, done = length + len(tokens) - 1, place + 1
            for piece in layout.pieces(image, cutting, spec):
                items.append(make_item(np.asarray(piece), *layout.affine()))
            deadline += time.monotonic() - fetched  # only fetching counts
        token_ids = np.concatenate([*parts, token_ids[done:]])
        return token_ids, self._placed(items, token_ids)

    def _with(self, options: Mapping[str, Any]) -> Layout:
        """The engine's settings, with these in their place."""
        if not options:
            return self._layout
        given, known = self._kind.respell(dict(options)), self._kind.__struct_fields__
        for name in given.keys() - known:
            problem = f"{name!r} is not supported for this model; it has {', '.join(known)}"
            raise InvalidRequestError(_OPTIONS, problem)
        try:
            return msgspec.convert(msgspec.to_builtins(self._layout) | given, self._kind)
        except msgspec.ValidationError as error:
            raise InvalidRequestError(_OPTIONS, str(error)) from None

    def _check_count(self, images: int, placeholders: int) -> None:
        if images > self._most_images:
            problem = f"has {images} images; limit_mm_per_prompt allows {self._most_images}"
            raise InvalidRequestError(FIELD, problem)
        if images != placeholders:
            name, tokenizer = f"token id {self._spec.token_id}", self._tokenizer
            name = tokenizer.pretrained.decode([self._spec.token_id]) if tokenizer else name
            raise InvalidRequestError(
                "prompt",
                f"has {placeholders} image placeholders ({name}) for {images} images; it needs "
                "one for each, and a chat's own text may hold none",
            )

    def _check_length(self, length: int, rows: int, size: tuple[int, int]) -> None:
        """Before the image is resized, since that could make it far larger."""
        most = self._spec.most_rows if 0 in self._spec.shape else rows
        if length >= self._context:
            problem = f"the prompt would not fit the context (max_model_len) of {self._context}"
        elif rows > most:
            problem = f"one image may take {most}"
        else:
            return
        raise InvalidRequestError(
            FIELD,
            f"an image of {size[0]}x{size[1]} pixels takes {rows} tokens, and {problem}; "
            f"{_OPTIONS} can make images smaller",
        )

    def _read(self, source: Any, deadline: float) -> Any:
        if isinstance(source, os.PathLike):
            source = os.fsdecode(source)
        if isinstance(source, str):
            return self._sources.read(source, deadline)
        if isinstance(source, bytes | bytearray):
            self._sources.check_size(len(source))
            return bytes(source)
        return source

    def _placed(self, items: list[MediaItem], token_ids: np.ndarray) -> list[MediaItem]:
        places, placed = np.flatnonzero(token_ids == self._spec.token_id), []
        for item in items:
            rows = self._spec.rows_of(item)
            placed.append(replace(item, start=int(places[0]) if rows else 0, length=rows))
            places = places[rows:]
        return placed

    def _tokenize(self, text: str) -> list[int]:
        if self._tokenizer is None:
            problem = "this model's images need a tokenizer, but skip_tokenizer_init=True"
            raise InvalidRequestError(FIELD, problem)
        return self._tokenizer.encode([text], False)[0]


def _check_aspect(size: tuple[int, int]) -> None:
    """Resizing costs time and memory by the longer edge, however few the pixels."""
    if max(size) > _MOST_ASPECT * min(size):
        problem = f"is {size[0]}x{size[1]}, over {_MOST_ASPECT} times as long as it is wide"
        raise InvalidRequestError(FIELD, f"an image {problem}")

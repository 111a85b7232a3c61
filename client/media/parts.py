"""The image parts of a chat message, in the spellings of OpenAI, vLLM and transformers."""

import reprlib
from collections.abc import Mapping
from typing import Any

from hotloop.protocol.errors import InvalidRequestError

_KEYS = {
    "image_url": ("image_url",),
    "input_image": ("image_url",),
    "image_pil": ("image_pil",),
    "image": ("image", "url", "path"),
}
"""By a part's type, where its image may be."""


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in _KEYS


def has_images(messages: Any) -> bool:
    """Of chat messages, or of a response's input items, however faulty."""
    if not isinstance(messages, list | tuple):
        return False
    entries = (each for each in messages if isinstance(each, Mapping))
    contents = (each.get(key) for each in entries for key in ("content", "output"))
    return any(isinstance(x, list | tuple) and any(map(is_image, x)) for x in contents)


def image_of(part: Any) -> Any:
    keys = _KEYS[part["type"]]
    image: Any = next((part[k] for k in keys if part.get(k) is not None), None)
    detail = part.get("detail")
    if isinstance(image, Mapping):
        detail, image = image.get("detail", detail), image.get("url")
    if image is None:
        problem = f"an image part needs its image under {keys[0]!r}, got {reprlib.repr(part)}"
        raise InvalidRequestError("messages", problem)
    if detail not in (None, "auto", "high"):
        raise InvalidRequestError(
            "messages",
            f"an image's detail must be 'auto' or 'high', got {reprlib.repr(detail)}; "
            "mm_processor_kwargs sets the resolution",
        )
    return image

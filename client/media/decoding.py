"""Opens an image, checks its size before any pixel is decoded, and makes it upright 8-bit RGB."""

import io
import reprlib
from typing import TYPE_CHECKING, Any

import numpy as np

from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.media import FIELD

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_CHANNELS = ((1,), (2,), (3,), (4,))


def to_rgb(given: Any, most_pixels: int) -> "Image":
    """given: a file's bytes, a PIL image or an array. It is left as it is."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        problem = "images need pillow; install it with: pip install 'hotloop[images]'"
        raise InvalidRequestError(FIELD, problem) from None
    try:
        if isinstance(given, bytes):
            given = Image.open(io.BytesIO(given), formats=FORMATS)
        elif isinstance(given, np.ndarray) and _is_picture(given):
            given = Image.fromarray(given[..., 0] if given.shape[2:] == (1,) else given)
        if not isinstance(given, Image.Image):
            is_array = isinstance(given, np.ndarray)
            got = f"{given.dtype} {list(given.shape)}" if is_array else reprlib.repr(given)
            problem = (
                "an image must be a PIL image, a uint8 array [height, width, channels], a file's "
                f"bytes or a URL, got {got}"
            )
        elif not 0 < given.width * given.height <= most_pixels:
            problem = (
                f"an image has {given.width}x{given.height} pixels; "
                f"it may have from 1 to max_image_pixels={most_pixels}"
            )
        else:
            return _flatten(ImageOps.exif_transpose(given))
    except Image.UnidentifiedImageError:
        problem = f"an image is in none of the formats {', '.join(FORMATS)}"
    except Image.DecompressionBombError as error:
        problem = f"an image has too many pixels (see max_image_pixels): {error}"
    except Exception as error:  # each decoder has errors of its own
        problem = f"an image cannot be decoded: {type(error).__name__}: {error}"
    raise InvalidRequestError(FIELD, problem)


def _is_picture(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and (array.ndim == 2 or array.shape[2:] in _CHANNELS)


def _flatten(image: "Image") -> "Image":
    """What is transparent becomes white."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16-bit greys, which `convert` would clip at 255
        values = np.asarray(image)
        is_wide = image.mode != "I" or values.max() > 255
        grey = (values.clip(0, 65535) >> 8 * is_wide).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")

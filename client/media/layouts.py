"""How each family resizes and cuts an image, to the same pixels as transformers' processors."""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import msgspec

from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.media import MediaSpec

if TYPE_CHECKING:
    from PIL.Image import Image

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31)]
Number = Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]
Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e4)]
# Not fixed tuples: in a union with a bounded number, those crash msgspec 0.23.
Means = Number | Annotated[tuple[Number, ...], msgspec.Meta(min_length=3, max_length=3)]
Deviations = Factor | Annotated[tuple[Factor, ...], msgspec.Meta(min_length=3, max_length=3)]
Resampling = Literal[0, 1, 2, 3, 4, 5]
Size = tuple[int, int]
"""Width and height, as pillow has them."""

_LONGEST_EDGE = 4096
_AROUND = "<fake_token_around_image>"


class Cutting(NamedTuple):
    """What becomes of one image. Planning it touches no pixels."""

    sizes: list[Size]
    """It is resized to each of these in turn."""
    rows: int
    """Of the encoder's output, for all pieces."""
    tiles: Size = (0, 0)


class Layout(msgspec.Struct, kw_only=True):
    """The settings of preprocessor_config.json, each of which `mm_processor_kwargs` may replace."""

    do_resize: bool = True
    resample: Resampling = 3
    do_rescale: bool = True
    rescale_factor: Factor = 1 / 255
    do_normalize: bool = True
    image_mean: Means = 0.5
    image_std: Deviations = 0.5

    @classmethod
    def respell(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """One source's settings, such that they replace those of an earlier source."""
        return settings

    def affine(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Each channel's scale and shift."""
        given = (self.image_mean, self.image_std) if self.do_normalize else (0.0, 1.0)
        means, stds = (x if isinstance(x, tuple) else (x,) * 3 for x in given)
        factor = self.rescale_factor if self.do_rescale else 1.0
        shifts = (-mean / std for mean, std in zip(means, stds, strict=True))
        return tuple(factor / std for std in stds), tuple(shifts)

    def plan(self, size: Size, spec: MediaSpec) -> Cutting:
        raise NotImplementedError

    def pieces(self, image: "Image", cutting: Cutting, spec: MediaSpec) -> Iterator["Image"]:
        for size in cutting.sizes:
            image = image.resize(size, self.resample)
        columns, rows = cutting.tiles
        side = spec.shape[0]
        for y in range(0, rows * side, side or 1):
            for x in range(0, columns * side, side):
                yield image.crop((x, y, x + side, y + side))
        yield image.resize((side, side), self.resample) if rows else image

    def tokens(
        self, cutting: Cutting, spec: MediaSpec, encode: Callable[[str], list[int]]
    ) -> list[int]:
        """What takes the place of the image's one placeholder."""
        assert spec.token_id is not None
        return [spec.token_id] * cutting.rows


class _Edge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: Count


class Tiled(Layout, kw_only=True):
    """Idefics3: square tiles, row by row, and then the whole image as one more."""

    resample: Resampling = 1
    do_image_splitting: bool = True
    size: _Edge = _Edge(4 * 364)
    max_image_size: _Edge | None = None

    def plan(self, size: Size, spec: MediaSpec) -> Cutting:
        side, sizes = spec.shape[0], []
        if self.max_image_size and self.max_image_size.longest_edge != side:
            problem = f"max_image_size must be this model's tile of {side} pixels"
            raise InvalidRequestError("mm_processor_kwargs", problem)
        if self.do_resize:
            size = _scaled(size, self.size.longest_edge, lambda other: other + other % 2)
            if max(size) > _LONGEST_EDGE:
                size = _scaled(size, _LONGEST_EDGE, lambda other: other)
            sizes.append(size)
        if self.do_image_splitting:
            size = _scaled(
                size, -(-max(size) // side) * side, lambda n: -(-max(n, 1) // side) * side
            )
        if not self.do_image_splitting or max(size) == side:
            return Cutting([*sizes, (side, side)], spec.most_rows)
        columns, rows = size[0] // side, size[1] // side
        return Cutting([*sizes, size], (columns * rows + 1) * spec.most_rows, (columns, rows))

    def tokens(
        self, cutting: Cutting, spec: MediaSpec, encode: Callable[[str], list[int]]
    ) -> list[int]:
        assert spec.token_id is not None
        (columns, rows), tile = cutting.tiles, [spec.token_id] * spec.most_rows
        tokens = []
        for row in range(rows):
            for column in range(columns):
                newline = "\n" * (row > 0 and not column)
                tokens += encode(f"{newline}{_AROUND}<row_{row + 1}_col_{column + 1}>") + tile
        gap = "\n\n" if rows else ""
        return tokens + encode(f"{gap}{_AROUND}<global-img>") + tile + encode(_AROUND)


def _scaled(size: Size, longest: int, rounded: Callable[[int], int]) -> Size:
    """In the reference's own order of operations, since it decides how halves are rounded."""
    aspect = size[0] / size[1]
    if aspect >= 1:
        return longest, max(rounded(int(longest / aspect)), 1)
    return max(rounded(int(longest * aspect)), 1), longest


class Whole(Layout, kw_only=True):
    """Qwen2.5-VL: one piece, of whole cells and about the same shape, within a range of areas."""

    image_mean: Means = (0.48145466, 0.4578275, 0.40821073)
    image_std: Deviations = (0.26862954, 0.26130258, 0.27577711)
    min_pixels: Count = 56 * 56
    max_pixels: Count = 28 * 28 * 1280

    def __post_init__(self) -> None:
        if self.min_pixels > self.max_pixels:
            raise ValueError(f"min_pixels={self.min_pixels} is above max_pixels={self.max_pixels}")

    @classmethod
    def respell(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(size := settings.get("size"), dict):
            return settings
        names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
        named = {
            str(names.get(key, key)): value for key, value in size.items() if value is not None
        }
        return named | {key: value for key, value in settings.items() if key != "size"}

    def plan(self, size: Size, spec: MediaSpec) -> Cutting:
        cell, area = spec.cell, size[0] * size[1]
        if not self.do_resize:
            return Cutting([], area // cell**2)
        cells = [round(n / cell) for n in size]
        if math.prod(cells) * cell**2 > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            cells = [max(1, math.floor(n / shrink / cell)) for n in size]
        elif math.prod(cells) * cell**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            cells = [math.ceil(n * grow / cell) for n in size]
        return Cutting([(cells[0] * cell, cells[1] * cell)], math.prod(cells))


LAYOUTS: dict[str, type[Layout]] = {"idefics3": Tiled, "qwen2_5_vl": Whole}
"""By `model_type`."""

"""How pixels that are not 8-bit RGB are brought to that. A model keeps the format that it was trained with."""

from dataclasses import dataclass

from fastdet.errors import FastdetError

FULL_16_BITS = (0, 0xFFFF)


@dataclass(frozen=True)
class PixelFormat:
    """The rules for reading a model's images.

    Attributes:
        range: the values of a 16- or 32-bit image that become 0 and 255. None takes each image's own.
        fourth_band_is_alpha: take a TIFF's fourth band for alpha unless the file says that it is none.
    """

    range: tuple[int, int] | None = None
    fourth_band_is_alpha: bool = False

    def __post_init__(self) -> None:
        if self.range is not None:
            if len(self.range) != 2 or not -(2**32) < self.range[0] < self.range[1] < 2**32:
                raise FastdetError(f"A pixel range must be a lower and a higher number, got {self.range}")
            object.__setattr__(self, "range", tuple(map(int, self.range)))


DEFAULT_PIXEL_FORMAT = PixelFormat()

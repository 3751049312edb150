"""Text in any script, from matplotlib's own font and those of the machine. matplotlib also shapes and orders it."""

import re
import threading
import unicodedata
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray

_USUAL_FAMILY = "DejaVu Sans"  # comes with matplotlib
_UNUSUAL_STYLE = re.compile("bold|black|heavy|italic|oblique|light|thin|mono|serif", re.IGNORECASE)
_UNUSABLE = re.compile("last.?resort|color.?emoji", re.IGNORECASE)  # all boxes; no outlines
_RENDERING = threading.Lock()  # a font holds the text that it is drawing


@lru_cache(maxsize=4096)
def fonts_for(text: str) -> tuple[str, ...] | None:
    """The font files that together have all of the text's letters, or None if this machine has no such fonts."""
    fonts = [_usual_font()]
    for letter in dict.fromkeys(text):
        is_invisible = unicodedata.category(letter) == "Cf"  # such as the joiners of Persian
        if not is_invisible and not any(_has(font, letter) for font in fonts):
            if (found := _font_with(letter)) is None:
                return None
            fonts.append(found)
    return tuple(fonts)


def render(text: str, fonts: tuple[str, ...], size: int) -> NDArray[np.uint8]:
    """The text's ink `[H, W]`, 0 to 255, with letters of `size` pixels."""
    from matplotlib.font_manager import get_font

    with _RENDERING:
        font = get_font(fonts)
        font.set_size(size, 72)
        font.set_text(text)
        font.draw_glyphs_to_bitmap()
        return np.array(font.get_image())


@cache
def _usual_font() -> str:
    from matplotlib.font_manager import FontProperties, findfont

    return str(findfont(FontProperties(family=_USUAL_FAMILY, style="normal", weight="normal")))


@cache
def _system_fonts() -> list[str]:
    """Plain ones first. Searched afresh, as matplotlib's stored list never learns of a font installed later."""
    from matplotlib.font_manager import findSystemFonts

    fonts = [font for font in findSystemFonts() if not _UNUSABLE.search(font)]
    return sorted(fonts, key=lambda font: (bool(_UNUSUAL_STYLE.search(font)), font))


@cache
def _font_with(letter: str) -> str | None:
    return next((font for font in _system_fonts() if _has(font, letter)), None)


def _has(font: str, letter: str) -> bool:
    from matplotlib.font_manager import get_font

    with suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps
        return bool(get_font(font).get_char_index(ord(letter)))
    return False

"""The box around a shape."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]

NO_AREA = "is a kind of shape without an area"


def around_points(values: Sequence[float]) -> Box:
    """From `x, y, x, y, ...`."""
    if not values or len(values) % 2 or math.isnan(sum(values)):
        raise ValueError("a shape has a coordinate that is missing or not a usable number")
    return min(values[0::2]), min(values[1::2]), max(values[0::2]), max(values[1::2])


def around_turned(box: Sequence[float], degrees: float, *, ellipse: bool = False) -> Box:
    """From a box, or the ellipse within it, that is turned about its centre. An inverted one stays so."""
    x1, y1, x2, y2 = box
    if not math.isfinite(degrees):
        raise ValueError("a rotation is not a usable number")
    if not degrees or x2 < x1 or y2 < y1:
        return x1, y1, x2, y2
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    spans = ((x2 - x1) * cos, (y2 - y1) * sin), ((x2 - x1) * sin, (y2 - y1) * cos)
    width, height = (math.hypot(*span) if ellipse else sum(span) for span in spans)
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2

"""The arithmetic that the kernels share. A box is a tuple of four tensors of any one shape."""

import triton.language as tl

from fastdet.ops.core import geometry
from fastdet.ops.core.triton.launch import device_function
from fastdet.ops.core.triton.strides import Strided, locate_rows

MAX_LOG_SCALE = tl.constexpr(geometry.MAX_LOG_SCALE)
MIN_SIZE_RATIO = tl.constexpr(geometry.MIN_SIZE_RATIO)


@device_function
def load_box(first: tl.tensor, mask: tl.tensor, step: tl.tensor = 1) -> tl.tuple:
    """The four numbers, `step` apart, that start at each pointer, or zeros."""
    return (
        tl.load(first, mask, 0.0),
        tl.load(first + step, mask, 0.0),
        tl.load(first + 2 * step, mask, 0.0),
        tl.load(first + 3 * step, mask, 0.0),
    )


@device_function
def split_columns(values: tl.tensor) -> tl.tuple:
    """A block that holds four numbers for each row, as four vectors."""
    even, odd = tl.split(tl.reshape(values, (values.numel // 4, 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@device_function
def join_columns(box: tl.tuple) -> tl.tensor:
    """The reverse, as `[N,4]`."""
    return tl.reshape(tl.join(tl.join(box[0], box[2]), tl.join(box[1], box[3])), (box[0].numel, 4))


@device_function
def load_rows(array: tl.tensor, rows: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """A vector of rows of an `[N,4]` array, each in one wide load. Masked rows hold no particular value."""
    values = tl.load(array + rows.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :], mask[:, None]).to(dtype)
    return split_columns(values)


@device_function
def load_strided_rows(
    array: Strided, image: tl.tensor, row: tl.tensor, rows: tl.tensor, mask: tl.tensor, dtype: tl.constexpr
) -> tl.tuple:
    """As `load_rows`, from a `[B,rows,4]` array in any layout."""
    if len(array) == 1:
        return load_rows(array[0], image * rows + row, mask, dtype)
    else:
        first, step = locate_rows(array, image, row, rows, 4)
        box = load_box(first, mask, step)
        return box[0].to(dtype), box[1].to(dtype), box[2].to(dtype), box[3].to(dtype)


@device_function
def store_rows(array: tl.tensor, rows: tl.tensor, box: tl.tuple, mask: tl.tensor) -> None:
    tl.store(array + rows.to(tl.int64)[:, None] * 4 + tl.arange(0, 4)[None, :], join_columns(box), mask[:, None])


@device_function
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """IEEE division. Triton's `/` is approximate in float32."""
    return tl.div_rn(dividend, divisor) if dividend.dtype == tl.float32 else dividend / divisor


@device_function
def clamp(value: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    """NaN passes through, as in `torch.clamp`."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@device_function
def nan_unless_finite(box: tl.tuple) -> tl.tensor:
    return ((box[0] - box[0]) + (box[1] - box[1])) + ((box[2] - box[2]) + (box[3] - box[3]))


@device_function
def finite_area(box: tl.tuple) -> tl.tensor:
    return tl.maximum(box[2] - box[0], 0.0) * tl.maximum(box[3] - box[1], 0.0)


@device_function
def area(box: tl.tuple) -> tl.tensor:
    """NaN for a box that is not finite, which makes every IoU with it 0."""
    return finite_area(box) + nan_unless_finite(box)


@device_function
def intersection_area(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """The intersection if that is above 0, else anything that is not. Clamping one side is enough for that."""
    width = tl.maximum(tl.minimum(a[2], b[2]) - tl.maximum(a[0], b[0]), 0.0)
    return width * (tl.minimum(a[3], b[3]) - tl.maximum(a[1], b[1]))


@device_function
def iou(a: tl.tuple, area_a: tl.tensor, b: tl.tuple, area_b: tl.tensor) -> tl.tensor:
    intersection = intersection_area(a, b)
    union = (area_a + area_b) - intersection
    overlap = (intersection > 0) & (union > 0)
    # Most pairs are disjoint, and a dividend of 0 would send the GPU down its slow path for division.
    return tl.where(overlap, divide(tl.where(overlap, intersection, 1.0), union), 0.0)


@device_function
def ios(a: tl.tuple, area_a: tl.tensor, b: tl.tuple, area_b: tl.tensor) -> tl.tensor:
    """The intersection over the smaller area, or 0 unless both areas are finite."""
    intersection = intersection_area(a, b)
    overlap = (intersection > 0) & ((area_a - area_a) + (area_b - area_b) == 0)
    return tl.where(overlap, divide(tl.where(overlap, intersection, 1.0), tl.minimum(area_a, area_b)), 0.0)


@device_function
def corners(box: tl.tuple) -> tl.tuple:
    half_width, half_height = box[2] * 0.5, box[3] * 0.5
    return box[0] - half_width, box[1] - half_height, box[0] + half_width, box[1] + half_height


@device_function
def is_object(box: tl.tuple, label: tl.tensor) -> tl.tensor:
    """Whether a truth counts: it is not padding, empty, inverted or non-finite."""
    return (label >= 0) & (box[2] > box[0]) & (box[3] > box[1]) & (nan_unless_finite(box) == 0)


@device_function
def has_bad_label(labels: tl.tensor, count: tl.tensor, classes: tl.tensor, block: tl.constexpr) -> tl.tensor:
    bad = tl.full((block,), 0, tl.int32)
    start = 0
    while start < count:
        index = start + tl.arange(0, block)
        label = tl.load(labels + index, index < count, -1)
        bad |= ((label < -1) | (label >= classes)).to(tl.int32)
        start += block
    return tl.max(bad, 0) != 0


@device_function
def _encode_axis(low: tl.tensor, high: tl.tensor, centre: tl.tensor, size: tl.tensor, variances: tl.tuple) -> tl.tuple:
    smallest = tl.full((), MIN_SIZE_RATIO, size.dtype)
    ratio = divide(high - low, size)
    return (
        divide((low + high) * 0.5 - centre, tl.full((), variances[0], size.dtype) * size),
        divide(tl.log(tl.where(ratio < smallest, smallest, ratio)), tl.full((), variances[1], size.dtype)),
    )


@device_function
def encode(box: tl.tuple, prior: tl.tuple, variances: tl.tuple) -> tl.tuple:
    x, width = _encode_axis(box[0], box[2], prior[0], prior[2], variances)
    y, height = _encode_axis(box[1], box[3], prior[1], prior[3], variances)
    return x, y, width, height


@device_function
def decode(offsets: tl.tuple, prior: tl.tuple, variances: tl.tuple) -> tl.tuple:
    centre_variance = tl.full((), variances[0], prior[0].dtype)
    size_variance = tl.full((), variances[1], prior[0].dtype)
    cap = tl.full((), MAX_LOG_SCALE, prior[0].dtype)
    log_width, log_height = offsets[2] * size_variance, offsets[3] * size_variance
    x = prior[0] + offsets[0] * centre_variance * prior[2]
    y = prior[1] + offsets[1] * centre_variance * prior[3]
    width = prior[2] * tl.exp(tl.where(log_width > cap, cap, log_width))
    height = prior[3] * tl.exp(tl.where(log_height > cap, cap, log_height))
    return corners((x, y, width, height))

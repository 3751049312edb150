"""Sizes, and the tiles that an image is cut into."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.errors import FastdetError
from fastdet.framing import Framing, parse_size
from fastdet.prediction.merging import Merging, merge, place


@pytest.mark.parametrize("value", ["640x384", "640X384", " 640 x 384 ", (640, 384), [np.int64(640), 384]])
def test_a_size_is_a_width_and_a_height(value):
    assert parse_size("input_size", value) == (640, 384)


@pytest.mark.parametrize("value", [0, -5, 4097, "", "big", "640x", "1x2x3", 1.5, (640, 0), None])
def test_an_impossible_size_is_named(value):
    with pytest.raises(FastdetError, match=r"input_size must be .* 640x384, from 1 to 4,096"):
        parse_size("input_size", value)


def windows(framing, *size):
    return [tile.window for tile in framing.tiles(*size)]


def test_whole_images():
    assert windows(Framing((100, 100)), 400, 100) == [(0, 0, 400, 100)]
    assert windows(Framing((100, 50), keep_aspect=True), 400, 100) == [(0, 0, 400, 200)]
    assert windows(Framing((100, 50), keep_aspect=True), 100, 100) == [(0, 0, 200, 100)]


def test_tiles_are_spread_evenly_and_end_with_the_whole_image():
    framing = Framing((100, 100), tile=(400, 400))
    expected = [(0, 0, 400, 400), (300, 0, 700, 400), (600, 0, 1000, 400), (0, 0, 1000, 1000)]
    assert windows(framing, 1000, 400) == expected
    assert windows(framing, 200, 100) == [(0, 0, 400, 400)]  # objects keep their scale


def test_the_tiles_grow_with_the_area():
    framing = Framing((300, 300), tile=(400, 400))
    sides = [right - left for left, _, right, _ in windows(framing, 10_000, 10_000)]
    assert [sides.count(side) for side in (400, 1200, 3600, 10_000)] == [33**2, 11**2, 4**2, 1]
    assert len(sides) == 33**2 + 11**2 + 4**2 + 1


def test_one_number_gives_a_tile_of_the_inputs_shape():
    framing = Framing((640, 320))
    assert framing.with_tiles(1000).tile == framing.with_tiles("1000").tile == (1000, 500)
    assert framing.with_tiles("500x500").tile == (500, 500)
    assert framing.with_tiles(1000).with_tiles(0) == framing == framing.with_tiles(None)
    with pytest.raises(FastdetError, match="tile_overlap"):
        framing.with_tiles(1000, 1.0)


@settings(max_examples=100)
@given(
    size=st.tuples(st.integers(50, 3000), st.integers(50, 3000)),
    tile=st.tuples(st.integers(200, 900), st.integers(200, 900)),
    overlap=st.floats(0.2, 0.6),
    seed=st.integers(0, 1000),
)
def test_an_object_of_any_size_and_place_is_found_once(size, tile, overlap, seed):
    """By a detector that reports whatever it sees of each object, a little off."""
    rng = np.random.default_rng(seed)
    extents = np.exp(rng.uniform(np.log(20), np.log(size), (40, 2)))
    starts = rng.random((40, 2)) * (size - extents)
    truths = np.hstack([starts, starts + extents])
    parts = []
    for own in Framing((256, 256), tile=tile, overlap=overlap).tiles(*size):
        start, end = np.reshape(own.window, (2, 2))
        boxes = ((truths + rng.uniform(-0.5, 0.5, (40, 4)) - np.tile(start, 2)) / np.tile(end - start, 2)).clip(0, 1)
        seen = np.flatnonzero((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
        parts.append(place({"boxes": boxes[seen], "scores": rng.random(len(seen)), "labels": seen}, own, size))
    found = merge(parts, Merging(0.45))
    assert sorted(found["labels"].tolist()) == list(range(40))
    np.testing.assert_allclose(found["boxes"], truths[found["labels"]], atol=0.51)

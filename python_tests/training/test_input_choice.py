"""What the default recipe makes of a set's boxes and the time."""

import math

import pytest

from fastdet.framing import Framing
from fastdet.training.input_choice import choose_framing
from fastdet.training.settings import Settings
from python_tests.data.splits import split_of


def choice(width, height, side, pixels=math.inf, **settings):
    images = split_of([(width, height, [[0, 0, side, side]])] * 4)
    return choose_framing(Settings(**{"model": "ssd300"} | settings), images, pixels)


def test_small_objects_in_large_images_get_tiles_that_show_them_well():
    framing = choice(4000, 3000, 48)
    assert framing.tile == (2 * framing.size[0], 2 * framing.size[1])
    assert framing.overlap * framing.tile[0] > 48


def test_tiny_objects_are_not_enlarged():
    assert (framing := choice(4000, 3000, 10)).tile == framing.size
    assert choice(400, 400, 5) == Framing((384, 384))


def test_large_objects_get_whole_images_and_fewer_pixels_when_time_is_short():
    assert choice(4000, 4000, 2000) == Framing((320, 320))
    assert choice(4000, 4000, 2000, 200**2) == Framing((192, 192))
    assert choice(4000, 4000, 2000, 200**2, model="yolov1") == Framing((224, 224))


@pytest.mark.parametrize("flip", [1, -1])
def test_wide_and_tall_images_keep_their_shape(flip):
    assert choice(*(2000, 500)[::flip], 300) == Framing((640, 160)[::flip], keep_aspect=True)


def test_options_override_the_recipe():
    assert choice(4000, 3000, 48, tile=0).tile is None
    assert choice(500, 500, 200, tile="400x300", tile_overlap=0.5) == Framing((288, 224), False, (400, 300), 0.5)
    assert not choice(2000, 500, 300, keep_aspect=False).keep_aspect
    assert choice(4000, 3000, 48, Framing((300, 300))).tile == (600, 600)


def test_the_papers_recipe_stretches_whole_images():
    assert choice(4000, 1000, 20, Framing((300, 300)), recipe="paper") == Framing((300, 300))


def test_a_set_without_objects():
    assert choose_framing(Settings(model="ssd300"), split_of([(900, 900, [])]), math.inf) == Framing((320, 320))

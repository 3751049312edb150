import numpy as np
import pytest

from fastdet.data import read_image
from fastdet.drawing import class_colour, draw_boxes, save_picture, tile
from fastdet.errors import FastdetError


def test_each_box_has_its_class_colour_and_the_image_is_untouched():
    image = np.zeros((100, 200, 3), dtype=np.uint8)
    picture = draw_boxes(image, [[10, 30, 60, 90], [120, 30, 200, 100]], [0, 1], ["a", "Äpfel 猫"], [0.9, 0.5])
    assert (tuple(picture[60, 10]), tuple(picture[60, 199])) == (class_colour(0), class_colour(1))
    assert not picture[60, 20:50].any()
    assert not image.any()


def test_a_caption_at_the_corner_stays_in_the_picture():
    picture = draw_boxes(np.zeros((100, 200, 3), dtype=np.uint8), [[195, 0, 200, 5]], [0], ["a long class name"])
    assert (picture[1, 130:190] == class_colour(0)).all()


def test_eighty_classes_have_eighty_colours():
    assert len({class_colour(label) for label in range(80)}) == 80


def test_a_sheet_is_filled_by_rows_and_saved_in_rgb(tmp_path):
    pictures = [np.full((2, 3, 3), (value, 0, 0), dtype=np.uint8) for value in (10, 20, 30)]
    save_picture(tile(pictures, columns=2, gap=1), tmp_path / "sheet.png")
    assert read_image(tmp_path / "sheet.png")[::3, ::4, 0].tolist() == [[10, 20], [30, 255]]


@pytest.mark.parametrize(("name", "width"), [("a.txt", 1), ("a.webp", 20_000), ("missing/a.png", 1)])
def test_a_picture_that_cannot_be_written_is_named(tmp_path, name, width):
    with pytest.raises(FastdetError, match=f"Cannot write .*{name}"):
        save_picture(np.zeros((1, width, 3), dtype=np.uint8), tmp_path / name)

import itertools
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.data import read_image
from fastdet.data.own_files import is_own
from fastdet.drawing import class_colour, draw_boxes, save_picture, text, tile
from fastdet.drawing.placement import place_captions
from fastdet.errors import FastdetError


def test_each_box_has_its_class_colour_and_the_image_is_untouched():
    image = np.zeros((100, 200, 3), dtype=np.uint8)
    picture = draw_boxes(image, [[10, 30, 60, 90], [120, 30, 200, 100]], [0, 1], ["a", "Äpfel 猫"], [0.9, 0.5])
    assert (tuple(picture[60, 10]), tuple(picture[60, 199])) == (class_colour(0), class_colour(1))
    assert not picture[60, 20:50].any()
    assert not image.any()


def test_a_caption_at_the_corner_stays_in_the_picture():
    picture = draw_boxes(np.zeros((100, 200, 3), dtype=np.uint8), [[195, 0, 200, 5]], [0], ["a long class name"])
    assert (picture[5, 130:200] == class_colour(0)).all()  # below the box, which it would hide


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


def overlap(a, b):
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.integers(0, 120)] * 2, *[st.integers(1, 80)] * 2), min_size=2, max_size=30))
def test_captions_hide_little_of_any_box_and_none_of_each_other(shapes):
    boxes = [(x, y, x + width, y + height) for x, y, width, height in shapes]
    places = place_captions(np.float32(boxes), np.zeros(len(boxes), int), [(40, 12)] * len(boxes), (200, 200))
    captions = [(x, y, x + 40, y + 12) for x, y in places.values()]
    assert captions
    assert all(overlap(own, (0, 0, 200, 200)) == 40 * 12 for own in captions)
    assert not any(overlap(*pair) for pair in itertools.combinations(captions, 2))
    if len(captions) > 1:  # a class's only caption may be forced
        assert all(sum(overlap(box, own) for own in captions) <= 0.1501 * overlap(box, box) for box in boxes)


def test_a_solid_crowd_keeps_one_caption_per_class_and_a_sparse_one_all():
    def placed(step):
        boxes = np.float32([(x, y, x + 20, y + 20) for x in range(0, 600, step) for y in range(0, 600, step)])
        return place_captions(boxes, np.arange(len(boxes)) % 3, [(50, 15)] * len(boxes), (600, 600))

    assert sorted(index % 3 for index in placed(20)) == [0, 1, 2]
    assert len(placed(100)) == 36


def test_small_objects_in_a_large_image_get_thin_lines_and_small_captions():
    picture = draw_boxes(np.zeros((3000, 3000, 3), np.uint8), [[1000, 1000, 1030, 1030]], [0], ["car"])
    assert picture[1015, :, 1].nonzero()[0].tolist() == [1000, 1029]
    assert picture[:, 1001, 1].nonzero()[0][0] == 1000 - 15


def test_a_machines_fonts_fill_in_and_a_name_without_one_becomes_its_number(monkeypatch, capsys):
    stix = str(Path(matplotlib.get_data_path(), "fonts/ttf/STIXGeneral.ttf"))
    monkeypatch.setattr(text, "_system_fonts", lambda: [__file__, stix])
    assert text.fonts_for("Ωж \N{MATHEMATICAL SCRIPT CAPITAL A}")[1:] == (stix,)

    def drawn(name):
        return draw_boxes(np.zeros((60, 120, 3), np.uint8), [[0, 30, 9, 40]], [0], [name])

    assert np.array_equal(drawn("\U000f0000"), drawn("class 0"))
    assert np.array_equal(drawn("\U000f0000"), drawn("class\n0"))
    assert capsys.readouterr().err.count("no font has its letters") == 1


def test_arabic_is_joined_and_hebrew_runs_from_the_right():
    def ink(name):
        return text.render(name, text.fonts_for(name), 24)

    if matplotlib.__version_info__ >= (3, 11):
        tall_first = ink("\u05dc\u05d1\u05d1")
        assert tall_first[2].argmax() > tall_first.shape[1] / 2
        assert np.array_equal(ink("\u0628\u0628"), ink("\ufe91\ufe90"))  # the initial and final forms
    assert ink("$a^2$").shape[1] > ink("a^2").shape[1]  # no formula


@pytest.mark.parametrize("name", ["a.png", "é.png"])
def test_a_large_picture_is_saved_as_a_small_one_is(tmp_path, monkeypatch, name):
    monkeypatch.setattr("fastdet.drawing.pictures._LARGE_BYTES", 0)
    picture = np.random.default_rng(0).integers(0, 256, (600, 5, 3), dtype=np.uint8)
    save_picture(picture.copy(), tmp_path / name, consume=True)
    assert np.array_equal(read_image(tmp_path / name), picture)
    assert is_own(tmp_path / name)

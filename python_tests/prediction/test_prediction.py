import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from fastdet.data import read_image
from fastdet.drawing import draw_boxes
from fastdet.errors import FastdetError
from python_tests.colour_detector import GREEN, RED, save, save_video, scene

IMAGE = scene((0, 1, RED), (1, 3, (0, 220, 0)), (3, 2, (180, 0, 0)))


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]),
        (-1, [2]),
        (torch.tensor(0), [0]),
        (torch.tensor([1]), [1]),
        (slice(1, None), [1, 2]),
        (slice(None, None, -1), [2, 1, 0]),
        ([2, 0], [2, 0]),
        ([], []),
        ([True, False, True], [0, 2]),
        (np.array([False, True, False]), [1]),
        (torch.tensor([False, False, False]), []),
    ],
)
def test_indexing_keeps_the_columns_together(predictor, index, rows):
    found = predictor(IMAGE)
    part = found[index]
    assert (len(found), len(part), part.size) == (3, len(rows), (160, 80))
    assert part.names == [["red", "green", "red"][row] for row in rows]
    for name in ("boxes", "scores", "labels"):
        assert torch.equal(getattr(part, name), getattr(found, name)[rows])


def test_iterating_and_bad_indices(predictor):
    found = pickle.loads(pickle.dumps(predictor(IMAGE)))
    assert [one.names for one in found] == [["red"], ["green"], ["red"]]
    assert not predictor(scene())
    for index in (3, [True, False]):
        with pytest.raises(IndexError):
            found[index]
    with pytest.raises(TypeError, match=r"prediction\.boxes"):
        found["boxes"]


@pytest.mark.parametrize("captions", [True, False])
def test_it_draws_on_its_file_or_on_any_form_of_its_image(predictor, tmp_path, captions):
    found, image = predictor(save(IMAGE, tmp_path / "a.png")), IMAGE.copy()
    expected = draw_boxes(image, found.boxes, found.labels, predictor.classes, found.scores, captions=captions)
    for source in (None, image, Image.fromarray(image), torch.from_numpy(image).permute(2, 0, 1), tmp_path / "a.png"):
        assert np.array_equal(found.draw(source, captions=captions), expected)
    found.save(tmp_path / "drawn.png", image, captions=captions)
    assert np.array_equal(read_image(tmp_path / "drawn.png"), expected)
    assert np.array_equal(image, IMAGE)


def test_it_draws_on_no_other_image_and_never_over_its_own(predictor, tmp_path):
    found = predictor(file := save(IMAGE, tmp_path / "a.png"))
    with pytest.raises(FastdetError, match="is 80x80, but the boxes are for 160x80"):
        found.draw(IMAGE[:, :80])
    with pytest.raises(FastdetError, match="would be written over"):
        found.save(tmp_path / "." / file.name)
    with pytest.raises(FastdetError, match="give it the image"):
        predictor(IMAGE).draw()
    ((frame, found),) = predictor.stream_with_frames(save_video([scene((1, 1, GREEN))], tmp_path / "clip.mp4"))
    with pytest.raises(FastdetError, match="stream_with_frames"):
        found.draw()
    assert not np.array_equal(found.draw(frame), frame.read())

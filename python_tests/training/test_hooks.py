"""Patience, callbacks, TensorBoard, augmentation functions and subsets of the classes."""

import itertools

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fastdet
from fastdet.errors import FastdetError
from fastdet.models import load_model
from fastdet.training import hooks, loop
from fastdet.training.validation import Validation
from python_tests.training.small import STEPS_PER_EPOCH


def test_patience_stops_a_run_and_more_of_it_extends_that(train, monkeypatch):
    scores = itertools.chain([0.1, 0.3, 0.2], itertools.repeat(0.25))
    monkeypatch.setattr(loop.Loop, "_validate", lambda _: Validation(1.0, next(scores), 0.5))
    result = train(epochs=50, patience=3)
    assert (len(result.history), result.best_epoch) == (5, 2)
    assert len(train(resume=True).history) == 5
    assert len(train(resume=True, patience=4).history) == 6


def test_the_callback_gets_each_row_and_its_error_loses_nothing(train):
    rows = []

    def note(row):
        rows.append(row)
        if row.epoch == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train(epochs=3, on_epoch=note)
    assert train(resume=True, on_epoch=note).history == rows
    assert [row.epoch for row in rows] == [1, 2, 3]


def test_tensorboard_shows_the_log_and_nothing_of_a_replaced_run(train, run):
    train(epochs=3, tensorboard=True)
    history = train(epochs=2, tensorboard=True, overwrite=True, seed=1).history
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    for name in ("train_loss", "ap"):
        expected = [(row.epoch, pytest.approx(getattr(row, name))) for row in history]
        assert [(event.step, event.value) for event in events.Scalars(name)] == expected


def test_a_missing_tensorboard_is_named_at_once(train, run, monkeypatch):
    monkeypatch.setattr(hooks, "find_spec", lambda _: None)
    with pytest.raises(FastdetError, match="pip install tensorboard"):
        train(tensorboard=True)
    assert not (run / "settings.json").exists()


def test_an_augmentation_function_sees_every_sample_and_is_needed_to_resume(train):
    shapes = []

    def upside_down(image, boxes, labels, rng):
        shapes.append(image.shape)
        return image[::-1], [[x1, 64 - y2, x2, 64 - y1] for x1, y1, x2, y2 in boxes], labels

    train(epochs=1, augmentation=upside_down)
    assert shapes == [(64, 64, 3)] * 4 * STEPS_PER_EPOCH
    with pytest.raises(FastdetError, match="again to resume"):
        train(resume=True, epochs=2)
    assert len(train(resume=True, epochs=2, augmentation=upside_down).history) == 2


def test_a_functions_wrong_result_does_not_pass_for_a_bad_image(train):
    with pytest.raises(ValueError, match=r"must return a uint8 image .* got float64 \[64, 64, 3\]"):
        train(epochs=1, augmentation=lambda image, boxes, labels, rng: (image / 255, boxes, labels))


@pytest.mark.parametrize("classes", ["Red", ["red"]])
def test_a_subset_of_the_classes_trains_resumes_and_is_scored(train, run, squares, classes):
    train(epochs=1, classes=classes)
    train(epochs=2, resume=True)
    assert [name.lower() for name in load_model(run).classes] == ["red"]
    assert 0 <= fastdet.evaluate(run, squares).ap <= 1


def test_a_slip_in_a_class_name_drops_no_objects(train):
    with pytest.raises(FastdetError, match=r"\['green'\], which are not among \['red', 'gren'\]"):
        train(classes="red, gren")


def test_a_tiled_run_validates_as_it_is_scored_and_resumes(train, run, squares):
    train(epochs=1, tile=48, precision="float32")
    result = train(epochs=2, resume=True, tile="48")
    assert load_model(run).framing.tile == (48, 48)
    assert fastdet.evaluate(run, squares, precision="float32").ap50 == pytest.approx(result.ap50, abs=1e-6)


def test_the_same_options_resume_a_run_whose_tile_has_two_sides(train):
    train(epochs=1, tile="48x48")
    assert len(train(epochs=2, tile="48x48", resume=True).history) == 2

"""Training further on a set without a `val` split never validates on an image that the model has learnt from."""

import shutil

import pytest

import fastdet
from fastdet.data import read_dataset
from fastdet.training import loop
from python_tests.data.writers import CAT, DOG, KITTEN, write_one
from python_tests.training.small import write_squares


@pytest.fixture
def divisions(monkeypatch):
    """The names of each run's training and validation images."""
    seen, start = [], loop.Loop.__init__

    def note_names(self, learner, position, data, *rest):
        seen.append([{record.path.name for record in split} for split in (data.train, data.val)])
        start(self, learner, position, data, *rest)

    monkeypatch.setattr(loop.Loop, "__init__", note_names)
    return seen


@pytest.fixture
def add_images(tmp_path):
    source, data = write_squares(tmp_path / "source", train=70, val=0) / "train", tmp_path / "data"
    data.mkdir()

    def add(numbers):
        for number in numbers:
            for file in source.glob(f"{number}.*"):
                shutil.copy(file, data)
        return data

    return add


def remove(data, names):
    for name in names:
        (data / name).unlink()
        (data / name).with_suffix(".xml").unlink()


def test_a_growing_set_keeps_its_held_out_images_and_adds_a_tenth_of_the_new(train, tmp_path, divisions, add_images):
    data = add_images(range(30))
    train(tmp_path / "1", data, epochs=1)
    train(tmp_path / "2", add_images(range(30, 50)), epochs=1, weights=tmp_path / "1")
    remove(data, sorted(divisions[0][0])[:10])
    train(tmp_path / "3", data, epochs=1, weights=tmp_path / "2", seed=1)
    train(tmp_path / "4", add_images(range(70)), epochs=1, weights=tmp_path / "3", seed=2)

    assert [len(val) for _, val in divisions] == [3, 5, 5, 7]
    ever_trained = set().union(*(trained for trained, _ in divisions))
    assert divisions[0][1] < divisions[1][1] == divisions[2][1] < divisions[3][1]
    assert ever_trained.isdisjoint(divisions[3][1])
    assert len(ever_trained) == 63


def test_such_a_run_resumes_and_is_scored_on_its_own_images(train, tmp_path, divisions, add_images):
    train(tmp_path / "1", add_images(range(30)), epochs=1)
    data = add_images(range(30, 50))
    train(tmp_path / "2", data, epochs=1, weights=tmp_path / "1")
    shutil.rmtree(tmp_path / "1")
    result = train(tmp_path / "2", data, epochs=2, resume=True)

    assert divisions[1] == divisions[2]
    assert divisions[2][1] != {record.path.name for record in read_dataset(data).for_training()[1]}
    scores = fastdet.evaluate(tmp_path / "2", data)
    assert (scores.images, scores.ap) == (5, pytest.approx(result.ap, abs=1e-3))


def test_another_set_is_divided_by_the_seed(train, tmp_path, divisions, add_images):
    data = add_images(range(30))
    train(tmp_path / "1", data, epochs=1)
    remove(data, set().union(*divisions[0]))
    train(tmp_path / "2", add_images(range(30, 70)), epochs=1, weights=tmp_path / "1")
    assert divisions[1][1] == {record.path.name for record in read_dataset(data).for_training()[1]}


def test_a_set_with_no_unseen_image_says_that_its_score_is_too_high(train, tmp_path, divisions, add_images, capsys):
    data = add_images(range(30))
    train(tmp_path / "1", data, epochs=1)
    train(tmp_path / "2", data, epochs=1, weights=tmp_path / "1", progress=True)
    assert "too high" not in capsys.readouterr().err
    remove(data, divisions[0][1])
    train(tmp_path / "3", data, epochs=1, weights=tmp_path / "1", progress=True)
    assert "AP will read too high" in capsys.readouterr().err


def test_classes_that_differ_in_case_stay_apart_where_only_the_model_declares_them(train, run, tmp_path):
    data = write_one(tmp_path / "chess", [("K", DOG[1]), ("k", CAT[1]), ("k", KITTEN[1])])
    (tmp_path / "classes.yaml").write_text("classes: [k, K]")
    assert train(data=data, classes=tmp_path / "classes.yaml", epochs=1).classes == ["k", "K"]
    assert {name: row.objects for name, row in fastdet.evaluate(run, data).per_class.items()} == {"k": 2, "K": 1}
    assert len(fastdet.train(data, run, resume=True, epochs=2, progress=False).history) == 2
    assert fastdet.train(data, tmp_path / "tuned", weights=run, epochs=1, progress=False).classes == ["K", "k"]

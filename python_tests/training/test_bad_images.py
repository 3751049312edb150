import shutil

import pytest

import fastdet
from fastdet.data import check_dataset, read_dataset
from fastdet.errors import FastdetError
from fastdet.training.bad_images import most_bad_images
from python_tests.colour_detector import save_coco_split
from python_tests.training.small import write_squares


@pytest.fixture
def data(tmp_path):
    return write_squares(tmp_path / "data", train=20)


def spoil(after_step, *files):
    """After the checks that come before training."""
    after_step(lambda _, number: [file.write_bytes(b"") for file in files if number == 0])


def remove(*images):
    for image in images:
        image.unlink()
        image.with_suffix(".xml").unlink()


@pytest.mark.parametrize(("images", "most"), [(5, 1), (20, 2), (300, 5), (120_000, 1200)])
def test_the_limit(images, most):
    assert most_bad_images(images) == most


@pytest.mark.parametrize("workers", [0, 1])
def test_bad_images_are_named_once_and_the_run_goes_on(train, after_step, data, capsys, workers):
    spoil(after_step, data / "train/7.png", data / "val/3.png")
    result = train(data=data, epochs=3, workers=workers)
    lines = sorted(capsys.readouterr().err.splitlines())
    assert len(result.history) == 3
    assert len(lines) == len(result.left_out) == 2
    assert f"Left out of training: {data / 'train/7.png'}" in lines[0]
    assert f"Left out of validation: {data / 'val/3.png'}" in lines[1]


def test_validation_scores_the_other_images_and_eval_refuses(train, after_step, data, run):
    spoil(after_step, data / "val/1.png")
    result = train(data=data, epochs=15, learning_rate=0.01, precision="float32")
    with pytest.raises(FastdetError, match=r"1\.png"):
        fastdet.evaluate(run, data)
    remove(data / "val/1.png")
    assert fastdet.evaluate(run, data, precision="float32").ap == pytest.approx(result.ap)
    assert result.ap > 0


@pytest.mark.parametrize(("split", "count"), [("train", 3), ("val", 2)])
def test_many_bad_images_stop_the_run_with_its_state_saved(train, after_step, data, tmp_path, split, count):
    good = shutil.copytree(data, tmp_path / "good")
    spoil(after_step, *(data / split / f"{number}.png" for number in range(count)))
    with pytest.raises(FastdetError, match=rf"(?s)At least {count} of the .* too many.*0\.png"):
        train(data=data, epochs=2)
    taken = []
    after_step(lambda _, number: taken.append(number))
    assert [row.epoch for row in train(data=good, resume=True).history] == [1, 2]
    assert 0 not in taken


def test_a_run_resumes_without_a_few_images_but_not_without_many(train, data, capsys):
    train(data=data, epochs=1)
    remove(data / "train/4.png", data / "val/2.png")
    assert len(train(data=data, resume=True, epochs=2).history) == 2
    assert "without 2 images" in capsys.readouterr().err
    remove(*(data / f"train/{number}.png" for number in range(10, 15)))
    with pytest.raises(FastdetError, match="other data"):
        train(data=data, resume=True, epochs=3)


def test_removing_an_image_does_not_change_which_are_held_out(train, data, run, tmp_path):
    photos = shutil.move(data / "train", tmp_path / "photos")
    train(data=photos, epochs=1)
    learnt, held_out, _ = fastdet.data.read_dataset(photos).for_training()
    keys = fastdet.evaluation.held_out.image_keys(held_out)
    remove(learnt[0].path)
    for epochs in (2, 3):
        train(data=photos, resume=True, epochs=epochs)
        assert fastdet.models.tensor_files.read_tensors(run / "state.safetensors").description["held_out"] == keys


def test_a_run_resumes_without_an_image_that_its_coco_file_still_lists(train, tmp_path):
    data = tmp_path / "coco"
    save_coco_split(data / "train", 10)
    save_coco_split(data / "val", 2)
    train(data=data, epochs=1)
    (data / "train/5.png").unlink()
    assert len(train(data=data, resume=True, epochs=2).history) == 2
    with pytest.raises(FastdetError, match=r"5\.png"):
        train(tmp_path / "new", data, epochs=1)


@pytest.mark.parametrize("split", ["train", "val"])
def test_one_image_in_a_hundred_may_be_unreadable_from_the_start(train, run, tmp_path, split):
    data, other = write_squares(tmp_path / "data", train=80, val=20), {"train": "val", "val": "train"}[split]
    bad = data / split / "3.png"
    whole = bad.read_bytes()
    bad.write_bytes(whole[:300])
    report = check_dataset(data)
    assert (report.trainable, sum(map(len, report.splits.values())), report.totals.images.used) == (True, 99, 99)
    assert [problem.file for problem in report.problems] == [str(bad)]

    (message,) = train(data=data, epochs=1, batch_size=40).left_out
    assert message.startswith(str(bad))
    assert fastdet.evaluate(run, data, other).images == len(report.splits[other])
    with pytest.raises(FastdetError, match=r"3\.png"):
        fastdet.evaluate(run, data, split)
    with pytest.raises(FastdetError, match=r"3\.png"):
        read_dataset(data)

    bad.write_bytes(whole)
    assert not train(data=data, epochs=2, batch_size=40, resume=True).left_out
    (data / split / "4.png").write_bytes(b"")
    assert len(train(data=data, epochs=3, batch_size=40, resume=True).left_out) == 1
    bad.write_bytes(b"")
    assert not check_dataset(data).trainable

import math
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save

import fastdet
from fastdet.data import read_dataset
from fastdet.errors import FastdetError
from fastdet.models import load_model
from fastdet.prediction import Predictor
from fastdet.training import loop
from fastdet.training.validation import Validation
from python_tests.training.small import STEPS_PER_EPOCH, contents, tensors_of, write_squares


def test_a_run_is_replaced_only_when_asked(train, run):
    train(epochs=2)
    (run / "notes.txt").write_text("mine")
    before = contents(run)
    with pytest.raises(FastdetError, match=r"--resume.*--overwrite"):
        train(epochs=1)
    with pytest.raises(FastdetError, match="absent"):
        train(overwrite=True, backbone="absent.yaml")
    assert contents(run) == before

    assert len(train(epochs=1, overwrite=True, weights=run).history) == 1
    assert (run / "notes.txt").read_text() == "mine"


def test_a_lone_model_file_is_not_resumed_over(train, run):
    run.mkdir()
    (run / "model.safetensors").write_text("precious")
    with pytest.raises(FastdetError, match="Cannot resume"):
        train(resume=True)
    with pytest.raises(FastdetError, match="is a file"):
        train(run / "model.safetensors")
    assert contents(run) == {"model.safetensors": b"precious"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.safetensors", save({"weight": torch.ones(2)})),
        ("state.safetensors", b""),
        ("settings.json", b'{"data": "mine", "settings": {"epochs": 3}}'),
        ("settings.json", b"[1]"),
        ("log.csv", b"epoch,loss"),
        ("curves.png", b"picture"),
    ],
    ids=range(6),
)
def test_another_programs_files_are_never_replaced(train, run, name, content):
    run.mkdir()
    (run / name).write_bytes(content)
    for settings in ({}, {"overwrite": True}, {"resume": True}):
        with pytest.raises(FastdetError, match=f"holds no fastdet run.*{name}"):
            train(epochs=1, **settings)
    assert contents(run) == {name: content}


def test_a_damaged_run_or_a_lone_model_of_ours_can_be_replaced(train, run, tmp_path):
    train(epochs=1)
    (tmp_path / "copy").mkdir()
    shutil.copy(run / "model.safetensors", tmp_path / "copy")
    (run / "settings.json").write_text("{")
    for out in (run, tmp_path / "copy"):
        assert len(train(out, epochs=2, overwrite=True).history) == 2


def test_a_run_stays_whole_if_its_replacement_fails(train, run):
    train(epochs=2)
    before = contents(run)
    with pytest.raises(loop.DivergedError, match=r"--learning-rate\. No model was saved\. The earlier .* is unchanged"):
        train(epochs=2, overwrite=True, weights=run, optimizer="sgd", learning_rate=1e30)
    assert contents(run) == before

    with pytest.raises(FastdetError, match="too large"), file_size_limit(10_000):
        train(epochs=2, overwrite=True, weights=run)
    assert contents(run)["model.safetensors"] == before["model.safetensors"]


@pytest.mark.parametrize("scores", [(0.1, 0.2), (0.2, 0.1)])
def test_a_run_whose_state_was_deleted_is_not_started_again(train, run, monkeypatch, scores):
    remaining = iter(scores)
    monkeypatch.setattr(loop.Validator, "__call__", lambda *_: Validation(1.0, next(remaining), 0.9))
    train(epochs=2)
    (run / "state.safetensors").unlink()
    before = contents(run)
    with pytest.raises(FastdetError, match=r"state\.safetensors is missing.*--weights"):
        train(resume=True, epochs=3)
    assert contents(run) == before


def test_a_batch_too_small_for_batch_norm_is_named_and_leaves_nothing(train, run):
    with pytest.raises(FastdetError, match="raise --batch-size"):
        train(epochs=1, batch_size=1, input_size=8, grid_size=1)
    assert not run.exists()


@pytest.mark.parametrize("folder", ["photos", "test"])
def test_held_out_images_are_known_again_in_a_changed_set(train, run, tmp_path, monkeypatch, folder):
    source = write_squares(tmp_path / "source", train=30)
    data = shutil.move(source / "train", tmp_path / folder)
    held_out = {record.path.name for record in read_dataset(data).for_training()[1]}
    train(data=data, epochs=1)
    scored, stream = set(), Predictor.stream

    def note_names(self, frames):
        frames = list(frames)
        scored.update(frame.path.name for frame in frames)
        return stream(self, frames)

    monkeypatch.setattr(Predictor, "stream", note_names)
    assert fastdet.evaluate(run, data).images == 3

    for file in (source / "val").iterdir():
        file.rename(data / f"0_{file.name}")
    assert {record.path.name for record in read_dataset(data).for_training()[1]} - held_out
    assert fastdet.evaluate(run, data).images == 3
    assert scored == held_out

    other = shutil.move(write_squares(tmp_path / "other", ("green",), train=0) / "val", tmp_path / "val")
    assert fastdet.evaluate(run, other).images == 5


# Within an epoch the next loss shows it; after an epoch's last step only the weights do.
@pytest.mark.parametrize(("step", "what"), [(STEPS_PER_EPOCH, "training loss"), (2 * STEPS_PER_EPOCH - 1, "weight")])
def test_divergence_stops_the_run_and_spares_its_files(train, after_step, run, step, what):
    after_step(lambda learner, number: number == step and learner.model.head[1].weight.detach().fill_(math.nan))
    with pytest.raises(loop.DivergedError, match=f"{what} is not finite.*learning rate.*last good model"):
        train(epochs=3)
    assert all(tensor.isfinite().all() for file in tensors_of(run).values() for tensor in file.values())

    after_step(lambda *_: None)
    assert len(train(resume=True, learning_rate=1e-5).history) == 3


def test_too_high_a_rate_is_named(train):
    with pytest.raises(loop.DivergedError, match=r"learning rate \(1e\+30\).*No model"):
        train(epochs=3, optimizer="sgd", learning_rate=1e30)


@contextmanager
def file_size_limit(size):
    """Makes the system refuse longer files, as a full disk would."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_keeps_the_last_good_state(train, run):
    train(epochs=1)
    before = contents(run)
    with pytest.raises(FastdetError, match=r"Cannot write .*\.safetensors.*too large"), file_size_limit(10_000):
        train(resume=True, epochs=2)
    assert contents(run).keys() == before.keys()
    assert all(contents(run)[name] == before[name] for name in ("model.safetensors", "state.safetensors"))
    assert len(train(resume=True).history) == 2
    assert all(torch.isfinite(own).all() for own in load_model(run).parameters())

import json
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from torch.testing import assert_close

from fastdet.errors import FastdetError
from fastdet.models import load_model
from fastdet.training import loop, pacing
from fastdet.training.validation import Validation
from python_tests.training.small import STEPS_PER_EPOCH, contents, tensors_of, write_squares

# Dies in the middle of writing the third state.
KILLED_RUN = """
import json, os, signal, sys
import fastdet
from fastdet.models import tensor_files
from fastdet.training import loop, pacing

save_file, states = tensor_files.save_file, []

def save_or_die(tensors, path, metadata):
    save_file(tensors, path, metadata)
    if path.name == "state.safetensors":
        states.append(path)
        if len(states) == 3:
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

tensor_files.save_file, loop.plot_curves = save_or_die, lambda *_: None
pacing.PeriodicTask.run_if_due = pacing.PeriodicTask.run
fastdet.train(*sys.argv[1:3], **json.loads(sys.argv[3]))
"""


@pytest.fixture(autouse=True)
def _usual_interrupts():
    """A shell starts background jobs with Ctrl-C ignored."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def figures(result):
    return [(row.epoch, row.train_loss, row.val_loss, row.learning_rate, row.ap) for row in result.history]


def interrupt_at(step):
    return lambda _, number: signal.raise_signal(signal.SIGINT) if number == step else None


def test_a_killed_run_resumes_to_the_same_weights(train, squares, small, run, tmp_path):
    unbroken = train(tmp_path / "unbroken", epochs=6)
    command = [sys.executable, "-c", KILLED_RUN, squares, run, json.dumps(small | {"epochs": 6})]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert load_model(run).classes == ["green", "red"]

    assert figures(train(resume=True)) == figures(unbroken)
    assert_close(tensors_of(run), tensors_of(tmp_path / "unbroken"), rtol=0, atol=0)
    assert list(run.glob(".*")) == []


@pytest.mark.parametrize(
    ("settings", "step"),
    [({}, 0), ({}, 13), ({"recipe": "paper"}, 5), ({"precision": "float16", "freeze": 2}, 7)],
)
def test_ctrl_c_saves_the_very_step(train, after_step, run, tmp_path, settings, step):
    unbroken = train(tmp_path / "unbroken", epochs=6, **settings)
    after_step(interrupt_at(step))
    with pytest.raises(KeyboardInterrupt):
        train(epochs=6, **settings)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

    taken = []
    after_step(lambda _, number: taken.append(number))
    assert figures(train(resume=True)) == figures(unbroken)
    assert taken == list(range(step + 1, 6 * STEPS_PER_EPOCH))
    assert_close(tensors_of(run), tensors_of(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_finished_run_stays_or_is_extended(train, run):
    first = train(epochs=2, resume=True)  # with nothing to resume, it starts
    before = contents(run)
    assert figures(train(resume=True)) == figures(train(resume=True, epochs=1)) == figures(first)
    assert contents(run) == before
    assert [row.epoch for row in train(resume=True, epochs=3).history] == [1, 2, 3]


def test_resuming_refuses_other_settings_or_data(train, run, tmp_path):
    train(epochs=1)
    with pytest.raises(FastdetError, match=r"batch_size=4, not batch_size=2"):
        train(resume=True, batch_size=2)
    with pytest.raises(FastdetError, match="other data"):
        train(resume=True, data=write_squares(tmp_path / "more", train=11))
    with pytest.raises(FastdetError, match="state to resume from"):
        load_model(run / "state.safetensors")
    (run / "state.safetensors").write_bytes(b"cut")
    with pytest.raises(FastdetError, match=r"state\.safetensors is truncated"):
        train(resume=True)


def swap_names(first, second):
    for suffix in (".png", ".xml"):
        one, other = first.with_suffix(suffix), second.with_suffix(suffix)
        content = one.read_bytes()
        other.replace(one)
        other.write_bytes(content)


def test_resuming_refuses_other_data_of_the_same_size(train, squares, tmp_path):
    train(epochs=1)
    swapped, renamed = (shutil.copytree(squares, tmp_path / name) for name in ("swapped", "renamed"))
    swap_names(swapped / "train/0", swapped / "val/0")
    for file in (renamed / "train").glob("0.*"):
        file.rename(file.with_stem("new"))
    for data in (swapped, renamed, write_squares(tmp_path / "relabelled", classes=("green", "red"))):
        with pytest.raises(FastdetError, match="other data"):
            train(data=data, resume=True, epochs=2)


def test_a_moved_set_with_a_corrected_training_label_resumes(train, squares, tmp_path):
    train(epochs=1)
    file = shutil.copytree(squares, tmp_path / "moved") / "train/0.xml"
    file.write_text(file.read_text().replace("red", "green"))
    assert len(train(data=tmp_path / "moved", resume=True, epochs=2).history) == 2


def test_an_interrupted_replacement_keeps_the_earlier_model_but_not_its_score(train, after_step, run, monkeypatch):
    scores = iter([0.9, 0.1])
    monkeypatch.setattr(loop.Validator, "__call__", lambda *_: Validation(1.0, next(scores), 0.9))
    earlier = train(epochs=1).model_path.read_bytes()
    after_step(interrupt_at(0))
    with pytest.raises(KeyboardInterrupt):
        train(epochs=1, overwrite=True, weights=run)
    assert contents(run)["model.safetensors"] == earlier
    assert train(resume=True).ap == 0.1
    assert contents(run)["model.safetensors"] != earlier


@pytest.fixture
def clock(monkeypatch, after_step):
    """A made-up clock, on which a step takes 2 s and validating an image 0.25 s."""
    clock = SimpleNamespace(now=0.0, interrupt_at=None)
    for module in (sys.modules["fastdet.training"], loop, pacing):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    validate = loop.Validator.__call__

    def step(learner, number):
        clock.now += 2
        interrupt_at(clock.interrupt_at)(learner, number)

    def slow_validation(self, *arguments):
        clock.now += 0.25 * len(self.split)
        return validate(self, *arguments)

    after_step(step)
    monkeypatch.setattr(loop.Validator, "__call__", slow_validation)
    return clock


@pytest.mark.parametrize("seconds", [45, 60, 61, 62, 63, 64, 65])
def test_a_timed_run_fits_its_schedule_and_validation_in(train, clock, seconds):
    last = train(minutes=seconds / 60, validate_every=1, learning_rate=0.01).history[-1]
    assert seconds - 8 <= clock.now <= seconds
    assert last.ap is not None
    assert last.learning_rate < 0.001


def test_a_resumed_timed_run_spends_what_was_left(train, clock):
    clock.interrupt_at = 19
    with pytest.raises(KeyboardInterrupt):
        train(minutes=1)
    clock.now += 1000  # the pause does not count
    train(resume=True)
    assert 52 <= clock.now - 1000 <= 60


def test_a_short_timed_run_validates_on_what_it_can_afford(train, clock, tmp_path, capsys):
    train(data=write_squares(tmp_path / "data", val=300), minutes=1, progress=True)
    assert clock.now <= 60
    assert "of 300 images" in capsys.readouterr().err


def test_a_run_with_no_time_still_leaves_a_model(train, clock):
    assert train(minutes=0.001).model_path.exists()


def test_an_epoch_that_the_time_cut_short_is_called_so(train, clock, tmp_path, capsys):
    result = train(data=write_squares(tmp_path / "data", train=80), minutes=0.5, progress=True)
    assert (result.best_epoch, 0.3 < result.best_epoch_share < 0.8) == (1, True)
    assert f"Epoch 1 ({result.best_epoch_share:.0%} of it)" in capsys.readouterr().err


def test_a_setting_given_at_its_default_counts_as_given(train, run):
    train(epochs=1, seed=5, precision="float32")
    with pytest.raises(FastdetError, match=r"seed=5, not seed=0"):
        train(resume=True, seed=0)
    train(resume=True, epochs=2, precision="auto")
    saved = json.loads((run / "settings.json").read_text())["settings"]
    assert (saved["seed"], saved["precision"]) == (5, "auto")

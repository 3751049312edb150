import math
import resource
import signal
from contextlib import contextmanager

import pytest
import torch

from fastdet.errors import FastdetError
from fastdet.models import load_model
from fastdet.training import loop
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


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_that_breaks_during_the_run_is_named_plainly(train, after_step, tmp_path, workers):
    data = write_squares(tmp_path / "data")
    after_step(lambda *_: (data / "val" / "3.png").write_bytes(b""))
    with pytest.raises(FastdetError, match=r"3\.png") as error:
        train(data=data, epochs=1, workers=workers)
    assert "Traceback" not in str(error.value)

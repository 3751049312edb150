import pytest

import fastdet
from fastdet.training import learner, loop
from python_tests.training.small import small_settings, write_squares


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return small_settings(tmp_path_factory.mktemp("body"))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(squares, small, run, monkeypatch):
    """Trains the small model into `run`, without the plot, which would take longer than the training."""
    monkeypatch.setattr(loop, "plot_curves", lambda *_: None)
    return lambda out=run, data=squares, **settings: fastdet.train(data, out, **(small | settings))


@pytest.fixture
def after_step(monkeypatch):
    """Arranges for `action(learner, number)` to be called after each step."""
    step = learner.Learner.step

    def arrange(action):
        def step_then_act(self, batch, number, learning_rate):
            loss = step(self, batch, number, learning_rate)
            action(self, number)
            return loss

        monkeypatch.setattr(learner.Learner, "step", step_then_act)

    return arrange

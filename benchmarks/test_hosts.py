"""Other libraries' detectors before and after `fastdet.accelerate`. Each gets a fresh process."""

import pytest
import torch

from benchmarks.hosts import steps, yolo_validation
from benchmarks.hosts.detectors import DETECTORS
from benchmarks.inputs import real_data
from benchmarks.test_models import in_fresh_process


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """The hosts contact no one and leave the user's settings alone, and Ultralytics keeps all threads."""
    settings = {"HF_HUB_OFFLINE": 1, "YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": tmp_path}
    for name, value in (settings | {"OMP_NUM_THREADS": torch.get_num_threads()}).items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def save(record):
    def run(section, row, figures, problem):
        for figure, value in figures.items():
            record(section, row, figure, value)
        record("failed", row, "accelerated", 1 if problem else None)
        return problem

    return run


@pytest.mark.parametrize("name", DETECTORS)
def test_steps(save, name):
    rows = {job: ("host training", f"{name}, {job}") for job in ("ordinary", "crowded")}
    rows["validation"] = "host validation", f"{name}, a batch of {DETECTORS[name].batch}"
    problems = [save(*rows[job], *outcome) for job, outcome in in_fresh_process(steps.measure, name).items()]
    assert not any(problems), "\n".join(filter(None, problems))


def test_yolo_validation(save, tmp_path):
    outcome = in_fresh_process(yolo_validation.measure, real_data("bccd"), tmp_path / "bccd")
    problem = save("host validation", "YOLO11n, all of `val()`", *outcome)
    assert not problem, problem

"""Other libraries' detectors before and after `fastdet.accelerate`. Each gets a fresh process."""

import sys

import pytest
import torch

from benchmarks.hosts import steps, yolo_validation
from benchmarks.hosts.detectors import DETECTORS
from benchmarks.inputs import real_data
from benchmarks.test_models import in_fresh_process

ROUNDS = 2


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """The hosts contact no one and leave the user's settings alone, and Ultralytics keeps all threads."""
    settings = {"HF_HUB_OFFLINE": 1, "YOLO_OFFLINE": 1, "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": tmp_path}
    for name, value in (settings | {"OMP_NUM_THREADS": torch.get_num_threads()}).items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")
@pytest.mark.parametrize("name", DETECTORS)
def test_steps(record, name):
    for job, figures in in_fresh_process(steps.measure, name, ROUNDS).items():
        for figure, value in figures.items():
            if job == "validation":
                record("host validation", f"{name}, a batch of {DETECTORS[name].batch}", figure, value)
            else:
                record("host training", f"{name}, {job}", figure, value)


def test_yolo_validation(record, tmp_path):
    for figure, value in in_fresh_process(
        yolo_validation.measure, real_data("bccd"), tmp_path / "bccd", ROUNDS
    ).items():
        record("host validation", "YOLO11n, all of `val()`", figure, value)

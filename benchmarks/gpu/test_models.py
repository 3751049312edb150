"""SSD300-VGG16 on a GPU, end to end, beside torchvision's at the same precision and layout."""

import pytest
import torch

from benchmarks.inputs import real_data
from benchmarks.models import Job, borrowed_loader
from benchmarks.stopwatch import Stopwatch
from fastdet.hardware import usable_cores

JOB = Job("cuda", "vgg16", batch_size=32, workers=max(usable_cores() - 2, 1))
# Longer than the loaders' queues, so that no batch is ready beforehand.
WARM_UP, MEASURED = 40, 100


@pytest.fixture
def timed(record):
    def run(row, library, job):
        watch = Stopwatch("cuda", WARM_UP, MEASURED)
        result = job(watch)
        record("images per second", row, library, watch.ticks_per_second * JOB.batch_size)
        record("idle share", row, library, watch.idle_share)
        return result

    return run


def test_train_and_predict(timed, tmp_path):
    bccd = real_data("bccd")
    timed("train", "fastdet", lambda watch: JOB.train_fastdet(bccd, watch, tmp_path / "run"))
    model = timed("train", "torchvision", lambda watch: JOB.train_torchvision(bccd, watch))
    timed("train", "torchvision, our loader", lambda watch: JOB.train_torchvision(bccd, watch, borrowed_loader))
    torch.save(model.state_dict(), weights := tmp_path / "weights.pth")
    paths = sorted((bccd / "JPEGImages").iterdir())
    timed("predict", "fastdet", lambda watch: JOB.predict_fastdet(weights, paths, watch))
    timed("predict", "torchvision", lambda watch: JOB.predict_torchvision(weights, paths, watch))

"""SSD300 on the CPU, end to end, beside torchvision's with the same network, precision, layout and allocator.

Each job gets a fresh process, so that no setting of one library helps or harms the other.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torchvision.models.detection import ssd300_vgg16

from benchmarks.inputs import real_data
from benchmarks.models import Job
from benchmarks.stopwatch import Stopwatch
from fastdet.data import read_dataset
from fastdet.hardware import choose_dtype, keep_freed_memory
from fastdet.models import load_model, save_model

USUAL = str(choose_dtype(torch.device("cpu"))).removeprefix("torch.")
# Each job, with its steps: those to warm up, and those that are measured. They end before the first epoch does, because
# fastdet would then validate.
TRAINING = {
    Job("cpu", "vgg16", 4, 0, USUAL): (2, 20),
    Job("cpu", "resnet18", 8, 0, USUAL): (4, 20),
    Job("cpu", "resnet18", 8, 0, "float32"): (3, 20),
}
INFERENCE, PREDICTED_BATCHES = Job("cpu", "vgg16", 8, 0, USUAL), (3, 20)
libraries = pytest.mark.parametrize("library", ["fastdet", "torchvision"])


def label(job):
    return f"{job.backbone}, batch {job.batch_size}, {job.precision}"


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """One set of weights in both libraries' files. Like trained ones, they favour the background."""
    folder, classes = tmp_path_factory.mktemp("weights"), read_dataset(real_data("bccd")).classes
    torch.manual_seed(0)
    model = ssd300_vgg16(weights_backbone=None, num_classes=len(classes) + 1)
    for head in model.head.classification_head.module_list:
        head.weight.data *= 0.1
        head.bias.data[:: len(classes) + 1] = 4.5
    torch.save(model.state_dict(), folder / "torchvision")
    imported = load_model(folder / "torchvision")
    imported.classes = list(classes)
    save_model(imported, folder / "fastdet")
    return folder


def train(library, job, steps, data, out):
    keep_freed_memory()  # as fastdet's commands do
    watch = Stopwatch("cpu", *steps)
    with watch.phases() as seconds:
        if library == "fastdet":
            job.train_fastdet(data, watch, out)
        else:
            job.train_torchvision(data, watch)
    return watch.ticks_per_second * job.batch_size, dict(seconds)


def infer(library, job, batches, weights, data):
    """Images per second, by command."""
    keep_freed_memory()
    watch = Stopwatch("cpu", *batches)
    getattr(job, f"predict_{library}")(weights / library, sorted((data / "JPEGImages").iterdir()), watch)
    images, started = len(read_dataset(data).splits["test"]), time.perf_counter()
    getattr(job, f"evaluate_{library}")(weights / library, data)
    return {"predict": watch.ticks_per_second * job.batch_size, "eval": images / (time.perf_counter() - started)}


@libraries
@pytest.mark.parametrize("job", TRAINING, ids=label)
def test_train(record, tmp_path, job, library):
    speed, phases = in_fresh_process(train, library, job, TRAINING[job], real_data("bccd"), tmp_path / "run")
    record("models", f"train: {label(job)}", library, speed)
    for phase, seconds in phases.items():
        record("step phases", f"{label(job)}, {library}", phase, seconds)


@libraries
def test_inference(record, weights, library):
    speeds = in_fresh_process(infer, library, INFERENCE, PREDICTED_BATCHES, weights, real_data("bccd"))
    for command, speed in speeds.items():
        record("models", f"{command}: {label(INFERENCE)}", library, speed)

"""SSD300 on the CPU, end to end, beside torchvision's: as it comes, and tuned to fastdet's precision and layout.

Each job gets a fresh process, so that no setting of one library helps or harms the other.
"""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torchvision.models.detection import ssd300_vgg16

import fastdet
from benchmarks.inputs import real_data
from benchmarks.models import Job
from benchmarks.stopwatch import Stopwatch
from fastdet.data import read_dataset
from fastdet.hardware import keep_freed_memory
from fastdet.models import load_model, save_model

BATCH = 8
STEPS = {"vgg16": (2, 3), "resnet18": (3, 20)}  # to warm up, and measured
PREDICTED_BATCHES = (4, 12)
librarys = pytest.mark.parametrize("library", ["fastdet", "torchvision tuned", "torchvision"])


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


def train(library, backbone, data, out):
    job, watch = Job("cpu", backbone, BATCH, workers=0), Stopwatch("cpu", *STEPS[backbone])
    with watch.phases() as seconds:
        if library == "fastdet":
            job.train_fastdet(data, watch, out)
        else:
            job.train_torchvision(data, watch, tuned="tuned" in library)
    return watch.ticks_per_second * BATCH, dict(seconds)


def predict(library, weights, data):
    job, watch = Job("cpu", "vgg16", BATCH, workers=0), Stopwatch("cpu", *PREDICTED_BATCHES)
    paths = sorted((data / "JPEGImages").iterdir())
    if library == "fastdet":
        keep_freed_memory()  # as `fastdet predict` does
        job.predict_fastdet(weights / "fastdet", paths, watch)
    else:
        job.predict_torchvision(weights / "torchvision", paths, watch, tuned="tuned" in library)
    return watch.ticks_per_second * BATCH


def evaluate(library, weights, data):
    images, started = len(read_dataset(data).splits["test"]), time.perf_counter()
    if library == "fastdet":
        keep_freed_memory()  # as `fastdet eval` does
        fastdet.evaluate(weights / "fastdet", data, "test", device="cpu")
    else:
        Job("cpu", "vgg16", BATCH, workers=0).evaluate_torchvision(weights / "torchvision", data, "tuned" in library)
    return images / (time.perf_counter() - started)


@librarys
@pytest.mark.parametrize("backbone", STEPS)
def test_train(record, tmp_path, backbone, library):
    speed, phases = in_fresh_process(train, library, backbone, real_data("bccd"), tmp_path / "run")
    record("images per second", f"train: {backbone}", library, speed)
    for phase, seconds in phases.items():
        record("phases", f"{backbone}, {library}", phase, seconds)


@librarys
@pytest.mark.parametrize(("command", "job"), [("predict", predict), ("eval", evaluate)])
def test_inference(record, weights, command, job, library):
    record(
        "images per second", f"{command}: vgg16", library, in_fresh_process(job, library, weights, real_data("bccd"))
    )

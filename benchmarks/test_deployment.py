"""`fastdet.load` and `fastdet predict` beside ONNX Runtime and OpenVINO on our own export, in float32 and int8.

The records are:

- "deployment": rows `<backbone>, batch 1`, `<backbone>, batch 8` and `<backbone>, command line`, with images per
  second in the columns `fastdet`, `fastdet bfloat16` (where the CPU has it), `fastdet ONNX`, `ONNX Runtime` and
  `OpenVINO`, and in `fastdet int8`, `ONNX Runtime int8` and `OpenVINO int8`. The others are float32.
  A batch is of decoded images at the model's size. The command line goes from JPEG files to JSON without pictures, and
  includes loading the model, but not Python's imports. It has the columns of float32 and `fastdet int8`.
- "int8": the row `bccd`, with `AP float32`, `AP int8`, `float32 layers` and `speed-up` (in ONNX Runtime, at batch 1),
  for the run that FASTDET_BENCH_RUN names, which must have been trained on bccd.
"""

import json
import os
import shutil
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from unittest import mock

import cv2
import numpy as np
import onnx
import pytest
import torch

import benchmarks.peers  # noqa: F401  It turns the runtimes' telemetry off.
import fastdet
from benchmarks.inputs import SEED, real_data
from benchmarks.test_models import in_fresh_process
from fastdet.cli import main
from fastdet.data import read_dataset, read_image
from fastdet.data.images.decoding import resize_image
from fastdet.export import onnx_file
from fastdet.hardware import choose_dtype
from fastdet.models import load_model, save_model

FILES = {"resnet18": 48, "mobilenetv3_large_100": 96, "vgg16": 8}  # for the command line
BATCH, CANDIDATES = 8, 30
ROUNDS, SECONDS_A_ROUND = 4, 0.1


def photos(count):
    return sorted((real_data("bccd") / "JPEGImages").iterdir())[:count]


def pictures(size):
    return np.stack([resize_image(read_image(path), size) for path in photos(BATCH)])


@torch.no_grad()
def write_models(backbone, folder):
    """Untrained, but with the statistics of real images, and about as many boxes above its threshold as a real one."""
    torch.manual_seed(SEED)
    classes = read_dataset(real_data("bccd")).classes
    model = fastdet.SSD300(len(classes), backbone, classes=classes, shared_head=backbone != "vgg16")
    images = torch.from_numpy(pictures(model.framing.size)[::2]).permute(0, 3, 1, 2)
    if norms := [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
        for layer in norms:
            layer.momentum = 1.0
        model(images)
    outputs = model.eval()(images)
    scale = 3 / outputs.logits.abs().max()  # or the best scores would all be 1
    for weight in model.heads.parameters():
        weight *= scale
    scores = model.candidates([own * scale for own in outputs])[1]
    model.min_score = scores.flatten(1).topk(CANDIDATES).values[:, -2:].mean(dim=1).min().item()
    save_model(model, folder / "model.safetensors")
    for split, files in {"train": photos(16), "val": photos(17)[16:]}.items():
        (folder / "data" / split).mkdir(parents=True)
        for file in files:
            shutil.copy(file, folder / "data" / split)
            shutil.copy(real_data("bccd") / f"Annotations/{file.stem}.xml", folder / "data" / split)
    export_both(folder, folder / "data", folder)


def export_both(run, data, folder):
    """The graphs get the threshold that `fastdet.load` uses, which spares their NMS most of its work."""
    export = partial(fastdet.export_onnx, run, min_score=load_model(run).min_score)
    export(folder / "float32.onnx")
    # Tracing takes most of an export's time, and would give the same graph again.
    with mock.patch.object(onnx_file, "_trace", return_value=onnx.load(folder / "float32.onnx")):
        return export(folder / "int8.onnx", int8=True, data=data)


def onnx_runtime(file):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options)
    return lambda images: session.run(None, {"images": images})


def open_vino(file, batch_size):
    """With a fixed batch size, which is its fastest form."""
    import openvino

    model = openvino.Core().read_model(file)
    model.reshape([batch_size, *(side.get_length() for side in list(model.input().partial_shape)[1:])])
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda images: request.infer([images], share_inputs=True, share_outputs=True).to_tuple()


def race(runners, images):
    """Images per second, by the median call. They take turns, until each has had its time."""
    seconds = defaultdict(list)
    for _ in range(ROUNDS):
        for name, run in runners.items():
            if sum(seconds[name]) < 2 * ROUNDS * SECONDS_A_ROUND:
                time.sleep(0.03)  # for the last one's threads to stop spinning
                deadline = time.perf_counter() + SECONDS_A_ROUND
                while (started := time.perf_counter()) < deadline:
                    run(images)
                    seconds[name].append(time.perf_counter() - started)
    return {name: len(images) / statistics.median(own) for name, own in seconds.items()}


def in_python(folder, batch_size):
    load = partial(fastdet.load, device="cpu", batch_size=batch_size)
    runners = {"fastdet": load(folder, precision="float32"), "fastdet ONNX": load(folder / "float32.onnx")}
    if choose_dtype(torch.device("cpu")) == torch.bfloat16:
        runners["fastdet bfloat16"] = load(folder)
    runners["fastdet int8"] = load(folder / "int8.onnx")
    for ending, file in {"": folder / "float32.onnx", " int8": folder / "int8.onnx"}.items():
        runners |= {f"ONNX Runtime{ending}": onnx_runtime(file), f"OpenVINO{ending}": open_vino(file, batch_size)}
    images = pictures(runners["fastdet"].framing.size)[:batch_size]
    results = {name: run(images) for name, run in runners.items()}
    for name in ("ONNX Runtime", "fastdet ONNX"):
        runners[name](images)  # It allocates anew in its second call.
    assert len(results["fastdet"][0]) > 0
    for peer in ("ONNX Runtime", "OpenVINO"):
        _, scores, _, counts = results[peer]
        for found, own, count in zip(results["fastdet"], scores, counts, strict=True):
            np.testing.assert_allclose(found.scores, own[:count], atol=1e-3)
    return race(runners, images)


def command(model, files, out, *options):
    with suppress(SystemExit):
        main(["predict", *map(str, [model, *files]), "--out", str(out), "--no-pictures", "--device", "cpu", *options])


def script(start, size, files, out):
    """What a user would write around a runtime, with a thread that decodes ahead."""

    def read(file):
        return cv2.resize(cv2.imread(str(file), cv2.IMREAD_COLOR_RGB), size, interpolation=cv2.INTER_AREA)

    run, rows = start(), []
    with ThreadPoolExecutor(1) as pool:
        for file, image in zip(files, pool.map(read, files), strict=True):
            (boxes,), (scores,), (labels,), (count,) = run(image[None])
            for box, score, label in zip(*(own[:count].tolist() for own in (boxes, scores, labels)), strict=True):
                rows.append({"image": str(file), "label": label, "score": score, "box": box})
    out.mkdir()
    (out / "detections.json").write_text(json.dumps(rows))


def on_command_line(folder, count):
    size, exported = load_model(folder).framing.size, folder / "float32.onnx"
    jobs = {
        "fastdet": lambda files, out: command(folder, files, out, "--precision", "float32"),
        "fastdet ONNX": partial(command, exported),
        "fastdet int8": partial(command, folder / "int8.onnx"),
        "ONNX Runtime": partial(script, partial(onnx_runtime, exported), size),
        "OpenVINO": partial(script, partial(open_vino, exported, 1), size),
    }
    speeds, files = {}, photos(count)
    for name, job in jobs.items():
        out, started = folder / f"found by {name}", time.perf_counter()
        job(files, out)
        speeds[name] = count / (time.perf_counter() - started)
        assert json.loads((out / "detections.json").read_text())
    return speeds


def measure(backbone, folder):
    """The command comes last, as it changes the allocator's settings."""
    rows = {f"batch {size}": in_python(folder, size) for size in (1, BATCH)}
    return rows | {"command line": on_command_line(folder, FILES[backbone])}


@pytest.mark.parametrize("backbone", FILES)
def test_speed(record, tmp_path, backbone):
    pytest.importorskip("openvino")
    write_models(backbone, tmp_path)
    for row, speeds in in_fresh_process(measure, backbone, tmp_path).items():
        for runner, speed in speeds.items():
            record("deployment", f"{backbone}, {row}", runner, speed)


@pytest.mark.skipif("FASTDET_BENCH_RUN" not in os.environ, reason="FASTDET_BENCH_RUN names no run trained on bccd")
def test_int8_of_a_trained_model(record, tmp_path):
    run = os.environ["FASTDET_BENCH_RUN"]
    report = export_both(run, real_data("bccd"), tmp_path)
    runners = {name: onnx_runtime(tmp_path / f"{name}.onnx") for name in ("float32", "int8")}
    speeds = race(runners, pictures(load_model(run).framing.size)[:1])
    record("int8", "bccd", "AP float32", report.before.ap)
    record("int8", "bccd", "AP int8", report.after.ap)
    record("int8", "bccd", "float32 layers", report.float_layers)
    record("int8", "bccd", "speed-up", speeds["int8"] / speeds["float32"])

"""`YOLO.val()` as a whole, with a YOLO11n that has trained for one epoch."""

import shutil
import time
from functools import partial
from pathlib import Path

import matplotlib
import torch
import yaml
from torchvision.ops import box_convert

import fastdet
from benchmarks.hosts.steps import take_turns
from fastdet.data import read_dataset
from fastdet.hardware import keep_freed_memory

QUIET = {"device": "cpu", "workers": 0, "plots": False, "verbose": False, "exist_ok": True}


def _write_data(source, folder):
    """In the YOLO layout. Training insists on validating, so `val` has two images, and `test` is the real split."""
    dataset = read_dataset(source)
    training, validation = (list(dataset.splits[name]) for name in ("train", "val"))
    splits = {"train": training, "val": validation[:2], "test": validation}
    for split, records in splits.items():
        for kind in ("images", "labels"):
            (folder / split / kind).mkdir(parents=True)
        for record in records:
            shutil.copyfile(record.path, folder / split / "images" / record.path.name)
            boxes = box_convert(torch.as_tensor(record.boxes), "xyxy", "cxcywh")
            boxes /= torch.tensor([record.width, record.height] * 2)
            rows = (" ".join(map(str, [label, *box])) for label, box in zip(record.labels, boxes.tolist(), strict=True))
            (folder / split / "labels" / f"{record.path.stem}.txt").write_text("\n".join(rows))
    description = {"path": str(folder), "names": list(dataset.classes)} | {split: f"{split}/images" for split in splits}
    (folder / "data.yaml").write_text(yaml.safe_dump(description))
    return folder / "data.yaml"


def _validate(settings, model, is_first):
    started = time.perf_counter()
    # In larger batches the host's NMS may reach its time limit, and skip images.
    metrics = model.val(split="test", batch=4, **settings)
    seconds = time.perf_counter() - started
    box_seconds = metrics.speed["postprocess"] / 1000 * len(list(settings["project"].glob("test/images/*")))
    return {"seconds": seconds, "box seconds": box_seconds}, torch.tensor([metrics.box.map, metrics.box.map50])


def _check(plain, accelerated):
    torch.testing.assert_close(accelerated, plain, rtol=0.01, atol=1e-6)


def measure(source, folder, side=640):
    keep_freed_memory()
    threads = torch.get_num_threads()
    from ultralytics import YOLO, utils

    utils.SETTINGS.update(sync=False)
    # It would fetch a font, even when it is told that it is offline.
    shutil.copyfile(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), utils.USER_CONFIG_DIR / "Arial.ttf")
    settings = QUIET | {"data": _write_data(source, folder), "project": folder, "imgsz": side}
    learner = fastdet.accelerate(YOLO("yolo11n.yaml"))
    learner.add_callback("on_train_start", lambda _: torch.set_num_threads(threads))  # it leaves one core idle
    learner.train(epochs=1, batch=2, nbs=2, warmup_epochs=0, amp=False, **settings)
    weights = learner.trainer.last
    models = {"plain": YOLO(weights), "accelerated": fastdet.accelerate(YOLO(weights))}
    return take_turns(partial(_validate, settings), models, 1, _check)

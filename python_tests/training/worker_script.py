"""What each process of test_distributed.py runs. The test calls the same functions alone, for the right answers."""

import json
import sys
from pathlib import Path

import torch

import fastdet
from fastdet.data import read_dataset
from fastdet.errors import FastdetError
from fastdet.models import load_model
from fastdet.training import Settings
from fastdet.training.bad_images import BadImages
from fastdet.training.distributed import join_process_group
from fastdet.training.interrupts import StopRequest
from fastdet.training.learner import Learner
from fastdet.training.reporter import Reporter
from fastdet.training.validation import Validator
from python_tests.models.small import BUILDERS, random_images

BOXES = torch.tensor([[0.1, 0.1, 0.5, 0.6], [0.6, 0.5, 0.9, 0.9], [0.0, 0.7, 0.2, 0.9]]).expand(3, 3, 4)
# The first process gets the first and last image, the second the middle one.
CASES = {
    "unequal": [[0, 1, 1], [1, -1, -1], [0, 0, -1]],
    "one has no objects": [[0, 1, -1], [-1, -1, -1], [1, -1, -1]],
    "none has objects": [[-1, -1, -1]] * 3,
}


def gradients(group):
    results = {}
    for name in ("ssd", "yolo-fc"):
        torch.manual_seed(0)
        model = BUILDERS[name](["a", "b"])
        learner = Learner(model, Settings(precision="float32", weight_decay=0, backbone_rate=1), group)
        model.eval()  # freezes batch norm and dropout
        for case, labels in CASES.items():
            model.zero_grad()
            batch = random_images(model, 3), BOXES, torch.tensor(labels)
            learner.backward(tuple(part[group.rank :: group.world_size] for part in batch))
            results[f"{name}, {case}"] = torch.cat([own.grad.flatten() for own in model.parameters()])
    return results


def validations(group, data, run):
    """On all five images, and on one, which leaves a process without any."""
    model, split = load_model(run), read_dataset(data).split("val")
    parts = (split, split[:1])
    validators = [Validator(part, model, 1, 0, group, Reporter(False)) for part in parts]
    return [list(validate(model, torch.float32, 1.0, StopRequest())[:3]) for validate in validators]


def bad_images(group):
    """Each process meets one image of its own and one that both meet."""
    bad = BadImages("training", 100, group, Reporter(False, is_main=False))
    bad.add({group.rank: f"é{'.' * group.rank}", 9: "both"})
    return bad.messages


def refusal(data, run, settings):
    try:
        fastdet.train(data, run, epochs=1, **settings)
    except FastdetError as error:
        return str(error)


if __name__ == "__main__":
    data, folder, settings = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
    with join_process_group("cpu") as group:
        refused = refusal(data, folder / "tâken", settings)
        fastdet.train(data, folder / "run", epochs=20, **settings)
        result = fastdet.train(data, folder / "run", epochs=21, resume=True, **settings)
        fastdet.train(data, folder / "timed", minutes=0.05, **settings)
        report = {
            "gradients": gradients(group),
            "validations": validations(group, data, folder / "run"),
            "ap": result.ap,
        }
        torch.save(report | {"refusal": refused, "bad_images": bad_images(group)}, folder / f"{group.rank}.pt")

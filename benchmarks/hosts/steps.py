"""Training and validation steps of a plain detector and of its accelerated twin, in turns."""

import copy
import ctypes
from functools import partial
from pathlib import Path

import torch

import fastdet
from benchmarks.agreement import PEER_SLACK, assert_agree
from benchmarks.hosts.clock import StepClock
from benchmarks.hosts.detectors import DETECTORS
from benchmarks.inputs import seed
from benchmarks.test_footprint import resident_bytes


def _training_step(detector, optimizers, inputs, model):
    """Its figures, and its loss and gradient."""
    optimizers[model].zero_grad()
    seed()  # for samplers, dropout and denoising
    ctypes.CDLL(None).malloc_trim(0)  # or freed memory, still resident, would be used unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident = resident_bytes("VmRSS")
    with StepClock(detector.network(model)).running() as clock:
        loss = detector.loss(model, inputs)
        clock.switch("network", loss)
        loss.backward()
        clock.enter("network")
        optimizers[model].step()
    figures = _times(clock) | {"bytes": resident_bytes("VmHWM") - resident}
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    return figures, (loss.detach(), gradient[None])


def _validation_step(detector, inputs, model):
    with StepClock(detector.network(model)).running() as clock:
        result = detector.validate(model, inputs)
    assert torch.is_tensor(result) or all(len(found["scores"]) for found in result)
    return _times(clock), result


def _times(clock):
    return {"seconds": clock.seconds.total(), "box seconds": clock.seconds["boxes"]}


def take_turns(step, models, rounds, check):
    """The least of each figure, under names such as "plain seconds". Each round, the other model goes first."""
    least = {}
    for turn in range(rounds):
        results = {}
        for side in sorted(models, reverse=turn % 2):
            figures, results[side] = step(models[side])
            for figure, value in figures.items():
                least[f"{side} {figure}"] = min(value, least.get(f"{side} {figure}", value))
        check(results["plain"], results["accelerated"])
    return least


def measure(name, rounds, **sizes):
    """The figures of training on "ordinary" and "crowded" images, and of "validation" on the ordinary ones."""
    detector = DETECTORS[name]._replace(**sizes)
    seed()
    examples = {images: detector.example(images) for images in ("ordinary", "crowded")}
    plain = detector.build(detector.side).train()
    for layer in plain.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # so that validation has fitting statistics after a few steps
    accelerated = fastdet.accelerate(copy.deepcopy(plain))
    models = {"plain": plain, "accelerated": accelerated}
    race = partial(take_turns, models=models, rounds=rounds, check=partial(assert_agree, slack=PEER_SLACK))

    # At a rate of 0 an optimiser does all its work, and the twins stay twins.
    optimizers = {model: torch.optim.SGD(model.parameters(), lr=0, momentum=0.9) for model in models.values()}
    jobs = {images: race(partial(_training_step, detector, optimizers, inputs)) for images, inputs in examples.items()}
    if detector.validate:
        with torch.no_grad():
            detector.before_validation(plain.eval(), examples["ordinary"])
            accelerated.eval().load_state_dict(plain.state_dict())
            jobs["validation"] = race(partial(_validation_step, detector, examples["ordinary"]))
    return jobs

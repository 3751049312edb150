"""Training and validation steps of a plain detector and of its accelerated twin, in turns."""

import copy
import traceback
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import accumulate

import torch

import fastdet
from benchmarks.agreement import PEER_SLACK, assert_agree
from benchmarks.hosts.clock import StepClock
from benchmarks.hosts.detectors import DETECTORS
from benchmarks.inputs import seed
from fastdet.hardware import keep_freed_memory


@contextmanager
def peak_tensor_bytes(figures):
    """Sets `figures["bytes"]` to the most that was held at once in tensors made within the block."""
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        yield
    changes = sorted(
        (own.start_ns(), own.nbytes()) for own in profile.kineto_results.events() if own.name() == "[memory]"
    )
    figures["bytes"] = max(accumulate(change for _, change in changes))


def _training_step(detector, optimizers, inputs, model, is_first):
    """Its figures, and its loss and gradient. The first step warms up, and gives the memory."""
    seed()  # for samplers, dropout and denoising
    figures = {}
    with (
        peak_tensor_bytes(figures) if is_first else nullcontext(),
        StepClock(detector.network(model)).running() as clock,
    ):
        loss = detector.loss(model, inputs)
        clock.switch("network", loss)
        loss.backward()
        clock.enter("network")
        optimizers[model].step()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    optimizers[model].zero_grad()
    return figures | _times(clock), (loss.detach(), gradient[None])


def _validation_step(detector, inputs, model, is_first):
    with StepClock(detector.network(model)).running() as clock:
        result = detector.validate(model, inputs)
    assert torch.is_tensor(result) or all(len(found["scores"]) for found in result)
    return _times(clock), result


def _times(clock):
    return {"seconds": clock.seconds.total(), "box seconds": clock.seconds["boxes"]}


def take_turns(step, models, rounds, check):
    """The least of each figure, under names such as "plain seconds", and what went wrong, if anything did.

    Each round, the other model goes first.
    """
    least, problem = {}, None
    for turn in range(rounds):
        results = {}
        try:
            for side in sorted(models, reverse=turn % 2):
                figures, results[side] = step(models[side], turn == 0)
                for figure, value in figures.items():
                    least[f"{side} {figure}"] = min(value, least.get(f"{side} {figure}", value))
            check(results["plain"], results["accelerated"])
        except Exception:  # the process has other jobs to finish
            problem = traceback.format_exc()
    return least, problem


def measure(name, **sizes):
    """The outcomes of training on "ordinary" and "crowded" images, and of "validation" on the ordinary ones."""
    keep_freed_memory()
    detector = DETECTORS[name]._replace(**sizes)
    seed()
    examples = {images: detector.example(images) for images in ("ordinary", "crowded")}
    plain = detector.build(detector.side).train()
    for layer in plain.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0  # so that validation has fitting statistics after a few steps
    accelerated = fastdet.accelerate(copy.deepcopy(plain))
    models = {"plain": plain, "accelerated": accelerated}
    race = partial(take_turns, models=models, rounds=detector.rounds, check=partial(assert_agree, slack=PEER_SLACK))

    # At a rate of 0 an optimiser does all its work, and the twins stay twins.
    optimizers = {model: torch.optim.SGD(model.parameters(), lr=0, momentum=0.9) for model in models.values()}
    for model, optimizer in optimizers.items():
        for weight in model.parameters():
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(
                weight
            )  # or only one job's peak would have it
    jobs = {images: race(partial(_training_step, detector, optimizers, inputs)) for images, inputs in examples.items()}
    if detector.validate:
        with torch.no_grad():
            detector.before_validation(plain.eval(), examples["ordinary"])
            accelerated.eval().load_state_dict(plain.state_dict())
            jobs["validation"] = race(partial(_validation_step, detector, examples["ordinary"]))
    return jobs

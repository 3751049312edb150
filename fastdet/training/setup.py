"""From settings to a running loop: the data, the model, the recipe and the machine."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fastdet import hardware
from fastdet.data import Split, read_class_names
from fastdet.errors import FastdetError
from fastdet.models import SSD300, Detector
from fastdet.models.model_file import build
from fastdet.models.tensor_files import TensorFile
from fastdet.training.batches import worker_count
from fastdet.training.data import RunData, read_run_data
from fastdet.training.distributed import ProcessGroup, is_alone, join_process_group
from fastdet.training.folder_lock import lock_folder
from fastdet.training.history import TrainingResult
from fastdet.training.initial_model import initial_model
from fastdet.training.learner import Learner
from fastdet.training.loop import Loop
from fastdet.training.position import Position
from fastdet.training.recipes import apply_recipe
from fastdet.training.reporter import Reporter
from fastdet.training.run_folder import RunFolder
from fastdet.training.settings import Settings


def run_training(
    data_path: str | os.PathLike[str], out: str | os.PathLike[str], asked: Settings, started: float
) -> TrainingResult:
    run = RunFolder(out, data_path)
    with _claim(run, asked) as (group, reporter):
        with group.shared_errors():
            settings = run.settings_for(asked)
            state = run.read_state() if settings.resume else None
        data = read_run_data(data_path, settings, None if state is None else state.description or {}, reporter)
        torch.manual_seed(settings.seed)
        if state is None:
            if settings.resume:
                reporter.say(f"{run.path} holds no state to resume from, so training starts at the beginning.")
            model, settings = _new_model(settings, data.train, group)
            learner, position = Learner(model, settings, group), Position()
        else:
            learner, position = _resume(state, run, settings, data, group)
            reporter.say(f"Resuming at step {position.step:,}, after {position.seconds:.0f} s.")
            del state
        _check_group(group, settings, position)
        data = data.with_classes(learner.model.classes)
        reporter.say(_summary(settings, learner, data, group))
        with _tuned_machine(group, worker_count(settings, group)):
            return Loop(learner, position, data, settings, run, group, reporter).run(started)


@contextmanager
def _claim(run: RunFolder, asked: Settings) -> Iterator[tuple[ProcessGroup, Reporter]]:
    """Join the group, with the folder locked by its main process."""
    with ExitStack() as held:
        # Alone, a refusal needs no device, which the folder's owner may well have filled.
        is_locked = held.enter_context(lock_folder(run.path)) if is_alone() else None
        group = held.enter_context(join_process_group(run.device_for(asked)))
        with group.shared_errors():
            if is_locked is None and group.is_main:
                is_locked = held.enter_context(lock_folder(run.path))
        reporter = Reporter(asked.progress and group.is_main)
        if not is_locked:
            reporter.say(f"Note: the file system has no locks, so nothing keeps a second training out of {run.path}.")
        yield group, reporter


def _new_model(settings: Settings, train: Split, group: ProcessGroup) -> tuple[Detector, Settings]:
    if settings.classes is not None:
        train = train.with_classes(read_class_names(settings.classes))
    model, settings, is_pretrained, is_detector = initial_model(settings, train.classes)
    gpus = 0 if group.device.type == "cpu" else group.world_size
    pretrained = model.backbone if is_pretrained else None
    settings = apply_recipe(settings, images=len(train), gpus=gpus, processes=group.world_size, pretrained=pretrained)
    if settings.fit_priors and isinstance(model, SSD300) and not is_detector:
        model.fit_priors(torch.from_numpy(train.normalized_boxes[~train.ignore]))
    if settings.background_start and not is_detector:
        model.start_at_background()
    return model, settings


def _resume(
    state: TensorFile, run: RunFolder, settings: Settings, data: RunData, group: ProcessGroup
) -> tuple[Learner, Position]:
    tensors, description = state
    if description is None or "position" not in description:
        raise FastdetError(f"{run.state} is not a training state")
    if difference := _data_difference(description, data):
        raise FastdetError(
            f"Cannot resume on other data: {difference}. To go on from its model, give --weights {run.path} and a new "
            "--out."
        )
    learner = Learner(build(description["model"]), settings, group)
    learner.load_state(tensors, description["scaler"])
    position = Position.from_json(description["position"])
    if settings.minutes is not None and settings.minutes != description["minutes"]:
        position.progress = min(position.seconds / (60 * settings.minutes), 1.0)
    return learner, position


def _data_difference(description: dict[str, Any], data: RunData) -> str | None:
    if data.counts() != description["images"]:
        return f"the run had {description['images']} training and validation images, and this set has {data.counts()}"
    fingerprint = data.with_classes(description["model"]["classes"]).fingerprint()
    if description.get("fingerprint", fingerprint) != fingerprint:  # older states have none
        return "the images' names or splits, or the validation images' objects, are not those that the run had"
    return None


def _check_group(group: ProcessGroup, settings: Settings, position: Position) -> None:
    if (settings.batch_size or 0) < group.world_size:
        raise FastdetError(f"batch_size is over all processes, so it must be at least {group.world_size}")
    # This also holds the main process back until all have read the folder.
    latest, negated_earliest = group.max(position.step, -position.step)
    if latest != -negated_earliest:
        raise FastdetError("To resume on several machines, each needs the same run folder")


def _summary(settings: Settings, learner: Learner, data: RunData, group: ProcessGroup) -> str:
    length = f"{settings.epochs} epochs" if settings.minutes is None else f"{settings.minutes:g} minutes"
    where = f"{group.device.type}" + (f" x {group.world_size}" if group.world_size > 1 else "")
    return (
        f"Training {settings.model} ({settings.backbone or 'Darknet body'}) for {length}: {learner.model.num_classes} "
        f"classes, {len(data.train):,} + {len(data.val):,} validation images, batch {settings.batch_size}, {where}, "
        f"{str(learner.dtype).removeprefix('torch.')}."
    )


@contextmanager
def _tuned_machine(group: ProcessGroup, workers: int) -> Iterator[None]:
    threads, was_benchmarking = torch.get_num_threads(), torch.backends.cudnn.benchmark
    if group.device.type == "cpu":
        hardware.keep_freed_memory()
    torch.set_num_threads(max(1, min(threads, group.cores - workers)))  # the workers get cores of their own
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = was_benchmarking

"""From settings to a running loop: the data, the model, the recipe and the machine."""

import math
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

import torch

from fastdet import hardware
from fastdet.data.dataset import samples_per_pass, tile_counts
from fastdet.data.images.decoding import measure_pixel_range
from fastdet.errors import FastdetError, option_name
from fastdet.models import SSD300, Detector
from fastdet.models.model_file import restore
from fastdet.models.tensor_files import TensorFile
from fastdet.pixel_format import PixelFormat
from fastdet.prediction.postprocess import max_detections_for
from fastdet.training.batches import worker_count
from fastdet.training.capacity import check_capacity, fit_priors
from fastdet.training.data import RunData, chosen_classes, evenly_spread, read_run_data
from fastdet.training.data_identity import difference
from fastdet.training.distributed import ProcessGroup, is_alone, join_process_group
from fastdet.training.folder_lock import lock_folder
from fastdet.training.history import TrainingResult
from fastdet.training.hooks import Hooks
from fastdet.training.initial_model import initial_model
from fastdet.training.learner import Learner, state_parts
from fastdet.training.loop import Loop
from fastdet.training.position import Position
from fastdet.training.recipes import apply_recipe
from fastdet.training.reporter import Reporter
from fastdet.training.run_folder import RunFolder
from fastdet.training.settings import Settings
from fastdet.wording import counted

_MEASURED_IMAGES = 100  # for the range of 16-bit pixels


def run_training(
    data_path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    asked: Settings,
    given: Collection[str],
    hooks: Hooks,
    started: float,
) -> TrainingResult:
    run = RunFolder(out, data_path)
    with _claim(run, asked, given) as (group, reporter):
        with group.shared_errors():
            settings = run.settings_for(asked, given)
            hooks.check(settings)
            state = run.read_state() if settings.resume else None
        data = read_run_data(data_path, settings, state, reporter)
        torch.manual_seed(settings.seed)
        if state is None:
            if settings.resume:
                reporter.say(f"{run.path} holds no state to resume from, so training starts at the beginning.")
            model, settings = _new_model(settings, data, group)
            check_capacity(model, data.train, reporter)
            learner = Learner(model, settings, group)
            samples = int(samples_per_pass(tile_counts(data.train, model.framing)).sum())
            position = Position(steps_per_epoch=math.ceil(samples / (settings.batch_size or 1)))
        else:
            learner, position = _resume(state, run, settings, data, group, reporter)
            reporter.say(f"Resuming at step {position.step:,}, after {position.seconds:.0f} s.")
            del state
        _check_group(group, settings, position)
        data = data.with_classes(learner.model.classes)
        reporter.say(_summary(settings, learner, data, group))
        with _tuned_machine(group, worker_count(settings, group)):
            return Loop(learner, position, data, settings, run, group, reporter, hooks).run(started)


@contextmanager
def _claim(run: RunFolder, asked: Settings, given: Collection[str]) -> Iterator[tuple[ProcessGroup, Reporter]]:
    """Join the group, with the folder locked by its main process."""
    with ExitStack() as held:
        # Alone, a refusal needs no device, which the folder's owner may well have filled.
        is_locked = held.enter_context(lock_folder(run.path)) if is_alone() else None
        group = held.enter_context(join_process_group(run.device_for(asked, given)))
        with group.shared_errors():
            if is_locked is None and group.is_main:
                is_locked = held.enter_context(lock_folder(run.path))
        reporter = Reporter(asked.progress, group.is_main)
        if not is_locked:
            reporter.say(f"Note: the file system has no locks, so nothing keeps a second training out of {run.path}.")
        yield group, reporter


def _new_model(settings: Settings, data: RunData, group: ProcessGroup) -> tuple[Detector, Settings]:
    train = data.train
    if (classes := chosen_classes(settings)) is not None:
        train = train.with_classes(classes)
    model, settings, is_pretrained, is_detector = initial_model(settings, train, group)
    gpus = 0 if group.device.type == "cpu" else group.world_size
    pretrained = model.backbone if is_pretrained else None
    samples = int(samples_per_pass(tile_counts(train, model.framing)).sum())
    settings = apply_recipe(settings, images=samples, gpus=gpus, processes=group.world_size, pretrained=pretrained)
    if settings.fit_priors and isinstance(model, SSD300) and not is_detector:
        fit_priors(model, train)
    if settings.background_start and not is_detector:
        model.start_at_background()
    model.iou_threshold = settings.iou_threshold or 0.0
    measured = evenly_spread(train, _MEASURED_IMAGES)
    model.pixel_format = PixelFormat(measure_pixel_range(str(record.path) for record in measured))
    model.max_detections = max_detections_for(train, data.val)
    return model, settings


def _resume(
    state: TensorFile, run: RunFolder, settings: Settings, data: RunData, group: ProcessGroup, reporter: Reporter
) -> tuple[Learner, Position]:
    tensors, description = state
    assert description is not None
    data = data.with_classes(description["model"]["classes"])
    if cause := difference(state, data.train, data.val):
        raise FastdetError(
            f"Cannot resume on other data: {cause}. To go on from its model, give --weights {run.path} and a new --out."
        )
    if removed := sum(description["images"]) - sum(data.counts()):
        reporter.warn(f"The run goes on without {counted(removed, 'image')} that the set no longer has.")
    model = restore(description["model"], description["format_version"], state_parts(tensors)["model"], run.state)
    learner = Learner(model, settings, group)
    learner.load_state(tensors, description["scaler"])
    saved = description["position"]
    if description["format_version"] == 1:
        saved = saved | {"steps_per_epoch": math.ceil(description["images"][0] / (settings.batch_size or 1))}
    position = Position.from_json(saved)
    if settings.minutes is not None and settings.minutes != description["minutes"]:
        position.progress = min(position.seconds / (60 * settings.minutes), 1.0)
    return learner, position


def _check_group(group: ProcessGroup, settings: Settings, position: Position) -> None:
    if (settings.batch_size or 0) < group.world_size:
        raise FastdetError(
            f"{option_name('batch_size')} is over all processes, so it must be at least {group.world_size}"
        )
    # This also holds the main process back until all have read the folder.
    latest, negated_earliest = group.max(position.step, -position.step)
    if latest != -negated_earliest:
        raise FastdetError("To resume on several machines, each needs the same run folder")


def _summary(settings: Settings, learner: Learner, data: RunData, group: ProcessGroup) -> str:
    length = counted(settings.epochs or 0, "epoch") if settings.minutes is None else f"{settings.minutes:g} min"
    where = f"{group.device.type}" + (f" x {group.world_size}" if group.world_size > 1 else "")
    return (
        f"Training {settings.model} ({settings.backbone or 'Darknet body'}) for {length}: "
        f"{counted(learner.model.num_classes, 'class')}, {len(data.train):,} + {len(data.val):,} validation images, "
        f"batch {settings.batch_size}, {where}, {str(learner.dtype).removeprefix('torch.')}.\n"
        f"The model sees {learner.model.framing}."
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

"""The training loop: steps, validation and saving, for a number of epochs or of minutes."""

import math
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from fastdet.data import DetectionDataset, Split
from fastdet.data.dataset import tile_counts
from fastdet.errors import FastdetError
from fastdet.models import save_model
from fastdet.models.detector import DEFAULT_MIN_SCORE
from fastdet.models.model_file import describe
from fastdet.models.tensor_files import write_tensors
from fastdet.training.bad_images import BadImages, TooManyBadImagesError, most_bad_images
from fastdet.training.batches import Batch, BatchLoader, training_keys, worker_count
from fastdet.training.curves import plot_curves
from fastdet.training.data import RunData, evenly_spread
from fastdet.training.data_identity import identity
from fastdet.training.distributed import ProcessGroup
from fastdet.training.history import Epoch, TrainingResult
from fastdet.training.hooks import Hooks, TensorBoardLog
from fastdet.training.interrupts import TERMINATION_SIGNALS, deferred_signals, exit_for
from fastdet.training.learner import Learner
from fastdet.training.pacing import PeriodicTask, timed_progress
from fastdet.training.position import Position
from fastdet.training.recipes import AUGMENTATIONS, rate_factor
from fastdet.training.reporter import Reporter
from fastdet.training.run_folder import RunFolder
from fastdet.training.settings import Settings
from fastdet.training.validation import Validation, Validator
from fastdet.wording import counted

_GPU_STEPS_PER_READ = 100  # reading the loss waits for the GPU
_SECONDS_PER_SAVE = 300  # within a long epoch
_ALWAYS_VALIDATED_EPOCHS = 20
_TRAINED_PER_VALIDATED_IMAGE = 16  # a forward pass costs about half a step, so validation takes some 3% of the time
_VALIDATIONS_PER_PATIENCE = 3  # at least, so that one unlucky score does not end a run
_VALIDATION_COST = 0.6  # of a training step on as many images, until it has been measured
_MOST_TIME_PER_VALIDATION = 0.2  # of a timed run
_EXIT_SECONDS = 1.0
_CACHE_BYTES = 512 << 20  # of decoded training images, over all workers


class DivergedError(FastdetError):
    """The loss or the weights stopped being finite. Nothing was saved after that."""


class Loop:
    """Runs `learner` on from `position` to the end of the schedule. Every process of the group makes the same calls."""

    def __init__(
        self,
        learner: Learner,
        position: Position,
        data: RunData,
        settings: Settings,
        run: RunFolder,
        group: ProcessGroup,
        reporter: Reporter,
        hooks: Hooks,
    ) -> None:
        self._learner, self._at, self._data = learner, position, data
        self._train, self._val = data.train, data.val
        self._settings, self._run, self._group, self._reporter = settings, run, group, reporter
        self._hooks = hooks
        self._tensorboard: TensorBoardLog | None = None
        self._tiles_per_image = float(tile_counts(data.val, learner.model.framing).mean())
        self._batch_size = settings.batch_size or 1
        self._steps_per_epoch = position.steps_per_epoch
        self._workers, self._identity = worker_count(settings, group), identity(data.train, data.val)
        self._bad_images = BadImages("training", len(data.train), group, reporter)
        self._open = ExitStack()
        # Before a run's first validation, a model in its folder is an earlier run's.
        self._best = run.best_scores() if position.history else None
        self._is_replacing, self._has_taken_over = settings.overwrite and bool(run.files()), False
        self._validator: Validator | None = None
        self._unread_losses: list[torch.Tensor] = []
        self._step_seconds, self._steps_timed = 0.0, 0
        self._saving = PeriodicTask(self._save_state, share=0.02)
        self._logging = PeriodicTask(lambda: run.write_log(position.history), share=0.005)
        self._plotting = PeriodicTask(
            lambda: plot_curves(position.history, run.curves), share=0.005, expected_seconds=1.5
        )

    def run(self, started: float) -> TrainingResult:
        """Train; `started` is the monotonic time at which this session began."""
        at = self._at
        self._advance(0.0)
        if self._is_finished():
            more = "--epochs or --minutes" if at.progress == 1 else "--patience"
            self._reporter.say(f"This run has finished. More {more} would extend it.")
            return self._result()
        self._origin = started - at.seconds
        with deferred_signals() as self._stop_request, closing(self._reporter), self._open:
            self._tick()
            try:
                self._take_steps()
            except TooManyBadImagesError:
                if self._has_taken_over:
                    self._save_everything()
                raise
            self._save_everything()
        if not self._is_finished():
            self._reporter.say(f"Stopped at step {at.step:,}. Go on from there with --resume.")
            if self._best is None and self._run.model.exists():
                self._reporter.say(f"Until the first epoch ends, {self._run.model} remains the earlier model.")
        if not self._is_finished() or self._stop_signal in TERMINATION_SIGNALS:
            raise exit_for(self._stop_signal)
        return self._result()

    def _take_steps(self) -> None:
        """Until the schedule ends or a signal asks to stop."""
        at = self._at
        if at.epoch_steps and self._is_epoch_over():  # an earlier session stopped in its validation
            self._end_epoch()
        with closing(self._batches()) as batches:
            while self._goes_on():
                self._step(next(batches))
                if not self._is_replacing:  # a run that is being replaced stays whole until there is something to save
                    self._take_over()
                if self._is_epoch_over():
                    self._end_epoch()
                if self._goes_on():
                    self._run_due_tasks()

    def _goes_on(self) -> bool:
        return self._at.progress < 1 and not self._stop_signal and not self._is_finished()

    def _is_finished(self) -> bool:
        return not self._at.epoch_steps and (self._at.progress == 1 or self._is_out_of_patience())

    def _is_epoch_over(self) -> bool:
        return self._at.progress == 1 or self._at.step % self._steps_per_epoch == 0

    def _take_over(self) -> None:
        """Make the first change to the folder. This waits for a step, so that a run that cannot start makes none."""
        if not self._has_taken_over and self._group.is_main:
            self._run.take_over(self._settings)
        self._has_taken_over = True

    def _batches(self) -> Generator[Batch]:
        settings, group = self._settings, self._group
        model, augmentation = self._learner.model, self._hooks.augmentation or AUGMENTATIONS[settings.augmentation]
        cache_bytes = _CACHE_BYTES // max(self._workers, 1)
        dataset = DetectionDataset(
            self._train, model.framing, augmentation, settings.seed, model.pixel_format, cache_bytes
        )
        keys = training_keys(dataset, self._batch_size, settings.seed, self._at.step, group)
        with closing(
            BatchLoader(dataset, keys, self._workers, group.device, most_bad_images(len(self._train)))
        ) as loader:
            for batch in loader:
                self._bad_images.add(loader.failures)
                loader.failures.clear()
                assert batch is not None  # or else there were too many
                yield batch

    def _step(self, batch: Batch) -> None:
        """Take one step and advance the schedule."""
        at, settings = self._at, self._settings
        self._seed_step()
        at.learning_rate = (settings.learning_rate or 0.0) * rate_factor(settings, at.progress)
        self._unread_losses.append(self._learner.step(batch, at.step, at.learning_rate))
        at.step += 1
        at.epoch_steps += 1
        is_epoch_end = at.step % self._steps_per_epoch == 0
        if is_epoch_end or self._group.device.type == "cpu" or len(self._unread_losses) == _GPU_STEPS_PER_READ:
            self._read_losses()

        spent = self._tick()
        at.epoch_seconds += spent
        self._steps_timed += 1
        self._step_seconds += (spent - self._step_seconds) / max(self._steps_timed - 1, 1)  # the first one warms up
        self._advance(spent)
        self._reporter.show_progress(at.progress, len(at.history) + 1)

    def _advance(self, spent: float) -> None:
        at, epochs = self._at, self._settings.epochs
        if epochs is not None:
            at.progress = min(at.step / (epochs * self._steps_per_epoch), 1.0)
        elif spent:
            at.progress = timed_progress(at.progress, spent, self._seconds_left())

    def _seed_step(self) -> None:
        """Tie dropout to the step's number, so that no generator's state has to be saved."""
        seed = int(np.random.SeedSequence([self._settings.seed, self._at.step, self._group.rank]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self._group.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _tick(self) -> float:
        """Agree with the group on the time and on stopping. Returns the seconds since the last tick."""
        before = self._at.seconds
        closing_seconds = 1.5 * self._saving.seconds + self._plotting.seconds + _EXIT_SECONDS
        self._at.seconds, self._closing_seconds, stop_signal = self._group.max(
            time.monotonic() - self._origin, closing_seconds, self._stop_request.signal
        )
        self._stop_signal = int(stop_signal)
        return self._at.seconds - before

    @property
    def _budget(self) -> float:
        return math.inf if self._settings.minutes is None else 60 * self._settings.minutes

    def _seconds_per_validation(self, images: int) -> float:
        batches = images * self._tiles_per_image / self._batch_size
        return self._at.validation_seconds or _VALIDATION_COST * self._step_seconds * batches

    def _seconds_left(self) -> float:
        """The time for further steps, once one more has ended and the last validation and saving are set aside."""
        validation = min(self._seconds_per_validation(len(self._val)), _MOST_TIME_PER_VALIDATION * self._budget)
        next_step = self._step_seconds if self._steps_timed > 1 else 0.0
        return self._budget - self._at.seconds - next_step - validation - self._closing_seconds

    def _read_losses(self) -> None:
        if self._unread_losses:
            self._at.epoch_loss += float(torch.stack(self._unread_losses).sum())
            self._unread_losses.clear()
        if not math.isfinite(self._at.epoch_loss):
            raise self._diverged("The training loss")

    def _diverged(self, what: str) -> DivergedError:
        advice = f"The learning rate ({self._settings.learning_rate:g}) is probably too high: lower --learning-rate"
        if self._learner.dtype == torch.float16:
            advice += ". Or float16 overflowed: use --precision float32"
        if self._has_taken_over:
            advice += ", and add --resume" + (" in place of --overwrite" if self._settings.overwrite else "")
        kept = "No model was saved." if self._best is None else f"The last good model is {self._run.model}."
        if self._best is None and self._run.model.exists():
            kept += f" The earlier {self._run.model} is unchanged."
        return DivergedError(f"{what} is not finite at step {self._at.step:,}. {advice}. {kept}")

    def _end_epoch(self) -> None:
        at = self._at
        self._read_losses()
        loss = float(self._group.sum(torch.tensor(at.epoch_loss))) / (self._group.world_size * at.epoch_steps)
        number, share = len(at.history) + 1, at.epoch_steps / self._steps_per_epoch
        is_due = at.progress == 1 or self._is_validation_due(number)
        if is_due and self._seconds_left() < self._seconds_per_validation(len(self._val)) and self._steps_timed > 1:
            at.progress = 1.0  # there is no time for two
        val_loss = ap = ap50 = None
        is_best, validation_seconds = False, 0.0
        if is_due:
            if (validation := self._validate()) is None:  # a scheduler waits only seconds for the state
                self._tick()
                return
            val_loss, ap, ap50, best_f1 = validation
            is_best = self._best is None or ap >= self._best["ap"]
            if is_best:
                f1, min_score = best_f1 or (None, DEFAULT_MIN_SCORE)
                self._best = {"epoch": number, "epoch_share": share, "ap": ap, "ap50": ap50}
                self._best |= {"f1": f1, "min_score": min_score}
                self._save_model(self._best)
            validation_seconds = at.validation_seconds = self._tick()
        speed = at.epoch_steps * self._batch_size / at.epoch_seconds
        row = Epoch(number, loss, val_loss, at.learning_rate, ap, ap50, at.epoch_seconds + validation_seconds, speed)
        at.history.append(row)
        at.epoch_steps, at.epoch_loss, at.epoch_seconds = 0, 0.0, 0.0
        self._reporter.show_epoch(row, share, is_best)
        if at.progress < 1 and self._is_out_of_patience():
            self._reporter.say(f"Stopping, as AP has not risen for {counted(self._settings.patience or 0, 'epoch')}.")
        if self._group.is_main:
            self._call_hooks(row)

    def _is_out_of_patience(self) -> bool:
        history, patience = self._at.history, self._settings.patience
        scored = [row for row in history if row.ap is not None]
        if patience is None or not scored:
            return False
        return scored[-1].epoch - max(scored, key=lambda row: row.ap or 0.0).epoch >= patience

    def _call_hooks(self, row: Epoch) -> None:
        if self._settings.tensorboard:
            if self._tensorboard is None:
                log = TensorBoardLog(self._run.tensorboard, self._at.history[:-1])
                self._tensorboard = self._open.enter_context(closing(log))
            self._tensorboard.add(row)
        if self._hooks.on_epoch is not None:
            try:
                self._hooks.on_epoch(row)
            except BaseException:  # a tuner ends its trials so, and a slip in the function must not cost the run
                self._save_files()
                raise

    def _is_validation_due(self, epoch: int) -> bool:
        at, settings = self._at, self._settings
        if epoch == 1 or ((settings.epochs or math.inf) <= _ALWAYS_VALIDATED_EPOCHS and not settings.validate_every):
            return True
        if settings.validate_every is not None:
            return epoch % settings.validate_every == 0
        scored = [row.epoch for row in at.history if row.ap is not None]
        if settings.patience is not None and epoch - scored[-1] >= settings.patience / _VALIDATIONS_PER_PATIENCE:
            return True
        trained = (at.step - at.validated_at_step) * self._batch_size
        return trained >= _TRAINED_PER_VALIDATED_IMAGE * (at.validation_images or 0) * self._tiles_per_image

    def _validate(self) -> Validation | None:
        learner, settings = self._learner, self._settings
        if self._validator is None:
            split, batch_size = self._affordable_validation(), math.ceil(self._batch_size / self._group.world_size)
            self._validator = Validator(split, learner.model, batch_size, self._workers, self._group, self._reporter)
            self._open.callback(self._validator.close)
        self._check_weights()
        weight = settings.localization_weight
        validation = self._validator(
            learner.result, learner.dtype, 1.0 if weight is None else weight, self._stop_request
        )
        if validation is None:
            return None
        if not math.isfinite(validation.loss):
            raise self._diverged("The validation loss")
        self._at.validated_at_step = self._at.step
        return validation

    def _affordable_validation(self) -> Split:
        """All validation images, or in a run too short for those, an evenly spread part of them."""
        at, count = self._at, len(self._val)
        if at.validation_images is None:
            affordable = _MOST_TIME_PER_VALIDATION * self._budget / max(self._seconds_per_validation(1), 1e-9)
            at.validation_images = int(min(count, max(affordable, self._batch_size / self._tiles_per_image, 1)))
            if at.validation_images < count:
                self._reporter.say(
                    f"To keep to the time, validation uses {at.validation_images:,} of {count:,} images."
                )
        return evenly_spread(self._val, at.validation_images)

    def _check_weights(self) -> None:
        if not self._learner.is_finite():
            raise self._diverged("A weight")

    def _run_due_tasks(self) -> None:
        if not self._group.is_main:
            return
        if self._at.epoch_steps == 0:
            self._saving.run_if_due()
            self._logging.run_if_due()
            self._plotting.run_if_due()
        elif min(self._saving.idle_seconds, self._at.epoch_seconds) > _SECONDS_PER_SAVE:
            self._saving.run_if_due()

    def _save_model(self, scores: dict[str, Any]) -> None:
        self._take_over()
        if self._group.is_main:
            settings = self._settings
            division = {"seed": settings.seed, "train_split": settings.train_split} | self._data.notes
            division |= {"format": settings.format} if settings.format else {}
            self._learner.result.min_score = scores["min_score"]
            save_model(self._learner.result, self._run.model, scores | division)

    def _save_everything(self) -> None:
        self._read_losses()
        if self._group.is_main:
            self._save_files()
        self._tick()  # nobody returns before the files exist

    def _save_files(self) -> None:
        # A finished state is written last, as it promises that the rest is there; an interrupted one first.
        tasks = [self._logging, self._plotting, self._saving]
        for task in tasks if self._is_finished() else reversed(tasks):
            task.run()

    def _save_state(self) -> None:
        self._read_losses()
        self._check_weights()
        self._take_over()
        tensors, scaler = self._learner.state()
        description = {
            "model": describe(self._learner.model),
            "position": asdict(self._at),
            "scaler": scaler,
            "images": self._data.counts(),
            "minutes": self._settings.minutes,
            **self._data.notes,
        }
        write_tensors(self._run.state, tensors | self._identity, description)

    def _result(self) -> TrainingResult:
        best, at = self._best, self._at
        if best is None:
            raise FastdetError(f"{self._run.model} is missing. More --epochs or --minutes would write a new one.")
        bad_images = [self._bad_images, *([self._validator.bad_images] if self._validator else [])]
        return TrainingResult(
            self._run.model,
            self._learner.model.classes,
            best["epoch"],
            best["ap"],
            best["ap50"],
            at.seconds,
            at.history,
            min_score=best.get("min_score", DEFAULT_MIN_SCORE),  # a model in format 1 has none of these three
            f1=best.get("f1"),
            best_epoch_share=best.get("epoch_share", 1.0),
            left_out=[message for own in bad_images for message in own.messages.values()],
        )

"""Epochs, validation, early stopping and when to save."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.trainer.run_folder import Epoch, Progress, Scores, TrainingFolder
from dgl_dgcnhn.trainer.training import checkpoints
from dgl_dgcnhn.trainer.training.local_model import Diverged, Parameters
from dgl_dgcnhn.trainer.training.signals import Stopped, agreed, deferred_signals
from dgl_dgcnhn.trainer.training.trainer import Trainer

log = logging.getLogger(__name__)


class Loop:
    """Every decision rests on all-reduced values, so all ranks take it at the same step."""

    def __init__(self, trainer: Trainer, run: TrainingFolder | None) -> None:
        """Without `run`, nothing is written."""
        self.trainer = trainer
        self.run = run
        self.validation_scores: Callable[[], Scores] | None = None  # a collective, of the model as it stands
        self.model = trainer.model
        self.world = trainer.model.world
        self.config = trainer.model.config
        self.recipe = trainer.recipe
        self.progress = Progress()
        self.best: Parameters | None = None
        self._board: Any = None
        self._clock = 0.0

    def _settle(self) -> None:
        """Book the loss and the time since the clock was set."""
        self.progress.epoch_loss += self.trainer.take_loss()
        self.progress.epoch_seconds += time.perf_counter() - self._clock
        if not math.isfinite(self.progress.epoch_loss):
            raise Diverged(f"The loss is not finite by step {self.progress.step}")

    def _validate(self, record: Epoch) -> None:
        progress = self.progress
        self.world.doing = f"the validation after epoch {record['epoch']}"
        self.trainer.free_buffers()
        assert self.validation_scores is not None
        record["validation"] = self.validation_scores()
        score = record["validation"][self.config.eval.monitor]
        progress.evaluations_since_best += 1
        if progress.best_score is None or score > progress.best_score:
            progress.best_epoch = record["epoch"]
            progress.best_score = score
            progress.evaluations_since_best = 0
            self.best = None  # freed before its successor is made
            self.best = self.model.snapshot()
        log.info(
            "epoch %d: loss %.5f, validation %s %.4f", record["epoch"], record["loss"], self.config.eval.monitor, score
        )

    def _record(self, records: list[Epoch], mode: str) -> None:
        with self.world.together():
            if self.run is not None and self.world.leads:
                self.run.write_history(records, mode)
        for record in records[-1:] if self._board else ():
            scalars = {"train/loss": record["loss"], "train/lr": record["lr"], "train/seconds": record["seconds"]}
            scalars |= {f"validation/{key}": value for key, value in record.get("validation", {}).items()}
            for tag, value in scalars.items():
                self._board.add_scalar(tag, value, record["epoch"])

    def _close_epoch(self) -> None:
        progress = self.progress
        steps = progress.step - len(progress.history) * self.recipe.steps_per_epoch
        record: Epoch = {
            "epoch": len(progress.history) + 1,
            "loss": progress.epoch_loss / steps,
            "seconds": progress.epoch_seconds,
            "step": progress.step,
            "lr": self.trainer.rate(progress.step - 1),
        }
        progress.epoch_loss = progress.epoch_seconds = 0.0
        progress.history.append(record)
        if self.validation_scores and record["epoch"] % self.recipe.eval_every == 0:
            self._validate(record)
        self._record([record], "a")

    def _out_of_patience(self) -> bool:
        return 0 < self.config.train.patience <= self.progress.evaluations_since_best

    def _train(self, last_step: int, signals: list[int]) -> None:
        trainer = self.trainer
        progress = self.progress
        train = self.config.train
        saved_at = self._clock = time.perf_counter()
        with progress_bar(total=last_step, initial=progress.step, desc="training", unit="step") as bar:
            while progress.step < last_step and not self._out_of_patience():
                self.world.doing = f"training step {progress.step + 1}"
                trainer.step(progress.step)
                progress.step += 1
                bar.update()
                overdue = time.perf_counter() - saved_at > 60 * train.checkpoint_minutes
                stop, due = agreed(signals, overdue, self.world)
                due |= progress.step == last_step
                ends_epoch = progress.step % self.recipe.steps_per_epoch == 0
                if not (ends_epoch or stop or due):
                    continue
                self._settle()
                if ends_epoch:
                    self._close_epoch()
                    bar.set_postfix(epoch=len(progress.history), loss=progress.history[-1]["loss"], refresh=False)
                    due |= len(progress.history) % train.checkpoint_every == 0 or self._out_of_patience()
                if self.run is not None and (due or stop):
                    checkpoints.save(self.run.checkpoints, trainer, progress, self.best)
                    saved_at = time.perf_counter()
                if stop:
                    log.warning("Stopped after step %d. The same command with --resume continues.", progress.step)
                    raise Stopped(stop)
                self._clock = time.perf_counter()

    def fit(self, max_steps: int | None = None) -> None:
        """Train from `progress` on, and leave the model with the best weights, or without validation the last."""
        progress = self.progress
        last_step = self.trainer.total_steps
        self._record(progress.history, "w")
        if self.run is not None and self.config.runtime.tensorboard and self.world.leads:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.run.tensorboard, purge_step=len(progress.history) + 1)
        try:
            with deferred_signals() as signals:
                self._train(min(last_step, max_steps or last_step), signals)
            if self._out_of_patience():
                log.info(
                    "Stopping early: %s has not risen since epoch %d.", self.config.eval.monitor, progress.best_epoch
                )
            # These follow the last checkpoint, so that a run that is extended later goes on as an unbroken one would.
            if progress.step % self.recipe.steps_per_epoch:
                self._close_epoch()
            if self.validation_scores and "validation" not in progress.history[-1]:
                self._validate(progress.history[-1])
                self._record(progress.history, "w")
        finally:
            if self._board:
                self._board.close()
        self.trainer.free_buffers()
        if self.best is not None:
            self.model.adopt(self.best)

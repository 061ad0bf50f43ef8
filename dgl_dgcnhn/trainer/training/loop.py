"""Epochs, validation, early stopping and when to save."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
import torch
from torch.profiler import record_function

from dgl_dgcnhn.common import memory
from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.errors import Stopped
from dgl_dgcnhn.trainer.distributed.meter import Lap
from dgl_dgcnhn.trainer.run_folder import Epoch, Progress, Scores, TrainingFolder
from dgl_dgcnhn.trainer.training import checkpoints
from dgl_dgcnhn.trainer.training.local_model import Diverged, Parameters
from dgl_dgcnhn.trainer.training.signals import Ballot, voting
from dgl_dgcnhn.trainer.training.trainer import Trainer
from dgl_dgcnhn.trainer.training.watching import UNWATCHED, Journal, Watchers, tracing

log = logging.getLogger(__name__)

_STEPS_BEFORE_A_TRACE = 4  # which compile kernels, and capture a CUDA graph


class _Stretch(NamedTuple):
    """Some steps of one epoch, which are not booked yet."""

    last_step: int
    loss: torch.Tensor  # this rank's share, on its device
    lap: Lap


class Loop:
    """Every decision rests on all-reduced values, so all ranks take it at the same step.

    An epoch may be a single step. So its end waits for nothing, and epochs are booked some at a time.
    """

    def __init__(self, trainer: Trainer, run: TrainingFolder | None, watchers: Watchers = UNWATCHED) -> None:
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
        self._watchers = watchers
        self._stretches: list[_Stretch] = []
        self._waiting_by_rank = np.zeros(self.world.size)  # in this epoch, since this job began
        self._peak_memory = 0

    def _usage(self) -> np.ndarray:
        """A collective: returns [stretches, ranks, 3], the seconds of waiting, the bytes sent and the peak memory."""
        world = self.world
        peak = torch.cuda.max_memory_allocated() if world.device.type == "cuda" else memory.resident()[1]
        usage = np.zeros((len(self._stretches), world.size, 3))
        usage[:, world.rank] = [(each.lap.waiting_seconds, each.lap.bytes_sent, peak) for each in self._stretches]
        world.sum(torch.from_numpy(usage))
        return usage

    def _book(self) -> None:
        """A collective, which waits for the device."""
        progress = self.progress
        losses = self.trainer.whole_losses([each.loss for each in self._stretches])
        for stretch, loss, usage in zip(self._stretches, losses, self._usage(), strict=True):
            waiting, sent, peaks = usage.T
            progress.epoch_loss += loss
            progress.epoch_seconds += stretch.lap.seconds
            progress.epoch_waiting_seconds += float(waiting.mean())
            progress.epoch_bytes_sent += int(sent.sum())
            self._waiting_by_rank += waiting
            self._peak_memory = int(peaks.max())
            if not math.isfinite(progress.epoch_loss):
                raise Diverged(f"The loss is not finite by step {stretch.last_step}")
            if stretch.last_step % self.recipe.steps_per_epoch == 0:
                self._close_epoch(stretch.last_step)
        self._stretches.clear()

    def _close_epoch(self, step: int) -> None:
        progress = self.progress
        seconds = progress.epoch_seconds
        compute = max(seconds - progress.epoch_waiting_seconds, 0)
        waits = self._waiting_by_rank
        record: Epoch = {
            "epoch": len(progress.history) + 1,
            "loss": progress.epoch_loss / (step - len(progress.history) * self.recipe.steps_per_epoch),
            "seconds": seconds,
            "step": step,
            "lr": self.trainer.rate(step - 1),
            "compute_seconds": compute,
            "waiting_seconds": seconds - compute,
            "bytes_sent": progress.epoch_bytes_sent,
            "peak_memory_bytes": self._peak_memory,
            "slowest_rank": int(waits.argmin()),  # the one that the others wait for
            "slowest_compute_seconds": compute + float(waits.mean() - waits.min()),
        }
        progress.history.append(record)
        progress.epoch_loss = progress.epoch_seconds = progress.epoch_waiting_seconds = 0.0
        progress.epoch_bytes_sent = 0
        waits.fill(0)

    @record_function("validation")
    def _validate(self) -> None:
        progress = self.progress
        record = progress.history[-1]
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

    def _out_of_patience(self) -> bool:
        return 0 < self.config.train.patience <= self.progress.evaluations_since_best

    def _complete_epochs(self, last_step: int) -> list[Epoch]:
        """Returns the history without the very last epoch, which may still be validated."""
        return [record for record in self.progress.history if record["step"] != last_step]

    def _after_a_step(self, last_step: int, ballot: Ballot, journal: Journal) -> None:
        progress = self.progress
        meter = self.world.meter
        epoch, into_the_next = divmod(progress.step, self.recipe.steps_per_epoch)
        ends_epoch = not into_the_next
        validates = ends_epoch and bool(self.validation_scores) and epoch % self.recipe.eval_every == 0
        saves = progress.step == last_step or (ends_epoch and epoch % self.config.train.checkpoint_every == 0)
        decision = ballot.vote(at_once=validates or saves)
        books = validates or saves or decision.save or decision.report
        if not (ends_epoch or books):
            return
        lap = meter.stop()
        self._stretches.append(_Stretch(progress.step, self.trainer.take_own_loss(), lap))
        if books:
            self._book()
            if validates:
                self._validate()
            journal.add(self._complete_epochs(last_step))
        if self.run is not None and (saves or decision.save or self._out_of_patience()):
            checkpoints.save(self.run.checkpoints, self.trainer, progress, self.best)
        if saves or decision.save:
            ballot.saved()
        if decision.stop:
            log.warning("Stopped after step %d. The same command with --resume continues.", progress.step)
            raise Stopped(decision.stop)
        meter.start(self.world.device)

    def _traced_steps(self, last_step: int) -> range:
        count = self._watchers.steps
        first = max(min(self.progress.step + _STEPS_BEFORE_A_TRACE, last_step - count), self.progress.step)
        return range(first, first + count)

    def _train(self, last_step: int, ballot: Ballot, journal: Journal) -> None:
        progress = self.progress
        traced = self._traced_steps(last_step)
        self.world.meter.start(self.world.device)
        bar = progress_bar(total=last_step, initial=progress.step, desc="training", unit="step")
        with bar, ExitStack() as trace:
            while progress.step < last_step and not self._out_of_patience():
                if self._watchers.trace and progress.step == traced.start:
                    trace.enter_context(tracing(self._watchers.trace, self.world))
                self.world.doing = f"training step {progress.step + 1}"
                self.trainer.step(progress.step)
                progress.step += 1
                bar.update()
                self._after_a_step(last_step, ballot, journal)
                if progress.history:
                    bar.set_postfix(epoch=len(progress.history), loss=progress.history[-1]["loss"], refresh=False)
                if progress.step == traced.stop:
                    trace.close()
        self.world.meter.stop()

    def fit(self, max_steps: int | None = None) -> None:
        """Train from `progress` on, and leave the model with the best weights, or without validation the last."""
        progress = self.progress
        config = self.config
        last_step = min(self.trainer.total_steps, max_steps or self.trainer.total_steps)
        before = self._complete_epochs(last_step)
        with Journal(self.run, self.world, before, config.runtime.tensorboard, self._watchers.callback) as journal:
            with voting(self.world, config.train.checkpoint_minutes) as ballot:
                self._train(last_step, ballot, journal)
            if self._out_of_patience():
                log.info("Stopping early: %s has not risen since epoch %d.", config.eval.monitor, progress.best_epoch)
            # These follow the last checkpoint, so that a run that is extended later goes on as an unbroken one would.
            if progress.step % self.recipe.steps_per_epoch:
                self._close_epoch(progress.step)
            if self.validation_scores and "validation" not in progress.history[-1]:
                self._validate()
            journal.add(progress.history)
        self.trainer.free_buffers()
        if self.best is not None:
            self.model.adopt(self.best)

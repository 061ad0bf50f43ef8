"""Trains the encoder to tell each event's item from those before it, by a sampled softmax.

Every rank holds all histories and all weights, and takes some rows of each batch. The batches, the negatives and the
dropout follow from the seed and the step, so any number of ranks trains the same encoder.
"""

import logging
import math
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from dgl_dgcnhn.common.hashing import Stream, keyed_uniform, mix, stream_key
from dgl_dgcnhn.common.progress import progress_bar
from dgl_dgcnhn.data.order import first_times
from dgl_dgcnhn.errors import Stopped, UserError
from dgl_dgcnhn.recommender.terms.encoder import Dropout, Encoder, batches_by_length, padded
from dgl_dgcnhn.recommender.terms.log import TrainingLog
from dgl_dgcnhn.recommender.terms.sequence_settings import SequenceSettings
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.arrays import ArrayFile, write_arrays
from dgl_dgcnhn.storage.contents import digest_of
from dgl_dgcnhn.trainer.distributed.folder import seen_by_all
from dgl_dgcnhn.trainer.training.adam import Adam
from dgl_dgcnhn.trainer.training.signals import Decision, voting

log = logging.getLogger(__name__)

_FEWEST_EVENTS = 2048  # in a batch
_FEWEST_STEPS = 50  # in which Adam can move a new vector far enough
_WEIGHT_DECAY = 0.05
_MASK_STARTS = 2**16  # a dropout mask is a piece of one long one, which spares drawing each anew


class _NextItem(nn.Module):
    def __init__(self, items: int, settings: SequenceSettings, key: int) -> None:
        super().__init__()
        dim = settings.sequence_dim
        self.vectors = nn.Parameter(torch.from_numpy(keyed_uniform(key, np.arange(items), range(dim), 0.035)))
        self.encoder = Encoder(dim, settings.sequence_layers, settings.sequence_length)
        for number, weight in enumerate(self.encoder.parameters(), 1):
            if not weight.any():
                rows, columns = weight.shape
                values = keyed_uniform(key ^ number, np.arange(rows), range(columns), columns**-0.5)
                weight.data.copy_(torch.from_numpy(values))

    def forward(
        self, items: torch.Tensor, scored: torch.Tensor, negatives: torch.Tensor, odds: torch.Tensor, drop: Dropout
    ) -> torch.Tensor:
        """Returns the summed loss. `scored` has the places among items[:, 1:] to be told, and `odds` the log of the
        number of items that each negative stands for."""
        # One lookup, since each makes a gradient of the whole table.
        rows = F.embedding(torch.cat([items.flatten(), negatives]), self.vectors)
        events, others = rows.split([items.numel(), len(negatives)])
        events = events.view(*items.shape, rows.shape[1])
        queries = self.encoder(events[:, :-1], drop).flatten(0, 1).index_select(0, scored)
        positive = (queries * events[:, 1:].flatten(0, 1).index_select(0, scored)).sum(1)
        logits = torch.addmm(odds, queries, others.T)
        return F.softplus(logits[:, 0] - logits.log_softmax(1)[:, 0] - positive).sum()


class EncoderTraining:
    """Its methods are collectives."""

    def __init__(self, events: TrainingLog, settings: SequenceSettings) -> None:
        self._settings = settings
        self._world = world = events.world
        self._context = events.context
        self._key = stream_key(events.context.seed, Stream.ENCODER)
        order = events.whole(events.pairs.in_order)
        self._ends = order.indptr.astype(np.int64)
        self._items = order.data - 1
        self._wanted = np.ones(order.nnz, bool) if settings.repeats else first_times(order)
        shares = np.sqrt(events.degree) / np.sqrt(events.degree).sum()
        self._drawn_below = shares.cumsum()
        self._negatives = settings.sequence_negatives or min(max(len(shares) // 10, 256), 1024)
        self._odds = -np.log(shares.clip(min=1e-30) * self._negatives).astype(np.float32)
        self._batch_events = max(_FEWEST_EVENTS, len(shares) // 4)  # every step updates the whole table

        size = (self._batch_events + settings.sequence_length) * settings.sequence_dim + _MASK_STARTS
        kept = self._uniform(0, size) >= settings.sequence_dropout
        self._mask = self._put((kept / (1 - settings.sequence_dropout)).astype(np.float32))
        self.model = _NextItem(len(shares), settings, self._key).to(world.device)
        self._weights: dict[str, torch.Tensor] = dict(self.model.named_parameters())
        self._adam = Adam(self._weights, (0.9, 0.98), world.device, _WEIGHT_DECAY)
        self._synchronized: nn.Module = self.model
        if world.size > 1:
            self._synchronized = DistributedDataParallel(self.model, process_group=world.group)

    def _put(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._world.device)

    def _uniform(self, draw: int, size: int) -> np.ndarray:
        start = mix(np.array([self._key], np.uint64), np.array([draw], np.uint64))
        return (mix(start, np.arange(size, dtype=np.uint64)) >> np.uint64(11)) / 2**53

    def _epoch(self, epoch: int, focus: np.ndarray | None = None) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns its batches, each the starts and the lengths of runs of one user's events, which share their ends.

        With a `focus`, which is a mask of the items, they have the runs with such an item and as many others.
        """
        length = self._settings.sequence_length
        targets = (np.diff(self._ends) - 1).clip(min=0)
        shift = (self._uniform(4 * epoch + 1, len(targets)) * length).astype(int) * (targets > length)
        runs = -(-(targets + shift) // length)
        user = np.repeat(np.arange(len(runs)), runs)
        starts = (np.arange(len(user)) - (runs.cumsum() - runs)[user]) * length - shift[user]
        lengths = np.minimum(starts + length, targets[user]) - starts.clip(min=0)
        starts = self._ends[user] + starts.clip(min=0)
        draws = self._uniform(4 * epoch + 2, len(user))
        turn = np.argsort(-lengths - draws)
        if focus is not None:
            before = np.concatenate([[0], focus[self._items].cumsum()])
            has_one = before[starts + lengths + 1] > before[starts]
            turn = turn[(has_one | (draws * np.sum(~has_one) < has_one.sum()))[turn]]
        batches = batches_by_length(lengths[turn], self._batch_events)
        shuffled = np.argsort(self._uniform(4 * epoch + 3, len(batches)))
        return [(starts[turn[batches[at]]], lengths[turn[batches[at]]] + 1) for at in shuffled]

    def _schedule(self, epochs: float, focus: np.ndarray | None) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
        """Yields each step's batch, after the share of the training that lies before it."""
        for epoch in range(math.ceil(epochs)):
            batches = self._epoch(epoch, focus)
            for number, batch in enumerate(batches):
                if (done := (epoch + number / len(batches)) / epochs) < 1:
                    yield done, *batch

    def _step(self, step: int, starts: np.ndarray, lengths: np.ndarray, rate: float) -> torch.Tensor:
        world = self._world
        places, real = padded(starts, lengths)
        scored = (real & self._wanted[places])[:, 1:]
        draws = self._uniform(4 * step + 4, self._negatives + 1 + 2 * self._settings.sequence_layers)
        negatives, mask_starts = np.split(draws, [self._negatives])
        negatives = np.searchsorted(self._drawn_below, negatives * self._drawn_below[-1], "right")
        own = slice(*(len(places) * rank // world.size for rank in (world.rank, world.rank + 1)))
        offsets = iter(
            (mask_starts * _MASK_STARTS).astype(int) + own.start * scored.shape[1] * self._settings.sequence_dim
        )

        def drop(x: torch.Tensor) -> torch.Tensor:
            return x * self._mask[next(offsets) :][: x.numel()].view(x.shape)

        arrays = (
            self._items[places[own]].astype(np.int64),
            np.flatnonzero(scored[own]),
            negatives,
            self._odds[negatives],
        )
        # DDP averages over the ranks.
        loss = self._synchronized(*map(self._put, arrays), drop) * (world.size / max(1, int(scored.sum())))
        loss.backward()
        self._adam.rate.fill_(rate)
        self._adam.step()
        return loss.detach()

    def epoch_seconds(self) -> float:
        """Returns how long an epoch takes, by a few steps that change no weight."""
        batches = self._epoch(0)
        clock = []
        for step, batch in enumerate(batches[:12]):
            float(self._step(step, *batch, 0.0))
            clock.append(time.perf_counter())
        return float(np.median(np.diff(clock))) * len(batches) if len(clock) > 1 else 0.0

    def _save(self, name: str, steps: int) -> None:
        folder = self._context.checkpoints
        with self._world.together():
            if folder and self._world.leads:
                arrays = {"steps": np.array([steps])}
                for key, weight in self._weights.items():
                    arrays[key] = torch.stack([weight.detach(), *self._adam.moments[key]]).cpu().numpy()
                with files.staged(folder / name) as staging:
                    write_arrays(staging, arrays)

    def _restore(self, name: str) -> int:
        """Returns the steps that are done."""
        folder = self._context.checkpoints
        if not (folder and self._world.from_leader((folder / name).exists)):
            return 0
        seen_by_all(folder / name, self._world)
        try:
            with self._world.together():
                file = ArrayFile(folder / name)
                file.verify()
        except files.DamagedFile:
            log.warning("Warning: the encoder starts again, because its checkpoint is damaged.")
            return 0
        steps = int(file["steps"][0])
        for key, weight in self._weights.items():
            values, first, second = (self._put(each.copy()) for each in file[key])
            weight.data.copy_(values)
            self._adam.restore(key, steps, first, second)
        log.info(f"Resuming the encoder after step {steps}.")
        return steps

    def catch_up(self, items: np.ndarray, most: float) -> None:
        """Trains on the events around the items of that mask, for up to `most` of a whole training's steps.

        A few steps on the whole log would meet a new item once or twice, which teaches nothing.
        """
        epochs = self._settings.sequence_epochs
        if batches := len(self._epoch(0, items)):
            whole = epochs * len(self._epoch(0))
            steps = max(min(epochs * batches, most * whole), min(_FEWEST_STEPS, whole))
            self.fit(steps / batches, self._settings.sequence_lr, items)

    def fit(self, epochs: float, rate: float, focus: np.ndarray | None = None) -> None:
        """The rate rises over the first 2% of the steps, and falls to 0 over their second half."""
        world = self._world
        own_settings = {key: value for key, value in self._settings if key.startswith("sequence_")}
        name = f"encoder-{digest_of([own_settings, epochs, rate])}.arrow"
        steps = restored = self._restore(name)
        loss = torch.zeros((), device=world.device)

        def obey(decision: Decision) -> None:
            if decision.save:
                self._save(name, steps)
                ballot.saved()
            if decision.stop:
                log.warning(f"Stopped after the encoder's step {steps}. The same command with --resume continues.")
                raise Stopped(decision.stop)

        bar = progress_bar(total=100, desc="encoder", unit="%")
        with voting(world, self._context.checkpoint_minutes) as ballot, bar:
            for done, starts, lengths in islice(self._schedule(epochs, focus), restored, None):
                world.doing = f"the encoder's step {steps + 1}"
                loss += self._step(steps, starts, lengths, rate * min(0.1 + 45 * done, 1, 2 * (1 - done)))
                steps += 1
                bar.update(int(100 * done) - bar.n)
                obey(ballot.vote())
            obey(ballot.vote(at_once=True))
        if not world.sum(loss).isfinite():
            raise UserError("The encoder's loss is not finite. Lower blend.sequence_lr.")
        if steps > restored:
            self._save(name, steps)

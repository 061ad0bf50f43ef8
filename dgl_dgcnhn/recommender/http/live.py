"""The newest sound model of a folder."""

import gc
import logging
import os
import shutil
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.common.memory import release_free_pages
from dgl_dgcnhn.data.catalogue import named_like
from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.errors import UserError, first_line
from dgl_dgcnhn.recommender.http.requests import LIGHT_HISTORY
from dgl_dgcnhn.recommender.http.side_files import Beside, SideFile
from dgl_dgcnhn.recommender.lists.recommender import Recommender
from dgl_dgcnhn.recommender.records.published import published_state
from dgl_dgcnhn.recommender.records.runs import RunFolder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_BEFORE_A_RETRY = 3  # of what failed to load: the fault may have been the machine's
_LEAST_KEPT = 0.5  # of a catalogue's items
_MODEL = "model"
_NEW_ITEMS, _CATALOGUE, _FRESH = Beside._fields


def _with_new_items(model: Recommender, path: Path) -> Recommender:
    wider = model.with_items(path)
    wider.recommend(wider.users[:1], 1)  # so that no request waits for its tables
    return wider


_APPLY: dict[str, Callable[[Recommender, Path], Recommender]] = {
    _NEW_ITEMS: _with_new_items,
    _CATALOGUE: Recommender.with_catalogue,
    _FRESH: Recommender.with_fresh,
}


def _heavy_users(recommender: Recommender) -> frozenset[str]:
    """Returns those whose histories are too long for a light request."""
    model = recommender._model  # noqa: SLF001
    heavy = recommender.users.filter(model.degree(np.arange(len(recommender.users))) > LIGHT_HISTORY)
    return frozenset(canonical_ids(heavy.cast(pa.large_string())).to_pylist())


def _check_complete(before: Recommender, after: Recommender, file: SideFile) -> None:
    """Refuses a catalogue that looks like a failed export beside the one before."""
    old, new = (each._rulebook.offer for each in (before, after))  # noqa: SLF001
    if old is None or new is None or file.is_vouched_for():
        return
    if new.items < _LEAST_KEPT * old.items:
        loss = f"has only {new.items:,} of the model's items, and had {old.items:,}"
    elif lost := [name for name in old.columns if not named_like(name, new.columns)]:
        loss = f"has lost the column {lost[0][:80]!r}"
    else:
        return
    raise UserError(f"{file.path} {loss}. If that is right, run: touch {file.path}.accept")


class Live:
    """A request reads `model` once, and so never meets two. The model and each file are taken up by themselves."""

    def __init__(self, run: Path, device: str, beside: Beside, copies: Path, shared: Path | None = None) -> None:
        """It starts from the files that an earlier worker left in `copies`, if there are any.

        Workers that have the same `shared` folder hold each model once.
        """
        self._shared = shared
        self._run = RunFolder(run)
        self._device = device
        self._files = {
            role: SideFile(path, copies / role, may_grow=role == _FRESH)
            for role, path in beside._asdict().items()
            if path
        }
        self._loaded = {_MODEL: self._state(_MODEL)}  # by part: its state when it was taken up
        self.faults: dict[str, str] = {}  # by part: why a newer version is not served
        self.reloads = 0
        self.failed_reloads = 0
        self.model = self._load()
        self._adopt(self._with_kept_files(self.model))
        for role, file in self._files.items():
            if not file.kept:
                self._take_up(role)

    def move_to(self, copies: Path) -> None:
        """For a forked worker, which keeps its own copies from then on."""
        for role, file in self._files.items():
            file.copies = shutil.copytree(file.copies, copies / role, copy_function=os.link)

    def _state(self, part: str) -> object:
        return published_state(self._run) if part == _MODEL else self._files[part].state()

    def _load(self) -> Recommender:
        return Recommender(self._run.path, self._device, preload=True, shared=self._shared)

    def _adopt(self, model: Recommender) -> None:
        self.heavy_users = _heavy_users(model)
        self.model = model

    def _with_kept_files(self, model: Recommender, *but: str) -> Recommender:
        """Returns a model that was just loaded with the sound version of each file.

        It does without a file that doesn't suit it, but not without the catalogue, or it would list what is sold out.
        """
        for role, file in self._files.items():
            if file.kept and role not in but:
                try:
                    model = _APPLY[role](model, file.kept)
                except UserError as error:
                    if role == _CATALOGUE:
                        raise
                    self._note(role, error)
                    self._loaded.pop(role, None)
        return model

    def _with_file(self, role: str, copy: Path) -> Recommender:
        if role == _NEW_ITEMS:  # those that a model has got can't be taken away again
            plain = self._load() if self._files[role].kept else self.model
            return self._with_kept_files(_APPLY[role](plain, copy), role)
        model = _APPLY[role](self.model, copy)
        if role == _CATALOGUE:
            _check_complete(self.model, model, self._files[role])
        return model

    def _take_up(self, part: str) -> None:
        state = self._state(part)
        if part == _MODEL:
            self._adopt(self._with_kept_files(self._load()))
            self.reloads = self.reloads + 1
            log.info("Serving model %s.", self.model.version)
        else:
            self.model = self._files[part].take_up(partial(self._with_file, part))
        self._loaded[part] = state
        self._forget_the_fault(part)

    def _forget_the_fault(self, part: str) -> None:
        self.faults = {other: fault for other, fault in self.faults.items() if other != part}

    def _note(self, part: str, error: Exception) -> None:
        fault = str(error) if isinstance(error, UserError) else first_line(error)
        if fault != self.faults.get(part):
            log.error("Still serving model %s, since something newer failed to load: %s", self.model.version, fault)
            self.failed_reloads = self.failed_reloads + 1
            self.faults = self.faults | {part: fault}

    def watch(self, stop: threading.Event) -> None:
        tried: dict[str, tuple[object, float]] = {}  # by part: the state that last failed, and when to try it again
        released = 0
        while not stop.wait(_SECONDS_BETWEEN_LOOKS):
            if released != self.reloads:  # a look later, when requests have let go of the old model
                released = self.reloads
                gc.collect()
                release_free_pages()
            for part in (_MODEL, *self._files):
                state = self._state(part)
                failed, retry = tried.get(part, (None, 0))
                if part in self._loaded and state == self._loaded[part]:
                    self._forget_the_fault(part)
                elif state != failed or time.monotonic() > retry:
                    try:
                        self._take_up(part)
                    except Exception as error:  # whatever it is, the old version goes on serving
                        self._note(part, error)
                        tried[part] = state, time.monotonic() + _SECONDS_BEFORE_A_RETRY

"""The newest sound model of a folder."""

import gc
import logging
import threading
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dgl_dgcnhn.common.garbage import release_free_pages
from dgl_dgcnhn.data.values import canonical_ids
from dgl_dgcnhn.distributed.devices import choose_device
from dgl_dgcnhn.errors import first_line
from dgl_dgcnhn.http.requests import LIGHT_HISTORY
from dgl_dgcnhn.recommend.recommender import Recommender
from dgl_dgcnhn.store.published import published_state
from dgl_dgcnhn.store.runs import RunFolder

log = logging.getLogger(__name__)

_TIMED_LISTS = 15
_SECONDS_BETWEEN_LOOKS = 0.5
_LOOKS_BEFORE_A_RETRY = 6  # of a model that failed to load: it may have been mended, or the fault was the machine's


def _seconds_for_a_list(model: Recommender) -> float:
    """Returns the median over users from all of the model's ids."""
    seconds = []
    for turn in range(_TIMED_LISTS):
        user = model.users.slice(turn * len(model.users) // _TIMED_LISTS, 1)
        start = time.perf_counter()
        model.recommend(user)
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def _heavy_users(recommender: Recommender) -> frozenset[str]:
    """Returns those whose histories are too long for a light request."""
    model = recommender._model  # noqa: SLF001
    heavy = recommender.users.filter(model.degree(np.arange(len(recommender.users))) > LIGHT_HISTORY)
    return frozenset(canonical_ids(heavy.cast(pa.large_string())).to_pylist())


class Beside(NamedTuple):
    """The files that are served with the model."""

    new_items: Path | None = None
    catalogue: Path | None = None
    fresh: Path | None = None


def _state_of(path: Path | None) -> object:
    """Returns what changes when the file does, or one in the folder."""
    try:
        paths = [] if path is None else [path, *(sorted(path.rglob("*")) if path.is_dir() else ())]
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)]
    except OSError:
        return None


class Live:
    """A request reads `model` once, and so never meets two."""

    def __init__(self, run: Path, device: str, beside: Beside, shared: Path | None = None) -> None:
        """Workers that have the same `shared` folder hold each model once."""
        self._shared = shared
        self._run = RunFolder(run)
        self._device = device
        self._beside = beside
        self._loaded = self._state()
        has_a_choice = device == "auto" and choose_device(device).type == "cuda"
        self.model = self._load_on_the_quicker_device() if has_a_choice else self._load(device)
        self.model = self._with_files(self.model, None, self._loaded)
        self.heavy_users = _heavy_users(self.model)
        self.reloads = 0
        self.failed_reloads = 0
        self.fault = ""

    def _state(self) -> list[object]:
        """Returns those of the model with its new items, of the catalogue, and of the fresh log."""
        new_items, *others = map(_state_of, self._beside)
        return [(published_state(self._run), new_items), *others]

    def _load_on_the_quicker_device(self) -> Recommender:
        """A GPU scans the items faster but adds copies and waits, so the catalogue decides. Later models stay there."""
        models = {device: self._load(device) for device in ("cpu", "cuda")}
        seconds = {device: _seconds_for_a_list(model) for device, model in models.items()}
        self._device = min(seconds, key=seconds.__getitem__)
        log.info(
            f"A list takes {1e3 * seconds['cpu']:.3g} ms on the CPU and {1e3 * seconds['cuda']:.3g} ms on the GPU, "
            f"so the device is {self._device}; --device changes it."
        )
        return models[self._device]

    def _load(self, device: str) -> Recommender:
        model = Recommender(self._run.path, device, preload=True, shared=self._shared)
        if self._beside.new_items:
            (model := model.with_items(self._beside.new_items)).recommend(model.users[:1], 1)
        return model

    def _with_files(self, model: Recommender, before: list[object] | None, state: list[object]) -> Recommender:
        """Returns the model with the files that have changed since it read them, or with all if it never did."""
        if self._beside.catalogue and (before is None or before[1] != state[1]):
            model = model.with_catalogue(self._beside.catalogue)
        if self._beside.fresh and (before is None or before[2] != state[2]):
            model = model.with_fresh(self._beside.fresh)
        return model

    def _reload(self, state: list[object]) -> None:
        is_another = state[0] != self._loaded[0]
        try:
            model = self._load(self._device) if is_another else self.model
            model = self._with_files(model, None if is_another else self._loaded, state)
        except Exception as error:  # whatever it is, the old model goes on serving
            if (fault := first_line(error)) != self.fault:
                log.error("Still serving model %s, since something newer failed to load: %s", self.model.version, fault)
                self.failed_reloads = self.failed_reloads + 1
                self.fault = fault
            return
        self.heavy_users = _heavy_users(model) if is_another else self.heavy_users
        self.model = model
        self._loaded = state
        self.fault = ""
        if is_another:
            self.reloads = self.reloads + 1
            log.info("Serving model %s.", model.version)

    def watch(self, stop: threading.Event) -> None:
        tried = self._loaded
        looks = 0
        released = 0
        while not stop.wait(_SECONDS_BETWEEN_LOOKS):
            if released != self.reloads:  # a look later, when requests have let go of the old model
                released = self.reloads
                gc.collect()
                release_free_pages()
            state = self._state()
            looks = looks + 1
            if state != self._loaded and (state != tried or looks >= _LOOKS_BEFORE_A_RETRY):
                tried = state
                looks = 0
                self._reload(state)

"""The newest sound model of a folder."""

import ctypes
import gc
import logging
import threading
from pathlib import Path

import pyarrow as pa

from dgl_dgcnhn.errors import first_line
from dgl_dgcnhn.serving.recommender import Recommender
from dgl_dgcnhn.store.published import published_state
from dgl_dgcnhn.store.runs import RunFolder

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.5
_LOOKS_BEFORE_A_RETRY = 6  # of a model that failed to load: it may have been mended, or the fault was the machine's


def _release_memory() -> None:
    """The allocators would otherwise keep the old model's pages, scattered between the new one's."""
    gc.collect()
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)


class Live:
    """A request reads `model` once, and so never meets two."""

    def __init__(self, run: Path, device: str, new_items: Path | None) -> None:
        self._run, self._device, self._new_items = RunFolder(run), device, new_items
        self._loaded = self._state()
        self.model = self._load()
        self.reloads, self.failed_reloads, self.fault = 0, 0, ""

    def _state(self) -> object:
        added = self._new_items and self._new_items.exists() and self._new_items.stat().st_mtime_ns
        return published_state(self._run), added

    def _load(self) -> Recommender:
        model = Recommender(self._run.path, self._device, preload=True)
        if self._new_items:
            (model := model.with_items(self._new_items)).recommend(model.users[:1], 1)
        return model

    def _reload(self, state: object) -> None:
        try:
            model = self._load()
        except Exception as error:  # whatever it is, the old model goes on serving
            if (fault := first_line(error)) != self.fault:
                log.error("Still serving model %s, since the newer one failed to load: %s", self.model.version, fault)
                self.failed_reloads, self.fault = self.failed_reloads + 1, fault
            return
        self.model, self._loaded, self.reloads, self.fault = model, state, self.reloads + 1, ""
        log.info("Serving model %s.", model.version)

    def watch(self, stop: threading.Event) -> None:
        tried, looks, released = self._loaded, 0, 0
        while not stop.wait(_SECONDS_BETWEEN_LOOKS):
            if released != self.reloads:  # a look later, when requests have let go of the old model
                released = self.reloads
                _release_memory()
            state, looks = self._state(), looks + 1
            if state != self._loaded and (state != tried or looks >= _LOOKS_BEFORE_A_RETRY):
                tried, looks = state, 0
                self._reload(state)

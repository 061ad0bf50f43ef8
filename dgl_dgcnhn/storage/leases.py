"""One writer at a time in an object store, which has no locks and doesn't notice that a process has died.

A writer puts a claim into a folder of claims, and holds the lock if it then lists no other. It renews the claim every
few seconds. One that stays unchanged for a whole lease is a dead writer's, and is removed. In case that writer was only
stalled, each checks its claim before it changes an object.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from dgl_dgcnhn.errors import StoreError, UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.locations import StorePath, fences

log = logging.getLogger(__name__)

LEASE_SECONDS = 30.0
_RENEWALS = 6  # in a lease
_LOOKS = 30


def _renewed_at(claims: StorePath) -> dict[StorePath, int]:
    return {claims / name: info.mtime_ns for name, info in claims.listing().items() if not name.name.startswith(".")}


def _outlast(claims: StorePath, path: StorePath, is_obsolete: Callable[[StorePath], bool]) -> StorePath | None:
    """Waits until there is no claim, or returns one whose writer lives."""
    for claim in filter(is_obsolete, _renewed_at(claims)):
        claim.remove()
    if not (before := _renewed_at(claims)):
        return None
    log.info(f"{path} is locked. Waiting up to {LEASE_SECONDS:g} s to see whether its writer is alive.")
    end = time.monotonic() + LEASE_SECONDS
    while before and time.monotonic() < end:
        time.sleep(LEASE_SECONDS / _LOOKS)
        now = _renewed_at(claims)
        if living := [claim for claim, renewed in now.items() if renewed != before.get(claim)]:
            return living[0]
        before = now
    for claim in before:
        claim.remove()
    return None


@contextmanager
def leased(
    own: StorePath, record: Any, path: StorePath, is_obsolete: Callable[[StorePath], bool],
    refusal: Callable[[StorePath], UserError],
) -> Iterator[None]:  # fmt: skip
    """Holds `path` by the claim `own`. A claim that `is_obsolete` is removed without waiting."""
    claims = own.parent

    def is_held() -> bool:
        return list(_renewed_at(claims)) == [own]

    while True:
        if living := _outlast(claims, path, is_obsolete):
            raise refusal(living)
        files.write_record(own, record)
        if (listed := list(_renewed_at(claims))) == [own]:
            break
        if own not in listed:
            raise StoreError(f"The store doesn't list {own} once it is written, so it can't be locked. Use another.")
        own.remove()  # another came at the same moment
        time.sleep(random.uniform(0, LEASE_SECONDS / _LOOKS))

    def fence() -> None:
        for pause in (0, 2 * LEASE_SECONDS / _LOOKS):  # in which one that came at the same moment withdraws
            time.sleep(pause)
            if is_held():
                return
        raise StoreError(f"Another job has taken {path} over, so this one stops. Let that one finish.")

    def renew() -> None:
        while not done.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(UserError):  # the job meets a lasting fault by itself
                if is_held():
                    files.write_record(own, record)

    done = threading.Event()
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    fences[path] = fence
    try:
        yield
    finally:
        del fences[path]
        done.set()
        renewing.join()
        with suppress(StoreError):  # then the claim runs out
            own.remove()

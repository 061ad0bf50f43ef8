"""One writer at a time. A lock ends when its holder dies, and no reader takes one."""

import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from dgl_dgcnhn.errors import UserError
from dgl_dgcnhn.storage import files
from dgl_dgcnhn.storage.leases import leased
from dgl_dgcnhn.storage.locations import Location, StorePath

log = logging.getLogger(__name__)

_LOCK = ".lock"


@dataclass(frozen=True)
class Job:
    """One attempt of a torchrun job. torchrun's run id can't tell jobs apart: by default, all have the same."""

    attempt: str
    agents: list[str] = field(default_factory=list)  # a token for each machine's torchrun

    def restarts(self, other: "Job | None") -> bool:
        """Machines come and go, but at least the one with the rendezvous takes part in both attempts."""
        return other is not None and self.attempt != other.attempt and not set(self.agents).isdisjoint(other.agents)


@dataclass(frozen=True)
class Holder:
    process: int
    host: str
    since: str
    token: str  # tells this hold from any other
    job: Job | None = None


def _new_holder(job: Job | None) -> Holder:
    since = datetime.now().astimezone().isoformat(" ", "seconds")
    return Holder(os.getpid(), socket.gethostname(), since, secrets.token_hex(8), job)


def _holder_file(lock_file: Path) -> Path:
    return lock_file.with_name(f"{lock_file.name}.json")


def _holder(file: Location) -> Holder | None:
    try:
        return files.read_record(file, Holder)
    except UserError:
        return None


def is_held_by(folder: Location, holder: Holder) -> bool:
    if isinstance(folder, StorePath):
        return (folder / _LOCK / f"{holder.token}.json").exists()
    return _holder(_holder_file(folder / _LOCK)) == holder


def _refusal(path: Location, other: Holder | None) -> UserError:
    who = f"process {other.process} on {other.host}, since {other.since}" if other else "another process"
    return UserError(f"{path} is being written by {who}. Wait for it, or choose another --out.")


@contextmanager
def _leased(claims: StorePath, path: StorePath, job: Job | None = None) -> Iterator[Holder]:
    """An earlier attempt of the job is not waited for, since it can't write once its claim is gone."""

    def is_obsolete(claim: StorePath) -> bool:
        return bool(job and (other := _holder(claim)) and job.restarts(other.job))

    holder = _new_holder(job)
    with leased(claims / f"{holder.token}.json", holder, path, is_obsolete, lambda x: _refusal(path, _holder(x))):
        yield holder


@contextmanager
def _locked(lock_file: Path, path: Path, job: Job | None = None, patience: float = 0) -> Iterator[Holder]:
    """It leaves nothing behind, not even the folders that it had to make, if they are still empty."""
    from filelock import FileLock, Timeout

    made = [folder for folder in lock_file.parents if not folder.exists()]
    lock = FileLock(lock_file)
    with files.writing(path):
        lock_file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            lock.acquire(blocking=False)
        other = None if lock.is_locked else _holder(_holder_file(lock_file))
        if job and other and job.restarts(other.job):
            log.info(f"Waiting for this job's earlier process on {other.host} to let go of {path}.")
            with suppress(Timeout):
                lock.acquire(patience, poll_interval=0.5)
        if not lock.is_locked:
            raise _refusal(path, other)
    try:
        holder = _new_holder(job)
        files.write_record(_holder_file(lock_file), holder)
        yield holder
    finally:
        with suppress(OSError):  # while it is still held, or this could remove the next holder's
            _holder_file(lock_file).unlink(missing_ok=True)
            lock_file.unlink()
        lock.release()
        with suppress(OSError):
            for folder in made:
                folder.rmdir()


def locked_folder(folder: Location, job: Job | None = None, patience: float = 0) -> AbstractContextManager[Holder]:
    """The lock lies inside, since the folder may be all that two machines share.

    An earlier attempt of the `job` is given `patience` seconds to let go of it.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if isinstance(folder, StorePath):
        return _leased(folder / _LOCK, folder, job)
    return _locked(folder / _LOCK, folder, job, patience)


def locked_name(path: Location) -> AbstractContextManager[Holder]:
    """For a file or folder that is staged beside its place."""
    if isinstance(path, StorePath):
        return _leased(path.with_name(f".{path.name}{_LOCK}"), path)
    return _locked(path.resolve().with_name(f".{path.resolve().name}{_LOCK}"), path)


def is_unused(folder: Location) -> bool:
    """Whether a locked folder holds only the lock, and what a killed writer left unfinished."""
    ours = {folder / _LOCK, folder / f"{_LOCK}.json", *files.unfinished_in(folder)}
    return set(folder.iterdir()) <= ours


@contextmanager
def new_folder(folder: Location) -> Iterator[Path]:
    """Where to make a folder that becomes `folder` only if the block completes."""
    with locked_name(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists and is not an empty folder. Choose another --out, or remove it.")
        with files.staged(folder) as staging:
            yield staging

"""The ranks of one job. With a single rank, every collective is a no-op."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from dgl_dgcnhn.errors import UserError, explaining_memory
from dgl_dgcnhn.storage.locks import Job
from dgl_dgcnhn.trainer.distributed.groups import group_of
from dgl_dgcnhn.trainer.distributed.hosts import check_agreement, located
from dgl_dgcnhn.trainer.distributed.meter import Meter
from dgl_dgcnhn.trainer.distributed.rendezvous import Rendezvous
from dgl_dgcnhn.trainer.doctor_report import Rates

T = TypeVar("T")
Pending = Callable[[], torch.Tensor]  # waits for a collective that is under way, and returns its result. Call it once

# Numbers in a message. NCCL takes other algorithms and channels for a large one, and connects each at its first use.
_WARM_UP_SIZES = {"cpu": (1,), "cuda": (1, 2**22)}


@dataclass
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    timeout: float = 300  # seconds that a collective waits
    backends: str = "gloo"  # as torch.distributed names them
    doing: str = "the start of the job"  # for the message when a rank is lost
    group: dist.ProcessGroup | None = None  # where that isn't the default one
    hosts: list[str] = field(default_factory=list)  # by rank, if there are several
    job: Job | None = None  # under torchrun
    rendezvous: Rendezvous | None = None  # if the job has several ranks
    threads_alone: int | None = None  # for work of which its machine's other ranks have no share, if that is more
    rates: Rates = field(default_factory=Rates)  # once they are measured
    meter: Meter = field(default_factory=Meter)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def _pending(self, work: Any, result: torch.Tensor, bytes_sent: float) -> Pending:
        self.meter.add_bytes(bytes_sent)

        def wait() -> torch.Tensor:
            # While the host waits for small values, its GPU works on.
            with self.meter.waiting(self.device) if result.device == self.device else nullcontext():
                work.wait()
            return result

        return wait

    def start_sum(self, tensor: torch.Tensor) -> Pending:
        """In place."""
        if self.size == 1:
            return lambda: tensor
        work = dist.all_reduce(tensor, group=self.group, async_op=True)
        return self._pending(work, tensor, 2 * tensor.nbytes * (1 - 1 / self.size))  # as a ring sends

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place."""
        return self.start_sum(tensor)()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's small Python value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: Any) -> Any:
        """Rank 0's Python value, which may be large, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return value if self.leads else values[0]

    def alone(self) -> "World":
        """This rank as a world of one, which still shares its machine's memory."""
        return World(self.device, local_size=self.local_size, job=self.job)

    def concatenate(self, rows: np.ndarray) -> np.ndarray:
        """Every rank's rows, in the order of the ranks, on every rank."""
        if self.size == 1:
            return rows
        counts = self.gather(len(rows))
        whole = np.empty((sum(counts), *rows.shape[1:]), rows.dtype)
        for source, piece in enumerate(np.split(whole, np.cumsum(counts)[:-1])):
            if source == self.rank:
                piece[:] = rows
            dist.broadcast(torch.from_numpy(piece), group=self.group, group_src=source)
        return whole

    def start_all_to_all(
        self, out: torch.Tensor, rows: torch.Tensor, out_counts: list[int], counts: list[int]
    ) -> Pending:
        work = dist.all_to_all_single(out, rows, out_counts, counts, self.group, async_op=True)
        return self._pending(work, out, rows.nbytes * (1 - counts[self.rank] / max(len(rows), 1)))

    def all_to_all(self, out: torch.Tensor, rows: torch.Tensor, out_counts: list[int], counts: list[int]) -> None:
        self.start_all_to_all(out, rows, out_counts, counts)()

    def split(self, teams: tuple[range, ...]) -> "World":
        """A collective: this rank's team as a world. The teams are of one size."""
        own = next(team for team in teams if self.rank in team)
        if len(teams) == 1:
            return self
        group = group_of(teams, self.timeout, self.backends) if len(own) > 1 else None
        hosts = [self.hosts[rank] for rank in own]
        return replace(self, rank=own.index(self.rank), size=len(own), group=group, hosts=hosts)

    def warm_up(self) -> None:
        """Uses each kind of collective on the device, so that the backend has taken the memory that it needs."""
        for numbers in _WARM_UP_SIZES[self.device.type] if self.size > 1 else ():
            counts = [numbers // self.size + 1] * self.size
            sent, received = torch.zeros(2, sum(counts), device=self.device)
            self.sum(sent)
            self.all_to_all(received, sent, counts, counts)
            # DistributedDataParallel starts with these two.
            dist.broadcast(sent, group=self.group, group_src=0)
            dist.all_gather(list(received.split(counts)), sent[: counts[0]], self.group)
            received[0].item()  # waits for the device

    def agree(self, facts: Mapping[str, Any], way_out: str) -> None:
        """A collective: refuses the job unless all ranks have the same value of each fact."""
        check_agreement(self.gather(facts), self.hosts, way_out)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A `UserError` on any rank is raised on all of them, so none is left waiting. No collectives inside."""
        try:
            with explaining_memory():
                yield
        except UserError as error:
            self._raise_first(error)
        else:
            self._raise_first(None)

    def from_leader(self, work: Callable[[], T]) -> T:
        """Only rank 0 does `work`. Every rank gets its small result, or its `UserError`."""
        with self.together():
            result = work() if self.leads else None
        return self.gather(result)[0]

    def _raise_first(self, own: UserError | None) -> None:
        errors = [error] if (error := located(self.gather(own), self.hosts)) else []
        del own, error  # a frame that holds the error it raises is a reference cycle, and would keep the tables alive
        if errors:
            raise errors.pop()

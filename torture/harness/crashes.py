"""A training job with `rescue=True` that crashes once, as under `torchrun`, and the run that goes on from it."""

import logging
import os
import pickle
import random
import signal
import time
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import xxhash
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import tensorkeep as tk
from torture.harness.processes import Ranks

EVERY, LAST_STEP = 4, 13
# Those before the optimizer's step. The others are `step` and `save`.
EARLY = ("loader", "forward", "backward", "clip")
_BATCH, _ACCUMULATION, _STEPS_PER_EPOCH, _WIDTH = 4, 2, 5, 128


class Job(NamedTuple):
    layout: Literal["plain", "DDP", "FSDP2", "HSDP"]
    ranks: int
    workers: int = 0


@dataclass(frozen=True)
class Crash:
    job: Job
    how: Literal["exception", "Ctrl-C", "SIGKILL", "hang"]
    # In which step and where: in the middle of a phase, or after that share of the time that the step before took.
    step: int
    moment: str | float
    victim: int = 0


class Record(NamedTuple):
    """The state after a step: checksums of what all replicas have and of the rest, and the step's samples."""

    shared: int
    own: int
    samples: list[int]


@dataclass
class Account:
    """What one rank of a crashed job has left behind."""

    # Where the crash has hit it.
    phase: str | None = None
    step: int = 0
    # What has left its `with` block, and what tensorkeep has logged.
    error: str | None = None
    log: list[str] = field(default_factory=list)


class Injected(RuntimeError):
    pass


class _Samples(Dataset[tuple[int, torch.Tensor]]):
    def __init__(self, count: int) -> None:
        self._rows = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[int, torch.Tensor]:
        return index, self._rows[index] * random.uniform(0.5, 2) + torch.randn(8)


class Training:
    """BatchNorm, dropout, a scheduler, shuffled and augmented data, accumulation and an average of the weights."""

    def __init__(self, job: Job, seed: int) -> None:
        rank = dist.get_rank() if job.ranks > 1 else 0
        torch.manual_seed(seed)
        layers = nn.Linear(8, _WIDTH), nn.BatchNorm1d(_WIDTH), nn.Dropout(0.2), nn.Linear(_WIDTH, _WIDTH)
        model: Any = nn.Sequential(*layers)
        layers[2].register_forward_hook(self._in_the_middle)
        if job.layout == "DDP":
            # Otherwise DDP sums in another order in a process's first step than in the later ones.
            model = DistributedDataParallel(model, find_unused_parameters=True)
        elif job.layout != "plain":
            shape = {"shard": job.ranks} if job.layout == "FSDP2" else {"copy": 2, "shard": job.ranks // 2}
            mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
            for part in (layers[0], model):
                fully_shard(part, mesh=mesh)
        self.model, self.optim = model, torch.optim.AdamW(model.parameters(), 0.01)
        self.sched = torch.optim.lr_scheduler.StepLR(self.optim, 3, 0.8)
        self.ema = [parameter.detach().clone() for parameter in model.parameters()]
        samples = _Samples(job.ranks * _BATCH * _ACCUMULATION * _STEPS_PER_EPOCH)
        sampler = DistributedSampler(samples, job.ranks, rank)
        self.loader = tk.resumable(DataLoader(samples, _BATCH, sampler=sampler, num_workers=job.workers))
        self.state = {name: getattr(self, name) for name in ("model", "optim", "sched", "ema", "loader")}
        self.phase, self.step = "start", 0
        self.records: dict[int, Record] = {}
        torch.manual_seed(seed + 1 + rank)
        random.seed(seed + 1 + rank)

    def reach(self, phase: str) -> None:
        """The middle of a phase."""

    def _in_the_middle(self, module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        self.reach("forward")
        output.register_hook(lambda _: self.reach("backward"))

    def _batches(self) -> Iterator[Any]:
        while True:
            self.loader.sampler.set_epoch(self.loader.epoch)
            yield from self.loader

    def run(self, checkpointer: tk.Checkpointer, start: int, stop: int) -> None:
        batches = self._batches()
        for self.step in range(start + 1, stop + 1):
            self.phase, samples = "loader", []
            self.reach("start")
            for part in range(1, _ACCUMULATION + 1):
                self.phase = "loader"
                numbers, batch = next(batches)
                samples += numbers.tolist()
                self.reach("loader")
                skips_sum = part < _ACCUMULATION and isinstance(self.model, DistributedDataParallel)
                with self.model.no_sync() if skips_sum else nullcontext():
                    self.phase = "forward"
                    loss = self.model(batch).square().mean()
                    self.phase = "backward"
                    loss.backward()
            self.phase = "clip"
            self.reach("clip")
            self.phase = "step"
            self.optim.step()
            self.reach("step")
            self.optim.zero_grad()
            self.sched.step()
            for average, parameter in zip(self.ema, self.model.parameters(), strict=True):
                average.lerp_(parameter.detach(), 0.1)
            self.phase = "save"
            checkpointer.maybe_save(self.step)
            self.finish(samples)

    def finish(self, samples: list[int]) -> None:
        self.records[self.step] = self.record(samples)

    def record(self, samples: list[int]) -> Record:
        moments = [m for p in self.model.parameters() for _, m in sorted(self.optim.state[p].items())]
        rate = torch.tensor(self.sched.get_last_lr(), dtype=torch.float64)
        own = [*self.model.buffers(), torch.get_rng_state(), torch.tensor(random.getstate()[1])]
        return Record(_checksum([*self.model.parameters(), *moments, *self.ema, rate]), _checksum(own), samples)


def _checksum(tensors: list[Any]) -> int:
    parts = (tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach() for tensor in tensors)
    return xxhash.xxh3_64_intdigest(b"".join(part.clone().numpy().tobytes() for part in parts))


class _Crashing(Training):
    """Lives in a rank's process, which it ends."""

    def __init__(self, crash: Crash, folder: Path, rank: int) -> None:
        super().__init__(crash.job, 0)
        self._crash, self._folder, self._rank = crash, folder, rank
        self._account, self._began_at = Account(), time.monotonic()
        self._is_armed = rank == crash.victim

    def live(self) -> None:
        handler = logging.Handler(logging.WARNING)
        vars(handler)["emit"] = lambda record: self._write(record.getMessage())
        logging.getLogger("tensorkeep").addHandler(handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda _, frame: self._strike(frame and frame.f_globals.get("__name__")))
        try:
            with tk.Checkpointer(self._folder / "run", self.state, every=EVERY, keep=1, rescue=True) as checkpointer:
                try:
                    self.run(checkpointer, checkpointer.restore().step, LAST_STEP)
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
        except BaseException as error:
            self._account.error = type(error).__name__
        self._write()
        os._exit(1)

    def reach(self, phase: str) -> None:
        crash = self._crash
        if phase == "start":
            took, self._began_at = time.monotonic() - self._began_at, time.monotonic()
            if self._is_armed and self.step == crash.step and isinstance(crash.moment, float):
                # Again and again, since a handler that runs in a finalizer cannot raise.
                signal.setitimer(signal.ITIMER_REAL, max(took * crash.moment, 1e-6), 0.02)
        elif self._is_armed and (self.step, phase) in ((crash.step, crash.moment), (crash.step + 3, "forward")):
            if phase == "clip":
                # The others finish the step meanwhile.
                time.sleep(1)
            self._strike()

    def finish(self, samples: list[int]) -> None:
        """Checksums would take time that a job does not spend."""

    def _strike(self, module: str | None = None) -> None:
        how = self._crash.how
        # Only Ctrl-C raises at any place of tensorkeep's own. Python's `Thread.start`, which a loader with workers
        # calls, would turn the exception into a KeyError or a RuntimeError.
        if how == "exception" and (self.phase == "save" or module == "threading"):
            return
        signal.setitimer(signal.ITIMER_REAL, 0)
        self._account.phase, self._account.step = self.phase, self.step
        self._write()
        if how == "exception":
            raise Injected
        if how == "hang":
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            time.sleep(3600)
        signal.raise_signal(signal.SIGINT if how == "Ctrl-C" else signal.SIGKILL)

    def _write(self, *lines: str) -> None:
        self._account.log += lines
        with (self._folder / f"account-{self._rank}").open("ab") as file:
            file.write(pickle.dumps(self._account))


def crash(what: Crash, folder: Path) -> list[Account]:
    """Run the job until all its ranks have ended. Raises `Hung` if they outlast `torchrun`'s 30 s after SIGTERM."""
    with Ranks(what.job.ranks, lambda rank: _Crashing(what, folder, rank), has_agent=True) as ranks:
        ranks.start("live")
        hung = folder / f"account-{what.victim}"
        ranks.wait_for_ends(1, lambda: what.how == "hang" and hung.exists())
        for pid in ranks.pids:
            os.kill(pid, signal.SIGTERM)
        ranks.wait_for_ends(what.job.ranks, patience=30)
    return [_last_account(folder / f"account-{rank}") for rank in range(what.job.ranks)]


def _last_account(path: Path) -> Account:
    account = Account()
    with path.open("a+b") as file:
        file.seek(0)
        while file.peek():
            account = pickle.load(file)
    return account


class Resumed(NamedTuple):
    """One rank of a run that has restored `step`. Its records begin with that step's."""

    step: int
    inexact: list[str]
    records: dict[int, Record]


class Resuming:
    """Lives in a rank's process, for any number of runs."""

    def __init__(self, job: Job) -> None:
        self._job = job
        warnings.simplefilter("ignore")

    def undisturbed(self, folder: Path) -> dict[int, Record]:
        training = Training(self._job, 0)
        with tk.Checkpointer(folder / "undisturbed", training.state) as checkpointer:
            training.run(checkpointer, 0, LAST_STEP + 2)
        return training.records

    def resume(self, folder: Path, steps: int) -> Resumed:
        """With another seed, so that nothing is equal by chance."""
        training = Training(self._job, 100)
        with tk.Checkpointer(folder / "run", training.state) as checkpointer:
            if restored := checkpointer.restore():
                training.records[restored.step] = training.record([])
                training.run(checkpointer, restored.step, restored.step + steps)
        return Resumed(restored.step, sorted(restored.inexact), training.records)

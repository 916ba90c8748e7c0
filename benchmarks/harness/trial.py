"""Measured saves and restores of GPT-2, each contender in processes of its own, taking turns."""

import statistics
import time
from contextlib import ExitStack
from dataclasses import astuple, dataclass

import torch
import torch.distributed as dist

from benchmarks.harness import disk, gpt2, process
from benchmarks.harness.contenders import CONTENDERS

BARE = "bare-disk"


@dataclass(frozen=True)
class Save:
    """Seconds, and the peak of bytes beyond the live state."""

    blocked: float
    durable: float
    cpu: float
    memory: int = 0


@dataclass(frozen=True)
class Restore:
    """Seconds, the peak of bytes beyond what was resident before, and bytes read over bytes needed."""

    seconds: float
    memory: int = 0
    read: float = 1.0


def combine(samples, how=statistics.median):
    """One sample out of several, field by field."""
    return type(samples[0])(*map(how, zip(*map(astuple, samples), strict=True)))


def medians(samples):
    return {name: combine(own) for name, own in samples.items()}


def column(samples, field):
    return {name: getattr(sample, field) for name, sample in samples.items()}


class Trial:
    """One rank of one contender."""

    def __init__(self, contender, folder, config, device):
        self._device = torch.get_device_module(device)
        self._state = gpt2.build(config, device, sharded=dist.is_initialized())
        self._live = process.memory_baseline()
        self._tool = contender(self._state, folder)
        self._step = 0

    def advance(self):
        gpt2.step(self._state)
        self._step += 1
        process.wait_until_idle()

    def save(self):
        self._line_up()
        start, cpu = time.perf_counter(), time.process_time()
        future = self._tool.save(self._step)
        # A call that only queues its copies on the training stream still holds training up.
        if stream := getattr(self._device.current_stream(), "synchronize", None):
            stream()
        blocked = time.perf_counter() - start
        future.result()
        durable = time.perf_counter() - start
        return Save(blocked, durable, time.process_time() - cpu, process.peak_memory() - self._live)

    def restore(self, fresh_optimizer):
        needed = sum(gpt2.local(tensor).zero_().nbytes for tensor in gpt2.tensors(self._state).values())
        if fresh_optimizer:
            self._state["optim"].state.clear()
        resident, read = process.memory_baseline(), process.bytes_read()
        self._line_up()
        start = time.perf_counter()
        self._tool.restore()
        self._device.synchronize()
        seconds = time.perf_counter() - start
        return Restore(seconds, process.peak_memory() - resident, (process.bytes_read() - read) / needed)

    def fingerprint(self):
        return gpt2.fingerprint(self._state)

    def close(self):
        self._tool.close()

    def _line_up(self):
        self._device.synchronize()
        if dist.is_initialized():
            dist.barrier()


class BareTrial:
    """The bare disk, moving as many bytes."""

    def __init__(self, folder, config):
        self._disk = disk.BareDisk(folder, config.state_bytes())

    def advance(self):
        self._disk.change()

    def save(self):
        start, cpu = time.perf_counter(), time.process_time()
        self._disk.write()
        seconds = time.perf_counter() - start
        return Save(seconds, seconds, time.process_time() - cpu)

    def restore(self, fresh_optimizer):
        start = time.perf_counter()
        self._disk.read()
        return Restore(time.perf_counter() - start)

    def fingerprint(self):
        return None

    def close(self):
        pass


class Heat(ExitStack):
    """Contenders that are alive together and take turns. A sample is that of the worst rank.

    Each saves to its own folder under `folder`; a later heat on the same folder can restore from it.
    With `warm`, each takes an optimizer step after it is set up, as a run does before its first save.
    """

    def __init__(self, names, folder, config, *, device="cpu", ranks=1, warm=True, contenders=CONTENDERS):
        super().__init__()
        self._folder, self._size = folder, config.state_bytes()
        self._teams = {}
        for name in names:
            own = folder / name
            own.mkdir(parents=True, exist_ok=True)
            if name == BARE:
                team = process.Team(BareTrial, own, config)
            else:
                team = process.Team(Trial, contenders[name], own, config, device, ranks=ranks)
            self._teams[name] = self.enter_context(team)
        # Nobody is timed while another is still setting up.
        for team in self._teams.values():
            team.ready()
            if warm:
                team.call("advance")

    def saves(self, rounds):
        """Each contender's samples. Its last checkpoint stays; deleting the others is not timed."""
        samples = {name: [] for name in self._teams}
        for _ in range(rounds):
            for name, team in self._teams.items():
                disk.empty(self._folder / name)
                team.call("advance")
                disk.warm_memory(self._folder, self._size)
                samples[name].append(combine(team.call("save"), max))
                disk.evict(self._folder / name)
        return samples

    def fingerprints(self):
        """What each contender must restore. DCP has one way to restore, so that is measured once."""
        names = [name for name in self._teams if name != "dcp-async" or "dcp" not in self._teams]
        return {name: self._teams[name].call("fingerprint")[0] for name in names}

    def restores(self, rounds, expected, *, fresh_optimizer=False, cached=False):
        """Samples of the contenders in `expected`: from a cold page cache or a warm one, into zeros, checked."""
        samples = {name: [] for name in self._teams if name in expected}
        for _ in range(rounds):
            for name in samples:
                team = self._teams[name]
                if cached:
                    disk.preload(self._folder / name)
                else:
                    disk.warm_memory(self._folder, self._size)
                samples[name].append(combine(team.call("restore", fresh_optimizer), max))
                if not cached:
                    disk.evict(self._folder / name)
                if team.call("fingerprint")[0] != expected[name]:
                    raise AssertionError(f"{name} did not restore what it saved")
        return samples

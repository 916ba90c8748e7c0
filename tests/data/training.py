"""A three-epoch run with dropout, augmentation, a scheduler and a validation pass."""

import hashlib

import torch
from torch import nn
from torch.utils.data import DataLoader

import tensorkeep as tk
from tests.data.parts import LOADERS, WORKERS, Noisy, augmented, seed_all

EPOCHS = 3


def digest(*tensors):
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


class Training:
    def __init__(self, loader, workers, *, seed, bare=False):
        seed_all(seed)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1)).double()
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.sched = torch.optim.lr_scheduler.StepLR(self.optim, 2, 0.9)
        self.loader = LOADERS[loader](**WORKERS[workers])
        # Not wrapped, and drawing its seed from the generator of the training loader, if that has one.
        generator = getattr(self.loader, "generator", None)
        self.validation = DataLoader(Noisy(2), 2, shuffle=True, generator=generator)
        if not bare:
            self.loader = tk.resumable(self.loader)
        self.state = {"model": self.model, "optim": self.optim, "sched": self.sched, "data": self.loader}

    def events(self, first_epoch):
        """Trains, and yields what has happened at each point where the run may stop."""
        for epoch in range(first_epoch, EPOCHS):
            if hasattr(getattr(self.loader, "sampler", None), "set_epoch"):
                self.loader.sampler.set_epoch(epoch)
            for batch in self.loader:
                loss = self.model(batch + augmented(0)).square().mean()
                loss.backward()
                self.optim.step()
                self.optim.zero_grad()
                self.sched.step()
                checked = self.validate() if self.sched.last_epoch % 5 == 0 else None
                yield [epoch, digest(batch), loss.item(), digest(*self.model.parameters()), checked]
            yield [epoch, "end", self.validate()]

    def validate(self):
        with torch.no_grad():
            return digest(*map(self.model, self.validation))


def uninterrupted(root, loader, workers):
    """The log of a whole run. Checkpoint `n` is saved after `n` of its events."""
    run, log = Training(loader, workers, seed=0), []
    with tk.Checkpointer(root, run.state) as ckpt:
        ckpt.save(0)
        for event in run.events(0):
            log.append(event)
            ckpt.save(len(log))
    return log


def resumed(root, loader, workers, step, *, stop_after=None):
    """The log from checkpoint `step` on. If it stops, it saves checkpoint 1000."""
    run, log = Training(loader, workers, seed=1 + step), []
    with tk.Checkpointer(root, run.state) as ckpt:
        assert ckpt.restore(step).inexact == []
        events = run.events(run.loader.epoch)
        while len(log) != stop_after and (event := next(events, None)):
            log.append(event)
        if stop_after is not None:
            ckpt.save(1000)
    return log


def all_resumed(jobs):
    torch.set_num_threads(1)
    return [resumed(*job) for job in jobs]

"""The training process: one loop in plain PyTorch, and the same loop with tensorkeep."""

import hashlib
import itertools
import logging
import logging.handlers
import os
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial

import msgspec
import torch

import tensorkeep as tk
from tensorkeep.cli.demo import task
from tensorkeep.cli.demo.messages import Crashed, Event, Finished, Saved, Settings, Started, Stepped, TrainerArgs


class Training:
    """The model, its optimizer and its scheduler, which the main thread trains."""

    def __init__(self, settings: Settings, crash_at: int | None) -> None:
        torch.manual_seed(0)
        self.settings, self.crash_at = settings, crash_at
        self.model = task.Transformer(settings)
        self.optim = torch.optim.AdamW(self.model.parameters(), lr=1e-3)
        self.sched = torch.optim.lr_scheduler.CosineAnnealingLR(self.optim, settings.steps)

    def run(self, loader: Iterable[torch.Tensor], start: int) -> Iterator[int]:
        """Train on from step `start`, yielding each step but the last."""
        tell(Started(start, sum(weight.numel() for weight in self.model.parameters())))
        epochs = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in range(start + 1, self.settings.steps + 1):
            loss = self.model(next(epochs))
            if step == self.crash_at:
                self.model.position.register_hook(_run_out_of_memory)
            loss.backward()
            self.optim.step()
            self.optim.zero_grad()
            self.sched.step()
            tell(Stepped(step, loss.item()))
            if step < self.settings.steps:
                yield step
        weights = b"".join(weight.detach().numpy().tobytes() for weight in self.model.parameters())
        tell(Finished(hashlib.sha256(weights).hexdigest()))


def with_tensorkeep(training: Training, root: str) -> None:
    loader = tk.resumable(task.batches(training.settings))
    state = {"model": training.model, "optim": training.optim, "sched": training.sched, "data": loader}
    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("tensorkeep").addHandler(log)
    try:
        with tk.Checkpointer(root, state, every=training.settings.save_every, keep=2, rescue=True) as ckpt:
            for step in training.run(loader, ckpt.restore().step):
                start = time.perf_counter()
                if future := ckpt.maybe_save(step):
                    future.add_done_callback(partial(_tell_saved, start, time.perf_counter() - start))
    except torch.OutOfMemoryError as error:
        tell(Crashed(type(error).__name__, [record.getMessage() for record in log.buffer]))


def _run_out_of_memory(_: torch.Tensor) -> None:
    raise torch.OutOfMemoryError("the demo's own")


def with_torch_save(training: Training, folder: str) -> None:
    for step in training.run(task.batches(training.settings), 0):
        if step % training.settings.save_every:
            continue
        start = time.perf_counter()
        with open(os.path.join(folder, f"step_{step}.pt"), "wb") as file:
            torch.save([part.state_dict() for part in (training.model, training.optim, training.sched)], file)
            file.flush()
            blocked = time.perf_counter() - start
            os.fsync(file.fileno())
        tell(Saved(blocked, time.perf_counter() - start))


def tell(event: Event) -> None:
    # One short write is atomic on a pipe, whichever thread makes it and whenever the process is killed.
    os.write(sys.stdout.fileno(), msgspec.json.encode(event) + b"\n")


def _tell_saved(start: float, blocked: float, future: Future[tk.Checkpoint]) -> None:
    if future.exception() is None:
        tell(Saved(blocked, time.perf_counter() - start))


if __name__ == "__main__":
    args = msgspec.json.decode(sys.argv[1], type=TrainerArgs)
    # Leaves a core for the loader's workers and the save, as training on a GPU does.
    torch.set_num_threads(1)
    (with_tensorkeep if args.with_tensorkeep else with_torch_save)(Training(args.settings, args.crash_at), args.folder)

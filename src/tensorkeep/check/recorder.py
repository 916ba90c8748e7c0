"""The check's side of the script's processes: it watches optimizers, saves and restores, and reports each step."""

import fcntl
import os
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tensorkeep.check import checksums, protocol, redirect, variables
from tensorkeep.check.checksums import Measurement
from tensorkeep.check.clock import Clock
from tensorkeep.check.overlay import Overlay
from tensorkeep.check.protocol import Plan
from tensorkeep.check.redirect import Redirect
from tensorkeep.compat import sharding
from tensorkeep.errors import CheckpointError, UnsupportedError
from tensorkeep.run.label import as_step
from tensorkeep.session import observer
from tensorkeep.session.destinations import Destination, Folder
from tensorkeep.session.reader import CheckpointReader
from tensorkeep.storage.place import Location

State = Mapping[Any, Any]


def start() -> None:
    plan = msgspec.json.decode(Path(os.environ[protocol.VARIABLE]).read_bytes(), type=Plan)
    observer.current = Recorder(plan)


class Recorder(observer.Observer):
    """One process's part in one run. The training thread calls it, and any thread may locate and claim."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._clock = plan, Clock(plan)
        self._events = os.open(plan.events, os.O_WRONLY | os.O_APPEND)
        # By this the command knows when all of the script's processes are gone.
        fcntl.flock(self._events, fcntl.LOCK_SH | fcntl.LOCK_NB)
        self._paths = Redirect(plan.files, plan.outputs, plan.inputs)
        # The states of `Checkpointer`s by root, and the last that was saved to each family of checkpoints.
        self._watched: dict[str, State] = {}
        self._saved: dict[str, State] = {}
        # Where the script has looked for a checkpoint of its own.
        self._sources: set[str] = set()
        self._waits: set[Callable[[], None]] = set()
        self._measured: set[str] = set()
        # The checksum of the inputs of the first module that this step has called with gradients on.
        self._forward: int | None = None
        # Those of the optimizer that has stepped last.
        self._parameters: list[torch.Tensor] = []
        self._depth, self._has_restored, self._has_inspected = 0, False, False
        Overlay(self._paths, self._claim).install()
        # A compiled step would trace into the hooks.
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        nn.modules.module.register_module_forward_hook(self._after_forward, with_kwargs=True)
        self._report(protocol.Started(_rank(), os.getpgrp()))

    def locate(self, spelling: str) -> str:
        return self._paths.locate(spelling)

    def claim(self, folder: Location) -> Location:
        self._claim(path := self._original(folder))
        return self._paths.stand_in(path)

    def delegating(self, framework: str) -> None:
        raise UnsupportedError(f"{framework}'s own code would make this save, which tensorkeep check cannot follow.")

    def opening(self, state: State, root: Location, mirror: Location | None) -> None:
        # What is no path is for the `Checkpointer` to refuse.
        roots = [self._original(at) for at in (root, mirror) if isinstance(at, str | bytes | os.PathLike) and at]
        for path in roots:
            self._claim(redirect.in_root(path))
            self._watched[roots[0]] = state

    def wants_save(self, state: State, destination: Destination, step: int) -> bool:
        root = self._original(destination.place.spelling)
        self._at_save(state, redirect.in_root(root), as_step(step), is_paced=True)
        return self._is_stopping

    def saving(self, state: State, destination: Destination, step: int | None, wait: Callable[[], None]) -> None:
        self._waits.add(wait)
        path = self._original(spelling := destination.place.spelling)
        output = path if isinstance(destination, Folder) else redirect.in_root(path)
        self._claim(output, is_late=not self._paths.is_stand_in(spelling))
        self._at_save(state, output, step, is_paced=False)

    def restored(self, spelling: str, reader: CheckpointReader | None, inexact: Mapping[str, str]) -> None:
        is_own = self._paths.is_stand_in(spelling)
        if is_own:
            self._sources.add(self._original(spelling))
        if reader is None:
            return
        if is_own and self._plan.resumes_at and not self._has_restored:
            self._clock.restart()
            self._forward, self._has_restored, self._has_inspected = None, True, False
        path, step = self._original(reader.path), reader.manifest.step
        self._report(protocol.Restored(_rank(), path, step, is_own, dict(inexact), checksums.of_generators()))

    def inexact(self, path: str, message: str) -> None:
        self._report(protocol.Inexact(_rank(), path, message))

    def _original(self, location: Location) -> str:
        return self._paths.original(redirect.absolute(os.fsdecode(location)))

    def _claim(self, output: str, is_late: bool = False) -> None:
        if is_late or not self._paths.is_claimed(output):
            inputs, has_others = self._paths.claim(output)
            self._report(protocol.Claimed(_rank(), output, inputs, is_late or has_others))
            if is_late or has_others:
                self._wait_for_the_end()

    @property
    def _is_stopping(self) -> bool:
        return self._plan.role == "stopped" and self._clock.stop is not None

    def _begin_step(self) -> None:
        """A run ends here and not in the save, since what follows a save may be part of it: a link, a second save."""
        is_done = self._is_stopping or self._clock.is_done
        if self._is_stopping or not (self._has_inspected or is_done):
            self._has_inspected = True
            found = variables.inspect_script([*self._watched.values(), *self._saved.values()])
            self._report(protocol.Inspected(_rank(), found, checksums.of_generators()))
        if is_done:
            for wait in self._waits:
                wait()
            self._report(protocol.Halted(_rank()))
            self._wait_for_the_end()
        self._clock.begin()
        self._measured.clear()

    def _after_forward(self, module: nn.Module, args: Any, kwargs: Any, _: Any) -> None:
        # Compiled code must come out as it does without a check.
        if torch.compiler.is_compiling() or self._forward or not torch.is_grad_enabled():
            return
        # The tensors within `torch.func`'s transforms have no bytes.
        with suppress(RuntimeError, CheckpointError):
            self._forward = checksums.of_batch([args, kwargs])

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        # One optimizer's `step` may call another's.
        self._depth += 1
        if self._depth == 1 and self._clock.begins_with_optimizer(optimizer):
            self._begin_step()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        clock, others = self._clock, len(self._clock.stepped)
        clock.note_optimizer(optimizer)
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        name = f"{protocol.OPTIMIZER} {others + 1})" if others else f"{protocol.OPTIMIZER})"
        rates = [float(group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
        is_measured = clock.is_measured(is_save=False)
        found = checksums.of_optimizer(optimizer, name) if is_measured else ({}, [])
        self._report(protocol.Stepped(*self._measured_as(name, found), rates))
        self._forward = None
        # A script that has just been at a save will be at the next one in this step.
        if is_measured and not others and not (clock.last and clock.last.count == clock.count - 1):
            for root, state in self._watched.items():
                # Not every state can be read in the middle of a step.
                with suppress(CheckpointError):
                    self._report(protocol.Stepped(*self._measured_as(root, checksums.of_state(state)), []))

    def _at_save(self, state: State, output: str, label: int | None, *, is_paced: bool) -> None:
        if begins := self._clock.begins_with_save(label):
            self._begin_step()
        is_searched = not self._sources or any(f"{output}/".startswith(f"{source}/") for source in self._sources)
        subject = redirect.family_name(output)
        can_resume = is_searched and subject not in self._plan.unread
        point = self._clock.note_save(label, is_paced=is_paced, can_resume=can_resume)
        is_stop = point is self._clock.stop
        if subject in self._measured and not is_stop:
            return
        self._measured.add(subject)
        self._saved[subject] = state
        found = checksums.of_state(state) if self._clock.is_measured(is_save=True) else ({}, [])
        has_gradients = is_stop and self._has_pending_gradients()
        self._report(protocol.Saved(*self._measured_as(subject, found), point, can_resume, is_stop, has_gradients))
        if begins:
            self._forward = None

    def _has_pending_gradients(self) -> bool:
        """A step leaves its gradients in place, so they count only after another forward pass."""
        found = [p.grad for p in self._parameters if p.grad is not None and not p.grad.is_sparse]
        return self._forward is not None and any(sharding.local(gradient).any() for gradient in found)

    def _measured_as(
        self, subject: str, found: Measurement
    ) -> tuple[int, int, str, protocol.Checksums, list[str], protocol.Checksums, int | None]:
        generators = checksums.of_generators() if found[0] else {}
        return _rank(), self._clock.count, subject, *found, generators, self._forward

    def _report(self, event: protocol.Event) -> None:
        self._end_if_orphaned()
        # One write, so that the lines of several ranks do not mix.
        os.write(self._events, msgspec.json.encode(event) + b"\n")

    def _wait_for_the_end(self) -> NoReturn:
        """The command kills all ranks at once. One that left by itself would make the others fail."""
        while True:
            time.sleep(0.2)
            self._end_if_orphaned()

    def _end_if_orphaned(self) -> None:
        try:
            os.kill(self._plan.parent, 0)
        except ProcessLookupError:
            os.killpg(0, signal.SIGKILL)


def _rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", 0))

"""Starting a training process, following it, and killing it in the middle of a save."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tensorkeep.cli.demo.messages import Crashed, Event, Finished, Saved, Started, Stepped, TrainerArgs

_PATIENCE_SECONDS = 60


class TrainerError(Exception):
    """The training process ended in a way that the demo did not cause."""


@dataclass
class Report:
    """What one training process reported. Only the thread that follows the process touches it."""

    first_step: int = 0
    parameters: int = 0
    losses: dict[int, float] = field(default_factory=dict)
    saves: list[Saved] = field(default_factory=list)
    crash: Crashed | None = None
    weights_sha256: str | None = None

    def add(self, event: Event) -> None:
        match event:
            case Started():
                self.first_step, self.parameters = event.step, event.parameters
            case Stepped():
                self.losses[event.step] = event.loss
            case Saved():
                self.saves.append(event)
            case Crashed():
                self.crash = event
            case Finished():
                self.weights_sha256 = event.weights_sha256


def train(args: TrainerArgs, on_step: Callable[[Stepped], None], kill_at: int | None = None) -> Report:
    """Run the trainer to its end, or until the save of step `kill_at` has begun to write."""
    report = Report()
    decoder = msgspec.json.Decoder(Event)
    command = [sys.executable, "-P", "-m", "tensorkeep.cli.demo.trainer", msgspec.json.encode(args).decode()]
    # Killed processes leave their temporary files behind, so those go where the demo cleans up.
    environment = os.environ | {"TMPDIR": str(Path(args.folder).parent)}
    # A group of its own, so that one signal takes the loader's workers too.
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, process_group=0) as process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                event = decoder.decode(line)
                report.add(event)
                if isinstance(event, Stepped):
                    if event.step == kill_at:
                        _wait_for_data(checkpoint_folder(args, event.step), process)
                        _kill(process)
                    on_step(event)
            process.wait()
        finally:
            _kill(process)
    if process.returncode != (0 if kill_at is None else -signal.SIGKILL):
        raise TrainerError(f"The training process ended unexpectedly, with code {process.returncode}.")
    return report


def checkpoint_folder(args: TrainerArgs, step: int) -> Path:
    return Path(args.folder, f"checkpoint_{step}")


def _wait_for_data(folder: Path, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not any(file.stat().st_size for file in folder.glob("*.safetensors")):
        if process.poll() is not None or time.monotonic() > deadline:
            raise TrainerError(f"The training process wrote no data to {folder}.")
        time.sleep(0.0002)


def _kill(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

"""Ctrl-C in each call of a training loop: at random moments, and at every place in tensorkeep that can see one."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import tensorkeep as tk
from torture import aims, vitals
from torture.aims import Action, Aim, Place, Shot
from torture.harness.contenders import Contender, Setup, Tensorkeep
from torture.harness.processes import spread
from torture.harness.rows import Outcome, Plan, Row, Trial
from torture.harness.state import State
from torture.patient import Finding, Missed, Training, admit, treat

_TRIALS = 100
_AIMS = 8
# Places that one process is given.
_BATCH = 100

# Sets the stage, yields the call to interrupt, and then does what a user would who catches the interrupt.
Scene = Callable[[Training], AbstractContextManager[Action]]


@contextmanager
def _loop(call: str, training: Training, **options: Any) -> Iterator[Action]:
    state = State()
    with tk.Checkpointer(training.root, state.entries(), keep=1, **options) as checkpointer:
        calls: dict[str, Action] = {
            "restore": checkpointer.restore,
            "save": lambda: checkpointer.save(training.step),
            "step": state.optimizer.step,
            "wait": checkpointer.wait,
            "maybe_save": lambda: checkpointer.maybe_save(training.step),
            "close": checkpointer.close,
        }
        if call != "restore":
            checkpointer.restore()
            training.advance(state)
        if call not in ("restore", "save"):
            calls["save"]()
        yield calls[call]
        if call != "close":
            # As in a notebook, the same objects go on.
            state.optimizer.step()
            training.check(state, checkpointer.restore)
            checkpointer.save(training.advance(state))
    training.acknowledged = training.step


@contextmanager
def _one_call(call: str, training: Training) -> Iterator[Action]:
    state, path = State(), training.folder / "alone"
    training.advance(state)
    if not path.exists():
        tk.save(state.entries(), path)
    yield partial(tk.save if call == "save" else tk.restore, state.entries(), path)
    tk.restore(state.entries(), path)
    if state.step() is None:
        raise Finding(Outcome.WRONG, "the restore returned, and the state is that of no step")
    tk.save(state.entries(), path)


@contextmanager
def _peer(call: str, training: Training) -> Iterator[Action]:
    with closing(training.contender(training.folder, state := State(), Setup())) as run:
        yield partial(run.save, training.advance(state)) if call == "save" else run.restore


_OURS: dict[str, Scene] = {
    **{f"Checkpointer.{call}": partial(_loop, call) for call in ("save", "wait", "restore", "close")},
    "optimizer.step": partial(_loop, "step", staging_limit=1 << 20),
    "Checkpointer.save with staging_limit": partial(_loop, "save", staging_limit=1 << 20),
    "Checkpointer.maybe_save": partial(_loop, "maybe_save", every="auto"),
    "Checkpointer.close with every": partial(_loop, "close", every=10),
    **{f"tk.{call}": partial(_one_call, call) for call in ("save", "restore")},
}
_THEIRS: dict[str, Scene] = {call: partial(_peer, call) for call in ("save", "restore")}
_SCENES = _OURS | _THEIRS


def _interrupt(scene: str, training: Training, aim: Aim) -> bool:
    """Whether the signal has come during the call."""
    try:
        with _SCENES[scene](training) as action:
            shot = Shot(action, aim)
            if shot.is_swallowed:
                raise Finding(Outcome.UNNOTICED, "the call returned as ever")
    except Finding as finding:
        raise Finding(finding.args[0], f"raised at {shot.landed or 'no place'}, {finding.args[1]}") from None
    return bool(shot.landed)


@dataclass(frozen=True)
class AtMoment:
    scene: str
    # As a share of the time that the call takes.
    moment: float

    def __call__(self, training: Training) -> None:
        with _SCENES[self.scene](training) as action:
            started = time.perf_counter()
            action()
            delay = (time.perf_counter() - started) * self.moment
        training.restart()
        for _ in range(_AIMS):
            if _interrupt(self.scene, training, aims.after(delay)):
                return
            delay /= 2
        raise Missed

    def __str__(self) -> str:
        return f"{self.scene}, after {self.moment:.1%} of its time"


@dataclass(frozen=True)
class AtPlace:
    scene: str
    place: Place

    def __call__(self, training: Training) -> None:
        if not _interrupt(self.scene, training, aims.on_reaching(self.place)):
            raise Missed

    def __str__(self) -> str:
        return f"{self.scene}, at {self.place}"


def _places(training: Training) -> list[AtPlace]:
    """Each place, in the first scene that passes it."""
    scenes: dict[Place, str] = {}
    for name, scene in _OURS.items():
        # The first time, modules are imported and caches filled.
        with scene(training) as action:
            action()
        passed: set[Place] = set()
        with scene(training) as action, aims.watching(passed.add):
            action()
        scenes = dict.fromkeys(passed, name) | scenes
    return [AtPlace(scenes[place], place) for place in sorted(scenes)]


@dataclass(frozen=True)
class Batch:
    fault: str
    contender: Contender
    trials: Sequence[AtMoment | AtPlace]

    def run(self, plan: Plan) -> list[Trial]:
        return treat(plan, self.contender, self.trials)


def _at_random(plan: Plan, contender: Contender) -> Batch:
    scenes = list(_OURS if contender is Tensorkeep else _THEIRS)
    numbers = range(max(plan.count(_TRIALS), len(scenes)))
    moments = [AtMoment(scenes[number % len(scenes)], plan.random("interrupt", number).random()) for number in numbers]
    return Batch("Ctrl-C at a random moment", contender, moments)


def sweep(plan: Plan) -> list[AtPlace]:
    """A trial for each place."""
    with admit(plan, Tensorkeep) as process:
        return list(vitals.call(process, "do", _places))


def _at_each_place(plan: Plan) -> list[Batch]:
    # Drawn one by one, so that a place which timing has added or left out changes no other's lot.
    places = [trial for trial in sweep(plan) if plan.random("place", trial.place).random() < plan.scale]
    fault = "Ctrl-C at each place in the code"
    return [Batch(fault, Tensorkeep, places[first : first + _BATCH]) for first in range(0, len(places), _BATCH)]


def run(plan: Plan, contenders: list[Contender]) -> list[Row]:
    batches = [_at_random(plan, contender) for contender in contenders]
    batches += _at_each_place(plan) if Tensorkeep in contenders else []
    landed: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    missed: Counter[tuple[str, str]] = Counter()
    for batch, trials in zip(batches, spread(partial(Batch.run, plan=plan), batches), strict=True):
        landed[batch.fault, batch.contender.name] += trials
        missed[batch.fault, batch.contender.name] += len(batch.trials) - len(trials)
    return [
        Row.of(*key, trials, f"{missed[key]} more did not land" * bool(missed[key])) for key, trials in landed.items()
    ]

"""From what differs to why, in plain words.

The clues are the script's variables in the step after the stop, with and without the restart, and the learning rates,
the global generators and the tensors that go into the model.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, pairwise

from tensorkeep.check import compare
from tensorkeep.check.compare import Difference
from tensorkeep.check.protocol import Checksums, Measured, Point, Saved, Stepped, Variable
from tensorkeep.check.trace import Trace
from tensorkeep.runtime import log

# One of these that a resume has changed is a finding, even if the steps that were compared do not show it yet.
_VITAL = ("module", "optimizer", "scheduler", "scaler")
_NOUNS = {"scaler": "gradient scaler", "generator": "random generator"}
_SEEDS = {"python": "random.seed", "numpy": "numpy.random.seed"}
_MOST_NAMES = 6
OTHER_STOP = "If that save is not meant for resuming, pass --stop with the step of one that is."


@dataclass(frozen=True)
class Cause:
    kind: str
    # The script's variables, or the global generators, that it is about.
    names: list[str]
    text: str


@dataclass(frozen=True)
class _Changed:
    """A variable in the step after the stop: without a restart, and with one."""

    name: str
    wanted: Variable
    found: Variable
    # Whether it is as in the first step of a fresh run.
    is_reset: bool


def some(names: Iterable[str]) -> str:
    return log.some(list(names), _MOST_NAMES)


def of_nondeterminism(first: Trace, second: Trace, difference: Difference) -> Cause:
    early = [(a, b) for a, b in compare.pairs(first, second) if a.count <= difference.count]
    # Torch's makes the first weights, before anything is measured.
    used = {*_draws(first), "torch"}
    if names := sorted({name for a, b in early for name in _unequal(a.generators, b.generators)} & used):
        calls = some(dict.fromkeys(f"{_SEEDS.get(name, 'torch.manual_seed')}()" for name in names))
        return Cause("seed", names, f"Global random generators differ from run to run. Call {calls} at the start.")
    if any(a.batch != b.batch for a, b in early):
        advice = "Look for a generator without a seed, or for the order of a set or of a folder's files."
        return Cause("batches", [], f"The batches differ from run to run. {advice}")
    advice = "Try torch.use_deterministic_algorithms(True), and look for generators of your own that have no seed."
    return Cause("arithmetic", [], f"The same batches lead to other results. {advice}")


class Evidence:
    """The four runs. `is_steady` if the two without a stop agree."""

    def __init__(self, first: Trace, second: Trace, stopped: Trace, resumed: Trace, stop: Point, is_steady: bool):
        self._first, self._stopped, self._resumed, self._stop = first, stopped, resumed, stop
        self._variables: dict[str, Variable] = {}
        self._changed: dict[str, _Changed] = {}
        # A rank that leaves the saving to another, as under Lightning, knows neither the stop nor the state.
        savers = {saved.rank for saved in stopped.all(Saved) if saved.is_stop}
        self._at_stop = {rank: inspected for rank, inspected in stopped.inspections().items() if rank in savers}
        for rank, inspected in self._at_stop.items():
            self._variables |= inspected.variables
            fresh, again, after = (_variables(trace, rank) for trace in (first, second, resumed))
            for name, wanted in inspected.variables.items():
                # What differs between two equal runs has no bearing on them.
                is_noise = is_steady and fresh.get(name) != again.get(name)
                if name in after and after[name].checksum != wanted.checksum and not is_noise:
                    is_reset = name in fresh and fresh[name].checksum == after[name].checksum
                    self._changed.setdefault(name, _Changed(name, wanted, after[name], is_reset))

    def lost(self) -> list[Cause]:
        """What is certain whatever the steps after the stop show."""
        return [_not_in_state(c) for c in self._of_kind(*_VITAL) if not c.wanted.is_in_state]

    def explain(self, difference: Difference) -> list[Cause]:
        """The likeliest causes. One omission changes much else, so weak clues count only without a strong one."""
        early = [(a, b) for a, b in compare.pairs(self._first, self._resumed) if a.count <= difference.count]
        early = [(a, b) for a, b in early if a.count > self._stop.count]
        has_other_batches = any(a.batch != b.batch for a, b in early)
        has_saved_loader = any(v.kind == "loader" and v.is_in_state for v in self._variables.values())
        loaders = self._loaders() if has_other_batches else []
        # A generator that is seldom drawn from, as by a loader at each epoch, acts on the batches if on anything.
        draws = _draws(self._first)
        suspects = {name for name, share in draws.items() if has_other_batches or share > 0.5}
        strong = [
            *self._other_checkpoint(),
            *self._other_step(early),
            *self._gradients(),
            *self._with_rate(self.lost(), early),
            *([] if has_saved_loader else loaders),
            *map(_not_in_state, [c for c in self._of_kind("generator", "object") if not c.wanted.is_in_state]),
            *self._unrestored_generators(suspects),
            *self._modes(),
        ]
        if strong:
            return strong
        weak = [*self._not_restored(), *self._values(), *self._diverted_generators(suspects)]
        faint = self._unrestored_generators(draws) or self._diverted_generators(draws)
        return weak or loaders or faint or [_unknown(difference, has_other_batches)]

    def notes(self) -> list[str]:
        """What a resume has changed to no effect so far."""
        names = [c.name for c in self._of_kind("value", "generator", "object") if c.is_reset]
        for cause in self._unrestored_generators(_draws(self._first)):
            names += [f"the global generator of {name}" for name in cause.names]
        effect = "That had no effect on the steps that were compared."
        return [f"The resume did not bring back {some(names)}. {effect}"] if names else []

    def _of_kind(self, *kinds: str) -> list[_Changed]:
        """Without those that are a part of another one."""
        found = [changed for changed in self._changed.values() if changed.wanted.kind in kinds]
        return [c for c in found if not any(c.name.startswith(f"{other.name}.") for other in found)]

    def _other_checkpoint(self) -> list[Cause]:
        steps, wanted = [r.step for r in self._resumed.restores if r.step is not None], self._stop.label
        if not steps or wanted is None or wanted in steps:
            return []
        told = f"The script restored the checkpoint of step {steps[0]}, not that of {wanted}."
        return [Cause("checkpoint", [], f"{told} {OTHER_STOP}")]

    def _other_step(self, early: list[tuple[Measured, Measured]]) -> list[Cause]:
        for a, b in early:
            if isinstance(a, Saved) and isinstance(b, Saved) and a.point.label != b.point.label:
                told = f"The script calls the step {b.point.label} after the resume, and {a.point.label} without one."
                return [Cause("step", [], f"{told} Count on from restore().step, the last step that was done.")]
        return []

    def _gradients(self) -> list[Cause]:
        if not any(saved.is_stop and saved.has_gradients for saved in self._stopped.all(Saved)):
            return []
        told = "The save comes between backward() and step(), and gradients are not saved. Save only after step()."
        return [Cause("gradients", [], told)]

    def _with_rate(self, causes: list[Cause], early: list[tuple[Measured, Measured]]) -> list[Cause]:
        """Puts a learning rate that differs in front of the scheduler that explains it."""
        steps = [(a, b) for a, b in early if isinstance(a, Stepped) and isinstance(b, Stepped)]
        rates = [(x, y) for a, b in steps for x, y in zip(a.rates, b.rates, strict=False) if x != y]
        if not rates:
            return causes
        told = f"The learning rate is {rates[0][1]:.6g} in place of {rates[0][0]:.6g}."
        return [Cause(c.kind, c.names, f"{told} {c.text}") if c.kind == "scheduler" else c for c in causes]

    def _loaders(self) -> list[Cause]:
        loaders = {name: v for name, v in self._variables.items() if v.kind == "loader" and not v.is_in_state}
        if names := [name for name, loader in loaders.items() if loader.has_position]:
            return [Cause("loader", names, f"The batches differ, and {_quoted(names)} is not in the state. Add it.")]
        if names := list(loaders):
            told = f"The batches differ, and {_quoted(names)} is not wrapped."
            return [Cause("loader", names, f"{told} Pass it to tk.resumable(), and put the result in the state.")]
        return []

    def _unrestored_generators(self, among: Iterable[str]) -> list[Cause]:
        saved = {s.rank: s.generators for s in self._stopped.all(Saved) if s.is_stop}
        restored = {r.rank: r.generators for r in self._resumed.restores}
        names = {name for rank in restored for name in _unequal(saved.get(rank, {}), restored[rank])}
        if not (used := sorted(names & self._generators_that_differ(among))):
            return []
        told = f"The global random generators ({some(used)}) were not restored."
        return [Cause("rng", used, f"{told} Restore with a Checkpointer, and without rng=False or only=.")]

    def _diverted_generators(self, among: Iterable[str]) -> list[Cause]:
        if not (names := sorted(self._generators_that_differ(among))):
            return []
        told = f"The global random generators ({some(names)}) were restored, but differ in the next step."
        advice = "Seed and build everything before restore(), and put what draws between two steps before the save."
        return [Cause("draws", names, f"{told} {advice}")]

    def _generators_that_differ(self, among: Iterable[str]) -> set[str]:
        before, after = self._at_stop, self._resumed.inspections()
        ranks = before.keys() & after.keys()
        names = {name for rank in ranks for name in _unequal(before[rank].generators, after[rank].generators)}
        return names & set(among)

    def _modes(self) -> list[Cause]:
        return [
            Cause(
                "mode",
                [name := c.name.removesuffix(".training")],
                f"`{name}` is in {c.found.shown} mode after the resume, and in {c.wanted.shown} mode without one. "
                "The mode is not saved: call train() after each evaluation.",
            )
            for c in self._of_kind("mode")[:1]
        ]

    def _not_restored(self) -> list[Cause]:
        changed = self._of_kind(*_VITAL, "generator", "object")
        if not (names := [c.name for c in changed if c.wanted.is_in_state]):
            return []
        told = f"{_quoted(names)} is in the state, but is not as it was at the stop."
        advice = "Look at only= and skip=, at its load_state_dict(), and at what the script does after restore()."
        return [Cause("unrestored", names, f"{told} {advice}")]

    def _values(self) -> list[Cause]:
        changed = self._of_kind("value", *_VITAL, "generator", "object")
        found = [c for c in changed if c.wanted.kind == "value" and c.is_reset and not c.wanted.is_in_state]
        if not found:
            return []
        shown = some(
            f"`{c.name}`" + (f" ({c.found.shown} in place of {c.wanted.shown})" * (c.found.shown != c.wanted.shown))
            for c in found
        )
        advice = "Keep what training depends on in the state's dict, and read it from there."
        return [Cause("variable", [c.name for c in found], f"The resume began afresh with {shown}. {advice}")]


def _not_in_state(changed: _Changed) -> Cause:
    kind, name = changed.wanted.kind, changed.name
    what = f"The {_NOUNS.get(kind, kind)} `{name}` ({changed.wanted.shown})"
    return Cause(kind, [name], f"{what} is not in the state. Add it.")


def _unknown(difference: Difference, has_other_batches: bool) -> Cause:
    if difference.paths == [compare.END]:
        return Cause("length", [], "The resumed run has another length. Start its loops from the restored position.")
    if has_other_batches:
        return Cause("batches", [], "The batches differ. Something that chooses or changes them is not in the state.")
    return Cause("unknown", [], "The batches are the same. Look for what changes these paths and is not in the state.")


def _variables(trace: Trace, rank: int) -> dict[str, Variable]:
    inspected = trace.inspections().get(rank)
    return inspected.variables if inspected else {}


def _draws(trace: Trace) -> dict[str, float]:
    """The global generators that are in use, each with the share of steps that draw from it."""
    states = sorted({(m.rank, m.count): m.generators for m in trace.all(Measured) if m.generators}.items())
    steps = [_unequal(before, after) for (a, before), (b, after) in pairwise(states) if a[0] == b[0]]
    return {name: count / len(steps) for name, count in Counter(chain(*steps)).items()}


def _unequal(one: Checksums, other: Checksums) -> list[str]:
    return [name for name in one if name in other and one[name] != other[name]]


def _quoted(names: list[str]) -> str:
    return " or ".join(f"`{name}`" for name in names[:_MOST_NAMES])

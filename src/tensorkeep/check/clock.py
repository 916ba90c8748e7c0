"""What a step is in a script that nobody has described, and when a run has made enough of them."""

from tensorkeep.check.protocol import Plan, Point

# A script that has not saved after so many steps beyond the stop is taken never to save.
PATIENCE = 10_000
# These are always measured, to show where two runs part and to allow an earlier stop.
_EARLY = 32
# A step of the script's may be several of its optimizers', but a check does not wait for more than so many.
_MOST_PER_STEP = 10


class Clock:
    """Counts steps, on the training thread.

    A step begins when an optimizer steps that has stepped in this one already, or when the first does after a save.
    A save with a new number and no optimizer's step before it is a step too.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._has_optimizer = plan, plan.has_optimizer
        self.restart()

    def restart(self) -> None:
        """Go back to the run's beginning, which for a resumed run is the stop."""
        # The save at which the run is stopped, or would be, and the latest.
        self.stop = self.last = self._plan.resumes_at
        self.count = self.stop.count if self.stop else 0
        self._label = self.stop.label if self.stop else 0
        self._is_paced = False
        # The optimizers that have stepped in this step, by id.
        self.stepped: list[int] = []

    def begins_with_optimizer(self, optimizer: object) -> bool:
        return not self.stepped or id(optimizer) in self.stepped

    def begins_with_save(self, label: int | None) -> bool:
        return not self.stepped and (not self._has_optimizer if label is None else label != self._label)

    def begin(self) -> None:
        self.count += 1
        self.stepped = []

    def note_optimizer(self, optimizer: object) -> None:
        self._has_optimizer = True
        self.stepped.append(id(optimizer))

    def note_save(self, label: int | None, *, is_paced: bool, can_resume: bool) -> Point:
        """`is_paced` for `maybe_save`, whose number is a step by definition."""
        point = Point(self.count, label, label is not None and (is_paced or abs(label - self.count) <= 1))
        self.stepped, self._label = [], self._label if label is None else label
        if can_resume and (self.last is None or self.last.count < self.count):
            self.last, self._is_paced = point, is_paced
        if can_resume and self.stop is None and self.count and point.step >= self._plan.stop:
            self.stop = point
        return point

    def is_measured(self, *, is_save: bool) -> bool:
        """Checksums take time, and a script may run for long before its first save."""
        if self.stop and (is_save or self.count <= self.stop.count + self._plan.steps):
            return True
        return self.count <= _EARLY

    @property
    def is_done(self) -> bool:
        plan, stop, last = self._plan, self.stop, self.last
        if plan.until is not None:
            return self.count >= plan.until
        if stop is None or last is None:
            return self.count >= plan.stop * _MOST_PER_STEP + PATIENCE
        made = self.count - stop.count
        is_behind = self._is_paced and last.step - stop.step < plan.steps and made < plan.steps * _MOST_PER_STEP
        # Only a save shows all of a framework's state. The next one is about as far off as the first was.
        awaits_save = last is stop and made < stop.count + plan.steps
        return made >= plan.steps and not is_behind and not awaits_save
